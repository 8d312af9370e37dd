-- What the library tells moe.graph while a function is captured. A replay runs no Lua but what is registered here, so
-- whatever keeps state on the host must say how to advance it, and which of it the captured work depends on.
local check = require "moe.util.check"

---@class moe.Capture
---@field seen table<any, true> For those that register only once.
---@field conditions (fun(): any)[] A replay fits only while each gives what it gave when the capture ended.
---@field endings fun(succeeded: boolean)[] Run when the capture ends, last first. One may raise, to refuse the graph.
---@field before fun()[] Run in order before each replay.
---@field after fun()[]
---@field numbers moe.Tensor Where `feed` puts its numbers.
---@field fed integer
---@field fields? moe.FieldSnapshot The modules as they were before the call, unless its owner watches them itself.
local Capture = {}
Capture.__index = Capture

local capture = { MAX_NUMBERS = 4096 }

---@type moe.Capture?
capture.current = nil

---@param numbers moe.Tensor float32 [MAX_NUMBERS], made before the capture so that nothing in it shares the memory.
---@return moe.Capture
function capture.new(numbers)
  local lists = { seen = {}, conditions = {}, endings = {}, before = {}, after = {} }
  return setmetatable(check.merge(lists, { numbers = numbers, fed = 0 }), Capture)
end

---Raises if a capture is running.
---@param what string Begins the message.
function capture.refuse(what)
  if capture.current then check.fail("%s cannot be captured in a graph; move it out of the graph's function", what) end
end

---True only the first time that it is asked of a key.
---@param key any
---@return boolean
function Capture:is_first(key)
  local first = not self.seen[key]
  self.seen[key] = true
  return first
end

---@param condition fun(): any
function Capture:depend_on(condition) table.insert(self.conditions, condition) end

---Depends on some fields of an object, unless it has done so before.
---@param object any
---@param ... string|integer
function Capture:depend_on_fields(object, ...)
  for _, name in ipairs { ... } do
    if self:is_first(("%p %s"):format(object, name)) then self:depend_on(function() return object[name] end) end
  end
end

---Depends on all the fields of a module that is about to be called.
---@param module moe.Module
function Capture:depend_on_module(module)
  if self.fields then return self.fields:add(module) end
  self:depend_on_fields(module, "training", "_hooks")
end

---@param ending fun(succeeded: boolean)
function Capture:on_end(ending) table.insert(self.endings, 1, ending) end

---@param before fun()
---@param after? fun()
function Capture:on_replay(before, after)
  table.insert(self.before, before)
  if after then table.insert(self.after, after) end
end

---A scalar on the device that is given `value()` before each replay, in its turn among the actions of `on_replay`.
---@param value fun(): number
---@return moe.Tensor
function Capture:feed(value)
  if self.fed == capture.MAX_NUMBERS then check.fail("graph: there are over %d learning rates", self.fed) end
  self.fed = self.fed + 1
  local scalar, held = self.numbers[self.fed], nil
  self:on_replay(function()
    local wanted = value()
    if wanted ~= held then scalar:fill_(wanted) end
    held = wanted
  end)
  return scalar
end

return capture
