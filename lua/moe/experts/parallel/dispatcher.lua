-- The dispatcher of experts that are sharded over several ranks.
local check = require "moe.util.check"
local exchange = require "moe.experts.parallel.exchange"
local plans = require "moe.routing.plan"
local propagate_errors = require "moe.distributed.propagate_errors"

local function dispatch(sharding, experts, x, plan, work)
  if plan.num_experts ~= sharding.count then
    check.fail("experts: the plan is for %d experts, but there are %d", plan.num_experts, sharding.count)
  end
  local tokens = x:dim() > 1 and x:flatten(1, -2) or x:unsqueeze(1)
  if plan.num_tokens ~= #tokens then
    check.fail("experts: the plan is for %d tokens, but the input has %d", plan.num_tokens, #tokens)
  end
  local y = exchange(sharding, tokens, plan, work):view(x:shape())
  if experts.training then sharding:add_load(plan) end
  return y
end

---@type moe.Dispatcher
return function(experts, x, plan, work)
  check.value("experts", "the input", "tensor", x)
  if not plans.is_plan(plan) then check.fail("experts: expected a plan, got %s", check.describe(plan)) end
  return propagate_errors(dispatch, experts._sharding, experts, x, plan, work)
end
