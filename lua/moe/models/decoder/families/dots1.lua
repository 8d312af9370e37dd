local settings = require "moe.models.decoder.settings"

local function derive(c)
  local function type_of(id)
    return c.sliding_window and id >= c.max_window_layers and "sliding_attention" or "full_attention"
  end
  c.layer_types = c.layer_types or settings.by_layer(c, type_of)
end

return {
  extends = "glm4_moe",
  class = "Dots1ForCausalLM",
  settings = {
    attention_bias = false,
    sliding_window = 4096,
    max_window_layers = 62,
    layer_types = false,
    max_position_embeddings = 2048,
    rms_norm_eps = 1e-6,
    first_k_dense_replace = 0,
    num_experts = false,
    num_experts_per_tok = false,
    norm_topk_prob = false,
  },
  options = { max_window_layers = { "natural" } },
  fixed = { qk_norm = "head" },
  without = "qkv_bias use_qk_norm partial_rotary_factor",
  layer_types = { "sliding_attention", "full_attention" },
  derive = derive,
  aliases = { qkv_bias = {} },
  absent = { num_key_value_heads = 32 },
  implied = { moe_layer_freq = 1, scoring_func = "noaux_tc" },
}
