-- Spells a model out, so that nothing after this depends on how its family words a setting.
local check = require "moe.util.check"
local families = require "moe.models.decoder.families"
local nested = require "moe.util.nested"
local settings = require "moe.models.decoder.settings"

local MAX_PARTS, MAX_HEAD_DIM, MAX_SIZE = 65536, 576, 2 ^ 31

local function checked_options(owner, options)
  local family = families.get(owner, check.value(owner, "the options", "table", options).model_type)
  local given = check.options(owner, family.options, families.without_aliases(family, options))
  given.model_type = family.model_type
  for _, name in ipairs(check.sorted_keys(given)) do
    if family.settings[name] == nil and name ~= "model_type" then
      check.fail("%s: the family %s has no setting %s", owner, given.model_type, name)
    end
    if name:find("_size$") and type(given[name]) == "number" and given[name] > MAX_SIZE then
      check.fail("%s: %s must be at most 2^31", owner, name)
    end
  end
  for _, name in ipairs { "num_hidden_layers", "num_experts" } do
    if (given[name] or 0) > MAX_PARTS then check.fail("%s: %s must be at most %d", owner, name, MAX_PARTS) end
  end
  return family, given
end

local function check_attention(owner, config, family)
  local heads = config.num_attention_heads
  if heads % config.num_key_value_heads ~= 0 then
    check.fail("%s: num_key_value_heads = %d does not divide the %d heads", owner, config.num_key_value_heads, heads)
  end
  if config.head_dim % 2 ~= 0 or config.head_dim == 0 or config.head_dim > MAX_HEAD_DIM then
    check.fail("%s: head_dim must be even and from 2 to %d, not %d", owner, MAX_HEAD_DIM, config.head_dim)
  end
  settings.check_by_layer(owner, config, "layer_types", family.layer_types)
  local used = check.set(table.concat(config.layer_types or {}, " "))
  for name, kind in pairs { sliding_window = "sliding_attention", attention_chunk_size = "chunked_attention" } do
    if config[name] then check.value(owner, name .. ", unless false,", "count", config[name]) end
    if used[kind] and not config[name] then check.fail("%s: layer_types has %s, which needs %s", owner, kind, name) end
  end
end

local function settle_experts(owner, config)
  for _, name in ipairs { "num_experts", "num_experts_per_tok", "moe_intermediate_size" } do
    if not config[name] then check.fail("%s: option '%s' is required", owner, name) end
  end
  if config.num_experts_per_tok > config.num_experts then
    local text = "%s: num_experts_per_tok is %d, but there are only %d experts"
    check.fail(text, owner, config.num_experts_per_tok, config.num_experts)
  end
  config.norm_topk_prob, config.router_aux_loss_coef = config.norm_topk_prob or false, config.router_aux_loss_coef or 0
  if config.n_shared_experts then
    config.shared_expert_intermediate_size = config.n_shared_experts * config.moe_intermediate_size
  end
end

-- Families say in several ways which layers are dense.
local function dense_layers(owner, config)
  local listed, types = settings.layer_set(owner, "mlp_only_layers", config.mlp_only_layers), config.mlp_layer_types
  settings.check_by_layer(owner, config, "mlp_layer_types", { "dense", "sparse" })
  return settings.layers_where(config, function(id)
    if types then return types[id + 1] == "dense" end
    local is_skipped = listed[id] or (id + 1) % config.decoder_sparse_step ~= 0
    return not config.num_experts or is_skipped or id < (config.first_k_dense_replace or 0)
  end)
end

---In the result, `mlp_only_layers` lists each dense layer, and `moe_intermediate_size` is an expert's width.
---@param owner string
---@param options table A family's settings, with its `model_type`.
---@return table config
---@return moe.Family
return function(owner, options)
  local family, given = checked_options(owner, options)
  ---@type table
  local config = nested.copy(check.merge(settings.PLAIN, settings.COMMON, family.settings, family.fixed, given))
  if family.settings.intermediate_size ~= nil and not config.intermediate_size then
    check.fail("%s: option 'intermediate_size' is required", owner)
  end
  config.num_key_value_heads = config.num_key_value_heads or config.num_attention_heads
  config.head_dim = config.head_dim or math.floor(config.hidden_size / config.num_attention_heads)
  if family.has_experts then config.moe_intermediate_size = config.moe_intermediate_size or config.intermediate_size end
  if given.rope_scaling and given.rope_scaling.rope_type == "default" then config.rope_scaling = false end
  if family.derive then family.derive(config, owner) end
  config.attention_multiplier = config.attention_multiplier or config.head_dim ^ -0.5
  config.qkv_bias = config.qkv_bias or config.attention_bias
  check_attention(owner, config, family)
  if config.num_experts or family.has_experts and not family.may_be_dense then settle_experts(owner, config) end
  config.mlp_only_layers, config.decoder_sparse_step = dense_layers(owner, config), 1
  return config, family
end
