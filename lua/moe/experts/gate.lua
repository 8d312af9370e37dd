local Module = require "moe.nn.module"
local arguments = require "moe.util.arguments"
local check = require "moe.util.check"
local core = require "moe.core"
local parameter = require "moe.nn.parameter"
local plans = require "moe.routing.plan"
local reinit = require "moe.experts.reinit"
local schemas = require "moe.util.schemas"

---The router's weights. Calling it gives logits [..., experts] that are float32 whatever the model's type.
---@class moe.Gate: moe.Module
---@field weight moe.Tensor [experts, d_model]
---@field bias? moe.Tensor
---@field load moe.Tensor int64 [experts]: the routes counted since `reset_load`, dropped ones too.
local Gate = Module:extend("Gate")
Gate.keeps_float32 = true

local attach = Gate:adopt(core.Gate_metatable)

---@param x moe.Tensor
---@return moe.Tensor
function Gate:forward(x)
  local logits = core.gate(self, x)
  return self.lora and logits + self.lora(x:float()) or logits
end

---Adds a plan's routes to the load.
---@param plan moe.Plan
function Gate:count(plan)
  local demand = plans.is_plan(plan) and plans.metadata(plan).demand
  if demand and #demand == #self.load then
    self.load:add_(demand)
  else
    core.Gate.count(self, plan)
  end
end

---Draws the weights of one expert's logit afresh, and clears what the optimizer remembers of them.
---@param id integer
---@param optimizer? moe.Optimizer
function Gate:reset(id, optimizer)
  reinit.check_reset(id, #self.weight, optimizer)
  local bound = self.weight:size(2) ^ -0.5
  local function draw(shape, device) return bound * (2 * core.rand(shape, "float32", device, "shared") - 1) end
  for _, tensor in self:named_parameters() do
    reinit.redraw(tensor, id, draw, optimizer)
  end
end

---Sets `load` to zeros.
function Gate:reset_load() self.load:zero_() end

function Gate._remake(_, tensors)
  local userdata, load = core.new_gate(tensors.weight, tensors.bias)
  return userdata, { load = load }
end

function Gate:summary() return ("%d -> %d"):format(self.weight:size(2), self.weight:size(1)) end

arguments.limit(Gate, { count = 2 })

local OPTIONS = {
  d_model = { "count", required = true },
  num_experts = { "count", required = true },
  bias = { "boolean", false },
  device = { "string" },
}
schemas.register(OPTIONS, "moe.Gate")

---@param options { d_model: integer, num_experts: integer, bias: boolean?, device: string? }
---@return moe.Gate
local function new(options)
  local o = check.options("Gate", OPTIONS, options)
  local weight = parameter.placed(o, { o.num_experts, o.d_model }, { uniform = o.d_model ^ -0.5 })
  local bias = o.bias and parameter.placed(o, { o.num_experts }, { uniform = o.d_model ^ -0.5 }) or nil
  local userdata, load = core.new_gate(weight, bias)
  local gate = attach(userdata, { { "weight", weight }, { "bias", bias } })
  gate:register_buffer("load", load, false)
  return gate
end

return { new = new }
