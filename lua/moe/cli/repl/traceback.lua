-- An error as the REPL shows it: the message and the user's own calls, without those of the library.
local core = require "moe.core"
local home = require "moe.util.home"

local traceback = {}

local MAX_FRAMES, MAX_LEVELS = 8, 200

-- Lua shortens a long path to "..." and its end.
local function is_library_path(path)
  local name, tail = path:match(".*moe(/.+)$"), path:gsub("^%.%.%.", "")
  return name and (home.library .. name):sub(-#tail) == tail and core.path_kind(home.library .. name)
end

---The message of an error, less a position in the library or on the first line typed.
---@param problem any
---@return string
function traceback.message(problem)
  local printable, text = pcall(tostring, type(problem) == "table" and rawget(problem, "message") or problem)
  text = printable and text or "an error that cannot be printed"
  text = text:gsub("attempt to index local 'self' %(a nil value%)$", "%0; call a method with a colon")
  local path, line, rest = text:match("^([^\n]-):(%d+): (.*)$")
  return path and ((path == "stdin" and line == "1") or is_library_path(path)) and rest or text
end

local function frame_text(frame)
  local place = ("%s:%d"):format(frame.short_src, frame.currentline)
  return frame.name and ("  in %s at %s"):format(frame.name, place) or "  at " .. place
end

---For an error handler. It lists the calls from the error outwards.
---@param problem any
---@param chunk function What was run. A typed statement is not listed.
---@param runner function What ran it, since a tail call leaves no frame of the chunk.
---@return string
function traceback.format(problem, chunk, runner)
  local lines = { traceback.message(problem) }
  for level = 2, MAX_LEVELS do
    local frame = debug.getinfo(level, "Slnf")
    if frame.func == runner or (frame.func == chunk and frame.source == "=stdin") then break end
    local text = frame.currentline > 0 and not home.owns(frame.source) and frame_text(frame)
    if text and text ~= lines[#lines] then lines[#lines + 1] = #lines > MAX_FRAMES and "  ..." or text end
    if lines[#lines] == "  ..." then break end
  end
  return table.concat(lines, "\n")
end

return traceback
