local Linear = require "moe.nn.linear"
local Module = require "moe.nn.module"
local activations = require "moe.nn.activations"
local check = require "moe.util.check"
local core = require "moe.core"
local parameter = require "moe.nn.parameter"
local schemas = require "moe.util.schemas"

---One dense expert: fc2(activation(fc1(x))), or when gated fc2(activation(fc_gate(x)) * fc1(x)), with dropout before
---and after fc2.
---@class moe.nn.MLP: moe.Module
---@field fc_gate? moe.nn.Linear
---@field fc1 moe.nn.Linear
---@field fc2 moe.nn.Linear
---@field activation string Its name, or else the function that was given.
---@field dropout number
---@field output_dropout number
---@overload fun(x: moe.Tensor): moe.Tensor
local MLP = Module:extend("MLP")

local OPTIONS = check.merge(parameter.PLACE, activations.OPTIONS, {
  d_model = { "count", required = true },
  d_ff = { "count", required = true },
  bias = { "boolean", true },
  dropout = { "rate", 0 },
  output_dropout = { "rate", 0 },
})
schemas.register(OPTIONS, "moe.nn.MLP")

function MLP:init(options)
  local o = check.options("MLP", OPTIONS, options)
  activations.complete("MLP", o, options)
  local linear, activated = { bias = o.bias, dtype = o.dtype, device = o.device }, o.d_ff
  if o.activation == "swiglu" then activated = 2 * o.d_ff end
  self.fc_gate = o.gated and Linear(o.d_model, activated, linear) or nil
  self.fc1 = Linear(o.d_model, o.gated and o.d_ff or activated, linear)
  self.fc2 = Linear(o.d_ff, o.d_model, linear)
  self.activation, self.dropout, self.output_dropout = o.activation, o.dropout, o.output_dropout
  self.swiglu_limit, self.swiglu_alpha = o.swiglu_limit, o.swiglu_alpha
end

---@param x moe.Tensor
---@return moe.Tensor
function MLP:forward(x)
  local hidden = activations.apply(self, self.fc_gate and self.fc_gate(x), self.fc1(x))
  hidden = core.dropout(hidden, self.training and self.dropout or 0)
  return core.dropout(self.fc2(hidden), self.training and self.output_dropout or 0)
end

function MLP:summary() return activations.describe(self.activation, self.fc_gate ~= nil) end

return MLP --[[@as fun(options: table): moe.nn.MLP]]
