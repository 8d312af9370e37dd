local check = require "moe.util.check"
local gemma4 = require "moe.models.decoder.gemma4_layer"
local settings = require "moe.models.decoder.settings"

local function derive(c, owner)
  c.layer_types = c.layer_types or settings.full_attention_every(c, 6, "sliding_attention")
  if c.layer_types[c.num_hidden_layers] then c.layer_types[c.num_hidden_layers] = "full_attention" end
  c.embedding_multiplier = math.sqrt(c.hidden_size)
  c.num_experts = c.enable_moe_block and (c.num_experts or check.fail("%s: option 'num_experts' is required", owner))
  if not (c.attention_k_eq_v and c.num_global_key_value_heads) then
    c.num_global_key_value_heads = c.num_key_value_heads
  end
end

-- transformers 5 writes the sizes of the layers with full attention as per_layer_config.
local function read(stored, path)
  if stored.use_bidirectional_attention == "all" then
    check.fail("%s: use_bidirectional_attention = 'all' is not supported", path)
  end
  stored.hidden_act = stored.hidden_activation
  if stored.per_layer_config == nil then return end
  local by_id, sizes = {}, nil
  for id, overrides in pairs(check.value(path, "per_layer_config", "table", stored.per_layer_config or {})) do
    by_id[tonumber(id) or id] = check.value(path, "each of per_layer_config", "table", overrides)
  end
  for i, kind in ipairs(check.value(path, "layer_types, beside per_layer_config,", "table", stored.layer_types)) do
    local own = check.options(
      path .. ": per_layer_config",
      { head_dim = { "count" }, num_key_value_heads = { "count" } },
      by_id[i - 1]
    )
    sizes = sizes or kind == "full_attention" and own or nil
    local expected = kind == "full_attention" and sizes or {}
    local has_own_heads = own.num_key_value_heads and not stored.attention_k_eq_v
    if
      own.head_dim ~= expected.head_dim
      or own.num_key_value_heads ~= expected.num_key_value_heads
      or has_own_heads
    then
      check.fail("%s: this per_layer_config is not supported; it differs from Gemma 4's at layer %d", path, i - 1)
    end
  end
  stored.global_head_dim = sizes and sizes.head_dim or stored.head_dim or 256
  stored.num_global_key_value_heads, stored.per_layer_config = sizes and sizes.num_key_value_heads, nil
end

local function write(document, c)
  document.per_layer_config = nil
  document.global_head_dim, document.num_global_key_value_heads = c.global_head_dim, c.num_global_key_value_heads
end

return {
  class = "Gemma4ForCausalLM",
  wrapper = "gemma4",
  settings = {
    attention_bias = false,
    head_dim = 256,
    global_head_dim = 512,
    num_global_key_value_heads = false,
    attention_k_eq_v = false,
    num_kv_shared_layers = 0,
    sliding_window = 512,
    layer_types = false,
    max_position_embeddings = 131072,
    rope_parameters = {
      full_attention = { rope_type = "proportional", rope_theta = 1e6, partial_rotary_factor = 0.25 },
      sliding_attention = { rope_type = "default", rope_theta = 1e4 },
    },
    tie_word_embeddings = true,
    final_logit_softcapping = false,
    hidden_size_per_layer_input = 256,
    vocab_size_per_layer_input = 262144,
    use_double_wide_mlp = false,
    enable_moe_block = false,
    num_experts = false,
    num_experts_per_tok = false,
    moe_intermediate_size = false,
  },
  options = {
    global_head_dim = { "count" },
    num_global_key_value_heads = { "count" },
    attention_k_eq_v = { "boolean" },
    num_kv_shared_layers = { "natural" },
    hidden_size_per_layer_input = { "natural" },
    vocab_size_per_layer_input = { "count" },
    use_double_wide_mlp = { "boolean" },
    enable_moe_block = { "boolean" },
  },
  fixed = { qk_norm = "head", attention_multiplier = 1, activation = "gelu_tanh", norm_topk_prob = true },
  without = "rope_theta rope_scaling",
  may_be_dense = true,
  layer_types = { "sliding_attention", "full_attention" },
  derive = derive,
  layer = gemma4.Layer,
  extra_inputs = gemma4.per_layer_inputs,
  experts = { per_expert_scale = true },
  aliases = { num_experts_per_tok = { "top_k_experts" } },
  absent = { num_key_value_heads = 4, pad_token_id = 0 },
  keys = "hidden_activation use_bidirectional_attention",
  read = read,
  write = write,
  stored_experts = "stacked",
  names = {
    dense_mlp = "mlp",
    router_scale = "router.scale",
    ["mlp.gate"] = "router.proj",
    ["mlp.per_expert_scale"] = "router.per_expert_scale",
    ["mlp.experts"] = "experts",
    ["extra_inputs.embed_tokens"] = "embed_tokens_per_layer",
    ["extra_inputs.projection"] = "per_layer_model_projection",
    ["extra_inputs.norm"] = "per_layer_projection_norm",
  },
}
