local settings = require "moe.models.decoder.settings"

local function derive(c)
  local period = c.sliding_window and c.sliding_window_pattern or 1
  c.layer_types = c.layer_types or settings.full_attention_every(c, period, "sliding_attention")
end

return {
  extends = "glm4_moe",
  class = "ExaoneMoeForCausalLM",
  settings = {
    sliding_window = 4096,
    sliding_window_pattern = 4,
    layer_types = false,
    max_position_embeddings = 2048,
    mlp_layer_types = false,
    num_experts = 64,
    moe_intermediate_size = 1024,
    routed_scaling_factor = 2.5,
  },
  options = { sliding_window_pattern = { "count" } },
  fixed = { qk_norm = "head" },
  without = "qkv_bias use_qk_norm partial_rotary_factor",
  layer_types = { "sliding_attention", "full_attention" },
  derive = derive,
  -- Beside layers with a window, those with full attention know no positions.
  attention = function(c, layer)
    return c.sliding_window and layer.type == "full_attention" and { rotary = false } or {}
  end,
  aliases = { num_experts = { "num_experts" }, n_shared_experts = { "num_shared_experts" }, qkv_bias = {} },
  absent = { num_key_value_heads = 32, pad_token_id = 0 },
  -- The pattern may be a word such as "LLLG", and layer_types then spells it out.
  read = function(stored)
    stored.sliding_window_pattern = not stored.layer_types and stored.sliding_window_pattern or nil
  end,
  names = { ["mlp.policy.expert_bias"] = { "mlp.e_score_correction_bias", "mlp.gate.e_score_correction_bias" } },
}
