local CausalConv1d = require "moe.nn.causal.conv1d"
local Linear = require "moe.nn.linear"
local Module = require "moe.nn.module"
local calls = require "moe.nn.causal.call"
local check = require "moe.util.check"
local parameter = require "moe.nn.parameter"
local schemas = require "moe.util.schemas"

---LFM2's gated short convolution, in place of attention: out_proj(c * conv(b * x)), where in_proj gives b, c and x.
---@class moe.nn.ShortConv: moe.Module
---@field in_proj moe.nn.Linear
---@field conv moe.nn.CausalConv1d
---@field out_proj moe.nn.Linear
---@overload fun(x: moe.Tensor, options: moe.CausalOptions?): moe.Tensor
local ShortConv = Module:extend("ShortConv")

local OPTIONS = check.merge(parameter.PLACE, {
  d_model = { "count", required = true },
  kernel_size = { "count", 3 },
  bias = { "boolean", false },
})
schemas.register(OPTIONS, "moe.nn.ShortConv")
schemas.register(calls.OPTIONS, "nn.ShortConv:forward")

function ShortConv:init(options)
  local o = check.options("ShortConv", OPTIONS, options)
  local common = { bias = o.bias, dtype = o.dtype, device = o.device }
  self.in_proj = Linear(o.d_model, 3 * o.d_model, common)
  self.conv = CausalConv1d(check.merge(common, { channels = o.d_model, kernel_size = o.kernel_size }))
  self.out_proj = Linear(o.d_model, o.d_model, common)
end

function ShortConv:_mix(x, call)
  local input_gate, output_gate, values = unpack(self.in_proj(call:without_padding(x)):chunk(3, 3))
  return self.out_proj(output_gate * self.conv(input_gate * values, call))
end

---@param x moe.Tensor [batch, positions, d_model]
---@param options? moe.CausalOptions
---@return moe.Tensor
function ShortConv:forward(x, options) return calls.run(self, x, options) end

return ShortConv --[[@as fun(options: table): moe.nn.ShortConv]]
