local Linear = require "moe.nn.linear"
local Module = require "moe.nn.module"
local RMSNorm = require("moe.nn.norm").RMSNorm
local calls = require "moe.nn.causal.call"
local check = require "moe.util.check"
local parameter = require "moe.nn.parameter"
local schemas = require "moe.util.schemas"

---Causal self-attention, in which groups of query heads share a head of keys and values.
---@class moe.nn.GroupedQueryAttention: moe.Module
---@field q_proj moe.nn.Linear With `gated`, each head's query is followed by its gate.
---@field k_proj moe.nn.Linear
---@field v_proj moe.nn.Linear
---@field o_proj moe.nn.Linear
---@field q_norm? moe.nn.RMSNorm
---@field k_norm? moe.nn.RMSNorm
---@field sinks? moe.Tensor [heads]
---@field rotary? moe.nn.RotaryEmbedding
---@overload fun(x: moe.Tensor, options: moe.CausalOptions?): moe.Tensor
local Attention = Module:extend("GroupedQueryAttention")

---@class moe.GroupedQueryAttentionOptions
---@field num_kv_heads? integer By default `num_heads`.
---@field head_dim? integer By default d_model / num_heads.
---@field rotary? moe.nn.RotaryEmbedding Without it, the layer knows no positions.
---@field sliding_window? integer A query sees so many keys at most, its own included.
---@field chunk_size? integer A query sees only its own run of so many positions.
---@field sinks? boolean Gives each head one more score, which is learnt and has no value.
---@field gated? boolean Multiplies the heads' outputs by a sigmoid of the input.
---@field qk_norm? "head"|"projection" What queries and keys are normalized over.
---@field norm? table The options of those two nn.RMSNorm.
---@field norm_after_rotary? boolean
---@field clip_qkv? number
---@field scale? number By default 1 / sqrt(head_dim).
---@field output_bias? boolean By default as `bias`, which is for the other projections.
---@field [string] any

local OPTIONS = check.merge(parameter.PLACE, {
  d_model = { "count", required = true },
  num_heads = { "count", required = true },
  num_kv_heads = { "count" },
  head_dim = { "count" },
  rotary = { "callable" },
  sliding_window = { "count" },
  chunk_size = { "count" },
  sinks = { "boolean", false },
  gated = { "boolean", false },
  qk_norm = { { "head", "projection" } },
  norm = { "table" },
  norm_after_rotary = { "boolean", false },
  clip_qkv = { "positive" },
  scale = { "number" },
  bias = { "boolean", false },
  output_bias = { "boolean" },
  dropout = { "rate", 0 },
})
schemas.register(OPTIONS, "moe.nn.GroupedQueryAttention")
schemas.register(calls.OPTIONS, "nn.GroupedQueryAttention:forward")

local function checked(owner, options)
  local o = check.options(owner, OPTIONS, options)
  o.num_kv_heads = o.num_kv_heads or o.num_heads
  o.head_dim = check.value(owner, "d_model / num_heads", "count", o.head_dim or o.d_model / o.num_heads)
  if o.output_bias == nil then o.output_bias = o.bias end
  if o.num_heads % o.num_kv_heads ~= 0 then
    check.fail("%s: num_kv_heads = %d does not divide the %d heads", owner, o.num_kv_heads, o.num_heads)
  end
  if o.sliding_window and o.chunk_size then check.fail("%s: give sliding_window or chunk_size, not both", owner) end
  if not o.qk_norm and (o.norm or o.norm_after_rotary) then
    check.fail("%s: norm and norm_after_rotary need qk_norm", owner)
  end
  if o.qk_norm == "projection" and o.norm_after_rotary then
    check.fail("%s: norm_after_rotary needs qk_norm = 'head'", owner)
  end
  return o
end

-- Each becomes a field, which is false where the option is absent.
local SETTINGS =
  "num_heads num_kv_heads head_dim sliding_window chunk_size gated qk_norm norm_after_rotary clip_qkv scale dropout"

