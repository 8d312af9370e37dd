local CausalConv1d = require "moe.nn.causal.conv1d"
local Linear = require "moe.nn.linear"
local Module = require "moe.nn.module"
local RMSNorm = require("moe.nn.norm").RMSNorm
local calls = require "moe.nn.causal.call"
local check = require "moe.util.check"
local core = require "moe.core"
local functional = require "moe.tensor.functional"
local parameter = require "moe.nn.parameter"
local schemas = require "moe.util.schemas"

---Linear attention by the gated delta rule. Each head keeps a matrix in place of the keys and values that it has seen.
---@class moe.nn.GatedDeltaNet: moe.Module
---@field conv1d moe.nn.CausalConv1d Over the queries, keys and values.
---@field A_log moe.Tensor [heads]: the logarithm of the rate of decay.
---@field dt_bias moe.Tensor [heads]
---@field norm moe.nn.RMSNorm
---@field out_proj moe.nn.Linear
---@overload fun(x: moe.Tensor, options: moe.CausalOptions?): moe.Tensor
local GatedDeltaNet = Module:extend("GatedDeltaNet")

---@class moe.GatedDeltaNetOptions
---@field num_heads integer Of the values.
---@field num_key_heads? integer By default `num_heads`.
---@field value_dim? integer By default `key_dim`.
---@field fused_projections? boolean Qwen3-Next's `in_proj_qkvz` and `in_proj_ba`, which go by key head, in place of
---`in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`.
---@field [string] any

local OPTIONS = check.merge(parameter.PLACE, {
  d_model = { "count", required = true },
  num_heads = { "count", required = true },
  num_key_heads = { "count" },
  key_dim = { "count", 128 },
  value_dim = { "count" },
  kernel_size = { "count", 4 },
  eps = { "nonnegative", 1e-6 },
  fused_projections = { "boolean", false },
})
schemas.register(OPTIONS, "moe.nn.GatedDeltaNet")
schemas.register(calls.OPTIONS, "nn.GatedDeltaNet:forward")

function GatedDeltaNet:init(options)
  local o = check.options("GatedDeltaNet", OPTIONS, options)
  local heads, key_heads, value_dim = o.num_heads, o.num_key_heads or o.num_heads, o.value_dim or o.key_dim
  if heads % key_heads ~= 0 then
    check.fail("GatedDeltaNet: num_key_heads = %d does not divide the %d heads", key_heads, heads)
  end
  local place, values = { dtype = o.dtype, device = o.device }, heads * value_dim
  local channels, linear = 2 * key_heads * o.key_dim + values, check.merge(place, { bias = false })
  if o.fused_projections then
    self.in_proj_qkvz = Linear(o.d_model, channels + values, linear)
    self.in_proj_ba = Linear(o.d_model, 2 * heads, linear)
  else
    self.in_proj_qkv = Linear(o.d_model, channels, linear)
    self.in_proj_z = Linear(o.d_model, values, linear)
    self.in_proj_b = Linear(o.d_model, heads, linear)
    self.in_proj_a = Linear(o.d_model, heads, linear)
  end
  self.conv1d =
    CausalConv1d(check.merge(place, { channels = channels, kernel_size = o.kernel_size, activation = "silu" }))
  -- The heads start with memories of about 10 to 400 positions.
  self.A_log = parameter.placed(o, { heads }, { uniform = 2 })
  self.dt_bias = parameter.placed(o, { heads }, { constant = -4 })
  self.norm = RMSNorm(value_dim, check.merge(place, { eps = o.eps }))
  self.out_proj = Linear(values, o.d_model, linear)
  self._sizes = { heads = heads, key_heads = key_heads, key_dim = o.key_dim, value_dim = value_dim }
end

-- [batch, positions, groups * the sum of the widths] to one [batch, positions, groups * width] for each width.
local function ungrouped(y, groups, widths)
  local parts = y:view(#y, y:size(2), groups, y:size(3) / groups):split(widths, 4)
  for i, part in ipairs(parts) do
    parts[i] = part:flatten(3)
  end
  return unpack(parts)
end

-- The queries, keys and values together, the output's gate, and the logits of the write strength and of the step size.
local function projections(self, x)
  if not self.in_proj_qkvz then return self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_b(x), self.in_proj_a(x) end
  local sizes = self._sizes
  local group = sizes.heads / sizes.key_heads
  local widths = { sizes.key_dim, sizes.key_dim, group * sizes.value_dim, group * sizes.value_dim }
  local q, k, v, z = ungrouped(self.in_proj_qkvz(x), sizes.key_heads, widths)
  return core.cat({ q, k, v }, 3), z, ungrouped(self.in_proj_ba(x), sizes.key_heads, { group, group })
end

function GatedDeltaNet:_mix(x, call)
  local sizes, qkv, z, b, a = self._sizes, projections(self, call:without_padding(x))
  local function as_heads(y, heads) return y:reshape(call.batch, call.count, heads, y:size(3) / heads) end
  local keys = sizes.key_heads * sizes.key_dim
  local q, k, v = unpack(self.conv1d(qkv, call):split({ keys, keys, sizes.heads * sizes.value_dim }, 3))
  q, k, v = as_heads(q, sizes.key_heads), as_heads(k, sizes.key_heads), as_heads(v, sizes.heads)
  local log_decay = -self.A_log:float():exp() * (a:float() + self.dt_bias:float()):softplus()
  local out = call:recur(self, function(state, starts)
    local options = { state = state, starts = starts, normalize = true }
    return functional.gated_delta_rule(q, k, v, log_decay, b:sigmoid(), options)
  end)
  return self.out_proj(self.norm(out):flatten(3) * z:silu())
end

---@param x moe.Tensor [batch, positions, d_model]
---@param options? moe.CausalOptions
---@return moe.Tensor
function GatedDeltaNet:forward(x, options) return calls.run(self, x, options) end

function GatedDeltaNet:summary()
  return ("%d heads of %d x %d"):format(self._sizes.heads, self._sizes.key_dim, self._sizes.value_dim)
end

return GatedDeltaNet --[[@as fun(options: moe.GatedDeltaNetOptions): moe.nn.GatedDeltaNet]]
