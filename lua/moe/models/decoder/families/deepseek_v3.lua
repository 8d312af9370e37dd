local check = require "moe.util.check"
local nn = require "moe.nn"
local rope_types = require "moe.nn.causal.rope_types"

local function derive(c, owner)
  if c.num_key_value_heads ~= c.num_attention_heads then
    check.fail("%s: latent attention needs num_key_value_heads = %d, as the heads", owner, c.num_attention_heads)
  end
  local scaling = c.rope_scaling or {}
  local mscale = rope_types.yarn_mscale(tonumber(scaling.factor) or 1, tonumber(scaling.mscale_all_dim) or 0)
  c.head_dim, c.attention_multiplier =
    c.qk_rope_head_dim, mscale ^ 2 / math.sqrt(c.qk_nope_head_dim + c.qk_rope_head_dim)
  if c.q_lora_rank then check.value(owner, "q_lora_rank, unless false,", "count", c.q_lora_rank) end
  if c.mlp_bias and c.n_shared_experts == 0 then -- transformers would add the bias of an MLP of no width.
    check.fail("%s: mlp_bias with n_shared_experts = 0 is not supported", owner)
  end
  if c.topk_method == "greedy" then
    c.n_group, c.topk_group = 1, 1
  end
end

local function latent_attention(c, layer)
  return nn.LatentAttention(check.merge(layer.place, {
    d_model = c.hidden_size,
    num_heads = c.num_attention_heads,
    kv_lora_rank = c.kv_lora_rank,
    q_lora_rank = c.q_lora_rank or nil,
    qk_nope_head_dim = c.qk_nope_head_dim,
    qk_rope_head_dim = c.qk_rope_head_dim,
    v_head_dim = c.v_head_dim,
    rotary = layer.rotary,
    scale = c.attention_multiplier,
    bias = c.attention_bias,
    dropout = c.attention_dropout,
  }))
end

return {
  class = "DeepseekV3ForCausalLM",
  settings = {
    attention_bias = false,
    kv_lora_rank = 512,
    q_lora_rank = 1536,
    qk_nope_head_dim = 128,
    qk_rope_head_dim = 64,
    v_head_dim = 128,
    rope_interleave = true,
    max_position_embeddings = 4096,
    first_k_dense_replace = 3,
    num_experts = 256,
    num_experts_per_tok = 8,
    moe_intermediate_size = 2048,
    n_shared_experts = 1,
    n_group = 8,
    topk_group = 4,
    norm_topk_prob = true,
    routed_scaling_factor = 2.5,
  },
  options = {
    kv_lora_rank = { "count" },
    q_lora_rank = { "any" },
    qk_nope_head_dim = { "count" },
    qk_rope_head_dim = { "count" },
    v_head_dim = { "count" },
  },
  fixed = { scoring_func = "sigmoid", use_expert_bias = true },
  without = "head_dim",
  derive = derive,
  mixer = latent_attention,
  aliases = { num_experts = { "n_routed_experts", "num_local_experts" } },
  absent = { num_key_value_heads = 128 },
  keys = "head_dim qk_head_dim ep_size aux_loss_alpha seq_aux",
  implied = { moe_layer_freq = 1, topk_method = "noaux_tc" },
  keeps_empty_shared_experts = true,
}
