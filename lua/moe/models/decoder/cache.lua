local arguments = require "moe.util.arguments"
local capture = require "moe.cuda_graph.capture"
local check = require "moe.util.check"
local core = require "moe.core"

---The keys and values of the positions that a decoder has seen, and the states of its recurrent layers, so that its
---next call needs only the new ones.
---@class moe.models.KVCache
---@field length integer The positions that it holds. Lower it to go back, or with recurrent layers use `crop`.
---@field _capacity integer The positions that it has room for.
---@field _max_capacity number It grows past this only if it must.
---@field _prompt_mask? moe.Tensor The `attention_mask` of calls that give none. Later positions are no padding.
---@field _expects_graph? boolean Whether it keeps a position on the CPU too, as `generate` may capture a step.
---@field package _length integer
---@field package _stores table<moe.Module, moe.Tensor> By projection: [batch, heads, capacity, head_dim].
---@field package _states table<moe.Module, moe.Tensor> They are changed in place, for the sake of a graph.
---@field package _new_states table<moe.Module, moe.Tensor> Those of the call that is running.
---@field package _after_prompt? { length: integer, states: table } The states after the last call of several positions.
---@field package _batch integer
---@field package _position? moe.Tensor For a graph, int64 [1]: where a graph writes next.
---@field package _position_value? integer What that holds.
local KVCache = {}

function KVCache:__index(key) return key == "length" and self._length or KVCache[key] end

function KVCache:__newindex(key, value)
  if key ~= "length" then return rawset(self, key, value) end
  capture.refuse("setting a KVCache's length")
  if check.value("KVCache", "length", "natural", value) ~= self._length and next(self._states) then
    if value > 0 then check.fail("KVCache: a recurrent layer cannot go to any length but 0; use crop") end
    self._states, self._after_prompt = {}, nil
  end
  self._length = value
end

local MIN_SPARE_POSITIONS, MIN_SPARE_TOKENS = 64, 1024

local MISFIT = "KVCache: it holds %d positions of another model, or of a batch of another size"

-- ---- Capacity

-- The cache grows in large steps, since each growth forces a new capture of the graph.
local function capacity_for(self, needed)
  local spare = math.max(needed / 2, MIN_SPARE_POSITIONS, MIN_SPARE_TOKENS / math.max(self._batch, 1))
  local capacity = needed + math.ceil(spare)
  return needed < self._max_capacity and math.min(capacity, self._max_capacity) or capacity
end

-- For a graph, attention gets the whole store and may read masked positions, so unused ones must hold finite values.
local function new_store(self, like, old, held)
  local batch, heads, _, head_dim = unpack(like:shape())
  local make = self._position and core.zeros or core.empty
  local store = make({ batch, heads, self._capacity, head_dim }, like.dtype, like.device, 0)
  if held > 0 then store:narrow(3, 1, held):copy_(old:narrow(3, 1, held)) end
  return store
end

local function store_for(self, source, new)
  local store, held = self._stores[source], self._length
  local fits = store and #store == #new and store:size(3) >= held
  if held > 0 and not fits then check.fail(MISFIT, held) end
  if fits and store:size(3) == self._capacity then return store end
  capture.refuse("allocating a KVCache")
  self._stores[source] = new_store(self, new, store, held)
  return self._stores[source]
end

-- A capture cannot grow the cache, so with a position each call leaves room for one more position.
local function lengthen(self, count)
  local length = self._length + count
  if self._position and length == self._capacity then
    self._capacity = capacity_for(self, length)
    for source, store in pairs(self._stores) do
      self._stores[source] = new_store(self, store, store, length)
    end
  end
  self._length = length
end

-- ---- The position on the device

local function update_position(self)
  if self._position_value ~= self._length then self._position:fill_(self._length) end
  self._position_value = self._length
end

local function has_room(self) return self._length < self._capacity end

-- A replay advances the position on the device, and the host's `length` is then updated to match.
local function join_capture(self, running)
  if not running:is_first(self) then capture.refuse("a second call with the same KVCache") end
  if not (self._position and has_room(self)) then capture.refuse("allocating a KVCache") end
  running:depend_on_fields(self, "_stores", "_states", "_capacity")
  running:depend_on(function() return has_room(self) end)
  running:on_replay(function()
    update_position(self)
    self._position_value = nil -- In case the replay fails part of the way.
  end, function()
    self._position_value = self._length + 1
    lengthen(self, 1)
  end)
