local blocks = require "moe.models.decoder.blocks"
local core = require "moe.core"
local nn = require "moe.nn"

---Attention, or a block in its place, and then a feed-forward layer, each after a norm and each added to its input.
---@class moe.models.DecoderLayer: moe.Module
---@field mlp moe.nn.MLP|moe.nn.MoE
---@overload fun(x: moe.Tensor, call: moe.CausalCall): moe.Tensor
local Layer = nn.Module:extend("DecoderLayer")

function Layer:init(config, layer)
  self.input_layernorm = blocks.norm(config, layer)
  local mixer, field
  if layer.family.mixer then
    mixer, field = layer.family.mixer(config, layer)
  end
  self._mixer = mixer and field or "self_attn"
  self[self._mixer] = mixer or blocks.attention(config, layer)
  self.post_attention_layernorm = blocks.norm(config, layer)
  self.mlp = blocks.feed_forward(config, layer)
  self.residual_multiplier, self.router_jitter_noise = config.residual_multiplier, config.router_jitter_noise
end

local function add(x, factor, branch) return x + (factor == 1 and branch or factor * branch) end

-- As in transformers, the experts get the noise too, and not only the router.
local function jittered(x, noise)
  local uniform = core.rand(x:shape(), "float32", x.device, "local")
  return x * (uniform * (2 * noise) + (1 - noise)):to(x.dtype)
end

---@nodoc
function Layer:forward(x, call)
  x = add(x, self.residual_multiplier, self[self._mixer](self.input_layernorm(x), call))
  local normed = self.post_attention_layernorm(x)
  if self.training and self.router_jitter_noise > 0 then normed = jittered(normed, self.router_jitter_noise) end
  return add(x, self.residual_multiplier, self.mlp(normed, call.routing))
end

return Layer --[[@as any]]
