-- Functions that run before and after a module's forward.
local check = require "moe.util.check"
local limit_arguments = require("moe.util.arguments").limit

---What `register_forward_hook` and `register_forward_pre_hook` return.
---@class moe.Hook
---@field package _module moe.Module
---@field package _fn function
---@field package _early boolean
local Hook = {}
Hook.__index, Hook.__fields_to_copy = Hook, check.merge

local hooks = {}

-- A module's list is replaced and never changed, so a hook may remove itself while the list is being run.
local function relist(module, gone, added)
  local list = {}
  for _, hook in ipairs(module._hooks or {}) do
    list[#list + 1] = hook ~= gone and hook or nil
  end
  list[#list + 1] = added
  module._hooks = list[1] and list
end

---Takes the hook off its module.
function Hook:remove() relist(self._module, self) end

limit_arguments(Hook)

---@param module moe.Module
---@param fn function
---@param early boolean Whether it runs before forward.
---@return moe.Hook
function hooks.add(module, fn, early)
  local hook = setmetatable(
    { _module = module, _fn = check.value("a hook", "the argument", "callable", fn), _early = early },
    Hook
  )
  relist(module, nil, hook)
  return hook
end

-- What a hook returns takes the place of the leading values, so one that returns a new `y` keeps the plan.
local function replace(values, ...)
  for i = 1, (...) == nil and 0 or select("#", ...) do
    values[i], values.n = select(i, ...), math.max(values.n, i)
  end
end

---Runs a module's forward between its hooks.
---@param module moe.Module
---@param ... any
---@return any ...
function hooks.call(module, ...)
  local list, arguments = module._hooks, check.pack(...)
  for _, hook in ipairs(list) do
    if hook._early then replace(arguments, hook._fn(module, arguments)) end
  end
  local results = check.pack(module:forward(unpack(arguments, 1, arguments.n)))
  for _, hook in ipairs(list) do
    if not hook._early then replace(results, hook._fn(module, arguments, unpack(results, 1, results.n))) end
  end
  return unpack(results, 1, results.n)
end

return hooks
