return {
  class = "GraniteMoeForCausalLM",
  settings = {
    num_experts = 8,
    num_experts_per_tok = 2,
    router_aux_loss_coef = 0.001,
    attention_bias = false,
    embedding_multiplier = 1,
    attention_multiplier = 1,
    residual_multiplier = 1,
    logits_scaling = 1,
  },
  fixed = { norm_topk_prob = true },
  aliases = { num_experts = { "num_local_experts" } },
  stored_experts = "stacked",
  names = {
    ["mlp.gate"] = { "block_sparse_moe.router.layer", "block_sparse_moe.router" },
    ["mlp.experts.gate_up_proj"] = { "block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj" },
    ["mlp.experts.down_proj"] = { "block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj" },
  },
}
