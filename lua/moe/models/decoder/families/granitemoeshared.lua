return {
  extends = "granitemoe",
  class = "GraniteMoeSharedForCausalLM",
  settings = { shared_expert_intermediate_size = 0 },
  aliases = { shared_expert_intermediate_size = { "shared_intermediate_size" } },
  names = {
    ["mlp.shared_experts.gate_proj"] = "shared_mlp.input_linear",
    ["mlp.shared_experts.up_proj"] = "shared_mlp.input_linear",
    ["mlp.shared_experts.down_proj"] = "shared_mlp.output_linear",
  },
}
