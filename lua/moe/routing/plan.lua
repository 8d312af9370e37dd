-- The Plan userdata's fields. The runtime holds the routes; the losses and the name live beside it, in Lua.
local arguments = require "moe.util.arguments"
local check = require "moe.util.check"
local core = require "moe.core"
local stats = require "moe.routing.stats"
local views = require "moe.routing.views"

---Where each token goes. Tensors are [tokens, k], or [routes] for a flat list, unless said otherwise.
---@class moe.Plan
---@field experts moe.Tensor The expert, or -1 where a route was dropped.
---@field chosen moe.Tensor The expert before dropping.
---@field slots moe.Tensor The place in the expert's queue, or -1.
---@field weights moe.Tensor 0 where a route was dropped.
---@field kept moe.Tensor bool
---@field tokens? moe.Tensor Each route's token, for a flat list.
---@field counts moe.Tensor [experts]: the routes kept.
---@field demand moe.Tensor [experts]: the routes before dropping.
---@field capacity moe.Tensor For a dropless plan, the largest demand; under a tensor of capacities, the largest count.
---@field aux_loss moe.Tensor
---@field z_loss moe.Tensor
---@field loss moe.Tensor Their sum.
---@field num_tokens integer
---@field num_experts integer
---@field num_rows integer The rows that `route.dispatch` gives: the kept routes, or on a GPU a bound on them.
---@field name? string The layer that made it.
---@field metrics table<string, moe.Tensor> What the policy has logged.
---@field dense_weights moe.Tensor [tokens, experts]: the weight of each kept route, and 0 elsewhere.
---@field row_tokens moe.Tensor [num_rows]: the token of each row that `route.dispatch` gives, or 0 past the last route.
---@field row_experts moe.Tensor [num_rows]: its expert, likewise.
---@field token_rearranged_ec_idx moe.Tensor [k * tokens], by choice: expert * capacity + slot, or -1.
---@field token_exp_weights moe.Tensor [k * tokens], by choice.
---@field expert_select_token_idx moe.Tensor [experts * capacity]: the token in each slot, or -1.
---@field combine_weights moe.Tensor [tokens, experts, capacity]
---@field dispatch_mask moe.Tensor bool [tokens, experts, capacity]
local Plan = {}

---@class moe.PlanMetadata
---@field device string
---@field chosen moe.Tensor
---@field weights? moe.Tensor The same weights with a history, which recompute has given them.
---@field demand? moe.Tensor Where routes were dropped before the runtime saw them.
---@field has_capacities? boolean
---@field by_choice? boolean
---@field max_routes? integer
---@field padded_to? moe.Tensor
---@field replayed? boolean Its routes are recorded ones, from which no more may be dropped.
---@field aux_loss? moe.Tensor
---@field z_loss? moe.Tensor
---@field open_ended? boolean Its number of experts was only inferred from its ids.
---@field routes? { exchange: moe.RowExchange?, counts: integer[]? } Shared by the plans that differ only in their
---weights. It has the counts if the host knows them.
---@field sharding? moe.Sharding Set where `route.dispatch` must send the rows to the ranks that hold their experts.
---@field router? moe.Router
---@field origin? table Shared by a layer's plan and all that are made from it, whose losses count once.
---@field metrics? table<string, moe.Tensor>
---@field add_to_total? fun(name: string, tensor: moe.Tensor)
---@field called? moe.Module[]

local plans = {}

---@type fun(plan: moe.Plan): moe.PlanMetadata
plans.metadata = debug.getfenv

---@param value any
---@return boolean
function plans.is_plan(value) return getmetatable(value) == "moe.Plan" end

---@param userdata userdata
---@param metadata moe.PlanMetadata
---@return moe.Plan
function plans.annotate(userdata, metadata)
  metadata.routes = metadata.routes or {}
  return debug.setfenv(userdata, metadata) --[[@as moe.Plan]]
end

local function derived(userdata, from)
  local metadata = {}
  for key, value in pairs(plans.metadata(from)) do
    metadata[key] = value
  end
  metadata.weights = nil
  return plans.annotate(userdata, metadata)
end

---The plan as the runtime must see it: with the weights that recompute has given a history, if it has.
---@param plan moe.Plan
---@return moe.Plan
function plans.with_current_weights(plan)
  local weights = plans.is_plan(plan) and plans.metadata(plan).weights
  return weights and plan:with_weights(weights) or plan
end

---A plan without the routes, or the tokens, where `mask` is true. The room that they leave goes to no other route.
---@param mask moe.Tensor
---@return moe.Plan
function Plan:drop(mask)
  if plans.metadata(self).replayed then return self end
  local dropped = derived(core.drop(plans.with_current_weights(self), mask), self)
  plans.metadata(dropped).routes = {}
  return dropped
end

---It waits for the device.
---@return moe.RoutingStats
function Plan:stats() return stats.of { self } end

---The same routes with other weights.
---@param weights moe.Tensor
---@return moe.Plan
function Plan:with_weights(weights) return derived(core.with_weights(self, weights), self) end

