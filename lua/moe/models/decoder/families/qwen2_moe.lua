return {
  extends = "qwen2",
  class = "Qwen2MoeForCausalLM",
  settings = {
    qkv_bias = true,
    num_experts = false,
    num_experts_per_tok = 4,
    moe_intermediate_size = false,
    shared_expert_intermediate_size = 5632,
    norm_topk_prob = false,
    decoder_sparse_step = 1,
    mlp_only_layers = {},
    router_aux_loss_coef = 0.001,
  },
  experts = { shared_expert_gate = true },
  absent = { num_key_value_heads = 16, num_experts = 60, moe_intermediate_size = 1408 },
  names = { ["mlp.shared_experts"] = "mlp.shared_expert" },
  keeps_empty_shared_experts = true,
}
