-- The REPL. docs/repl.md describes it.
local Frames = require "moe.cli.repl.frames"
local Input = require "moe.cli.repl.input"
local Session = require "moe.cli.repl.session"
local check = require "moe.util.check"
local complete = require "moe.cli.repl.complete"
local core = require "moe.core"
local display = require "moe.cli.repl.display"
local files = require "moe.formats.files"
local topics = require "moe.cli.help.topics"
local traceback = require "moe.cli.repl.traceback"

local repl = {}

local function complain(text)
  io.stdout:flush()
  io.stderr:write(text:match("^interrupted") and "" or "error: ", text, "\n")
end

local function is_unfinished(problem) return problem:sub(-7) == "'<eof>'" end

-- `?x` is about the value of x, or else about the name.
local function help_code(topic)
  local getter = ("function() return %s end"):format((topic:gsub(":", ".")))
  return ("require('moe.cli.help').ask(%q, %s)"):format(topic, loadstring("return " .. getter) and getter or "error")
end

-- The code that some typed text stands for; or nil, the syntax error, and whether more lines may complete it.
local function code_of(text)
  local topic = text:match("^%s*%?%s*(.-)%s*$")
  if topic then return help_code(topic) end
  text = text:gsub("^=", "return ")
  local expression, as_expression = loadstring("return " .. text, "=stdin")
  if expression then return text:find(";%s*$") and "local _ = " .. text or "return " .. text end
  local statement, as_statement = loadstring(text, "=stdin")
  if statement then return text end
  return nil,
    as_statement,
    is_unfinished(as_statement --[[@as string]]) or is_unfinished(as_expression --[[@as string]])
end

-- Reads lines until they make a statement. Returns its code, false if there is none to run, or nil at the end.
local function read_statement(input)
  local lines, problem = {}, nil
  while true do
    local line = input.read(lines[1] and ">> " or "> ")
    if not line and input.interactive then io.stdout:write("\n") end
    if line == false then return false end
    if not line then return lines[1] and false, problem end
    lines[#lines + 1] = line
    local text = table.concat(lines, "\n")
    local code, syntax_error, unfinished = code_of(text)
    problem = syntax_error
    if not unfinished then
      if text:find("%S") then input.remember(text) end
      return code or false, problem
    end
  end
end

-- A value's __tostring may fail or run long, so showing it is part of the statement.
local function evaluate(session, code)
  local results, failure = session:run(code, "=stdin")
  if not results or results.n == 0 then return failure end
  if results[1] ~= nil then session:declare("_", results[1]) end
  local shown, text = pcall(display, results)
  if not shown then return text end
  io.stdout:write(text, "\n")
end

-- Returns false if the input is piped and a statement has failed.
local function loop(session, frames)
  local input, all_well = Input(function(text) return complete(session, text) end), true
  local function step()
    frames:load()
    local code, failure = read_statement(input)
    core.catch_interrupts(input.interactive)
    if code then failure = evaluate(session, code) end
    frames:store()
    if failure then complain(traceback.message(failure)) end
    all_well = all_well and not failure
    return code ~= nil
  end
  repeat
    core.catch_interrupts(input.interactive)
    local ok, more = pcall(step)
    if not ok and more ~= "interrupted" then error(more, 0) end
  until not more
  return all_well or input.interactive
end

local depth = 0

-- A compiled loop would never see Ctrl-C. No Lua loop runs once for each token, so the interpreter is fast enough.
local function interruptibly(fn, ...)
  local compiling = jit.status()
  jit.off()
  jit.flush()
  depth = depth + 1
  core.catch_interrupts(core.terminal_width(0) ~= nil)
  return check.finally(function()
    depth = depth - 1
    if depth == 0 then core.catch_interrupts(false) end
    if compiling then jit.on() end
  end, pcall(fn, ...))
end

local function new_session(moe)
  local session = Session()
  topics.set_library(moe)
  session:declare("moe", moe)
  session:declare("help", moe.help)
  return session
end

---What `moe.repl.start` does.
---@param moe table The library.
---@param level integer Whose locals to show, as the caller would count for debug.getinfo.
function repl.start(moe, level)
  local session, caller = new_session(moe), debug.getinfo(level + 1, "Sl")
  local frames = Frames(session, level + 1)
  if caller and core.terminal_width(0) then
    print(("stopped at %s:%d; Ctrl-D goes on"):format(caller.short_src, caller.currentline))
  end
  interruptibly(loop, session, frames)
end

-- The script's os.exit ends only the script.
local function run_script(session, path, arguments)
  local code = files.read(path):gsub("^\239\187\191", ""):gsub("^#[^\n]*", "")
  local compiled, failure = loadstring(code, "@" .. path)
  rawset(_G, "arg", check.merge(arguments, { [0] = path, [-1] = "luajit" }))
  if compiled then
    local exit, status = os.exit, nil
    rawset(os, "exit", function(given)
      status = given == nil or given
      error(("the script called os.exit(%s)"):format(tostring(given)), 0)
    end)
    failure = select(2, session:run(code, "@" .. path, unpack(arguments)))
    rawset(os, "exit", exit)
    if status == 0 or status == true then return true end
  end
  if failure then complain(failure) end
  return not failure
end

---What the commands `moe` and `moe -i` do. Returns false if the input was piped and something failed.
---@param moe table The library.
---@param script? string Runs first, and leaves its locals in view.
---@param arguments? string[]
---@return boolean
function repl.main(moe, script, arguments)
  return interruptibly(function()
    local session, interactive = new_session(moe), core.terminal_width(0) ~= nil
    if interactive and not script then
      print(("luamoe %s. Tab completes, ?NAME explains, and Ctrl-D leaves."):format(moe.version))
    end
    local ran = not script or run_script(session, script, arguments or {})
    return loop(session, Frames(session)) and (ran or interactive)
  end)
end

return repl