---The same plan, which reports a capacity of at least `least`. It is for a plan that drops nothing.
---@param least moe.Tensor
---@return moe.Plan
function Plan:padded_to(least)
  if core.capacity_limit(self) or plans.metadata(self).has_capacities then
    check.fail("padded_to: the plan has a capacity of its own")
  end
  local padded = self:with_weights(self.weights)
  plans.metadata(padded).padded_to =
    check.value("padded_to", "the capacity", "tensor", least):long():reshape({}):clone()
  return padded
end

---The routes to `count` of the experts, which are numbered from 0 again: for a gate that is wider than the experts.
---@param count integer
---@param first? integer The id of the first of them; 0 by default.
---@return moe.Plan
function Plan:for_experts(count, first)
  first = check.value("for_experts", "the first id", "natural", first or 0)
  local plan, last = self, first + check.value("for_experts", "the count", "count", count)
  if last > plan.num_experts then plan = plans.fitted(plan, last) end
  local metadata = plans.metadata(plan)
  if last > plan.num_experts then
    check.fail("for_experts: the plan has %d experts, and so no expert %d", plan.num_experts, last - 1)
  end
  if metadata.sharding then check.fail("for_experts: within an MoE layer, the experts get only their own routes") end
  local function renumbered(ids) return core.where(ids:ge(first):logical_and(ids:lt(last)), ids - first, -1) end
  local part = derived(
    core.plan {
      experts = renumbered(plan.experts),
      weights = plan.weights,
      tokens = plan.tokens,
      capacity = core.capacity_limit(plan),
      by_choice = metadata.by_choice,
      max_routes = metadata.max_routes,
      num_tokens = plan.num_tokens,
      num_experts = count,
    },
    plan
  )
  metadata = plans.metadata(part)
  metadata.chosen, metadata.demand = renumbered(plan.chosen), plan.demand:narrow(1, first + 1, count)
  metadata.routes, metadata.open_ended = {}, nil
  return part
end

---`ctx:accumulate` after the policy has returned, for what only the layer knows, such as the experts' outputs.
---@param name string
---@param tensor moe.Tensor
function Plan:accumulate(name, tensor)
  local add = plans.metadata(self).add_to_total
  if not add then return check.fail("accumulate: the plan belongs to no layer") end
  add(name, tensor)
end

arguments.limit(Plan)

---The sum of each token's values, which has one for each route.
---@param plan moe.Plan
---@param values moe.Tensor
---@return moe.Tensor sums [tokens, 1]
function plans.token_sums(plan, values)
  local tokens = plan.tokens
  if not tokens then return values:sum(-1, true) end
  return core.zeros({ plan.num_tokens }, "float32", values.device, 0):index_add(1, tokens, values):unsqueeze(2)
end

