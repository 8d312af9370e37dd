return {
  class = "Qwen2ForCausalLM",
  fixed = { qkv_bias = true },
  absent = { num_key_value_heads = 32, max_position_embeddings = 32768 },
  keys = "sliding_window max_window_layers", -- They count only under use_sliding_window, which is refused.
}
