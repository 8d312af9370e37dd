return {
  class = "MistralForCausalLM",
  settings = { sliding_window = 4096 },
  absent = { num_key_value_heads = 8, max_position_embeddings = 131072 },
}
