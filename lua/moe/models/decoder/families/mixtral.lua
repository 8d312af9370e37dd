return {
  class = "MixtralForCausalLM",
  settings = {
    num_experts = 8,
    num_experts_per_tok = 2,
    router_aux_loss_coef = 0.001,
    router_jitter_noise = 0,
    sliding_window = false,
    rope_theta = 1e6,
    rms_norm_eps = 1e-5,
  },
  fixed = { norm_topk_prob = true },
  aliases = { num_experts = { "num_local_experts" } },
  absent = { num_key_value_heads = 8, max_position_embeddings = 131072 },
  names = {
    mlp = { "block_sparse_moe", "mlp" },
    ["mlp.experts.*.gate_proj"] = "block_sparse_moe.experts.*.w1",
    ["mlp.experts.*.up_proj"] = "block_sparse_moe.experts.*.w3",
    ["mlp.experts.*.down_proj"] = "block_sparse_moe.experts.*.w2",
  },
}
