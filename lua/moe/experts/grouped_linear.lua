local Module = require "moe.nn.module"
local check = require "moe.util.check"
local parameter = require "moe.nn.parameter"
local placement = require "moe.experts.parallel.placement"
local plans = require "moe.routing.plan"
local rows = require "moe.routing.rows"
local schemas = require "moe.util.schemas"
local shardings = require "moe.experts.parallel.sharding"

---A linear layer for each expert, which starts as `Linear` does: `GroupedLinear(num_experts, inputs, outputs)`. Under
---expert parallelism each rank holds its experts' matrices.
---@class moe.nn.GroupedLinear: moe.Module
---@field weight moe.Tensor [experts, outputs, inputs]
---@field bias? moe.Tensor [experts, outputs]
---@field num_experts integer On all ranks together.
---@field _sharding? moe.Sharding
---@overload fun(rows: moe.Tensor, plan: moe.Plan): moe.Tensor
local GroupedLinear = Module:extend("GroupedLinear")

local OPTIONS = check.merge(parameter.PLACE, { bias = { "boolean", false }, parallel = { { "expert", "none" } } })
schemas.register(OPTIONS, "moe.nn.GroupedLinear")

function GroupedLinear:init(num_experts, inputs, outputs, options)
  local o = check.options("GroupedLinear", OPTIONS, options)
  self.num_experts = check.value("GroupedLinear", "the number of experts", "count", num_experts)
  check.value("GroupedLinear", "the number of inputs", "count", inputs)
  check.value("GroupedLinear", "the number of outputs", "count", outputs)
  local sharding = shardings.of_whole_experts("GroupedLinear", num_experts, o)
  local function stacked(shape)
    local fill = { uniform = inputs ^ -0.5 }
    if sharding then
      fill.slice, fill.replicas = sharding:part()
    end
    return parameter.marked(parameter.placed(o, shape, fill), "is_stack")
  end
  self.weight = stacked { num_experts, outputs, inputs }
  self.bias = o.bias and stacked { num_experts, outputs } or nil
  if sharding then self:set_sharding(sharding) end
end

---Has its matrices placed as those of another module are. Neither may have been rebalanced.
---@nodoc
---@param sharding moe.Sharding
function GroupedLinear:set_sharding(sharding)
  self._sharding = sharding
  sharding:add_module(self, { self.weight, self.bias })
end

---@param inputs moe.Tensor [plan.num_rows, inputs], from `route.dispatch`.
---@param plan moe.Plan
---@return moe.Tensor
function GroupedLinear:forward(inputs, plan)
  local outputs = rows.grouped_linear(inputs, self.weight, plan, self.bias)
  if self.lora then outputs = outputs + self.lora(inputs, plan, rows.grouped_linear) end
  -- An MoE layer counts the load of the plans that it has sharded.
  if self._sharding and self.training and not plans.metadata(plan).sharding then
    self._sharding:add_load(plans.fitted(plan, self.num_experts))
  end
  return outputs
end

function GroupedLinear:summary()
  local count, outputs, inputs = unpack(self.weight:placement().whole)
  local where = self._sharding and ", " .. self._sharding:describe()
  return ("%d x %d -> %d%s%s"):format(count, inputs, outputs, self.bias and ", bias" or "", where or "")
end

placement.add_hooks(GroupedLinear --[[@as table]])

---@alias moe.NewGroupedLinear fun(experts: integer, inputs: integer, outputs: integer, options?): moe.nn.GroupedLinear

return GroupedLinear --[[@as moe.NewGroupedLinear]]
