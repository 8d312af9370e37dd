-- Runs chunks one after another as if they were one file: a top-level `local` of one is in view in the next.
--
-- A variable is kept as a closure whose only upvalue it is. A new chunk is compiled inside a function that declares the
-- variables it mentions, and its upvalues are then joined to theirs, so earlier closures see the same variable.
local check = require "moe.util.check"
local traceback = require "moe.cli.repl.traceback"

---@class moe.Session
---@field package _variables table<string, fun(): any>
local Session = {}
Session.__index = Session

local NAME, MAX_LEVELS = "[%a_][%w_]*", 1000

---Declares a new variable, as `local` does.
---@param name string
---@param value any
---@return fun(): any variable
function Session:declare(name, value)
  self._variables[name] = function() return value end
  return self._variables[name]
end

---The value of a variable, or else of a global.
---@param name string
---@return any
function Session:get(name)
  if self._variables[name] then return self._variables[name]() end
  return _G[name]
end

---@return string[]
function Session:names() return check.sorted_keys(self._variables) end

-- Code for a table with a closure for each name that follows a `local`. Some may be out of scope, or in a comment.
local function closures_of(code)
  local fields, plain = {}, code:gsub("%f[%w_]local%s+function%s", "local ")
  for first in plain:gmatch("%f[%w_]local%f[%s]()") do
    local at = tonumber(first)
    while at do
      local name, after = plain:match("^%s*(" .. NAME .. ")%s*()", at)
      if name and loadstring("local " .. name) then
        fields[("%s = function() return %s end"):format(name, name)] = true
      end
      at = name and plain:match("^,()", after)
    end
  end
  return "{ " .. table.concat(check.sorted_keys(fields), ", ") .. " }"
end

local function compile(self, code, chunk_name)
  local mentioned = { _keep_locals = true }
  for name in code:gmatch(NAME) do
    mentioned[name] = self._variables[name] and true
  end
  local function keep(closures)
    for name, closure in pairs(closures) do
      if debug.getupvalue(closure, 1) then self._variables[name] = closure end
    end
  end
  self:declare("_keep_locals", keep)
  local head = ("local %s; return function(...) %s\n"):format(table.concat(check.sorted_keys(mentioned), ", "), code)
  -- Nothing may follow a `return`.
  local outer = loadstring(("%sdo _keep_locals %s end end"):format(head, closures_of(code)), chunk_name)
    or assert(loadstring(head .. "end", chunk_name))
  local chunk = outer()
  for index = 1, debug.getinfo(chunk, "u").nups do
    debug.upvaluejoin(chunk, index, self._variables[debug.getupvalue(chunk, index)], 1)
  end
  self._variables._keep_locals = nil
  return chunk
end

local function locals_at(level)
  local locals = {}
  for index = 1, math.huge do
    local name, value = debug.getlocal(level + 1, index)
    if not name then return locals end
    if name:match("^" .. NAME .. "$") then locals[name] = { value } end
  end
end

-- A chunk that fails never reaches its end, so its locals are copied from the stack, outermost first. One that may
-- belong to a loop or a function hides nothing that was there before.
local function rescue(self, chunk, code)
  local source, frames, redeclared = debug.getinfo(chunk, "S").source, {}, {}
  for level = 1, MAX_LEVELS do
    local frame = debug.getinfo(level, "Sf")
    if frame.func == Session.run then break end
    local in_script = frame.source == source and source:sub(1, 1) == "@"
    if frame.func == chunk or in_script then table.insert(frames, 1, locals_at(level)) end
  end
  for name in (code:match("^%s*local%s([%w_,%s]+)=") or ""):gmatch(NAME) do
    redeclared[name] = true
  end
  for _, locals in ipairs(frames) do
    for name, value in pairs(locals) do
      if redeclared[name] or not (self._variables[name] or rawget(_G, name) ~= nil) then
        self:declare(name, value[1])
      end
      redeclared[name] = nil
    end
  end
end

---Runs code that is known to compile.
---@param code string
---@param chunk_name string
---@param ... any Its arguments.
---@return { n: integer, [integer]: any }? results
---@return string? failure
function Session:run(code, chunk_name, ...)
  local compiled, chunk = pcall(compile, self, code, chunk_name)
  if not compiled then return nil, traceback.message(chunk) end
  local function on_error(problem)
    rescue(self, chunk, code)
    return traceback.format(problem, chunk, Session.run)
  end
  local results = check.pack(xpcall(chunk, on_error, ...))
  if not results[1] then return nil, tostring(results[2]) end
  return check.pack(unpack(results, 2, results.n))
end

---@return moe.Session
return function() return setmetatable({ _variables = {} }, Session) end
