-- The keys of config.json that are not options of a model: each changes no result, is refused, or gets a warning.
local check = require "moe.util.check"
local generation_config = require "moe.models.decoder.generation_config"
local nested = require "moe.util.nested"
local resolve = require "moe.models.decoder.resolve"
local vit = require "moe.models.vit"

local config_keys = {}

-- Read elsewhere, or without effect on the logits and their gradients. transformers 4 wrote several into every file.
local COMMON = check.set [[
  model_type architectures dtype torch_dtype transformers_weights transformers_version _name_or_path name_or_path
  id2label label2id num_labels _num_labels problem_type finetuning_task prefix task_specific_params tokenizer_class
  sep_token_id initializer_range return_dict torchscript use_bfloat16 tf_legacy_loss gradient_checkpointing
  attn_implementation _attn_implementation _attn_implementation_autoset _attn_implementation_internal
  experts_implementation _experts_implementation _experts_implementation_internal chunk_size_feed_forward
  is_decoder add_cross_attention cross_attention_hidden_size tie_encoder_decoder tie_word_embeddings pruned_heads
  auto_map is_causal transformers.js_config
]]

local DECODER = check.set [[
  hidden_act rope_parameters partial_rotary_factor original_max_position_embeddings layer_types use_sliding_window
  num_local_experts output_router_logits pretraining_tp is_llama_config num_nextn_predict_layers num_mtp_layers
  mtp_num_hidden_layers mtp_use_dedicated_embeddings
]]

local VIT = check.set [[encoder_stride pooler_act pooler_output_size head_dim image_processor_type]]

-- Any value but null or false asks for something that is not built.
local UNSUPPORTED = check.set [[
  quantization_config per_layer_config configuration_files is_encoder_decoder text_config decoder generator
  attention_chunk_size kv_sharing_modes
]]

---@param path string
---@param setting string
---@param value? any
function config_keys.refuse(path, setting, value)
  check.fail("%s: %s%s is not supported", path, setting, value ~= nil and " = " .. check.describe(value) or "")
end

---@param path string
---@param stored table With false for null.
---@param settings table Those that the model has after all.
function config_keys.refuse_unsupported(path, stored, settings)
  for _, key in ipairs(check.sorted_keys(UNSUPPORTED)) do
    if stored[key] and settings[key] == nil then config_keys.refuse(path, key) end
  end
end

-- Another family's setting is ignored by transformers, which is no news where it says what the model does anyway.
local function decoder_test(options)
  local resolved, family = resolve("hf.load", options)
  local known = check.merge(DECODER, check.set(family.keys), family.settings)
  for _, spellings in pairs(family.aliases) do
    known = check.merge(known, check.set(table.concat(spellings, " ")))
  end
  return function(key, value)
    if key == "rope_interleaved" then return value == resolved.rope_interleave end
    return known[key] ~= nil or nested.equal(resolved[key], value) or family.implied[key] == value
  end
end

local function is_vit_key(key) return VIT[key] or vit.OPTIONS[key] end

---Warns of each key that is read neither here nor by transformers, and of code that is not run.
---@param path string
---@param stored table With false for null.
---@param options table What `config.options` has made of it.
function config_keys.warn(path, stored, options)
  local is_own = stored.model_type == "vit" and is_vit_key or decoder_test(options)
  for _, key in ipairs(check.sorted_keys(stored)) do
    if not (COMMON[key] or UNSUPPORTED[key] or generation_config.knows(key) or is_own(key, stored[key])) then
      check.warn(("%s: the unknown key %s has no effect"):format(path, check.describe(key)))
    end
  end
  if stored.auto_map then
    check.warn(("%s: the code that auto_map names is not run; the model is a plain %s"):format(path, stored.model_type))
  end
end

return config_keys
