-- Recording where tokens went, and sending them there again.
local check = require "moe.util.check"
local core = require "moe.core"
local forward_context = require "moe.autograd.forward_context"
local plans = require "moe.routing.plan"

---One layer call's routes, as plain tensors that moe.save takes.
---@class moe.RecordedRoutes
---@field chosen moe.Tensor Before dropping.
---@field experts moe.Tensor
---@field demand moe.Tensor
---@field weights moe.Tensor
---@field tokens? moe.Tensor
---@field num_tokens integer
---@field num_experts integer

local replay = {}

local function recording_of(made, ...)
  local recording = {}
  for i, plan in ipairs(made) do
    recording[i] =
      { chosen = plan.chosen, experts = plan.experts, weights = plan.weights:detach(), tokens = plan.tokens }
    recording[i].num_tokens, recording[i].num_experts = plan.num_tokens, plan.num_experts
    recording[i].demand = plan.demand
  end
  return recording, ...
end

---Calls `fn`, and returns the routes of each MoE call and `route.apply` inside it, and then its own results.
---@param fn function|moe.Module
---@param ... any
---@return moe.RecordedRoutes[]
---@return any ...
function replay.record(fn, ...)
  local context = forward_context.nested()
  return recording_of(
    context.plans,
    forward_context.run(context, check.value("record", "the first argument", "callable", fn), ...)
  )
end

---Calls `fn` with each MoE call taking the recorded routes. A policy that picks with `route.choose` works out their
---weights afresh, so its gate still learns; with any other, the recorded weights are used as constants.
---@param recording moe.RecordedRoutes[]
---@param fn function|moe.Module
---@param ... any
---@return any ...
function replay.replay(recording, fn, ...)
  check.value("replay", "the recording", "table", recording)
  local context, used = forward_context.nested(), 0
  function context.next_routes()
    used = used + 1
    if not recording[used] then check.fail("replay: the recording has only %d layer calls", #recording) end
    return recording[used]
  end
  local results =
    check.pack(forward_context.run(context, check.value("replay", "the second argument", "callable", fn), ...))
  if used < #recording and not context.recomputing then
    check.fail("replay: the recording has %d layer calls, but only %d were made", #recording, used)
  end
  return unpack(results, 1, results.n)
end

---The routes that the layer call of `ctx` must take, if any.
---@param ctx moe.Context
---@return moe.RecordedRoutes?
function replay.next_routes(ctx)
  local recorded = forward_context.cache_for_recompute(
    function()
      return forward_context.current and forward_context.current.next_routes and forward_context.current.next_routes()
    end
  )
  if not recorded then return nil end
  if recorded.num_tokens ~= ctx.tokens or recorded.num_experts ~= ctx.num_experts then
    local text = "replay: the recording is of %s tokens and %s experts, but there are %d and %d"
    check.fail(text, recorded.num_tokens, recorded.num_experts, ctx.tokens, ctx.num_experts)
  end
  return recorded
end

---Puts the recorded routes in the place of a plan that did not follow them, and keeps its losses.
---@param plan moe.Plan
---@param ctx moe.Context
---@return moe.Plan
function replay.enforce(plan, ctx)
  local recorded, metadata = ctx._recorded, plans.metadata(plan)
  if not recorded then return plan end
  metadata.demand = recorded.demand
  if metadata.replayed then
    metadata.replayed = nil -- What the layer drops from here on is not in the recording.
    return plan
  end
  local new_metadata =
    { device = metadata.device, chosen = recorded.chosen, aux_loss = metadata.aux_loss, z_loss = metadata.z_loss }
  new_metadata.demand, new_metadata.origin = recorded.demand, metadata.origin
  return plans.annotate(core.plan(recorded), new_metadata)
end

return replay
