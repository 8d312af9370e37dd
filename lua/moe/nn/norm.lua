-- Normalization over the last dimension.
local Module = require "moe.nn.module"
local check = require "moe.util.check"
local core = require "moe.core"
local parameter = require "moe.nn.parameter"
local schemas = require "moe.util.schemas"

---Divides by the root mean square over the last dimension, and scales.
---@class moe.nn.RMSNorm: moe.Module
---@field weight moe.Tensor Absent without `elementwise_affine`.
---@field eps number
---@field zero_centered boolean Whether the scale is 1 + weight.
---@overload fun(x: moe.Tensor): moe.Tensor
local RMSNorm = Module:extend("RMSNorm")

local RMS_OPTIONS = check.merge(parameter.PLACE, {
  eps = { "nonnegative", 1e-6 },
  elementwise_affine = { "boolean", true },
  zero_centered = { "boolean", false },
})
schemas.register(RMS_OPTIONS, "moe.nn.RMSNorm")

function RMSNorm:init(width, options)
  local o = check.options("RMSNorm", RMS_OPTIONS, options)
  self._width = check.value("RMSNorm", "the width", "count", width)
  if o.zero_centered and not o.elementwise_affine then check.fail("RMSNorm: zero_centered needs elementwise_affine") end
  if o.elementwise_affine then
    self.weight = parameter.placed(o, { width }, { constant = o.zero_centered and 0 or 1 })
  end
  self.eps, self.zero_centered = o.eps, o.zero_centered
end

---@param x moe.Tensor
---@return moe.Tensor
function RMSNorm:forward(x)
  if not self.zero_centered then return core.ops.rms_norm(x, self.weight, self.eps) end
  -- In bfloat16, adding the 1 would round a small weight away.
  return core.ops.rms_norm(core.Tensor.float(x), self.weight:float() + 1, self.eps):to(x.dtype)
end

function RMSNorm:summary() return tostring(self._width) end

---Gives the last dimension a mean of 0 and a variance of 1, and then scales and shifts it.
---@class moe.nn.LayerNorm: moe.Module
---@field weight moe.Tensor
---@field bias? moe.Tensor
---@field eps number
---@overload fun(x: moe.Tensor): moe.Tensor
local LayerNorm = Module:extend("LayerNorm")

local LAYER_OPTIONS = check.merge(parameter.PLACE, { eps = { "nonnegative", 1e-5 }, bias = { "boolean", true } })
schemas.register(LAYER_OPTIONS, "moe.nn.LayerNorm")

function LayerNorm:init(width, options)
  local o = check.options("LayerNorm", LAYER_OPTIONS, options)
  self.weight = parameter.placed(o, { check.value("LayerNorm", "the width", "count", width) }, { constant = 1 })
  self.bias = o.bias and parameter.placed(o, { width }, { constant = 0 }) or nil
  self.eps = o.eps
end

---@param x moe.Tensor
---@return moe.Tensor
function LayerNorm:forward(x) return core.ops.layer_norm(x, self.weight, self.bias, self.eps) end

function LayerNorm:summary() return tostring(self.weight:numel()) end

return {
  LayerNorm = LayerNorm --[[@as fun(width: integer, options: table?): moe.nn.LayerNorm]],
  RMSNorm = RMSNorm --[[@as fun(width: integer, options: table?): moe.nn.RMSNorm]],
}
