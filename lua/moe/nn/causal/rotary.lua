local Module = require "moe.nn.module"
local check = require "moe.util.check"
local core = require "moe.core"
local rope_types = require "moe.nn.causal.rope_types"
local schemas = require "moe.util.schemas"

---The angles of rotary positions. Layers may share one.
---@class moe.nn.RotaryEmbedding: moe.Module
---@field inv_freq moe.Tensor [pairs]: the angle that each pair turns by from one position to the next.
---@field attention_factor number The cosines and sines are multiplied by it.
---@field interleaved boolean Whether a pair is two neighbours, and not one element of each half.
---@overload fun(first: integer|moe.Tensor, count: integer?): moe.Tensor, moe.Tensor
local RotaryEmbedding = Module:extend("RotaryEmbedding")
RotaryEmbedding.keeps_float32 = true

local OPTIONS = {
  dim = { "count", required = true },
  rope_theta = { "positive", 1e4 },
  rope_scaling = { "table" },
  interleaved = { "boolean", false },
  device = { "string" },
}
schemas.register(OPTIONS, "moe.nn.RotaryEmbedding")

---@class moe.RotaryOptions
---@field dim integer How many elements of a head are turned. Any after them are left alone.
---@field rope_scaling? table As in a config.json: a `rope_type` with its settings.
---@field [string] any

function RotaryEmbedding:init(options)
  local o = check.options("RotaryEmbedding", OPTIONS, options)
  if o.dim % 2 ~= 0 then check.fail("RotaryEmbedding: an even number of elements must be turned, not %d", o.dim) end
  local frequencies, factor = rope_types.frequencies(o.dim, o.rope_theta, o.rope_scaling)
  self:register_buffer("inv_freq", frequencies:to(core.device_name(o.device)), false)
  self.attention_factor, self.interleaved = factor, o.interleaved
end

---@param first integer|moe.Tensor The first position. Without `count`, a tensor of all the positions.
---@param count? integer
---@return moe.Tensor cos float32 [..., pairs]
---@return moe.Tensor sin
function RotaryEmbedding:forward(first, count)
  local positions = count and core.arange(count, self.inv_freq.device) + first or first --[[@as moe.Tensor]]
  local angles = check.value("RotaryEmbedding", "the positions", "tensor", positions):unsqueeze(-1) * self.inv_freq
  if self.attention_factor == 1 then return angles:cos(), angles:sin() end
  return self.attention_factor * angles:cos(), self.attention_factor * angles:sin()
end

function RotaryEmbedding:summary() return tostring(2 * #self.inv_freq) end

return RotaryEmbedding --[[@as fun(options: moe.RotaryOptions): moe.nn.RotaryEmbedding]]