---Makes every route a token of its own, so that experts sum none of them.
---@param x moe.Tensor [tokens, d_model]
---@param plan moe.Plan
---@return moe.Tensor rows [routes, d_model]: each route's token.
---@return moe.Plan plan Of one route for each row.
function plans.route_by_route(x, plan)
  if not plan.tokens and plan.experts:size(2) == 1 then return x, plan end
  local rows = plan.tokens and x:index_select(1, plan.tokens) or x:repeat_interleave(plan.experts:size(2), 1)
  local experts, weights = plan.experts:reshape(#rows, 1), plan.weights:reshape(#rows, 1)
  local alone = core.plan { experts = experts, weights = weights, num_tokens = #rows, num_experts = plan.num_experts }
  return rows, plans.annotate(alone, { device = x.device, chosen = experts })
end

---The plan for `count` experts, if it was made without knowing how many there are.
---@param plan moe.Plan
---@param count integer
---@return moe.Plan
function plans.fitted(plan, count)
  plan = plans.with_current_weights(plan)
  local widens = plans.is_plan(plan) and plans.metadata(plan).open_ended and plan.num_experts ~= count
  if not widens then return plan end
  local wide, demand = derived(core.widen(plan, count), plan), plans.metadata(plan).demand
  plans.metadata(wide).demand = demand
    and core.cat { demand, core.zeros({ count - #demand }, "int64", demand.device, 0) }
  return wide
end

---The routes alone, holding on to no history.
---@param plan moe.Plan
---@return moe.Plan
function plans.detached(plan)
  local metadata = plans.metadata(plan)
  return plans.annotate(core.with_weights(plan, plan.weights:detach()), {
    device = metadata.device,
    chosen = metadata.chosen,
    routes = metadata.routes,
    sharding = metadata.sharding,
    add_to_total = metadata.add_to_total,
  })
end

---The same plan for experts that are sharded: its rows go to the ranks that hold their experts.
---@param plan moe.Plan
---@param sharding moe.Sharding
---@return moe.Plan
function plans.sharded(plan, sharding)
  local copy = plan:with_weights(plan.weights)
  plans.metadata(copy).sharding, plans.metadata(copy).routes = sharding, {}
  return copy
end

---How a sharded plan's rows move between the ranks, or nil for any other plan. The first call is a collective.
---@param plan moe.Plan
---@return moe.RowExchange?
function plans.exchange_of(plan)
  local metadata = plans.metadata(plan)
  if not metadata.sharding then return nil end
  metadata.routes.exchange = metadata.routes.exchange or metadata.sharding:row_exchange(plan)
  return metadata.routes.exchange
end

-- A layer of the user's own may hand its loss out itself, by a program that does not expect `collect` to have it too.
local function watched(metadata, loss, way)
  local router, origin = metadata.router, metadata.origin
  if not (router and (router.step or not router.layer) and loss.requires_grad and core.grad_enabled()) then
    return loss
  end
  local alias = loss:view(loss:shape())
  alias:register_hook(function()
    origin[way] = true
    if origin.collected and origin.alone then
      check.warn(
        "the loss of a plan from route.apply is trained twice: through collect or a model's loss, and by itself"
      )
    end
  end)
  return alias
end

---The sum of the plans' losses. A plan that several layers have used counts once.
---@param list moe.Plan[]
---@param way "collected"|"alone"
---@return moe.Tensor
function plans.total_loss(list, way)
  local counted, total = {}, nil
  for _, plan in ipairs(list) do
    local origin = plans.metadata(plan).origin or plan
    for _, name in ipairs(counted[origin] and {} or { "aux_loss", "z_loss" }) do
      local loss = plans.metadata(plan)[name]
      loss = loss and watched(plans.metadata(plan), loss, way)
      if loss then total = total and total + loss or loss end
    end
    counted[origin] = true
  end
  return total or core.zeros({}, "float32", list[1] and plans.metadata(list[1]).device, 0)
end

local function loss_getter(name)
  return function(plan)
    local metadata = plans.metadata(plan)
    return metadata[name] and watched(metadata, metadata[name], "alone")
      or core.zeros({}, "float32", metadata.device, 0)
  end
end

local getters = check.merge(core.Plan, views, { aux_loss = loss_getter("aux_loss"), z_loss = loss_getter("z_loss") })

function getters.capacity(plan)
  if plans.metadata(plan).has_capacities then return plan.counts:max() end
  local capacity, padded_to = core.Plan.capacity(plan), plans.metadata(plan).padded_to
  return padded_to and capacity:maximum(padded_to) or capacity
end

function getters.weights(plan) return plans.metadata(plan).weights or core.Plan.weights(plan) end
function getters.demand(plan) return plans.metadata(plan).demand or core.Plan.demand(plan) end
function getters.chosen(plan) return plans.metadata(plan).chosen:long():clone() end

function getters.num_rows(plan)
  local exchange = plans.exchange_of(plan)
  return core.Plan.num_rows(exchange and exchange.held_plan or plan)
end

function getters.row_experts(plan)
  local exchange = plans.exchange_of(plan)
  return exchange and exchange:row_experts() or views.row_experts(plan)
end

function getters.row_tokens(plan)
  if plans.metadata(plan).sharding then
    check.fail("row_tokens: under expert parallelism an MoE layer's rows come from all ranks; use route.dispatch")
  end
  return views.row_tokens(plan)
end

function getters.metrics(plan) return check.merge(plans.metadata(plan).metrics or {}) end
function getters.kept(plan) return plan.experts:ge(0) end
function getters.loss(plan) return plans.total_loss({ plan }, "alone") end

---What the plans of a router are called: its layer's own name, or else its path or its class, and then the router's.
---@param router moe.Router
---@param path? string
---@return string?
function plans.name_of(router, path)
  local layer = router.layer
  if not layer then return router.name end
  local name = type(layer.name) == "string" and layer.name or path ~= "" and path or layer.class_name
  return router.name and name .. "." .. router.name or name
end

-- The path is that in the outermost module that was called.
function getters.name(plan)
  local metadata = plans.metadata(plan)
  if not metadata.router then return nil end
  for _, root in ipairs(metadata.called or {}) do
    for path, module in root:named_modules() do
      if module == metadata.router.layer and path ~= "" then return plans.name_of(metadata.router, path) end
    end
  end
  return plans.name_of(metadata.router)
end

function core.Plan_metatable.__index(plan, key) return Plan[key] or (getters[key] and getters[key](plan)) end

function core.Plan_metatable.__newindex(_, key)
  check.fail("plan: cannot set %s; a plan never changes, but drop and with_weights make new ones", check.describe(key))
end

-- Under moe.recompute, gradients come back through a plan's weights and losses.
function core.Plan_metatable.__map_outputs(plan, change)
  local metadata = plans.metadata(plan)
  metadata.weights = change(plan.weights)
  metadata.aux_loss = metadata.aux_loss and change(metadata.aux_loss)
  metadata.z_loss = metadata.z_loss and change(metadata.z_loss)
end

core.Plan_metatable.__tostring = stats.format

return plans
