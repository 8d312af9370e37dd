-- Where the REPL's lines come from: libedit on a terminal, and standard input as it is anywhere else.
local check = require "moe.util.check"
local core = require "moe.core"

---@class moe.Input
---@field interactive boolean
---@field read fun(prompt: string): string|false|nil A line; false after Ctrl-C; nil at the end.
---@field remember fun(statement: string)

local function history_path()
  local chosen, home = os.getenv("MOE_HISTORY"), os.getenv("HOME")
  if chosen then return chosen ~= "" and chosen or nil end
  return home and home .. "/.moe_history"
end

local function plain(interactive)
  local function read(prompt)
    if interactive then io.stdout:write(prompt) end
    io.stdout:flush()
    local line, cause = io.stdin:read("*l")
    if cause and interactive then return false end
    return line and (line:gsub("\r$", ""))
  end
  return { interactive = interactive, read = read, remember = function() end }
end

local function edited(new_editor, complete)
  local editor, path = new_editor(), history_path()
  if path then editor:load_history(path) end
  local function read(prompt)
    io.stdout:flush()
    return editor:read(prompt, complete)
  end
  -- Saved at once, since a session may end in os.exit or a crash.
  local function remember(statement)
    editor:remember(statement)
    if path then editor:save_history(path) end
  end
  return { interactive = true, read = read, remember = remember }
end

---@param complete fun(text: string): string?, string?
---@return moe.Input
return function(complete)
  if not (core.terminal_width(0) and core.terminal_width(1)) then return plain(core.terminal_width(0) ~= nil) end
  local loaded, new_editor = pcall(require, "moe.editline")
  if loaded then return edited(new_editor, complete) end
  check.warn("there is no line editing, since libedit could not be loaded; `moe doctor` says why")
  return plain(true)
end
