local check = require "moe.util.check"
local nn = require "moe.nn"

local function short_conv(c, layer)
  if layer.type ~= "conv" then return nil end
  local options = { d_model = c.hidden_size, kernel_size = c.conv_L_cache, bias = c.conv_bias }
  return nn.ShortConv(check.merge(layer.place, options)), "conv"
end

return {
  class = "Lfm2MoeForCausalLM",
  settings = {
    layer_types = false,
    conv_L_cache = 3,
    conv_bias = false,
    max_position_embeddings = 128000,
    rope_theta = 1e6,
    rms_norm_eps = 1e-5,
    tie_word_embeddings = true,
    first_k_dense_replace = 2,
    num_experts = 32,
    num_experts_per_tok = 4,
    moe_intermediate_size = 1792,
    use_expert_bias = true,
    norm_topk_prob = true,
    routed_scaling_factor = 1,
  },
  options = { conv_L_cache = { "count" }, conv_bias = { "boolean" } },
  fixed = { attention_dropout = 0, qk_norm = "head", scoring_func = "sigmoid", topk_norm_eps = 1e-6 },
  layer_types = { "conv", "full_attention" },
  derive = function(c, owner) check.value(owner, "layer_types", "table", c.layer_types or nil) end,
  mixer = short_conv,
  aliases = {
    rms_norm_eps = { "norm_eps" },
    first_k_dense_replace = { "num_dense_layers" },
    tie_word_embeddings = { "tie_word_embeddings", "tie_embedding" },
  },
  absent = { num_key_value_heads = 8, pad_token_id = 0 },
  names = {
    norm = "embedding_norm",
    input_layernorm = "operator_norm",
    post_attention_layernorm = "ffn_norm",
    ["self_attn.q_norm"] = "self_attn.q_layernorm",
    ["self_attn.k_norm"] = "self_attn.k_layernorm",
    ["self_attn.o_proj"] = "self_attn.out_proj",
    mlp = "feed_forward",
    ["mlp.policy.expert_bias"] = "feed_forward.expert_bias",
    ["mlp.gate_proj"] = "feed_forward.w1",
    ["mlp.up_proj"] = "feed_forward.w3",
    ["mlp.down_proj"] = "feed_forward.w2",
    ["mlp.experts.*.gate_proj"] = "feed_forward.experts.*.w1",
    ["mlp.experts.*.up_proj"] = "feed_forward.experts.*.w3",
    ["mlp.experts.*.down_proj"] = "feed_forward.experts.*.w2",
  },
}
