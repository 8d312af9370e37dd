-- Other forms of a plan's routes. Each becomes a field of the plan. Those whose shape depends on the capacity wait for
-- the device.
local core = require "moe.core"

local views = {}

local function route_tokens(plan)
  local experts = plan.experts
  return plan.tokens or core.arange(plan.num_tokens, experts.device):unsqueeze(2):expand(experts:shape())
end

local function buffer_rows(plan) return core.where(plan.kept, plan.experts * plan.capacity + plan.slots, -1) end
local function by_choice(values) return (values:dim() == 2 and values:t() or values):flatten() end

-- A flat tensor of `size` fillers, with each kept route's value at its place. Dropped routes go to one spare element.
local function scattered(plan, size, filler, places, values)
  local target = core.full({ size + 1 }, values.dtype, values.device, filler)
  return target:scatter(1, core.where(plan.kept, places, size):flatten(), values:flatten()):narrow(1, 1, size)
end

local function dense(plan, values)
  local capacity = plan.capacity:item()
  local rows = plan.num_experts * capacity
  local flat = scattered(plan, plan.num_tokens * rows, 0, route_tokens(plan) * rows + buffer_rows(plan), values)
  return flat:view(plan.num_tokens, plan.num_experts, capacity)
end

---@param plan moe.Plan
---@return moe.Tensor
function views.token_rearranged_ec_idx(plan) return by_choice(buffer_rows(plan)) end

---@param plan moe.Plan
---@return moe.Tensor
function views.token_exp_weights(plan) return by_choice(plan.weights) end

---@param plan moe.Plan
---@return moe.Tensor
function views.expert_select_token_idx(plan)
  return scattered(plan, plan.num_experts * plan.capacity:item(), -1, buffer_rows(plan), route_tokens(plan))
end

---@param plan moe.Plan
---@return moe.Tensor
function views.combine_weights(plan) return dense(plan, plan.weights) end

---@param plan moe.Plan
---@return moe.Tensor
function views.dispatch_mask(plan) return dense(plan, plan.kept) end

---@param plan moe.Plan
---@return moe.Tensor
function views.dense_weights(plan)
  local weights, cells = plan.weights:flatten(), route_tokens(plan) * plan.num_experts + plan.experts:maximum(0)
  local zeros = core.zeros({ plan.num_tokens * plan.num_experts }, "float32", weights.device, 0)
  return zeros:index_add(1, cells:flatten(), weights):view(plan.num_tokens, plan.num_experts)
end

-- A value of each kept route, in the order of the rows. Routes past `max_routes` are an error that is yet to be raised.
local function by_row(plan, values)
  local counts, experts, rows = plan.counts, plan.experts, plan.num_rows
  local starts = (counts:cumsum(1) - counts):index_select(1, experts:maximum(0):flatten()):view(experts:shape())
  return scattered(plan, rows, 0, (starts + plan.slots):minimum(rows), values:long())
end

---@param plan moe.Plan
---@return moe.Tensor
function views.row_tokens(plan) return by_row(plan, route_tokens(plan)) end

---@param plan moe.Plan
---@return moe.Tensor
function views.row_experts(plan) return by_row(plan, plan.experts) end

return views
