-- The settings that describe a decoder, under the names that transformers gives them. docs/families.md explains them.
local check = require "moe.util.check"

local settings = {}

---What every family may set, with the defaults. False stands for null.
settings.COMMON = {
  vocab_size = false,
  hidden_size = false,
  intermediate_size = false,
  num_hidden_layers = false,
  num_attention_heads = false,
  num_key_value_heads = false,
  head_dim = false,
  max_position_embeddings = 2048,
  rms_norm_eps = 1e-6,
  rope_theta = 1e4,
  rope_scaling = false,
  attention_dropout = 0,
  tie_word_embeddings = false,
  pad_token_id = false,
}

---A decoder with none of the families' own features.
settings.PLAIN = {
  attention_bias = false, -- On q, k, v and the output.
  qkv_bias = false,
  qk_norm = false, -- Or what q and k are normalized over: each "head", or the whole "projection".
  clip_qkv = false,
  sliding_window = false, -- Of the "sliding_attention" layers, or without layer_types of all.
  attention_chunk_size = false, -- Of the "chunked_attention" layers.
  layer_types = false,
  partial_rotary_factor = 1,
  rope_interleave = false,
  rope_parameters = false, -- By layer type, in place of rope_theta and rope_scaling.
  zero_centered_norm = false,
  activation = "silu",
  mlp_bias = false,
  lm_head_bias = false,
  embedding_multiplier = 1,
  attention_multiplier = false,
  residual_multiplier = 1,
  logits_scaling = 1,
  final_logit_softcapping = false,
  decoder_sparse_step = 1,
  mlp_only_layers = {},
  shared_expert_intermediate_size = 0,
  router_jitter_noise = 0,
  scoring_func = "softmax",
  use_expert_bias = false,
  n_group = 1,
  topk_group = 1,
  group_score = "top2",
  topk_norm_eps = 1e-20,
  routed_scaling_factor = 1,
}

---Those that some family lets a config set. A family may bring more.
---@type moe.Schema
settings.OPTIONS = {
  model_type = { "string", required = true },
  vocab_size = { "count", required = true },
  hidden_size = { "count", required = true },
  intermediate_size = { "count" },
  num_hidden_layers = { "count", required = true },
  num_attention_heads = { "count", required = true },
  num_key_value_heads = { "count" },
  head_dim = { "count" },
  max_position_embeddings = { "count" },
  rms_norm_eps = { "nonnegative" },
  rope_theta = { "positive" },
  rope_scaling = { "table" },
  rope_parameters = { "table" },
  rope_interleave = { "boolean" },
  partial_rotary_factor = { "fraction" },
  attention_dropout = { "rate" },
  tie_word_embeddings = { "boolean" },
  pad_token_id = { "integer" },
  attention_bias = { "boolean" },
  qkv_bias = { "boolean" },
  mlp_bias = { "boolean" },
  clip_qkv = { "positive" },
  sliding_window = { "any" },
  attention_chunk_size = { "any" },
  layer_types = { "table" },
  embedding_multiplier = { "number" },
  attention_multiplier = { "number" },
  residual_multiplier = { "number" },
  logits_scaling = { "positive" },
  final_logit_softcapping = { "positive" },
  num_experts = { "count" },
  num_experts_per_tok = { "count" },
  moe_intermediate_size = { "count" },
  shared_expert_intermediate_size = { "natural" },
  n_shared_experts = { "natural" },
  norm_topk_prob = { "boolean" },
  use_expert_bias = { "boolean" },
  n_group = { "count" },
  topk_group = { "count" },
  routed_scaling_factor = { "positive" },
  router_aux_loss_coef = { "nonnegative" },
  router_jitter_noise = { "nonnegative" },
  decoder_sparse_step = { "count" },
  mlp_only_layers = { "table" },
  first_k_dense_replace = { "natural" },
  mlp_layer_types = { "table" },
}

---A list with a value for each layer.
---@param config table
---@param value fun(id: integer): any Layers count from 0.
---@return any[]
function settings.by_layer(config, value)
  local list = {}
  for id = 0, config.num_hidden_layers - 1 do
    list[id + 1] = value(id)
  end
  return list
end

---The layer types of a model in which every `period`th layer has full attention.
---@param config table
---@param period integer
---@param others string
---@return string[]
function settings.full_attention_every(config, period, others)
  return settings.by_layer(config, function(id) return (id + 1) % period == 0 and "full_attention" or others end)
end

---The ids of the layers that pass a test.
---@param config table
---@param test fun(id: integer): any
---@return integer[]
function settings.layers_where(config, test)
  local ids = {}
  for id = 0, config.num_hidden_layers - 1 do
    ids[#ids + 1] = test(id) and id or nil
  end
  return ids
end

---A list of layer ids as a set.
---@param owner string
---@param name string
---@param ids integer[]
---@return table<integer, true>
function settings.layer_set(owner, name, ids)
  local set = {}
  for _, id in pairs(ids) do
    set[check.value(owner, "each of " .. name, "natural", id)] = true
  end
  return set
end

---Raises unless a setting is absent, or has one of the given values for each layer.
---@param owner string
---@param config table
---@param name string
---@param choices any[]
function settings.check_by_layer(owner, config, name, choices)
  local list = config[name]
  if list and #list ~= config.num_hidden_layers then
    check.fail("%s: %s has %d entries, but there are %d layers", owner, name, #list, config.num_hidden_layers)
  end
  for id = 1, list and #list or 0 do
    check.value(owner, "each of " .. name, choices, list[id])
  end
end

return settings
