local Linear = require "moe.nn.linear"
local Module = require "moe.nn.module"
local RMSNorm = require("moe.nn.norm").RMSNorm
local calls = require "moe.nn.causal.call"
local check = require "moe.util.check"
local core = require "moe.core"
local is_plain_linear = require "moe.nn.is_plain_linear"
local is_readable = require("moe.tensor.stored_weights").is_readable
local parameter = require "moe.nn.parameter"
local schemas = require "moe.util.schemas"

---DeepSeek's multi-head latent attention. All heads' keys and values are made from one short vector for each position,
---and a cache holds only that and one rotary key.
---@class moe.nn.LatentAttention: moe.Module
---@field q_proj? moe.nn.Linear Or with `q_lora_rank`, the next three.
---@field q_a_proj? moe.nn.Linear
---@field q_a_layernorm? moe.nn.RMSNorm
---@field q_b_proj? moe.nn.Linear
---@field kv_a_proj_with_mqa moe.nn.Linear Gives the latent vector, and then the rotary key.
---@field kv_a_layernorm moe.nn.RMSNorm
---@field kv_b_proj moe.nn.Linear Gives each head's key, and then its value.
---@field o_proj moe.nn.Linear
---@field rotary? moe.nn.RotaryEmbedding
---@overload fun(x: moe.Tensor, options: moe.CausalOptions?): moe.Tensor
local LatentAttention = Module:extend("LatentAttention")

---@class moe.LatentAttentionOptions
---@field kv_lora_rank integer The width of the latent vector.
---@field q_lora_rank? integer Has the queries pass through so narrow a vector too.
---@field qk_nope_head_dim integer The part of a query or key that knows no position.
---@field qk_rope_head_dim integer The part that `rotary` turns.
---@field rotary? moe.nn.RotaryEmbedding
---@field scale? number By default 1 / sqrt of those two parts' sum.
---@field [string] any

local OPTIONS = check.merge(parameter.PLACE, {
  d_model = { "count", required = true },
  num_heads = { "count", required = true },
  kv_lora_rank = { "count", required = true },
  q_lora_rank = { "count" },
  qk_nope_head_dim = { "count", required = true },
  qk_rope_head_dim = { "count", required = true },
  v_head_dim = { "count", required = true },
  rotary = { "callable" },
  scale = { "number" },
  bias = { "boolean", false },
  dropout = { "rate", 0 },
})
schemas.register(OPTIONS, "moe.nn.LatentAttention")
schemas.register(calls.OPTIONS, "nn.LatentAttention:forward")

local MAX_HEAD_DIM = 576 -- Of the attention kernel.

function LatentAttention:init(options)
  local o = check.options("LatentAttention", OPTIONS, options)
  local place, heads = { dtype = o.dtype, device = o.device }, o.num_heads
  local outer, inner = check.merge(place, { bias = o.bias }), check.merge(place, { bias = false })
  local query_dim = o.qk_nope_head_dim + o.qk_rope_head_dim
  if o.q_lora_rank then
    self.q_a_proj = Linear(o.d_model, o.q_lora_rank, outer)
    self.q_a_layernorm = RMSNorm(o.q_lora_rank, place)
    self.q_b_proj = Linear(o.q_lora_rank, heads * query_dim, inner)
  else
    self.q_proj = Linear(o.d_model, heads * query_dim, inner)
  end
  self.kv_a_proj_with_mqa = Linear(o.d_model, o.kv_lora_rank + o.qk_rope_head_dim, outer)
  self.kv_a_layernorm = RMSNorm(o.kv_lora_rank, place)
  self.kv_b_proj = Linear(o.kv_lora_rank, heads * (o.qk_nope_head_dim + o.v_head_dim), inner)
  self.o_proj = Linear(heads * o.v_head_dim, o.d_model, outer)
  self.rotary, self.scale, self.dropout = o.rotary, o.scale or query_dim ^ -0.5, o.dropout
  self._sizes =
    { heads = heads, rank = o.kv_lora_rank, nope = o.qk_nope_head_dim, rope = o.qk_rope_head_dim, value = o.v_head_dim }
end

-- The first `width` elements along a dimension, and the others.
local function cut(x, dim, width) return x:narrow(dim, 1, width), x:narrow(dim, width + 1, x:size(dim) - width) end

local function as_heads(y, heads) return y:view(#y, y:size(2), heads, y:size(3) / heads):transpose(2, 3) end

-- `latents` is [batch, 1, keys, rank + rope].
local function attend_expanded(self, q_nope, q_rope, latents, visible, o)
  local sizes = self._sizes
  local latent, k_rope = cut(latents, 4, sizes.rank)
  local k_nope, v = cut(as_heads(self.kv_b_proj(latent:squeeze(2)), sizes.heads), 4, sizes.nope)
  local k = core.cat({ k_nope, k_rope:expand(#latents, sizes.heads, latents:size(3), sizes.rope) }, 4)
  return visible:attend(core.cat({ q_nope, q_rope }, 4), k, v, o)
end

-- For one query it is cheaper to move kv_b_proj to the query's side and to the output's, and read the cache as it is.
local function attend_absorbed(self, q_nope, q_rope, latents, visible, o)
  local sizes, batch = self._sizes, #latents
  local to_keys, to_values = cut(self.kv_b_proj.weight:view(sizes.heads, -1, sizes.rank), 2, sizes.nope)
  local q_latent = q_nope:squeeze(3):transpose(1, 2):matmul(to_keys):transpose(1, 2):unsqueeze(3)
  local out = visible:attend(core.cat({ q_latent, q_rope }, 4), latents, latents:narrow(4, 1, sizes.rank), o)
  out = out:view(batch, sizes.heads, sizes.rank):transpose(1, 2):matmul(to_values:transpose(2, 3))
  return out:transpose(1, 2):reshape(batch, 1, sizes.heads * sizes.value)
end

function LatentAttention:_mix(x, call)
  local sizes, visible = self._sizes, call:visible_keys()
  local q = self.q_proj and self.q_proj(x) or self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
  local q_nope, q_rope = cut(as_heads(q, sizes.heads), 4, sizes.nope)
  local latent, k_rope = cut(self.kv_a_proj_with_mqa(x), 3, sizes.rank)
  local latents =
    core.cat({ self.kv_a_layernorm(latent):unsqueeze(2), call:rotate(k_rope:unsqueeze(2), self.rotary) }, 4)
  local absorbs = call.cache and call.count == 1 and latents:size(4) <= MAX_HEAD_DIM and is_plain_linear(self.kv_b_proj)
  local attend = absorbs and not self.kv_b_proj.bias and is_readable(self.kv_b_proj.weight) and attend_absorbed
    or attend_expanded
  local o = { scale = self.scale, dropout = self.training and self.dropout or 0 }
  latents = call:with_cached(self.kv_a_proj_with_mqa, latents, visible)
  return self.o_proj(attend(self, q_nope, call:rotate(q_rope, self.rotary), latents, visible, o))
end

---@param x moe.Tensor [batch, positions, d_model]
---@param options? moe.CausalOptions
---@return moe.Tensor
function LatentAttention:forward(x, options) return calls.run(self, x, options) end

function LatentAttention:summary()
  local sizes = self._sizes
  return ("%d heads of %d + %d, from %d"):format(sizes.heads, sizes.nope, sizes.rope, sizes.rank)
end

return LatentAttention --[[@as fun(options: moe.LatentAttentionOptions): moe.nn.LatentAttention]]
