local check = require "moe.util.check"

-- The published files list these by layer, with one value for all.
local function same_for_all_layers(stored, name, path)
  local list = stored[name]
  for _, value in pairs(type(list) == "table" and list or {}) do
    if value ~= list[1] then check.fail("%s: a %s that differs by layer is not supported", path, name) end
    stored[name] = value
  end
end

local function read(stored, path)
  same_for_all_layers(stored, "num_experts", path)
  same_for_all_layers(stored, "moe_topk", path)
  for _, name in ipairs { "rope_scaling", "rope_parameters" } do
    local rope = stored[name]
    if type(rope) == "table" and (rope.rope_type or rope.type) == "dynamic" and rope.alpha then
      stored[name] = { rope_type = "ntk_alpha", alpha = rope.alpha, rope_theta = rope.rope_theta }
    end
  end
end

local function write(document, c)
  local is_ours = type(document.rope_scaling) == "table" and document.rope_scaling.rope_type == "ntk_alpha"
  if is_ours then document.rope_scaling = { rope_type = "dynamic", alpha = c.rope_scaling.alpha, factor = 1 } end
end

return {
  class = "HunYuanMoEV1ForCausalLM",
  settings = { attention_bias = false, rms_norm_eps = 1e-5, num_experts = 1, num_experts_per_tok = 1 },
  fixed = { qk_norm = "head", norm_topk_prob = true },
  derive = function(c) c.shared_expert_intermediate_size = c.intermediate_size end,
  attention = { norm_after_rotary = true },
  aliases = { num_experts_per_tok = { "moe_topk" } },
  absent = { pad_token_id = 0 },
  keys = "eod_token_id moe_intermediate_size num_shared_expert attention_head_dim org_vocab_size",
  implied = {
    use_qk_norm = true,
    use_mixed_mlp_moe = true,
    use_rotary_pos_emb = true,
    use_cla = false,
    use_mla = false,
    moe_drop_tokens = false,
    moe_layer_num_skipped = 0,
  },
  read = read,
  write = write,
  names = {
    ["self_attn.q_norm"] = "self_attn.query_layernorm",
    ["self_attn.k_norm"] = "self_attn.key_layernorm",
    ["mlp.gate"] = "mlp.gate.wg",
    ["mlp.shared_experts"] = "mlp.shared_mlp",
  },
}
