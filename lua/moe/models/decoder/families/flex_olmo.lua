local Layer = require "moe.models.decoder.layer"
local blocks = require "moe.models.decoder.blocks"

-- OLMo 2 normalizes what a branch gives, and not what it gets.
local PostNormLayer = Layer:extend("PostNormDecoderLayer")

function PostNormLayer:init(config, layer)
  self.self_attn = blocks.attention(config, layer)
  self.post_attention_layernorm = blocks.norm(config, layer)
  self.mlp = blocks.feed_forward(config, layer)
  self.post_feedforward_layernorm = blocks.norm(config, layer)
end

function PostNormLayer:forward(x, call)
  x = x + self.post_attention_layernorm(self.self_attn(x, call))
  return x + self.post_feedforward_layernorm((self.mlp(x, call.routing)))
end

return {
  extends = "olmoe",
  class = "FlexOlmoForCausalLM",
  settings = { num_experts = 7, num_experts_per_tok = 5, rms_norm_eps = 1e-6, rope_theta = 5e5 },
  without = "clip_qkv",
  layer = PostNormLayer,
  absent = { pad_token_id = 100277 },
}
