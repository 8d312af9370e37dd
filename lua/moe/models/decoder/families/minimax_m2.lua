local function read(stored)
  if tonumber(stored.rotary_dim) and not stored.partial_rotary_factor then
    stored.partial_rotary_factor = stored.rotary_dim / (tonumber(stored.head_dim) or 128)
  end
end

return {
  extends = "mixtral",
  class = "MiniMaxM2ForCausalLM",
  settings = {
    head_dim = 128,
    partial_rotary_factor = 1,
    rope_theta = 5e6,
    rms_norm_eps = 1e-6,
    num_experts = 256,
    num_experts_per_tok = 8,
  },
  fixed = { qk_norm = "projection", scoring_func = "sigmoid", use_expert_bias = true },
  without = "sliding_window",
  absent = { max_position_embeddings = 196608 },
  keys = "rotary_dim attn_type_list use_mtp mtp_transformer_layers num_mtp_modules",
  implied = { use_qk_norm = true, qk_norm_type = "per_layer", use_routing_bias = true, shared_intermediate_size = 0 },
  read = read,
  names = {
    ["mlp.policy.expert_bias"] = { "block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias" },
  },
}
