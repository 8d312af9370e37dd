-- What the layers of a causal model share in one call: its positions, their padding and documents, and the cache.
local capture = require "moe.cuda_graph.capture"
local check = require "moe.util.check"
local core = require "moe.core"
local key_ranges = require "moe.tensor.key_ranges"
local visible_keys = require "moe.nn.causal.visible_keys"

---@class moe.CausalCall
---@field batch integer
---@field count integer The new positions.
---@field past integer Those in the cache.
---@field device string
---@field cache? moe.models.KVCache
---@field position? moe.Tensor int64 [1]: on a GPU, where a lone new position goes. No shape then depends on `past`, so
---a CUDA graph can replay the call.
---@field total integer The cached and the new positions, or with `position` the cache's capacity.
---@field present? moe.Tensor bool [batch, total]: false for padding.
---@field mask? moe.Tensor The same for the new positions.
---@field documents? moe.Tensor [batch, total]
---@field position_ids? moe.Tensor [batch or 1, count]
---@field package _known table What has been worked out for an earlier layer.
---@field [string] any A model adds what else its layers need.
local Call = {}
Call.__index = Call

local calls = {}

---@type moe.Schema
calls.OPTIONS = {
  attention_mask = { "tensor" },
  document_ids = { "tensor" },
  position_ids = { "tensor" },
  past_key_values = { "table" },
}

---@class moe.CausalOptions
---@field attention_mask? moe.Tensor [batch, cached and new positions]: 0 for padding.
---@field document_ids? moe.Tensor Of the same shape. Each run of equal ids is a document, which sees only itself.
---@field position_ids? moe.Tensor [batch or 1, new positions]: what the rotary angles are taken from. By default
---they count from the start of the row, or of the document.
---@field past_key_values? moe.models.KVCache The positions before these, to which it adds them.

local function last(tensor, count) return tensor:narrow(2, tensor:size(2) - count + 1, count) end

-- For each position the value of the one before it, and for the first its own.
local function previous(values)
  local length = values:size(2)
  return core.cat({ values:narrow(2, 1, math.min(1, length)), values }, 2):narrow(2, 1, length)
end

-- An option that covers the cached positions and the new ones.
local function for_each_position(self, owner, o, name)
  if not o[name] then return nil end
  if self.cache then capture.refuse(("%s with a KVCache, as it grows with each call,"):format(name)) end
  local shape, wanted = check.shape_text(o[name]:shape()), check.shape_text { self.batch, self.total }
  if shape ~= wanted then check.fail("%s: %s must have shape %s, not %s", owner, name, wanted, shape) end
  return o[name]:to(self.device)
end

