local Module = require "moe.nn.module"
local attributes = require "moe.tensor.attributes"
local check = require "moe.util.check"
local core = require "moe.core"
local dispatch = require "moe.experts.dispatch"
local forward_context = require "moe.autograd.forward_context"
local plans = require "moe.routing.plan"
local reinit = require "moe.experts.reinit"
local shardings = require "moe.experts.parallel.sharding"
local tree = require "moe.nn.tree"

---Any modules as the experts, each from [rows, d_model] to the same shape. They are its entries 1, 2, ..., of which
---each rank keeps its own. It waits for the device to learn how many rows each one gets, unless an exchange has.
---@class moe.ModuleExperts: moe.Module
---@field num_experts integer
---@field _sharding? moe.Sharding
---@field _dispatcher moe.Dispatcher
---@field _held integer[] The ids of this rank's experts.
local ModuleExperts = Module:extend("ModuleExperts")

local REMOTE = "belongs to an expert of another rank; train the layer, and not the list"

local function place_parameters(experts, sharding)
  local owners = {}
  for i, expert in ipairs(experts) do
    local rank = math.floor((i - 1) / sharding.held)
    for _, inner in ipairs(tree.is_module(expert) and tree.members(expert, { module = true }) or {}) do
      if dispatch.is_collective(inner.value) then
        check.fail(
          "MoE: expert %d runs on one rank, but holds a layer that needs several; give either parallel = 'none'",
          i - 1
        )
      end
      inner.value._replicas = sharding.replicas -- A policy within it sums its totals over these ranks alone.
    end
    for _, parameter in ipairs(tree.is_module(expert) and expert:parameters() or {}) do
      if (owners[parameter] or rank) ~= rank then
        check.fail("MoE: experts of different ranks share a parameter; parallel = 'none' keeps them all on every rank")
      end
      owners[parameter] = rank
    end
  end
  for parameter, rank in pairs(owners) do
    core.place(parameter, { whole = parameter:shape(), group = sharding.replicas })
    attributes.set(parameter, "untrainable", rank ~= sharding.group.rank and REMOTE or nil)
  end
end

-- A list of a model's parameters has other positions on each rank, but these names are the same everywhere.
local function name_parameters(experts)
  local scope = { prefix = "experts" }
  for i, expert in ipairs(experts) do
    for _, member in ipairs(tree.is_module(expert) and tree.members(expert, { parameter = true }) or {}) do
      if not attributes.get(member.value).stable_name then
        attributes.set(member.value, "stable_name", { scope = scope, name = ("%d.%s"):format(i - 1, member.name) })
      end
    end
  end
end

function ModuleExperts:init(experts, o)
  if o.parallel == "tensor" then check.fail("MoE: experts of your own cannot be tensor parallel") end
  local sharding = shardings.of_whole_experts("MoE", #experts, o)
  self.num_experts, self._sharding, self._held = #experts, sharding, {}
  self._dispatcher = dispatch.dispatcher_for(sharding)
  for i, expert in ipairs(experts) do
    check.value("MoE", "each expert", "callable", expert)
    if not sharding or math.floor((i - 1) / sharding.held) == sharding.group.rank then
      self[i], self._held[#self._held + 1] = expert, i - 1
    end
  end
  name_parameters(experts)
  if sharding then place_parameters(experts, sharding) end
end

---@return moe.Tensor
function ModuleExperts:grad_norms() return reinit.grad_norms(self) end

function ModuleExperts.reset()
  check.fail("reset: the experts are modules of your own, whose first values only you know")
end

local function run_expert(expert, id, rows)
  local out = expert(rows)
  local got = check.is_tensor(out) and "shape " .. check.shape_text(out:shape()) or check.describe(out)
  local wanted = "shape " .. check.shape_text(rows:shape())
  if got ~= wanted then check.fail("expert %d returned %s for an input of %s", id, got, wanted) end
  return out
end

---@param x moe.Tensor [..., d_model]
---@param plan moe.Plan
---@param options? { recompute: boolean? }
---@return moe.Tensor
function ModuleExperts:forward(x, plan, options) return dispatch.forward(self._dispatcher, self, x, plan, options) end

---@param x moe.Tensor
---@param plan moe.Plan For the experts of this rank.
---@return moe.Tensor
function ModuleExperts:run_held(x, plan)
  local counts = (plans.metadata(plan).routes or {}).counts
    or forward_context.cache_for_recompute(function() return core.Plan.counts(plan):totable() end)
  local rows = 0
  for _, count in ipairs(counts) do
    rows = rows + count
  end
  plan = core.bound(plan, rows) --[[@as moe.Plan]]
  -- An idle expert runs too, on no rows, so that its gradients are zeros.
  local outputs = core.dispatch(x, plan):split(counts)
  for i, id in ipairs(self._held) do
    outputs[i] = run_expert(self[id + 1], id, outputs[i])
  end
  return core.combine(core.cat(outputs), plan):to(x.dtype):view(x:shape())
end

return ModuleExperts --[[@as fun(experts: moe.Module[], options: table): moe.ModuleExperts]]
