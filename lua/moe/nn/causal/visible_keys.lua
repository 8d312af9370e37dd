-- Which keys the queries of a causal layer see, under its window or its chunks, and the call's padding and documents.
local core = require "moe.core"
local key_ranges = require "moe.tensor.key_ranges"
local wide_attention = require "moe.nn.causal.wide_attention"

---@class moe.VisibleKeys
---@field count integer How many of the latest positions attention is given.
---@field window? integer
---@field mask? moe.Tensor bool [batch, 1, 1, count]: false for padding.
---@field starts? moe.Tensor [batch or 1, queries or 1], counted within those positions.
---@field ends? moe.Tensor
---@field package _ranges table<integer, moe.Tensor[]>
local VisibleKeys = {}
VisibleKeys.__index = VisibleKeys

local function whole_row(call)
  return core.zeros({ 1 }, "int64", call.device, 0), core.full({ 1 }, "int64", call.device, call.total)
end

-- Over all of a row's positions, or nil where the causal mask says it all.
local function ranges_of(call, window)
  if call.documents then return key_ranges.of_documents("Decoder", call.documents, call.count) end
  if call.position then
    local ends = call.position + 1
    return (ends - math.min(window or call.total, call.total)):maximum(0), ends
  end
  -- Key ranges keep a prompt from cuDNN, which would compile a kernel for each new length.
  if call.cache and core.can_capture(call.device) then return whole_row(call) end
end

-- Chunks are counted from the first key of a range, which is that of the document, or the first after the padding.
local function within_chunks(call, chunk, starts, ends)
  if not starts then
    starts, ends = whole_row(call)
  end
  starts = starts + (call:indices() - starts):maximum(0):floor_divide(chunk) * chunk
  return starts, ends:maximum(starts)
end

-- The ranges get the form that the kernel reads, so that no layer has to copy them.
local function ranges_for(self, batch, queries)
  if not self.starts then return end
  local function spread(bounds) return bounds:expand(batch, queries):to("int32"):contiguous() end
  self._ranges[queries] = self._ranges[queries] or { spread(self.starts), spread(self.ends) }
  return unpack(self._ranges[queries])
end

---Attention over these keys.
---@param q moe.Tensor [batch, heads, queries, head_dim]
---@param k moe.Tensor [batch, kv_heads, count, head_dim]
---@param v moe.Tensor [batch, kv_heads, count, value_dim]
---@param o { scale: number?, dropout: number, sinks: moe.Tensor? }
---@return moe.Tensor out [batch, queries, heads * value_dim]
function VisibleKeys:attend(q, k, v, o)
  local batch, heads, queries, head_dim = unpack(q:shape())
  local causal, attention = queries ~= 1, wide_attention.is_needed(q, v) and wide_attention.run or core.ops.attention
  -- A single position needs no causal mask. Its query heads are then laid out as several queries of their KV head, so
  -- that the kernel reads each key once. A sink belongs to a head, and so rules that out.
  if not (causal or o.sinks) then q = q:reshape(batch, k:size(2), heads / k:size(2), head_dim) end
  local starts, ends = ranges_for(self, batch, q:size(3))
  local out =
    attention(q, k, v, self.mask, causal, o.scale, o.dropout, causal and self.window or nil, starts, ends, o.sinks)
  return causal and out:transpose(2, 3):flatten(3) or out:reshape(batch, 1, heads * v:size(4))
end

---@param call moe.CausalCall
---@param window? integer
---@param chunk? integer
---@return moe.VisibleKeys
return function(call, window, chunk)
  local count = call.position and call.total or math.min(call.past, (window or chunk or math.huge) - 1) + call.count
  local has_chunks, skipped = chunk and chunk < call.total, call.total - count
  local starts, ends = ranges_of(call, window)
  if call.present and (starts or has_chunks or call.count > 1) then -- For one query the mask alone costs less.
    starts, ends = key_ranges.without_padding(call.present, starts, ends)
  end
  if has_chunks then
    starts, ends = within_chunks(call, chunk, starts, ends)
  end
  if starts and skipped > 0 then
    starts, ends = (starts - skipped):maximum(0), (ends - skipped):maximum(0)
  end
  local mask = call.present and call.present:narrow(2, skipped + 1, count):reshape(call.batch, 1, 1, count)
  local fields = { count = count, window = window, mask = mask, starts = starts, ends = ends, _ranges = {} }
  return setmetatable(fields, VisibleKeys)
end
