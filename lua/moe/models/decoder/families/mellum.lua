local settings = require "moe.models.decoder.settings"

return {
  extends = "qwen3_moe",
  class = "MellumForCausalLM",
  settings = {
    head_dim = 128,
    sliding_window = 1024,
    layer_types = false,
    rope_parameters = {
      full_attention = { rope_type = "default", rope_theta = 5e5 },
      sliding_attention = { rope_type = "default", rope_theta = 1e4 },
    },
    mlp_layer_types = false,
    norm_topk_prob = true,
  },
  without = "rope_theta rope_scaling decoder_sparse_step mlp_only_layers",
  layer_types = { "sliding_attention", "full_attention" },
  derive = function(c) c.layer_types = c.layer_types or settings.full_attention_every(c, 1, "sliding_attention") end,
  absent = { max_position_embeddings = 131072, num_experts = 64, moe_intermediate_size = 896 },
  keys = "mtp_layer_types mtp_mlp_layer_types",
}