local function checked_position_ids(self, owner, ids)
  if ids:is_floating_point() then check.fail("%s: position_ids must be integers, not %s", owner, ids.dtype) end
  if ids:dim() ~= 2 or ids:size(2) ~= self.count or (#ids ~= 1 and #ids ~= self.batch) then
    local text = "%s: position_ids must have shape [%d, %d] or [1, %d], not %s"
    check.fail(text, owner, self.batch, self.count, self.count, check.shape_text(ids:shape()))
  end
  return ids:to(self.device)
end

-- Later positions of the cache are no padding.
local function use_whole_capacity(self)
  local present = self.present or self.cache._prompt_mask
  self.total = self.cache._capacity
  if not present then return end
  local rest = core.ones({ self.batch, self.total - present:size(2) }, "bool", self.device, true)
  self.present = core.cat({ present, rest }, 2)
  self.mask = self.present:index_select(2, self.position)
end

---Begins a call. If there is a cache, `finish` must end it.
---@param owner string
---@param input moe.Tensor [batch, positions, ...]
---@param o moe.CausalOptions
---@return moe.CausalCall
function calls.new(owner, input, o)
  local cache, batch, count = o.past_key_values, unpack(input:shape())
  if cache then
    if not cache.extend then check.fail("%s: past_key_values must be a moe.models.KVCache", owner) end
    if core.grad_enabled() then check.fail("%s: a cache carries no gradient; call under moe.no_grad", owner) end
    if count ~= 1 then capture.refuse(("a call that adds %d positions to a KVCache"):format(count)) end
    cache:reserve(batch, count, input.device)
  end
  local past = cache and cache.length or 0
  local self = { batch = batch, count = count, past = past, total = past + count, device = input.device }
  self.cache, self._known = cache, {}
  local present = for_each_position(self, owner, o, "attention_mask")
  self.present, self.documents = present and present:bool(), for_each_position(self, owner, o, "document_ids")
  self.position_ids = o.position_ids and checked_position_ids(self, owner, o.position_ids)
  if self.documents and self.documents:is_floating_point() then
    check.fail("%s: document_ids must be integers, not %s", owner, self.documents.dtype)
  elseif self.position_ids and not (cache or present or self.documents) then
    -- This is how transformers packs documents: each starts its positions again.
    self.documents = self.position_ids:le(previous(self.position_ids)):cumsum(2):expand(batch, count)
  end
  if self.documents and not self.position_ids then
    local starts = key_ranges.of_documents(owner, self.documents, count)
    self.position_ids = core.arange(count, self.device) + past - starts
  end
  self.position = cache and count == 1 and not self.documents and cache:position() or nil
  if self.position then
    use_whole_capacity(self)
  else
    self.mask = self.present and last(self.present, count)
  end
  return setmetatable(self, Call)
end

---Has the cache keep what the layers have given it.
function Call:finish()
  if self.cache then self.cache:advance(self.count) end
end

---The `forward` of a block from its `_mix(x, call)`. Within a model a block gets that model's call, and by itself it
---gets options, from which a call is made.
---@param block moe.Module
---@param x moe.Tensor
---@param call? moe.CausalCall|moe.CausalOptions
---@return moe.Tensor
function calls.run(block, x, call)
  if getmetatable(call) == Call then return block:_mix(x, call) end
  local owner = block.class_name
  if check.value(owner, "the input", "tensor", x):dim() ~= 3 then
    check.fail("%s: the input must be [batch, positions, d_model], not %s", owner, check.shape_text(x:shape()))
  end
  call = calls.new(owner, x, check.options(owner, calls.OPTIONS, call))
  local y = block:_mix(x, call)
  call:finish()
  return y
end

---The places of the new positions in their rows, padding included.
---@return moe.Tensor indices int64 [count]
function Call:indices() return self.position or core.arange(self.count, self.device) + self.past end

---@param x moe.Tensor [batch, heads, count, head_dim]
---@param rotary? moe.nn.RotaryEmbedding
---@return moe.Tensor
function Call:rotate(x, rotary)
  if not rotary then return x end
  self._known[rotary] = self._known[rotary] or { rotary(self.position_ids or self:indices()) }
  local cos, sin = unpack(self._known[rotary])
  return core.ops.rotary(x, cos, sin, rotary.interleaved)
end

---@param window? integer
---@param chunk? integer
---@return moe.VisibleKeys
function Call:visible_keys(window, chunk)
  local name = ("keys %s %s"):format(window, chunk)
  self._known[name] = self._known[name] or visible_keys(self, window, chunk)
  return self._known[name]
end

---Adds keys or values to the cache, if there is one, and gives all that attention is to read.
---@param source moe.Module What they are kept under.
---@param new moe.Tensor [batch, heads, count, head_dim]
---@param visible moe.VisibleKeys
---@return moe.Tensor
function Call:with_cached(source, new, visible)
  if not self.cache then return new end
  return self.position and self.cache:write(source, new) or self.cache:extend(source, new, visible.count)
end

---A recurrent layer cannot skip padding, so it reads zeros there.
---@param x moe.Tensor [batch, count, width]
---@return moe.Tensor
function Call:without_padding(x) return self.mask and core.where(self.mask:unsqueeze(3), x, 0) or x end

---Runs a recurrent operation from the state that the cache holds for it, and starts it afresh with each document.
---@param source moe.Module What its state is kept under.
---@param run fun(state: moe.Tensor?, starts: moe.Tensor?): moe.Tensor, moe.Tensor Gives its output and its new state.
---@return moe.Tensor
function Call:recur(source, run)
  local ids = self.documents
  self._known.starts = self._known.starts or ids and last(ids:ne(previous(ids)), self.count)
  local y, state = run(self.cache and self.cache:state(source), self._known.starts)
  if self.cache then self.cache:set_state(source, state) end
  return y
end

return calls