end

-- ---- A decoder's call: `reserve`, then `extend`, `write` or `set_state` for each layer, then `advance`. Only the last
-- changes the length and the states, so a call that fails changes nothing.

---@nodoc
---@param batch integer
---@param count integer The new positions.
---@param device string
function KVCache:reserve(batch, count, device)
  self._new_states = {}
  if capture.current then return join_capture(self, capture.current) end
  if self._length > self._capacity or self._length > 0 and batch ~= self._batch then
    check.fail(MISFIT, self._length)
  end
  if self._length == 0 then
    self._position = (self._expects_graph or core.can_capture(device)) and core.zeros({ 1 }, "int64", device, 0) or nil
    self._stores, self._capacity, self._batch, self._position_value = {}, 0, batch, 0
    self._states, self._after_prompt = {}, nil
  end
  if self._length + count > self._capacity then self._capacity = capacity_for(self, self._length + count) end
end

---Puts `new` after the positions held, and returns the last `count` of them all.
---@nodoc
---@param source moe.Module The projection that made them.
---@param new moe.Tensor [batch, heads, positions, head_dim]
---@param count integer
---@return moe.Tensor
function KVCache:extend(source, new, count)
  local store, total = store_for(self, source, new), self._length + new:size(3)
  store:narrow(3, self._length + 1, new:size(3)):copy_(new)
  return store:narrow(3, total - count + 1, count)
end

---The length as a tensor, for a call of one position whose work must not depend on it. Nil if no graph can follow.
---@nodoc
---@return moe.Tensor? position int64 [1]
function KVCache:position()
  if self._position and not capture.current then update_position(self) end
  return self._position
end

---Puts `new` at `position()`, and returns the whole store.
---@nodoc
---@param source moe.Module
---@param new moe.Tensor [batch, heads, 1, head_dim]
---@return moe.Tensor store [batch, heads, capacity, head_dim]
function KVCache:write(source, new)
  local store = store_for(self, source, new)
  return core.index_copy_(store, 3, self._position, new)
end

---@nodoc
---@param source moe.Module
---@return moe.Tensor? state Nil before the first position.
function KVCache:state(source)
  if self._length > 0 and not self._states[source] then check.fail(MISFIT, self._length) end
  return self._states[source]
end

---@nodoc
---@param source moe.Module
---@param state moe.Tensor
function KVCache:set_state(source, state)
  if self._new_states[source] then check.fail("KVCache: a recurrent layer is called twice, and has only one state") end
  self._new_states[source] = state
end

local function take_states(self, states)
  for source, state in pairs(states) do
    self._states[source] = self._states[source] and self._states[source]:copy_(state) or state:clone()
  end
end

---@nodoc
---@param count integer
function KVCache:advance(count)
  take_states(self, self._new_states)
  if count > 1 and next(self._states) then
    self._after_prompt = { length = self._length + count, states = self._new_states }
  end
  self._new_states = {}
  if capture.current then
    self._position:add_(count)
  else
    lengthen(self, count)
  end
end

---Goes back to so many positions. Recurrent layers can go back only to the end of the last call of several positions,
---or else to 0, so `length` then tells how many it holds.
---@param length integer
function KVCache:crop(length)
  length = math.min(self._length, check.value("crop", "length", "natural", length))
  local saved = self._after_prompt
  if length == self._length or not next(self._states) then
    self.length = length
  elseif saved and saved.length <= length then
    capture.refuse("setting a KVCache's length")
    take_states(self, saved.states)
    self._length = saved.length
  else
    self.length = 0
  end
end

arguments.limit(KVCache)

---An empty cache, for a decoder's option `past_key_values`.
---@return moe.models.KVCache
return function()
  local fields = { _length = 0, _stores = {}, _states = {}, _new_states = {}, _capacity = 0, _max_capacity = math.huge }
  return setmetatable(fields, KVCache)
end
