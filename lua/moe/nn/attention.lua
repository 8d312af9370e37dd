local Linear = require "moe.nn.linear"
local Module = require "moe.nn.module"
local check = require "moe.util.check"
local core = require "moe.core"
local parameter = require "moe.nn.parameter"
local schemas = require "moe.util.schemas"

---Multi-head self-attention. `qkv` gives its values in the order [q, k, v][head][d_kv].
---@class moe.nn.SelfAttention: moe.Module
---@field qkv moe.nn.Linear
---@field out moe.nn.Linear
---@field num_heads integer
---@field d_kv integer
---@field causal boolean
---@field dropout number On the attention weights.
---@overload fun(x: moe.Tensor, options: table?): moe.Tensor
local SelfAttention = Module:extend("SelfAttention")

local OPTIONS = check.merge(parameter.PLACE, {
  d_model = { "count", required = true },
  num_heads = { "count", required = true },
  d_kv = { "count" },
  causal = { "boolean", false },
  bias = { "boolean", true },
  dropout = { "rate", 0 },
})
schemas.register(OPTIONS, "moe.nn.SelfAttention")

function SelfAttention:init(options)
  local o = check.options("SelfAttention", OPTIONS, options)
  self.d_kv = check.value("SelfAttention", "d_model / num_heads", "count", o.d_kv or o.d_model / o.num_heads)
  self.num_heads, self.causal, self.dropout = o.num_heads, o.causal, o.dropout
  local linear = { bias = o.bias, dtype = o.dtype, device = o.device }
  self.qkv = Linear(o.d_model, 3 * o.num_heads * self.d_kv, linear)
  self.out = Linear(o.num_heads * self.d_kv, o.d_model, linear)
end

local CALL = { mask = { "tensor" } }
schemas.register(CALL, "nn.SelfAttention:forward")

---@param x moe.Tensor [batch, positions, d_model]
---@param options? { mask: moe.Tensor? } The mask broadcasts to [batch, heads, positions, positions].
---@return moe.Tensor
function SelfAttention:forward(x, options)
  local mask, shape = check.options("SelfAttention", CALL, options).mask, core.Tensor.shape(x)
  if #shape ~= 3 then
    check.fail("SelfAttention: the input must be [batch, positions, d_model], not %s", check.shape_text(shape))
  end
  local heads = self.qkv(x):view(shape[1], shape[2], 3 * self.num_heads, self.d_kv):split(self.num_heads, 3)
  local q, k, v = heads[1]:transpose(2, 3), heads[2]:transpose(2, 3), heads[3]:transpose(2, 3)
  local mixed = core.ops.attention(q, k, v, mask, self.causal, nil, self.training and self.dropout or 0)
  return self.out(mixed:transpose(2, 3):flatten(3))
end

function SelfAttention:summary()
  return ("%d heads of %d%s"):format(self.num_heads, self.d_kv, self.causal and ", causal" or "")
end

return SelfAttention --[[@as fun(options: table): moe.nn.SelfAttention]]
