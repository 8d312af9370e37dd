-- The locals of running functions, put in view of a session.
--
-- A slot on the stack cannot be joined to as an upvalue can, so it is copied in before each statement, and back if the
-- statement has changed it. Frames are counted from the bottom of the stack, where calls above them change nothing.

---@class moe.Frames
---@field package _slots { frame: integer, index: integer, variable: function, loaded: any }[]
local Frames = {}
Frames.__index = Frames

-- The number of frames up to and including the caller's.
local function height()
  local level = 2
  while debug.getinfo(level + 1, "l") do
    level = level + 1
  end
  return level - 1
end

function Frames:load()
  for _, slot in ipairs(self._slots) do
    slot.loaded = select(2, debug.getlocal(height() - slot.frame + 1, slot.index))
    debug.setupvalue(slot.variable, 1, slot.loaded)
  end
end

function Frames:store()
  for _, slot in ipairs(self._slots) do
    local value = slot.variable()
    if not rawequal(value, slot.loaded) then debug.setlocal(height() - slot.frame + 1, slot.index, value) end
  end
end

local function add_locals(self, session, frame)
  for index = 1, math.huge do
    local name = debug.getlocal(height() - frame + 1, index)
    if not name then break end
    if name:sub(1, 1) ~= "(" then
      table.insert(self._slots, { frame = frame, index = index, variable = session:declare(name) })
    end
  end
end

---@param session moe.Session
---@param level? integer Whose variables to show, as the caller would count for debug.getinfo.
---@return moe.Frames
return function(session, level)
  local self, top = setmetatable({ _slots = {} }, Frames), height()
  local target = level and debug.getinfo(level + 1, "Sf")
  if not target then return self end
  -- The file's top level too, since a function's upvalues are only the variables that it mentions.
  for outer = level + 2, top do
    local frame = debug.getinfo(outer, "S")
    if frame.what == "main" and frame.source == target.source then add_locals(self, session, top - outer + 1) end
  end
  for index = 1, debug.getinfo(target.func, "u").nups do
    debug.upvaluejoin(session:declare((debug.getupvalue(target.func, index))), 1, target.func, index)
  end
  add_locals(self, session, top - level)
  return self
end
