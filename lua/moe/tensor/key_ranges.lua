-- The keys that each query of an attention may see, as the first of them and one past the last, counted from 0.
-- The kernels skip the tiles outside these ranges. Nothing here waits for the device.
local check = require "moe.util.check"
local core = require "moe.core"

local key_ranges = {}

---Keeps each query within its document, which is a run of equal ids.
---@param owner string The function that was called.
---@param ids moe.Tensor [batch, keys]
---@param queries integer They are the last positions.
---@return moe.Tensor starts [batch, queries]
---@return moe.Tensor ends
function key_ranges.of_documents(owner, ids, queries)
  local keys = ids:size(2)
  if ids:is_floating_point() then check.fail("%s: document_ids must be integers, not %s", owner, ids.dtype) end
  if queries > keys then
    check.fail("%s: with document_ids each query must be a key too, but there are %d and %d", owner, queries, keys)
  end
  local zeros = core.zeros(ids:shape(), "int64", ids.device, 0)
  if queries == 0 then return zeros:narrow(2, 1, 0), zeros:narrow(2, 1, 0) end
  local previous = core.cat({ ids:narrow(2, 1, 1), ids:narrow(2, 1, keys - 1) }, 2)
  local documents = ids:ne(previous):cumsum(2) -- Numbered from 0 in each row.
  local lengths, own = zeros:scatter_add(2, documents, 1), documents:narrow(2, keys - queries + 1, queries)
  local ends = lengths:cumsum(2):gather(2, own)
  return ends - lengths:gather(2, own), ends
end

---Cuts the padding at both ends of each row off the given ranges, or off the whole row. Padding in between stays.
---@param key_mask moe.Tensor bool [batch, keys]: false for padding.
---@param starts? moe.Tensor [batch, queries]
---@param ends? moe.Tensor
---@return moe.Tensor starts [batch, queries], or [batch, 1] if none were given.
---@return moe.Tensor ends
function key_ranges.without_padding(key_mask, starts, ends)
  local so_far, total = key_mask:cumsum(2), key_mask:sum(2, true)
  local first, after_last = so_far:eq(0):sum(2, true), so_far:lt(total):sum(2, true) + total:gt(0)
  starts, ends = starts and starts:maximum(first) or first, ends and ends:minimum(after_last) or after_last
  return starts, ends:maximum(starts)
end

return key_ranges
