-- Calling a module, and finding the modules whose calls are under way. They are read from Lua's stack when asked for,
-- so a call pays nothing for it and an error leaves nothing behind.
local capture = require "moe.cuda_graph.capture"
local forward_context = require "moe.autograd.forward_context"
local home = require "moe.util.home"
local hooks = require "moe.nn.hooks"

local callers = {}

-- A tail call would take the caller's frame off the stack.
local function keep_frame(...) return ... end

local function call(module, ...)
  if forward_context.current then forward_context.enter(module) end
  if capture.current then capture.current:depend_on_module(module) end
  if module._hooks then return keep_frame(hooks.call(module, ...)) end
  return keep_frame(module:forward(...))
end

---A module's __call.
callers.call = call

---@return moe.Module[] modules Those being called, innermost first.
---@return string line The innermost running line outside the library, as text to tell it from other lines.
function callers.find()
  local modules, line = {}, nil
  for level = 2, math.huge do
    local frame = debug.getinfo(level, (line or modules[1]) and "f" or "fSl")
    if not frame then break end
    if frame.func == call then
      modules[#modules + 1] = select(2, debug.getlocal(level, 1))
    elseif frame.source and frame.what ~= "C" and not home.owns(frame.source) then
      line = frame.short_src .. ":" .. frame.currentline
    end
  end
  return modules, line or ""
end

return callers
