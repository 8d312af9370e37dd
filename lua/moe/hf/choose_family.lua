-- Finding the family of transformers that describes a decoder as it is now, after upcycling or a new policy.
local Layer = require "moe.models.decoder.layer"
local check = require "moe.util.check"
local config = require "moe.hf.config"
local families = require "moe.models.decoder.families"
local nested = require "moe.util.nested"
local nn = require "moe.nn"
local policies = require "moe.routing.policy"
local resolve = require "moe.models.decoder.resolve"
local settings = require "moe.models.decoder.settings"
local verify = require "moe.hf.verify"

local function refuse(format, ...) check.fail("hf.save: " .. format, ...) end

-- The defaults of the presets' options that only change training, and that no config has.
local TRAINING_OPTIONS = { z_loss_coef = 0, aux_loss_scope = "batch", aux_divide_by_k = false, bias_update_rate = 0 }

local PRESETS = check.set "topk grouped_topk deepseek_v3"

local function routing_of(name, layer)
  local preset, o = policies.describe(layer.policy)
  if not o or not PRESETS[o.preset] or o.drop_tokens then
    local text = "%s has the policy %s%s, but transformers has only topk without drop_tokens, and grouped_topk; "
    refuse(text .. "moe.save keeps any model", name, preset, o and o.drop_tokens and " with drop_tokens" or "")
  end
  ---@cast o -nil
  for option, default in pairs(TRAINING_OPTIONS) do
    if o[option] ~= nil and o[option] ~= default then
      check.warn(("hf.save: the format has no place for the policy's %s"):format(option))
    end
  end
  local found = { num_experts_per_tok = o.top_k, norm_topk_prob = o.norm_topk_prob }
  for _, option in ipairs { "scoring_func", "use_expert_bias", "n_group", "topk_group", "routed_scaling_factor" } do
    found[option] = o[option] or settings.PLAIN[option]
  end
  if found.topk_group < found.n_group then found.group_score = o.group_score end
  return found, o.aux_loss_coef
end

local function width_of(name, mlp)
  verify.class(name, mlp, nn.MLP)
  verify.class(name .. ".fc2", mlp.fc2, nn.Linear)
  return mlp.fc2.weight:size(2)
end

local function feed_settings(name, layer, dense_width)
  local feed = layer.mlp
  if getmetatable(feed) ~= nn.MoE then
    return { [dense_width] = width_of(name, feed) / (layer._mlp_widening or 1) }, 0
  end
  if getmetatable(feed.experts) ~= "moe.Experts" then refuse("%s is not an MoE layer with stacked experts", name) end
  if type(feed.gate) == "function" then refuse("%s has a function as its gate", name) end
  if feed._zero_experts then refuse("%s has num_zero_experts, which transformers lacks", name) end
  local found, aux_loss_coef = routing_of(name, feed)
  local shared = feed.shared_experts
  found.num_experts = feed.experts.num_experts
  found.moe_intermediate_size = feed.experts.w_down:placement().whole[3]
  found.shared_expert_intermediate_size = shared and width_of(name .. ".shared_experts", shared) or 0
  return found, aux_loss_coef
end

-- Layers may have been dropped, moved or upcycled, so what a config says of each is taken from the layers.
local function measure_by_layer(model, found)
  local built, is_dense = model._built_from, settings.layer_set("hf.save", "the dense layers", found.mlp_only_layers)
  for _, name in ipairs { "layer_types", "no_rope_layers" } do
    local function as_built(id) return built[name][(model.layers[id + 1]._built_as or id) + 1] end
    found[name] = built[name] and settings.by_layer(found, as_built) or nil
  end
  if built.moe_layers then found.moe_layers = settings.layers_where(found, function(id) return not is_dense[id] end) end
  local has_changed = not nested.equal(found.mlp_only_layers, built.mlp_only_layers)
  if built.mlp_layer_types or has_changed and built.mlp_layer_types == false then
    found.mlp_layer_types = settings.by_layer(found, function(id) return is_dense[id] and "dense" or "sparse" end)
  elseif has_changed and built.first_k_dense_replace then
    found.first_k_dense_replace = settings.layers_where(found, function(id) return not is_dense[id] end)[1]
      or #model.layers
  end
end

