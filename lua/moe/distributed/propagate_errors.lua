-- Turns an error on one rank into an error on all, so that none is left waiting in a collective.
local check = require "moe.util.check"
local core = require "moe.core"

local is_alone = core.job().size == 1

local function pass_on(times_abandoned, ok, ...)
  if ok then return ... end
  if core.times_abandoned() == times_abandoned then core.abandon((tostring((...)):gsub("%z", ""))) end
  error((...), 0)
end

---Calls `fn`. If it raises, each other rank gets an error with its message from the first collective that this rank has
---not joined, so all can catch the error and go on.
---@param fn function
---@param ... any
---@return any ...
return function(fn, ...)
  check.value("propagate_errors", "the first argument", "callable", fn)
  if is_alone then return fn(...) end
  return pass_on(core.times_abandoned(), pcall(fn, ...))
end
