local check = require "moe.util.check"

local function finish(origin, ok, ...)
  if ok then return ... end
  check.fail("%s: %s", origin, (tostring((...)):gsub("^[^\n]-:%d+: ", "")))
end

---Calls a function that works on what a file held, and puts the file's name before any error.
---@param origin string
---@param fn function
---@param ... any
---@return any ...
return function(origin, fn, ...) return finish(origin, pcall(fn, ...)) end
