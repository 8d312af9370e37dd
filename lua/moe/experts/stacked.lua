local Module = require "moe.nn.module"
local activations = require "moe.nn.activations"
local arguments = require "moe.util.arguments"
local check = require "moe.util.check"
local core = require "moe.core"
local dispatch = require "moe.experts.dispatch"
local forward_context = require "moe.autograd.forward_context"
local parameter = require "moe.nn.parameter"
local placement = require "moe.experts.parallel.placement"
local reinit = require "moe.experts.reinit"
local schemas = require "moe.util.schemas"
local shardings = require "moe.experts.parallel.sharding"

---Feed-forward experts with stacked weights. `experts(x, plan)` gives each token the weighted sum of its experts.
---Among ranks, each holds its part of the weights.
---@class moe.Experts: moe.Module
---@field w_gate? moe.Tensor [experts, d_ff, d_model]
---@field w_up moe.Tensor [experts, d_ff, d_model]
---@field w_down moe.Tensor [experts, d_model, d_ff]
---@field b_gate? moe.Tensor
---@field b_up? moe.Tensor
---@field b_down? moe.Tensor
---@field activation string Its name, or else the function that was given.
---@field dropout number
---@field num_experts integer On all ranks together.
---@field output_dropout number
---@field lora_up? moe.Module The adapter of `w_gate` and `w_up`, from `moe.lora`.
---@field lora_down? moe.Module
---@field _sharding? moe.Sharding Other parts read it through `dispatch.sharding_of`.
---@field _dispatcher moe.Dispatcher
local Experts = Module:extend("Experts")

local attach = Experts:adopt(core.Experts_metatable)

---@param x moe.Tensor [..., d_model]
---@param plan moe.Plan
---@param options? { recompute: boolean? } Whether backward runs the experts again, instead of saving their activations.
---@return moe.Tensor
function Experts:forward(x, plan, options) return dispatch.forward(self._dispatcher, self, x, plan, options) end

-- The ranks add their results, so they must drop the same outputs.
local function common_key(group, device)
  local own = core.next_key("local", device)
  return forward_context.cache_for_recompute(
    function() return group:broadcast(own, { purpose = "an MoE layer's dropout" }) end
  )
end

local function drop_outputs(self, outputs, group)
  if not group then return core.dropout(outputs, self.output_dropout) end
  local own = core.dropout(core.ones(outputs:shape(), outputs.dtype, outputs.device, 1), self.output_dropout)
  return outputs * group:broadcast(own, { purpose = "an MoE layer's dropout" })
end

-- With an activation in Lua or with adapters, the experts run step by step.
-- `group` is that of tensor parallelism, if there is any.
local function run_unfused(self, x, plan, group)
  local rows = core.dispatch(x, plan)
  local gate = self.w_gate and core.grouped_linear(rows, self.w_gate, plan, self.b_gate)
  local up = core.grouped_linear(rows, self.w_up, plan, self.b_up)
  if self.lora_up then
    local up_update, gate_update = self.lora_up(rows, plan)
    up, gate = up + up_update, gate and gate + gate_update
  end
  local hidden = core.dropout(activations.apply(self, gate, up), self.training and self.dropout or 0)
  local outputs = core.grouped_linear(hidden, self.w_down, plan, not (group and group.rank > 0) and self.b_down or nil)
  if self.lora_down then outputs = outputs + self.lora_down(hidden, plan) end
  if self.training and self.output_dropout > 0 then outputs = drop_outputs(self, outputs, group) end
  return core.combine(outputs, plan):view(x:shape())
end

---@nodoc
---@param x moe.Tensor
---@param plan moe.Plan For the experts of this rank.
---@param deferred? moe.Tensor The place on the tape for the gradient of `w_down`.
---@return moe.Tensor
function Experts:run_held(x, plan, deferred)
  local group = self._sharding and self._sharding.tensor.size > 1 and self._sharding.tensor
  local is_adapted = self.lora_up or self.lora_down
  if is_adapted or type(self.activation) ~= "string" then return run_unfused(self, x, plan, group) end
  local key = group and self.training and self.output_dropout > 0 and common_key(group, x.device) or nil
  return core.experts(self, x, plan, self.training, group and group.rank > 0 or false, key, deferred)
end

local function initial_deviation(inputs) return math.sqrt(0.1 / inputs) end

