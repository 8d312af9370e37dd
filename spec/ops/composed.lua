local c = require "spec.support.cases"
local moe = require "moe"

local N, normal, spaced = c.N, c.normal, c.spaced
local SOME = { 1, 2, 5, 19 }

local function scatter_reductions(x, index, source)
  local results = {}
  for _, reduce in ipairs { "sum", "mean", "prod", "amax", "amin" } do
    table.insert(results, x:scatter_reduce(1, index, source, reduce))
    table.insert(results, x:scatter_reduce(1, index, source, reduce, { include_self = false }))
  end
  return unpack(results)
end

local function contractions(a, b)
  return moe.einsum("bij,bjk->bik", a, b),
    moe.einsum("bij,bjk,bik", a, b, a:matmul(b)),
    moe.einsum("...ii", a:matmul(a:t()))
end

local function paddings(x)
  return x:pad({ 1, 2, 0, 1 }, "constant", 3),
    x:pad { -1, 1 },
    x:pad({ 2, 3 }, "reflect"),
    x:pad({ 5, 1 }, "replicate"),
    x:pad({ 1, 4 }, "circular")
end

local function soft_losses(logits, target)
  local chances = target:softmax(-1)
  return moe.cross_entropy(logits, chances, { label_smoothing = 0.1 }),
    moe.kl_div(logits:log_softmax(-1), chances, { reduction = "batchmean" }),
    moe.kl_div(logits, target, { log_target = true, reduction = "none" })
end

local function distinct(x) return x:unique { return_inverse = true, return_counts = true } end

local function draws(chances) return chances:multinomial(3), chances:multinomial(9, { replacement = true }) end

return {
  { "einsum", { normal(2, N, 3), normal(2, 3, 4) }, contractions, sizes = { 0, 1, 5 } },
  { "pad", { normal(N, 4) }, paddings },
  { "roll", { normal(N, 4) }, function(x) return x:roll(3), x:roll({ -2, 9 }, { 1, 2 }) end },
  { "diag", { normal(N, 4) }, function(x) return x:diag(), x:diag(-1), x:sum(2):diag(2) end, sizes = { 0, 1, 5 } },
  { "cumprod", { c.positive(2, N) }, function(x) return x:cumprod(2), x:cumprod(1) end, sizes = { 0, 1, 5, 9 } },
  { "normalize", { spaced(N, 7) }, function(x) return x:normalize(), x:normalize(1, 1) end },
  { "logsigmoid", { normal(N, 7) }, moe.logsigmoid },
  { "lerp", { normal(N, 3), normal(3), normal(N, 1) }, function(a, b, w) return a:lerp(b, 0.8), a:lerp(b, w) end },
  {
    "quantile",
    { spaced(3, N) },
    function(x) return x:quantile(0.3), x:quantile({ 0, 0.6 }, 2, true) end,
    sizes = SOME,
  },
  { "scatter_reduce", { spaced(4, 2), c.ids(3, N, 2), c.positive(N, 2) }, scatter_reductions, sizes = { 0, 1, 5 } },
  { "soft labels and kl_div", { normal(N, 5), normal(N, 5) }, soft_losses },
  {
    "searchsorted",
    { spaced(2, N), normal(2, 5) },
    function(x, v) return x:sort(2):searchsorted(v) end,
    smooth = false,
  },
  { "unique", { c.ids(6, N, 2) }, distinct, smooth = false, bfloat16 = false },
  { "multinomial", { c.positive(N, 5) }, draws, smooth = false, bfloat16 = false },
}
