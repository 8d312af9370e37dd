local settings = require "moe.models.decoder.settings"

local YARN = { rope_type = "yarn", factor = 32, truncate = false, original_max_position_embeddings = 4096 }

return {
  class = "GptOssForCausalLM",
  settings = {
    head_dim = 64,
    attention_bias = true,
    sliding_window = 128,
    layer_types = false,
    max_position_embeddings = 131072,
    rope_theta = 150000,
    rope_scaling = YARN,
    rms_norm_eps = 1e-5,
    num_experts = 128,
    num_experts_per_tok = 4,
    router_aux_loss_coef = 0.001,
    swiglu_limit = 7,
    swiglu_alpha = 1.702,
  },
  options = { swiglu_limit = { "positive" }, swiglu_alpha = { "positive" } },
  fixed = { norm_topk_prob = true, activation = "clamped_swiglu" },
  layer_types = { "sliding_attention", "full_attention" },
  derive = function(c) c.layer_types = c.layer_types or settings.full_attention_every(c, 2, "sliding_attention") end,
  attention = { sinks = true },
  experts = function(c)
    return { bias = true, gate_bias = true, swiglu_limit = c.swiglu_limit, swiglu_alpha = c.swiglu_alpha }
  end,
  aliases = { num_experts = { "num_local_experts" } },
  absent = { num_key_value_heads = 8 },
  keys = "experts_per_token initial_context_length",
  read = function(stored) stored.hidden_act = nil end, -- It says silu, and transformers never reads it.
  stored_experts = "interleaved",
  names = { ["mlp.gate"] = "mlp.router" },
}
