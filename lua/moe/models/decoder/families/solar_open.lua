return {
  extends = "glm4_moe",
  class = "SolarOpenForCausalLM",
  settings = { head_dim = 128, rope_theta = 1e6, moe_intermediate_size = 1280 },
  fixed = { first_k_dense_replace = 0, use_qk_norm = false },
  without = "intermediate_size partial_rotary_factor",
  keys = "intermediate_size",
}
