local c = require "spec.support.cases"
local moe = require "moe"

local N, normal = c.N, c.normal

local function rotate(x, angles) return moe.rotary(x, angles:cos(), angles:sin()) end

local function rotate_both_ways(x, angles)
  return rotate(x, angles), moe.rotary(x, angles:cos(), angles:sin(), { interleaved = true })
end

-- The angles have the shape `...`.
local function with_angles(width, ...)
  local angles = c.float32(normal(...))
  angles.constant = true
  return { normal(2, 3, N, width), angles }
end

return {
  { "matmul", { normal(N, 13), normal(13, 19) }, moe.matmul },
  { "matmul over an odd or empty depth", { normal(9, N), normal(N, 35) }, moe.matmul },
  { "matmul of transposed views", { normal(13, N), normal(19, 13) }, function(a, b) return a:t():matmul(b:t()) end },
  { "batched matmul", { normal(2, 1, N, 5), normal(3, 5, 4) }, moe.matmul },
  {
    "matmul with vectors",
    { normal(N, 5), normal(5), normal(2, 5, 3) },
    function(a, v, b) return a:matmul(v), v:matmul(b), v:matmul(v) end,
  },
  { "linear", { normal(2, N, 24), normal(40, 24), normal(40) }, moe.linear },
  { "linear used twice", { normal(N, 7), normal(7, 7) }, function(x, w) return moe.linear(moe.linear(x, w), w) end },
  { "layer_norm", { normal(N, 64), normal(64), normal(64) }, moe.layer_norm },
  {
    "layer_norm of odd widths",
    { normal(3, N) },
    function(x) return moe.layer_norm(x + 3) end,
    sizes = { 3, 7, 37, 1100 },
  },
  { "rms_norm", { normal(2, N, 21), normal(21) }, moe.rms_norm },
  { "rotary", with_angles(6, N, 3), rotate_both_ways },
  { "rotary with wide heads", with_angles(74, N, 37), rotate_both_ways, sizes = { 3 } },
  { "partial rotary with angles for each sequence", with_angles(75, 2, N, 19), rotate_both_ways, sizes = { 0, 3 } },
  { "partial rotary with a batch of 1 in the angles", with_angles(32, 1, N, 8), rotate_both_ways, sizes = { 3 } },
  { "rotary of no pairs", with_angles(1, N, 0), rotate_both_ways, sizes = { 3 } },
  { "cross_entropy", { normal(N, 10), c.ids(10, N) }, moe.cross_entropy },
  {
    "cross_entropy with smoothing and ignored labels",
    { normal(2, N, 301), c.ids(4, 2, N) },
    function(logits, labels)
      local each = moe.cross_entropy(logits, labels, { label_smoothing = 0.1, ignore_index = 2, reduction = "none" })
      return each, moe.cross_entropy(logits, labels, { ignore_index = 2 })
    end,
    sizes = { 0, 1, 5 },
  },
  { "linear_cross_entropy", { normal(N, 6), normal(10, 6), c.ids(10, N) }, moe.linear_cross_entropy },
  {
    "linear_cross_entropy in chunks, with a bias, smoothing and ignored labels",
    { normal(2, N, 3), normal(11, 3), normal(11), c.ids(4, 2, N) },
    function(x, weight, bias, labels)
      local function loss(reduction)
        local options = { bias = bias, label_smoothing = 0.1, ignore_index = 2, reduction = reduction }
        return moe.linear_cross_entropy(x, weight, labels, options)
      end
      return loss("none"), loss("mean")
    end,
    sizes = { 0, 1, 5, 261 },
  },
  { "mse_loss", { normal(N, 3), normal(N, 3) }, moe.mse_loss },
  { "binary_cross_entropy_with_logits", { normal(N, 3), c.positive(N, 3) }, moe.binary_cross_entropy_with_logits },
}
