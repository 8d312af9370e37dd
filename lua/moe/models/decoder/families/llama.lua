return { class = "LlamaForCausalLM", settings = { attention_bias = false, mlp_bias = false } }
