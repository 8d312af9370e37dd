local Module = require "moe.nn.module"
local calls = require "moe.nn.causal.call"
local check = require "moe.util.check"
local functional = require "moe.tensor.functional"
local parameter = require "moe.nn.parameter"
local schemas = require "moe.util.schemas"

---A short convolution of each channel over the latest positions. A cache holds the inputs that it still needs.
---@class moe.nn.CausalConv1d: moe.Module
---@field weight moe.Tensor [channels, 1, kernel_size], as in PyTorch.
---@field bias? moe.Tensor
---@field activation? "silu"
---@overload fun(x: moe.Tensor, options: moe.CausalOptions?): moe.Tensor
local CausalConv1d = Module:extend("CausalConv1d")

local OPTIONS = check.merge(parameter.PLACE, {
  channels = { "count", required = true },
  kernel_size = { "count", 4 },
  bias = { "boolean", false },
  activation = { { "silu" } },
})
schemas.register(OPTIONS, "moe.nn.CausalConv1d")
schemas.register(calls.OPTIONS, "nn.CausalConv1d:forward")

function CausalConv1d:init(options)
  local o = check.options("CausalConv1d", OPTIONS, options)
  self.weight = parameter.placed(o, { o.channels, 1, o.kernel_size }, { uniform = o.kernel_size ^ -0.5 })
  self.bias = o.bias and parameter.placed(o, { o.channels }, { uniform = o.kernel_size ^ -0.5 }) or nil
  self.activation = o.activation
end

function CausalConv1d:_mix(x, call)
  return call:recur(self, function(state, starts)
    local options = { bias = self.bias, activation = self.activation, state = state, starts = starts }
    return functional.causal_conv1d(x, self.weight:squeeze(2), options)
  end)
end

---Padding is read like any position, so clear it first.
---@param x moe.Tensor [batch, positions, channels]
---@param options? moe.CausalOptions
---@return moe.Tensor
function CausalConv1d:forward(x, options) return calls.run(self, x, options) end

function CausalConv1d:summary() return ("%d x %d"):format(#self.weight, self.weight:size(3)) end

return CausalConv1d --[[@as fun(options: table): moe.nn.CausalConv1d]]
