return {
  extends = "qwen2",
  class = "Qwen3ForCausalLM",
  settings = { attention_bias = false, head_dim = 128 },
  fixed = { qkv_bias = false, qk_norm = "head" },
}
