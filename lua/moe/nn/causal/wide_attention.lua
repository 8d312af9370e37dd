-- Attention with a gradient, for heads that are too wide for the backward kernel, such as Gemma 4's of 512. It takes a
-- block of queries at a time and makes their scores again in the backward pass, so its memory stays linear.
local core = require "moe.core"
local recompute = require "moe.autograd.recompute"

local wide_attention = {}

local MAX_BACKWARD_HEAD_DIM, BLOCK = 256, 256
local HIDDEN = -1e30 -- Finite, so that a query that sees nothing gives no NaN.

---@param q moe.Tensor
---@param v moe.Tensor
---@return boolean
function wide_attention.is_needed(q, v)
  return core.grad_enabled() and math.max(q:size(4), v:size(4)) > MAX_BACKWARD_HEAD_DIM
end

-- `starts` and `ends` are [batch or 1, 1, queries, 1].
local function attend_block(q, k, v, mask, starts, ends, sinks, scale, dropout)
  local batch, heads, queries, head_dim = unpack(q:shape())
  local kv_heads, keys = k:size(2), k:size(3)
  local grouped = heads / kv_heads * queries
  local scores = q:reshape(batch, kv_heads, grouped, head_dim):float():matmul(k:float():transpose(3, 4))
  local at = core.arange(keys, q.device)
  local seen = at:ge(starts):logical_and(at:lt(ends))
  if mask then seen = seen:logical_and(mask) end
  scores = core.where(seen, scale * scores:view(batch, heads, queries, keys), HIDDEN)
  if sinks then scores = core.cat({ scores, sinks:float():view(heads, 1, 1):expand(batch, heads, queries, 1) }, 4) end
  local weights = core.dropout(core.where(seen, scores:softmax(-1):narrow(4, 1, keys), 0), dropout):to(v.dtype)
  return weights:reshape(batch, kv_heads, grouped, keys):matmul(v):view(batch, heads, queries, v:size(4))
end

---Takes the arguments of `core.ops.attention`, with a bool mask that hides only keys.
---@return moe.Tensor
function wide_attention.run(q, k, v, mask, causal, scale, dropout, window, key_starts, key_ends, sinks)
  local queries, keys, blocks = q:size(3), k:size(3), {}
  local ends = (core.arange(queries, q.device) + (causal and keys - queries + 1 or keys)):unsqueeze(1)
  local starts = ends - (window or keys + queries)
  if key_starts then
    starts, ends = starts:maximum(key_starts), ends:minimum(key_ends)
  end
  for first = 1, math.max(queries, 1), BLOCK do
    local count = math.min(BLOCK, queries - first + 1)
    local reach = causal and keys - queries + first + count - 1 or keys
    local function of_block(bounds) return bounds:narrow(2, first, count):reshape(#bounds, 1, count, 1) end
    blocks[#blocks + 1] = recompute(
      attend_block,
      q:narrow(3, first, count),
      k:narrow(3, 1, reach),
      v:narrow(3, 1, reach),
      mask and mask:narrow(4, 1, reach),
      of_block(starts),
      of_block(ends),
      sinks,
      scale or q:size(4) ^ -0.5,
      dropout
    )
  end
  return core.cat(blocks, 3)
end

return wide_attention
