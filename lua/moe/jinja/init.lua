-- The part of Jinja that chat templates use, set up as in transformers. A template is parsed to a tree and interpreted;
-- none of it ever becomes Lua code.
local check = require "moe.util.check"
local execute = require "moe.jinja.execute"
local globals = require "moe.jinja.globals"
local import = require "moe.jinja.import"
local limits = require "moe.jinja.limits"
local parse = require "moe.jinja.parse"

local jinja = {}

local MAX_SOURCE_BYTES = 2 ^ 20

---Calls a function that works on a template's values, with new limits.
---@param origin string See `limits.reset`.
---@param fn function
---@param ... any
---@return any ...
function jinja.run(origin, fn, ...)
  limits.reset(origin)
  return fn(...)
end

---@param origin string
---@param source string
---@return moe.jinja.Template
function jinja.parse(origin, source)
  if #source > MAX_SOURCE_BYTES then check.fail("%s is longer than the limit of 1 MiB", origin) end
  return jinja.run(origin .. ", line {line}", function() return parse(import(source)) end)
end

---@param origin string
---@param template moe.jinja.Template
---@param variables table<string, any> A template's values, and not Lua's.
---@return string text
---@return table spans Where the `generation` blocks lie.
function jinja.render(origin, template, variables)
  return jinja.run(origin .. ", line {line}", execute, template.body, check.merge(globals, variables))
end

return jinja
