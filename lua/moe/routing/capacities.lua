-- A capacity for each expert, from plans that drop nothing: there a route's slot is its place in its expert's queue.
local check = require "moe.util.check"
local core = require "moe.core"

local capacities = {}

---Raises unless `capacity` is one integer, or one for each expert.
---@param capacity moe.Tensor
---@param num_experts integer
function capacities.check(capacity, num_experts)
  if capacity:is_floating_point() or capacity.dtype == "bool" then
    check.fail("plan: the capacities must be integers, not %s", capacity.dtype)
  end
  if capacity:dim() > 1 or (capacity:dim() == 1 and #capacity ~= num_experts) then
    local shape = check.shape_text(capacity:shape())
    check.fail("plan: capacity must have one element for each of %d experts, not shape %s", num_experts, shape)
  end
end

-- Each route's place at its expert if the routes queue from the highest priority down, and equal ones as they were.
local function places_by_priority(o, experts)
  local priority = o.priority:detach()
  if check.shape_text(priority:shape()) ~= check.shape_text(experts:shape()) then
    priority = o.tokens and priority:index_select(1, o.tokens) or priority:unsqueeze(2):expand(experts:shape())
  end
  if o.by_choice then
    experts, priority = experts:t(), priority:t()
  end
  local routes = experts:numel()
  local _, order = priority:flatten():topk(routes, 1)
  local request = {
    experts = experts:flatten():index_select(1, order):view(routes, 1),
    weights = core.zeros({ routes, 1 }, "float32", experts.device, 0),
    num_tokens = routes,
    num_experts = o.num_experts,
  }
  local queue = core.plan(request) --[[@as moe.Plan]]
  local places = order:scatter(1, order, core.Plan.slots(queue):flatten()):view(experts:shape())
  return o.by_choice and places:t() or places
end

---The experts of a request for a plan, with -1 for the routes that do not fit, and the demand before that.
---@param o table The request, whose `capacity` is a tensor.
---@return moe.Tensor experts
---@return moe.Tensor demand
function capacities.admit(o)
  local request = check.merge(o)
  request.capacity, request.max_routes = nil, nil
  local all = core.plan(request) --[[@as moe.Plan]]
  local experts = core.Plan.experts(all)
  local places = o.priority and experts:numel() > 0 and places_by_priority(o, experts) or core.Plan.slots(all)
  local limits = o.capacity:expand { o.num_experts }:index_select(1, experts:maximum(0):flatten())
  return core.where(places:lt(limits:view(experts:shape())), experts, -1), core.Plan.demand(all)
end

return capacities
