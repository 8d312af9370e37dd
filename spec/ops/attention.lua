local c = require "spec.support.cases"
local core = require "moe.core"
local moe = require "moe"

local N, normal = c.N, c.normal

-- The inputs after q, k and v become the options that `...` names.
local function attend(options, ...)
  local names = { ... }
  return function(q, k, v, ...)
    for i, name in ipairs(names) do
      options[name] = select(i, ...)
    end
    return moe.attention(q, k, v, options)
  end
end

local function heads(count, positions, head_dim, kv_count, keys, value_dim)
  kv_count, keys = kv_count or count, keys or positions
  local k, v = normal(2, kv_count, keys, head_dim), normal(2, kv_count, keys, value_dim or head_dim)
  return { normal(2, count, positions, head_dim), k, v }
end

local function with(inputs, ...)
  for _, extra in ipairs { ... } do
    inputs[#inputs + 1] = extra
  end
  return inputs
end

local function constant(input)
  input.constant = true
  return input
end

-- An input [2, N] that is made of each element's position, and of its row as a column { 0, 1 }.
local function by_position(make)
  local function values(shape)
    return make(moe.arange(shape[2], { device = "cpu" }), moe.arange(2, { device = "cpu" }):unsqueeze(2), shape[2])
  end
  return { shape = { 2, N }, make = values }
end

-- The first row has documents of 3 positions, and the second of 70. Ids come again, in other documents.
local documents = by_position(function(position, row) return position:floor_divide(3 + 67 * row):remainder(2) end)

-- The first row is padded on the left, and the second on the right and in between.
local unpadded = by_position(function(position, row, count)
  local left, right = position:ge(0.9 * count - 1), position:lt(0.6 * count):logical_and(position:remainder(5):ne(3))
  return moe.where(row:eq(0), left, right)
end)

local function without_gradient(fn)
  return function(...) return moe.no_grad(fn, ...) end
end

-- As a KV cache is read: the first row holds three keys, and the second all but the first two and the last.
local function attend_to_cache(q, k, v)
  local starts, ends = moe.tensor { { 0 }, { 2 } }:long(), moe.tensor { { 3 }, { k:size(3) - 1 } }:long()
  return core.ops.attention(q, k, v, nil, false, nil, 0, nil, starts, ends)
end

local LONG = { 0, 1, 9, 200 } -- The last has tiles to skip.

local list = {
  { "attention", heads(3, N, 16), attend {}, sizes = { 0, 1, 17, 70 } },
  { "causal attention", heads(2, N, 5), attend { causal = true, scale = 0.3 }, sizes = { 1, 2, 9, 130 } },
  { "attention with shared key heads", heads(4, 3, 8, 2, N), attend { causal = true } },
  { "attention with wide heads", heads(1, N, 136), attend {}, sizes = { 6 } },
  { "attention with a bool mask", with(heads(2, N, 8), c.mask(2, 1, N, N)), attend({}, "mask") },
  {
    "attention with an added mask",
    with(heads(3, N, 8), constant(normal(3, N, N))),
    attend({ causal = true }, "mask"),
  },
  { "attention with dropout", heads(2, N, 8), attend { dropout = 0.25 } },
  { "attention with a bool mask of the keys", with(heads(2, N, 8), c.mask(2, 1, 1, N)), attend({}, "mask") },
  { "attention with an added mask of the keys", with(heads(2, N, 8), constant(normal(2, 1, N))), attend({}, "mask") },
  { "attention in a sliding window", heads(2, N, 8, 1), attend { causal = true, sliding_window = 5 }, sizes = LONG },
  {
    "attention of the last queries in a wide sliding window",
    heads(2, 3, 8, 1, N),
    attend { causal = true, sliding_window = 70 },
    sizes = { 2, 70, 71, 290 },
  },
  { "attention within documents", with(heads(1, N, 8), documents), attend({}, "document_ids"), sizes = LONG },
  {
    "causal attention of the last queries within documents",
    with(heads(2, 7, 8, 1, N), documents),
    attend({ causal = true }, "document_ids"),
    sizes = { 7, 73, 143 },
  },
  { "attention past padding", with(heads(1, N, 8), unpadded), attend({ causal = true }, "key_mask"), sizes = LONG },
  { "attention to a part of a cache", heads(2, 4, 16, 2, N), attend_to_cache, sizes = { 3, 9, 67, 600 } },
  {
    "attention of one query in groups of heads, with sinks and a mask",
    with(heads(18, 1, 8, 2, N), c.mask(2, 18, 1, N), normal(18)),
    attend({ causal = true, sliding_window = 300 }, "mask", "sinks"),
    sizes = { 1, 5, 600 },
  },
  { "attention with narrower values", heads(2, N, 24, 1, N, 9), attend { causal = true } },
  { "attention with wider values", heads(2, N, 5, 2, N, 40), attend {} },
  { "attention with head_dims of 192 and 128", heads(1, N, 192, 1, N, 128), attend { causal = true }, sizes = { 18 } },
  {
    "attention with head_dims of 576 and 512",
    heads(3, 1, 576, 1, N, 512),
    without_gradient(attend { causal = true }),
    sizes = { 1, 140 },
    smooth = false,
  },
  { "attention with sinks", with(heads(4, N, 8, 2), normal(4)), attend({ causal = true }, "sinks") },
  { "attention with sinks and few keys", with(heads(2, 6, 8, 2, N), normal(2)), attend({ causal = true }, "sinks") },
  {
    "attention with every option",
    with(heads(2, N, 16, 1, N, 8), documents, unpadded, c.float32(normal(2))),
    attend({ causal = true, sliding_window = 40, dropout = 0.1 }, "document_ids", "key_mask", "sinks"),
    sizes = { 1, 2, 21, 150 },
  },
}

-- With one key, the gradients of q and k are differences of equal terms whose size is about 1.
for _, case in ipairs(list) do
  case.floor = 1
end

return list