function Attention:init(options)
  local o = checked(self.class_name, options)
  local place, queries, keys =
    { dtype = o.dtype, device = o.device }, o.num_heads * o.head_dim, o.num_kv_heads * o.head_dim
  local linear = check.merge(place, { bias = o.bias })
  self.q_proj = Linear(o.d_model, (o.gated and 2 or 1) * queries, linear)
  self.k_proj = Linear(o.d_model, keys, linear)
  self.v_proj = Linear(o.d_model, keys, linear)
  self.o_proj = Linear(queries, o.d_model, check.merge(place, { bias = o.output_bias }))
  if o.qk_norm then
    self.q_norm = RMSNorm(o.qk_norm == "head" and o.head_dim or queries, check.merge(place, o.norm))
    self.k_norm = RMSNorm(o.qk_norm == "head" and o.head_dim or keys, check.merge(place, o.norm))
  end
  self.sinks = o.sinks and parameter.placed(o, { o.num_heads }, { constant = 0 }) or nil
  for name in SETTINGS:gmatch("%S+") do
    self[name] = o[name] or false
  end
  self.rotary = o.rotary
end

-- The settings that count for a call: sliding_window, clip_qkv, scale and dropout.
function Attention:_settings() return self end

-- [batch, positions, heads * head_dim] to [batch, heads, positions, head_dim]
function Attention:_heads(y, call, norm, rotary)
  local norm_first, limit = norm and not self.norm_after_rotary, self:_settings().clip_qkv
  if norm_first and self.qk_norm == "projection" then y = norm(y) end
  y = y:view(call.batch, call.count, y:size(3) / self.head_dim, self.head_dim)
  if norm_first and self.qk_norm ~= "projection" then y = norm(y) end
  if limit then y = y:clamp(-limit, limit) end
  y = call:rotate(y:transpose(2, 3), rotary)
  return norm and not norm_first and norm(y) or y
end

function Attention:_queries(projected, call) return self:_heads(projected, call, self.q_norm, self.rotary) end

function Attention:_keys_and_values(x, call, visible)
  local k, v = self:_heads(self.k_proj(x), call, self.k_norm, self.rotary), self:_heads(self.v_proj(x), call)
  return call:with_cached(self.k_proj, k, visible), call:with_cached(self.v_proj, v, visible)
end

local function without_gate(self, projected)
  if not self.gated then return projected end
  local halves = projected:view(#projected, projected:size(2), self.num_heads, 2 * self.head_dim):chunk(2, 4)
  return halves[1]:flatten(3), halves[2]:flatten(3)
end

function Attention:_mix(x, call)
  local settings = self:_settings()
  local visible = call:visible_keys(settings.sliding_window or nil, self.chunk_size or nil)
  local projected, gate = without_gate(self, self.q_proj(x))
  local q, k, v = self:_queries(projected, call), self:_keys_and_values(x, call, visible)
  local dropout = self.training and settings.dropout or 0
  local out = visible:attend(q, k, v, { scale = settings.scale or nil, dropout = dropout, sinks = self.sinks })
  return self.o_proj(gate and out * gate:sigmoid() or out)
end

---@param x moe.Tensor [batch, positions, d_model]
---@param options? moe.CausalOptions
---@return moe.Tensor
function Attention:forward(x, options) return calls.run(self, x, options) end

function Attention:summary()
  local window, chunk = self:_settings().sliding_window, self.chunk_size
  local reach = window and (", window %d"):format(window) or chunk and (", chunks of %d"):format(chunk) or ""
  return ("%d heads of %d, %d for keys and values%s"):format(self.num_heads, self.head_dim, self.num_kv_heads, reach)
end

return Attention --[[@as fun(options: moe.GroupedQueryAttentionOptions): moe.nn.GroupedQueryAttention]]
