local check = require "moe.util.check"
local settings = require "moe.models.decoder.settings"

local function derive(c, owner)
  -- The sum of the weights is kept above moe_norm_min. While that is small, adding it comes to the same.
  if c.moe_norm_min > 1e-6 then check.fail("%s: a moe_norm_min above 1e-6 is not supported", owner) end
  local last = c.moe_layer_end_index == -1 and math.huge or c.moe_layer_end_index
  c.mlp_only_layers = settings.layers_where(
    c,
    function(id) return id > last or (id + 1) % c.moe_layer_interval ~= 0 end
  )
  c.mlp_bias, c.lm_head_bias, c.topk_norm_eps = c.attention_bias, c.attention_bias, c.moe_norm_min
end

return {
  class = "Ernie4_5_MoeForCausalLM",
  settings = {
    attention_bias = false,
    max_position_embeddings = 131072,
    rope_theta = 5e5,
    rms_norm_eps = 1e-5,
    tie_word_embeddings = true,
    first_k_dense_replace = 1,
    moe_layer_end_index = -1,
    moe_layer_interval = 1,
    num_experts = 64,
    num_experts_per_tok = 6,
    moe_intermediate_size = 1536,
    n_shared_experts = 2,
    moe_norm_min = 1e-12,
    router_aux_loss_coef = 0.001,
  },
  options = { moe_layer_end_index = { "integer" }, moe_layer_interval = { "count" }, moe_norm_min = { "nonnegative" } },
  fixed = { attention_dropout = 0, rope_interleave = true, use_expert_bias = true, norm_topk_prob = true },
  derive = derive,
  aliases = {
    attention_bias = { "use_bias" },
    first_k_dense_replace = { "moe_layer_start_index" },
    num_experts = { "moe_num_experts" },
    num_experts_per_tok = { "moe_k" },
    n_shared_experts = { "moe_num_shared_experts" },
  },
  absent = { num_key_value_heads = 4, pad_token_id = 0 },
  keys = "moe_capacity",
  implied = { moe_gate = "topk", moe_use_aux_free = true },
  names = {
    ["mlp.policy.expert_bias"] = {
      "mlp.moe_statics.e_score_correction_bias",
      "mlp.gate.moe_statics.e_score_correction_bias",
    },
  },
  shapes = { ["mlp.policy.expert_bias"] = function(shape) return { 1, shape[1] } end },
}
