-- A bfloat16 decoder of Qwen3-MoE's architecture, with random weights.
local moe = require "moe"

local qwen3 = { PATHS = { "wgmma_experts", "cutlass_experts", "cudnn_attention", "cudnn_attention_backward" } }

---@return moe.models.Decoder
function qwen3.new(sizes)
  return moe.models.Decoder {
    model_type = "qwen3_moe",
    vocab_size = sizes.vocabulary,
    hidden_size = sizes.d_model,
    intermediate_size = sizes.d_ff,
    num_hidden_layers = sizes.layers,
    num_attention_heads = sizes.heads,
    num_key_value_heads = sizes.kv_heads,
    head_dim = sizes.head_dim,
    num_experts = sizes.experts,
    num_experts_per_tok = sizes.top_k,
    moe_intermediate_size = sizes.d_ff,
    norm_topk_prob = true,
    router_aux_loss_coef = 0,
    max_position_embeddings = 40960,
    rope_theta = 1e6,
    dtype = "bfloat16",
  }
end

---@return string
function qwen3.describe(sizes)
  local text = "Qwen3-MoE, %d layers of %d, %d of %d experts of %d"
  return text:format(sizes.layers, sizes.d_model, sizes.top_k, sizes.experts, sizes.d_ff)
end

return qwen3
