-- The embedding workload on luamoe's side: look-up, backward and SGD through an LFU cache.
local moe = require "moe"

local embedding = {}

---@param sizes bench.Table
---@param path? string Where to keep the table, if not in memory.
---@return moe.nn.CachedEmbeddingBag
---@return fun(ids: moe.Tensor) step
function embedding.new(sizes, path)
  local options = { mode = "sum", cache_ratio = sizes.cache_ratio, evict_strategy = "lfu", path = path }
  local bag = moe.nn.CachedEmbeddingBag(sizes.rows, sizes.width, options)
  local optimizer, gradient = moe.optim.SGD(bag, { lr = 0.01 }), moe.randn { sizes.bags, sizes.width }
  return bag, function(ids)
    optimizer:zero_grad()
    bag(ids):backward(gradient)
    optimizer:step()
  end
end

---Ids whose logarithms are uniform, drawn in double precision so that the rare ones can be any.
---@param sizes { rows: integer, bags: integer, bag_size: integer }
---@return moe.Tensor
function embedding.batch(sizes)
  local ids = {}
  for i = 1, sizes.bags * sizes.bag_size do
    ids[i] = math.floor(sizes.rows ^ math.random()) - 1
  end
  return moe.tensor(ids, { dtype = "int64", device = "cpu" }):view(sizes.bags, sizes.bag_size)
end

return embedding
