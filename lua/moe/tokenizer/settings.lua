-- Which keys of a tokenizer's files are honoured, which change nothing, and which are refused.
local check = require "moe.util.check"

local settings = {}

local HONOURED = check.set [[add_prefix_space added_tokens_decoder additional_special_tokens auto_map chat_template
  extra_special_tokens fix_mistral_regex legacy model_specific_special_tokens padding_side sanitize_control_tokens
  split_special_tokens tokenizer_class]]

-- These serve truncation, offsets and parsing replies, none of which is built; or transformers 5 never reads them.
-- It drops add_bos_token and add_eos_token beside a tokenizer.json, and skips the clean-up of spaces for BPE.
local WITHOUT_EFFECT = check.set [[_commit_hash _from_auto add_bos_token add_eos_token backend chat_control_tokens
  clean_up_tokenization_spaces device_map do_lower_case errors files_loaded from_slow is_local
  local_files_only max_len max_length merges_file model_input_names model_max_length name_or_path pad_to_multiple_of
  pad_token_type_id processor_class remove_space response_schema response_template
  slow_tokenizer_class sp_model_kwargs spaces_between_special_tokens special_tokens_map_file stride tokenizer_file
  trim_offsets truncation_side truncation_strategy trust_remote_code use_default_system_prompt use_fast verbose
  vocab_file vocab_size]]

-- Refused unless false or empty.
local REFUSED = check.set [[clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output fast_tokenizer_files
  gguf_file init_inputs merges post_processor tokenizer_object tokenizer_padding tokenizer_truncation vocab]]

local FLAGS = check.set "add_prefix_space fix_mistral_regex legacy split_special_tokens"

local DEFINITION = check.set [[added_tokens decoder model normalizer padding post_processor pre_tokenizer truncation
  version]]
local MODEL =
  check.set [[byte_fallback continuing_subword_prefix dropout end_of_word_suffix fuse_unk ignore_merges merges
  type unk_token vocab]]

local function warn_unknown(path, key)
  check.warn(("%s: the key %s is unknown, and has no effect"):format(path, check.describe(key)))
end

local function is_token(key, value)
  local kind = type(value)
  return key:find("_token$") and (kind == "string" or kind == "table")
end

---Raises for a setting that is not supported, and warns of an unknown one.
---@param path string
---@param values table The content of tokenizer_config.json or special_tokens_map.json, without its nulls.
function settings.check(path, values)
  for _, key in ipairs(check.sorted_keys(values)) do
    local value = values[key]
    if FLAGS[key] then check.value(path, key, "boolean", value) end
    if REFUSED[key] then
      if value and (type(value) ~= "table" or next(value)) then check.fail("%s: %s is not supported", path, key) end
    elseif not (HONOURED[key] or WITHOUT_EFFECT[key] or is_token(key, value)) then
      warn_unknown(path, key)
    end
  end
end

---Warns of the unknown keys of tokenizer.json.
---@param path string
---@param definition table With a model that has been checked.
function settings.check_definition(path, definition)
  for _, key in ipairs(check.sorted_keys(definition)) do
    if not DEFINITION[key] then warn_unknown(path, key) end
  end
  for _, key in ipairs(check.sorted_keys(definition.model)) do
    if not MODEL[key] then warn_unknown(path, "model." .. key) end
  end
end

local MISTRAL_TYPES = check.set "ministral mistral mistral3 pixtral voxtral"
local MISTRAL_WORDS = table.concat({
  [[[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+]],
  [[[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*]],
  [[\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+]],
}, "|")

---With `fix_mistral_regex`, transformers replaces the split pattern of a large Mistral tokenizer that was saved before
---version 5. Raises if that would change anything.
---@param path string
---@param config table The content of config.json.
---@param definition table
---@param vocab_size integer
function settings.check_mistral_fix(path, config, definition, vocab_size)
  local is_old = (tonumber(tostring(config.transformers_version):match("^%d+")) or 0) < 5
  if not (next(config) and is_old and MISTRAL_TYPES[config.model_type or "mistral"] and vocab_size > 100000) then
    return
  end
  local first = ((definition.pre_tokenizer or {}).pretokenizers or {})[1]
  if first and first.type == "Split" and first.pattern.Regex == MISTRAL_WORDS then return end
  check.fail("%s: fix_mistral_regex is not supported; load and save the tokenizer with transformers 5", path)
end

return settings
