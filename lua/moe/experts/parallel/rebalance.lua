-- The load balancer: it moves experts between ranks. Their ids, and so the model's results, stay as they are.
local check = require "moe.util.check"
local meshes = require "moe.distributed.mesh"
local placement = require "moe.experts.parallel.placement"
local propagate_errors = require "moe.distributed.propagate_errors"
local search = require "moe.experts.parallel.search"
local tree = require "moe.nn.tree"

local balancer = {}

---@class moe.Rebalancing
---@field name string Of the experts, in the model.
---@field imbalance_before number
---@field imbalance_after number
---@field moved integer Experts that changed ranks.

local function rebalance_one(sharding, o)
  local loads =
    meshes.required().world:all_reduce(placement.own_load(sharding), { purpose = "the experts' load" }):totable()
  local order, before, after = search.run(loads, sharding.order, sharding.group.size, o)
  local moved, rank_of = 0, {}
  for slot, id in ipairs(sharding.order) do
    rank_of[id] = math.ceil(slot / sharding.held)
  end
  for slot, id in ipairs(order) do
    moved = moved + (rank_of[id] == math.ceil(slot / sharding.held) and 0 or 1)
  end
  if moved > 0 then placement.change(sharding, order) end
  sharding.load = nil
  return { imbalance_before = before, imbalance_after = after, moved = moved }
end

---Swaps experts between ranks to even out the load that they have had since the last call. Their gradients, master
---copies and optimizer state go with them. All ranks call it, between two steps.
---@param model moe.Module
---@param optimizer? moe.Optimizer Any other that holds these experts follows at its next step.
---@param options? { tolerance: number?, beam_width: integer?, group_swap_factor: number? }
---@return moe.Rebalancing[] reports One for each set of experts that is sharded over ranks.
function balancer.rebalance(model, optimizer, options)
  return propagate_errors(function()
    if not tree.is_module(model) then check.fail("rebalance: expected a module, got %s", check.describe(model)) end
    if optimizer ~= nil and not (type(optimizer) == "table" and optimizer.follow_placement) then
      check.fail("rebalance: expected an optimizer, got %s", check.describe(optimizer))
    end
    local o, reports = check.options("rebalance", search.OPTIONS, options), {}
    local seen = {}
    for name, module in model:named_modules() do
      local sharding = placement.movable(module)
      if sharding and not seen[sharding] then
        seen[sharding], reports[#reports + 1] = true, check.merge(rebalance_one(sharding, o), { name = name })
      end
    end
    if optimizer then optimizer:follow_placement() end
    return reports
  end)
end

---The search alone, for loads [ranks, experts on each].
---@param loads number[][]
---@param options? { tolerance: number?, beam_width: integer?, group_swap_factor: number? }
---@return integer[] placement The expert for each position, where both are counted row by row.
---@return number imbalance_before
---@return number imbalance_after
function balancer.balance(loads, options)
  local flat, order = {}, {}
  for _, row in ipairs(check.value("balance", "the loads", "table", loads)) do
    if #check.value("balance", "each rank's loads", "table", row) ~= #loads[1] then
      check.fail("balance: every rank must have the same number of experts")
    end
    for _, load in ipairs(row) do
      order[#flat + 1], flat[#flat + 1] = #flat, check.value("balance", "a load", "nonnegative", load)
    end
  end
  if #flat == 0 then check.fail("balance: there are no experts") end
  return search.run(flat, order, #loads, check.options("balance", search.OPTIONS, options))
end

return balancer
