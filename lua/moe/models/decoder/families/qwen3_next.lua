local check = require "moe.util.check"
local nn = require "moe.nn"
local settings = require "moe.models.decoder.settings"

local function derive(c)
  c.layer_types = c.layer_types or settings.full_attention_every(c, c.full_attention_interval, "linear_attention")
end

local function linear_attention(c, layer)
  if layer.type ~= "linear_attention" then return nil end
  local options = {
    d_model = c.hidden_size,
    num_heads = c.linear_num_value_heads,
    num_key_heads = c.linear_num_key_heads,
    key_dim = c.linear_key_head_dim,
    value_dim = c.linear_value_head_dim,
    kernel_size = c.linear_conv_kernel_dim,
    eps = c.rms_norm_eps,
    fused_projections = c.linear_fused_projections,
  }
  return nn.GatedDeltaNet(check.merge(layer.place, options)), "linear_attn"
end

return {
  extends = "qwen2_moe",
  class = "Qwen3NextForCausalLM",
  settings = {
    attention_bias = false,
    head_dim = 256,
    partial_rotary_factor = 0.25,
    layer_types = false,
    full_attention_interval = 4,
    linear_num_value_heads = 32,
    linear_num_key_heads = 16,
    linear_key_head_dim = 128,
    linear_value_head_dim = 128,
    linear_conv_kernel_dim = 4,
    num_experts_per_tok = 10,
    shared_expert_intermediate_size = 512,
    norm_topk_prob = true,
  },
  options = {
    full_attention_interval = { "count" },
    linear_num_value_heads = { "count" },
    linear_num_key_heads = { "count" },
    linear_key_head_dim = { "count" },
    linear_value_head_dim = { "count" },
    linear_conv_kernel_dim = { "count" },
    linear_fused_projections = { "boolean" },
  },
  fixed = { qkv_bias = false, qk_norm = "head", zero_centered_norm = true, linear_fused_projections = true },
  layer_types = { "linear_attention", "full_attention" },
  derive = derive,
  attention = { gated = true },
  mixer = linear_attention,
  absent = { num_key_value_heads = 2, num_experts = 512, moe_intermediate_size = 512 },
}
