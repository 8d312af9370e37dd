-- Taking tokens to their experts, on this rank or across ranks, for stacked experts and for modules alike.
local check = require "moe.util.check"
local core = require "moe.core"
local forward_context = require "moe.autograd.forward_context"
local parallel_dispatcher = require "moe.experts.parallel.dispatcher"
local plans = require "moe.routing.plan"
local recompute = require "moe.autograd.recompute"

---Runs this rank's experts on the rows that have reached it.
---@alias moe.HeldExperts fun(rows: moe.Tensor, plan: moe.Plan, deferred: moe.Tensor?): moe.Tensor

---Dispatches the tokens to `work.compute` on the ranks that hold their experts, and combines the results.
---@alias moe.Dispatcher fun(experts: moe.Module, x: moe.Tensor, plan: moe.Plan, work: moe.ExchangeWork): moe.Tensor

local dispatch = {}

local function local_dispatcher(_, x, plan, work) return work.compute(x, plan) end

---@param sharding? moe.Sharding Nil where this rank holds all the experts whole.
---@return moe.Dispatcher
function dispatch.dispatcher_for(sharding) return sharding and parallel_dispatcher or local_dispatcher end

---Nil for any module but experts that are sharded over ranks.
---@param module moe.Module
---@return moe.Sharding?
function dispatch.sharding_of(module) return module._sharding end

---Whether several ranks must call this module together: it is sharded experts, or a layer whose ranks share a batch.
---@param module moe.Module
---@return boolean
function dispatch.is_collective(module) return module._sharding ~= nil or module._shares_batch == true end

local function recomputed(experts, x, plan, deferred)
  -- As an argument, `deferred` would lose its place on the tape.
  local function run(module, rows, routes, weights)
    forward_context.enter(module)
    return module:run_held(rows, routes:with_weights(weights), deferred)
  end
  return recompute(run, experts, x, plans.detached(plan), plan.weights)
end

local CALL = { recompute = { "boolean", false } }

---The forward pass of experts. Their `run_held` follows a plan for those of this rank.
---@param dispatcher moe.Dispatcher
---@param experts moe.Module Stacked experts, or modules.
---@param x moe.Tensor
---@param plan moe.Plan
---@param options? table
---@return moe.Tensor
function dispatch.forward(dispatcher, experts, x, plan, options)
  -- Only an MoE layer gives `_meanwhile`.
  local o = type(options) == "table" and options._meanwhile and options or check.options("experts", CALL, options)
  local work = { meanwhile = o._meanwhile }
  function work.compute(rows, held_plan, deferred)
    if o.recompute and core.grad_enabled() then return recomputed(experts, rows, held_plan, deferred) end
    return experts:run_held(rows, held_plan, deferred)
  end
  if getmetatable(experts) == "moe.Experts" then
    function work.defer() return core.defer_gradient(experts) end
  end
  return dispatcher(experts, x, plans.fitted(plan, experts.num_experts), work)
end

return dispatch
