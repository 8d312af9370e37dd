local check = require "moe.util.check"
local forward_context = require "moe.autograd.forward_context"
local plans = require "moe.routing.plan"

---@class moe.Plans
---@field [integer] moe.Plan
---@field loss moe.Tensor The sum of their losses.

local function with_total(list, ...)
  list.loss = plans.total_loss(list, "collected")
  return list, ...
end

---Calls a function or a module, and returns the plan of each MoE call and `route.apply` inside it, followed by its own
---results.
---@param fn function|moe.Module
---@param ... any
---@return moe.Plans
---@return any ...
return function(fn, ...)
  local context = forward_context.nested()
  return with_total(
    context.plans,
    forward_context.run(context, check.value("collect", "the first argument", "callable", fn), ...)
  )
end
