return {
  extends = "qwen2_moe",
  class = "Qwen3MoeForCausalLM",
  settings = { num_experts_per_tok = 8, attention_bias = false },
  fixed = { qkv_bias = false, qk_norm = "head", shared_expert_intermediate_size = 0 },
  experts = {},
  absent = { num_key_value_heads = 4, num_experts = 128, moe_intermediate_size = 768 },
  keeps_empty_shared_experts = false,
}
