-- The experts' steps one by one, for layers of your own: dispatch, a matmul for each expert, and combine.
local attributes = require "moe.tensor.attributes"
local check = require "moe.util.check"
local core = require "moe.core"
local plans = require "moe.routing.plan"

local rows = {}

local function checked(owner, plan)
  if not plans.is_plan(plan) then check.fail("%s: expected a plan, got %s", owner, check.describe(plan)) end
  return plans.with_current_weights(plan)
end

local function marked(tensor, plan)
  attributes.set(tensor, "routes", plans.metadata(plan).routes)
  return tensor
end

-- Two plans may well have as many rows. Rows that come straight from one of these functions still show the mistake.
local function check_order(owner, tensor, plan)
  local routes = attributes.get(check.value(owner, "the rows", "tensor", tensor)).routes
  if routes and routes ~= plans.metadata(plan).routes then
    check.fail("%s: the rows were dispatched by another plan, and are in its order", owner)
  end
end

---Each kept route's token, in expert order. On a GPU, zeros follow up to `plan.num_rows`.
---@param x moe.Tensor [..., width]
---@param plan moe.Plan
---@return moe.Tensor rows [plan.num_rows, width]
function rows.dispatch(x, plan)
  plan = checked("dispatch", plan)
  local exchange = plans.exchange_of(plan)
  return marked(exchange and exchange:dispatch(x) or core.dispatch(x, plan), plan)
end

---Each token's sum of its rows, times their routing weights. A token with no route gets zeros.
---@param outputs moe.Tensor [plan.num_rows, width]
---@param plan moe.Plan
---@return moe.Tensor y [tokens, width]
function rows.combine(outputs, plan)
  plan = checked("combine", plan)
  check_order("combine", outputs, plan)
  local exchange = plans.exchange_of(plan)
  return exchange and exchange:combine(outputs, plan.weights) or core.combine(outputs, plan)
end

local function linear(inputs, weight, plan, bias)
  local exchange, sharding = plans.exchange_of(plan), attributes.get(weight).row_order --[[@as moe.Sharding?]]
  if exchange then
    return core.grouped_linear(
      inputs,
      exchange:held_part(weight),
      exchange.held_plan,
      bias and exchange:held_part(bias)
    )
  end
  if sharding then return sharding:linear_on_owners(inputs, weight, plan, bias) end
  return core.grouped_linear(inputs, weight, plan, bias)
end

---Multiplies each row by its expert's matrix: row Wᵀ + b.
---@param inputs moe.Tensor [plan.num_rows, inputs], in the order that `route.dispatch` gives.
---@param weight moe.Tensor [experts, outputs, inputs]
---@param plan moe.Plan
---@param bias? moe.Tensor [experts, outputs]
---@return moe.Tensor rows [plan.num_rows, outputs]
function rows.grouped_linear(inputs, weight, plan, bias)
  local placement = check.value("grouped_linear", "the weight", "tensor", weight):placement()
  plan = checked("grouped_linear", plan)
  if weight:dim() == 3 then plan = plans.fitted(plan, placement and placement.whole[1] or #weight) end
  check_order("grouped_linear", inputs, plan)
  return marked(linear(inputs, weight, plan, bias), plan)
end

return rows