-- The settings that the modules themselves show.
local function measure(model, family)
  local found, first_with, dense, aux_loss_coef = {}, {}, {}, 0
  local dense_width = model.config.intermediate_size_mlp and "intermediate_size_mlp" or "intermediate_size"
  for i, layer in ipairs(model.layers) do
    verify.class(("layers.%d"):format(i - 1), layer, family.layer or Layer)
    local name = ("layers.%d.mlp"):format(i - 1)
    local own, coefficient = feed_settings(name, layer, dense_width)
    for _, key in ipairs(check.sorted_keys(own)) do
      if first_with[key] and found[key] ~= own[key] then
        refuse("%s and %s differ in %s, of which a config has only one", first_with[key], name, key)
      end
      found[key], first_with[key] = own[key], first_with[key] or name
    end
    dense[#dense + 1], aux_loss_coef = not own.num_experts and i - 1 or nil, aux_loss_coef + coefficient
  end
  found.num_hidden_layers, found.mlp_only_layers = #model.layers, dense
  measure_by_layer(model, found)
  -- The layers' shares add up to the coefficient only within rounding.
  local stated = model.config.router_aux_loss_coef
  local is_stated = type(stated) == "number" and math.abs(aux_loss_coef - stated) <= 1e-12 * stated
  found.router_aux_loss_coef = found.num_experts and (is_stated and stated or tonumber(("%.12g"):format(aux_loss_coef)))
  verify.class("embed_tokens", model.embed_tokens, nn.Embedding)
  found.vocab_size, found.tie_word_embeddings = #model.embed_tokens.weight, not model.lm_head
  return found
end

local function current_settings(model, family)
  local wanted, built, found = check.merge(model.config), model._built_from, measure(model, family)
  for key in pairs(built) do
    wanted[key] = wanted[key] or false -- The modules take nil for false, where a family would take its default.
  end
  for _, key in ipairs(check.sorted_keys(found)) do
    if not nested.equal(wanted[key], built[key]) and not nested.equal(wanted[key], found[key]) then
      check.warn(("hf.save: the edit of config.%s is not saved, since the model does not follow it"):format(key))
    end
  end
  local row, pad = model.embed_tokens.padding_idx, built.pad_token_id
  if row and wanted.pad_token_id == pad and row ~= (pad and pad % found.vocab_size) then found.pad_token_id = row end
  return check.merge(wanted, found)
end

local NOT_COMPARED = check.set "model_type router_jitter_noise router_aux_loss_coef"

-- The family's options that come nearest to a model, and the settings in which its logits would still differ.
local function fit(family, wanted)
  local options, differences = config.family_options(family, wanted), {}
  if family.has_experts and family.settings.moe_intermediate_size == nil then
    options.intermediate_size = wanted.moe_intermediate_size
  end
  local nearest = resolve("hf.save", options)
  for _, name in ipairs(check.sorted_keys(wanted)) do
    local is_unused = name == "intermediate_size" and #wanted.mlp_only_layers == 0
    if not (NOT_COMPARED[name] or is_unused or nested.equal(nearest[name], wanted[name])) then
      differences[#differences + 1] = name
    end
  end
  return nearest, differences
end

local MOE_FAMILIES = { "mixtral", "qwen3_moe", "qwen2_moe", "olmoe", "granitemoe" }

-- Another family can describe only a model that is made of the plain blocks.
local function candidates_for(own, wanted)
  local is_plain = not (own.attention or own.mixer or own.layer or own.derive)
  local list = (own.has_experts or not (wanted.num_experts and is_plain)) and { own } or {}
  for _, model_type in ipairs(wanted.num_experts and is_plain and MOE_FAMILIES or {}) do
    list[#list + 1] = model_type ~= own.model_type and families.find(model_type) or nil
  end
  return list
end

---The model's own family if it still fits, or else the first with experts that does.
---@param model moe.models.Decoder
---@return table config As `resolve` gives it.
---@return moe.Family
return function(model)
  local own = families.get("hf.save: config", model.config.model_type)
  local wanted, reasons = current_settings(model, own), {}
  for i, family in ipairs(candidates_for(own, wanted)) do
    local nearest, differences = fit(family, wanted)
    if #differences == 0 then
      if wanted.num_experts and nearest.router_aux_loss_coef ~= wanted.router_aux_loss_coef then
        check.warn(("hf.save: the config of %s has no place for a balance loss"):format(family.model_type))
      end
      return nearest, family
    end
    reasons[i] = ("%s in %s"):format(family.model_type, table.concat(differences, ", "))
  end
  refuse("each family of transformers differs from this model: %s", table.concat(reasons, "; "))
  return wanted, own
end
