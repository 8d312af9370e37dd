local check = require "moe.util.check"

-- For text, the three axes of the multimodal positions are equal.
local function without_mrope(stored)
  for _, name in ipairs { "rope_parameters", "rope_scaling" } do
    if type(stored[name]) == "table" then
      stored[name] = check.merge(stored[name])
      stored[name].mrope_section, stored[name].mrope_interleaved = nil, nil
    end
  end
end

return {
  extends = "qwen3_next",
  class = "Qwen3_5MoeForCausalLM",
  wrapper = "qwen3_5_moe",
  settings = { num_experts_per_tok = 8 },
  fixed = { norm_topk_prob = true, linear_fused_projections = false },
  without = "intermediate_size decoder_sparse_step mlp_only_layers",
  absent = { num_experts = 256 },
  keys = "intermediate_size",
  implied = { attn_output_gate = true, mamba_ssm_dtype = "float32" },
  read = without_mrope,
  stored_experts = "stacked",
}
