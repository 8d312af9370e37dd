local Module = require "moe.nn.module"
local check = require "moe.util.check"
local core = require "moe.core"
local parameter = require "moe.nn.parameter"
local schemas = require "moe.util.schemas"

---y = x Wᵀ + b, with both uniform on ±1/√inputs at first.
---@class moe.nn.Linear: moe.Module
---@field weight moe.Tensor [outputs, inputs]
---@field bias? moe.Tensor
---@field lora? moe.Module Its adapter, from `moe.lora`.
---@overload fun(x: moe.Tensor): moe.Tensor
local Linear = Module:extend("Linear")

local OPTIONS = check.merge(parameter.PLACE, { bias = { "boolean", true } })
schemas.register(OPTIONS, "moe.nn.Linear")

function Linear:init(inputs, outputs, options)
  local o = check.options("Linear", OPTIONS, options)
  check.value("Linear", "the number of inputs", "count", inputs)
  check.value("Linear", "the number of outputs", "count", outputs)
  self.weight = parameter.placed(o, { outputs, inputs }, { uniform = inputs ^ -0.5 })
  self.bias = o.bias and parameter.placed(o, { outputs }, { uniform = inputs ^ -0.5 }) or nil
end

---@param x moe.Tensor
---@return moe.Tensor
function Linear:forward(x)
  local y = core.linear(x, self.weight, self.bias)
  return self.lora and y + self.lora(x) or y
end

function Linear:summary() return ("%d -> %d"):format(self.weight:size(2), self.weight:size(1)) end

return Linear --[[@as fun(inputs: integer, outputs: integer, options: table?): moe.nn.Linear]]
