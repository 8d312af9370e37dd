-- Makes a layer's plan known: to `collect` and `record`, and to whatever watches the layer, such as a report.
local forward_context = require "moe.autograd.forward_context"
local plans = require "moe.routing.plan"

---One place where tokens are routed: an MoE layer, or a use of `route.apply` within a module.
---@class moe.Router
---@field layer? moe.Module
---@field name? string Tells it from the layer's other routers.
---@field step? moe.PolicyStep
---@field trained? moe.Module The layer, or if that has no parameters the nearest caller that has.

---@alias moe.PlanHook fun(router: moe.Router, plan: moe.Plan, mask: moe.Tensor?)

local publish = {}

---@param plan moe.Plan
---@param router moe.Router
---@param ctx moe.Context
---@return moe.Plan
function publish.plan(plan, router, ctx)
  local metadata = plans.metadata(plan)
  metadata.router, metadata.called = router, forward_context.current and forward_context.current.called
  metadata.origin, metadata.metrics = metadata.origin or {}, ctx._metrics
  forward_context.record(plan)
  local hooks = ctx.training and not ctx.recomputing and router.layer and router.layer._plan_hooks
  for _, hook in ipairs(hooks or {}) do
    hook(router, plan, ctx.mask)
  end
  return plan
end

-- The clone of a layer is not watched.
local Hooks = { __fields_to_copy = function() return {} end }

-- The list is replaced and never changed, so that a graph that was captured with the old one no longer fits.
local function relist(module, gone, added)
  local list = setmetatable({}, Hooks)
  for _, hook in ipairs(module._plan_hooks or {}) do
    list[#list + 1] = hook ~= gone and hook or nil
  end
  list[#list + 1] = added
  module._plan_hooks = list[1] and list
end

---Has `hook` called with each plan that the module itself makes in training, and not again under recompute.
---@param module moe.Module
---@param hook moe.PlanHook
---@return fun() remove
function publish.add_hook(module, hook)
  relist(module, nil, hook)
  return function() relist(module, hook) end
end

return publish
