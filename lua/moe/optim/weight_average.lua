-- A running average of parameters, in float32.
local arguments = require "moe.util.arguments"
local attributes = require "moe.tensor.attributes"
local autograd = require "moe.autograd"
local capture = require "moe.cuda_graph.capture"
local check = require "moe.util.check"
local core = require "moe.core"
local meshes = require "moe.distributed.mesh"
local propagate_errors = require "moe.distributed.propagate_errors"
local schemas = require "moe.util.schemas"
local shard_plan = require "moe.optim.shard_plan"
local shards = require "moe.optim.shards"
local sort_into_groups = require "moe.optim.groups"
local states = require "moe.optim.state"
local tree = require "moe.nn.tree"

---An average of a model's trainable parameters over time. It is sharded as they are, and follows rebalanced experts.
---Under `shard_optimizer` each replica keeps a shard of it.
---@class moe.WeightAverage
---@field decay? number The weight of the past in an exponential average. Without it, all updates weigh the same.
---@field package _entries moe.ParameterState[]
---@field package _present? moe.ParameterState[] During `with`: the `values` to put back, which are never sharded.
---@field package _count moe.Tensor Of updates.
local WeightAverage = {}
WeightAverage.__index = WeightAverage

local function follow_placement(self)
  for _, entry in ipairs(self._entries) do
    states.follow_placement(entry)
  end
  for _, entry in ipairs(self._present or {}) do
    states.follow_placement(entry)
  end
end

---Takes the parameters' present values into the average. The first call replaces it with them.
function WeightAverage:update()
  if capture.current then capture.current:depend_on_fields(self, "decay") end
  propagate_errors(follow_placement, self)
  local count = self._count:add_(1):float()
  local share = self.decay and core.where(count:eq(1), count, 1 - self.decay) or 1 / count
  for _, entry in ipairs(self._entries) do
    entry.average:lerp_(shards.values(entry), share)
  end
end

---Gives the parameters the averaged values for good.
function WeightAverage:apply()
  propagate_errors(follow_placement, self)
  for _, entry in ipairs(self._entries) do
    shards.values(entry):copy_(entry.average)
  end
  propagate_errors(shards.gather_parameters, self._entries)
end

---Calls `fn` with the averaged values in the parameters, and then puts the present ones back.
---@param fn function|moe.Module
---@param ... any
---@return any ...
function WeightAverage:with(fn, ...)
  check.value("with", "the first argument", "callable", fn)
  if self._present then check.fail("with: the averaged values are in the parameters already") end
  local function restore()
    propagate_errors(follow_placement, self)
    for _, entry in ipairs(self._present or {}) do
      entry.parameter:detach():copy_(entry.values)
    end
    self._present = nil
  end
  local function run(...)
    propagate_errors(follow_placement, self)
    self._present = {}
    for i, entry in ipairs(self._entries) do
      local values = entry.parameter:detach():clone()
      self._present[i] = { name = entry.name, parameter = entry.parameter, order = entry.order, values = values }
    end
    self:apply()
    return fn(...)
  end
  return check.finally(restore, pcall(run, ...))
end

---@return table
function WeightAverage:state_dict()
  follow_placement(self)
  local state = { tensors = { count = self._count }, row_orders = {}, shards = shards.layout(self._entries) }
  for _, entry in ipairs(self._entries) do
    state.tensors[entry.name .. ".average"] = shards.placed(entry, entry.average, states.placed_like)
    state.row_orders[entry.name] = entry.order
  end
  return state
end

---@param state table
function WeightAverage:load_state_dict(state)
  check.value("WeightAverage", "the state", "table", state)
  check.value("WeightAverage", "the state's tensors", "table", state.tensors)
  local own = self:state_dict()
  local given = shards.taken_from("WeightAverage", own, state)
  tree.check_fit("WeightAverage", own.tensors, given, true)
  -- moe.load passes the average's own tensors, which it has filled in the present order.
  if given.count == self._count then return end
  for name, tensor in pairs(own.tensors) do
    autograd.no_grad(tensor.copy_, tensor, given[name])
  end
  for _, entry in ipairs(self._entries) do
    entry.order = entry.order and check.merge(state.row_orders[entry.name])
  end
end

arguments.limit(WeightAverage)

local OPTIONS = { decay = { "fraction" } }
schemas.register(OPTIONS, "moe.optim.WeightAverage")

local function start(entry)
  local rows = attributes.get(entry.parameter).row_order
  if core.cache_device(entry.parameter) then
    check.fail("WeightAverage: %s is a cached table, which cannot be averaged", entry.name)
  end
  entry.average, entry.order = shards.values(entry):float():clone(), rows and rows.order
end

---@param parameters moe.Parameters
---@param options? { decay: number? }
---@return moe.WeightAverage
return function(parameters, options)
  local self = { decay = check.options("WeightAverage", OPTIONS, options).decay, _entries = {} }
  for _, group in ipairs(sort_into_groups("WeightAverage", parameters)) do
    if next(group.overrides) then check.fail("WeightAverage: a group takes no options") end
    for _, entry in ipairs(group.entries) do
      if entry.parameter.requires_grad then table.insert(self._entries, entry) end
    end
  end
  if #self._entries == 0 then check.fail("WeightAverage: all the parameters are frozen") end
  local mesh = meshes.if_any()
  if mesh and mesh.shard_optimizer then shard_plan(mesh, self._entries, function() return { name = "average" } end) end
  for _, entry in ipairs(self._entries) do
    start(entry)
  end
  self._count = core.zeros({}, "int64", self._entries[1].parameter.device, 0)
  return setmetatable(self, WeightAverage)
end
