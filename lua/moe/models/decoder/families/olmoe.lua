return {
  class = "OlmoeForCausalLM",
  settings = {
    num_experts = 64,
    num_experts_per_tok = 8,
    norm_topk_prob = false,
    router_aux_loss_coef = 0.01,
    attention_bias = false,
    clip_qkv = false,
    rms_norm_eps = 1e-5,
  },
  fixed = { qk_norm = "projection" },
  absent = { max_position_embeddings = 4096, pad_token_id = 1 },
}