---The norm of each expert's gradients; 0 for one that had no token. Among ranks, call it on all of them, after `step`
---or `reduce_gradients`.
---@return moe.Tensor norms [experts]
function Experts:grad_norms() return reinit.grad_norms(self) end

---Draws one expert's weights afresh, and clears its gradients and what the optimizer remembers of it. The gate's
---`reset` changes which tokens it gets. Among ranks, call it on all of them.
---@param id integer
---@param optimizer? moe.Optimizer
function Experts:reset(id, optimizer)
  reinit.check_reset(id, self.num_experts, optimizer)
  for name, tensor in self:named_parameters() do
    local matrix = name:find("^[wb]_%l+$") and self["w" .. name:sub(2)] -- An activation's own parameters are shared.
    local function draw(shape, device)
      return initial_deviation(matrix:placement().whole[3]) * core.randn(shape, "float32", device, "shared")
    end
    if matrix then reinit.redraw(tensor, id, draw, optimizer, self._sharding) end
  end
end

-- With an activation in Lua, the runtime only holds the weights.
local function in_runtime(o)
  return core.new_experts(
    check.merge(o, { activation = type(o.activation) == "string" and o.activation or "identity" })
  )
end

function Experts:_remake(tensors) return in_runtime(check.merge(debug.getfenv(self), tensors)) end

placement.add_hooks(Experts)

function Experts:summary()
  local count, d_model, d_ff = unpack(self.w_down:placement().whole)
  local kind, sharding = activations.describe(self.activation, self.w_gate ~= nil), self._sharding
  local where = sharding and ", " .. sharding:describe()
  return ("%d x %d -> %d -> %d, %s%s"):format(count, d_model, d_ff, d_model, kind, where or "")
end

arguments.limit(Experts)

local OPTIONS = check.merge(parameter.PLACE, shardings.OPTIONS, activations.OPTIONS, {
  d_model = { "count", required = true },
  d_ff = { "count", required = true },
  num_experts = { "count", required = true },
  bias = { "boolean", false },
  dropout = { "rate", 0 },
  output_dropout = { "rate", 0 },
})
schemas.register(OPTIONS, "moe.Experts")

local SETTINGS = "num_experts activation swiglu_limit swiglu_alpha dropout output_dropout _sharding _dispatcher"

---@param options table See docs/routing.md.
---@return moe.Experts
local function new(options)
  local o, fields, stacked = check.options("Experts", OPTIONS, options), {}, {}
  activations.complete("Experts", o, options)
  local sharding = shardings.new("Experts", o.num_experts, o)
  if sharding and o.d_ff < sharding.tensor.size then
    check.fail("Experts: d_ff = %d cannot be split between %d ranks", o.d_ff, sharding.tensor.size)
  end
  local function add(name, shape, inputs, hidden)
    local fill = { normal = initial_deviation(inputs) }
    if shape and sharding then
      fill.slice, fill.replicas =
        sharding:part(hidden and { dim = hidden, units = o.d_ff, blocks = shape[hidden] / o.d_ff })
    end
    o[name] = shape and parameter.marked(parameter.placed(o, shape, fill), "is_stack") or nil
    fields[#fields + 1], stacked[#stacked + 1] = { name, o[name] }, o[name]
  end
  local function add_projection(name, present, inputs, outputs)
    add("w_" .. name, present and { o.num_experts, outputs, inputs }, inputs, name == "down" and 3 or 2)
    add("b_" .. name, present and o.bias and { o.num_experts, outputs }, inputs, name ~= "down" and 2 or nil)
  end
  local activated = o.activation == "swiglu" and 2 * o.d_ff or o.d_ff
  add_projection("gate", o.gated, o.d_model, activated)
  add_projection("up", true, o.d_model, o.gated and o.d_ff or activated)
  add_projection("down", true, o.d_ff, o.d_model)
  o._sharding, o._dispatcher = sharding, dispatch.dispatcher_for(sharding)
  for name in SETTINGS:gmatch("%S+") do
    fields[#fields + 1] = { name, o[name] }
  end
  local experts = attach(in_runtime(o), fields)
  if sharding and sharding.group.size > 1 then sharding:add_module(experts, stacked) end
  return experts
end

return { new = new, OPTIONS = OPTIONS }
