-- Work that waits for the next step of whichever optimizer holds a parameter. A hook runs once.
local attributes = require "moe.tensor.attributes"

---@class moe.StepHook
---@field parameter moe.Tensor
---@field run fun(scale: moe.Tensor?) `scale` is negative if the step was skipped, and nil if it has failed.
---@field number integer

local step_hooks = {}

local NONE = {}

local hooks_added = 0

---@param parameter moe.Tensor
---@param run fun(scale: moe.Tensor?)
---@return moe.StepHook
function step_hooks.add(parameter, run)
  hooks_added = hooks_added + 1
  local hook, list =
    { parameter = parameter, run = run, number = hooks_added }, attributes.get(parameter).step_hooks or {}
  list[#list + 1] = hook
  attributes.set(parameter, "step_hooks", list)
  return hook
end

---@param hook moe.StepHook
function step_hooks.remove(hook)
  local list = attributes.get(hook.parameter).step_hooks or {}
  for i = #list, 1, -1 do
    if list[i] == hook then table.remove(list, i) end
  end
end

local function is_older(a, b) return a.number < b.number end

---Runs the hooks of these parameters, oldest first: they may hold collectives, so all ranks need one order.
---@param parameters moe.Tensor[]
---@param scale? moe.Tensor
function step_hooks.run(parameters, scale)
  local due = {}
  for _, parameter in ipairs(parameters) do
    for _, hook in ipairs(attributes.get(parameter).step_hooks or NONE) do
      due[#due + 1] = hook
    end
  end
  table.sort(due, is_older)
  for _, hook in ipairs(due) do
    step_hooks.remove(hook)
    hook.run(scale)
  end
end

return step_hooks
