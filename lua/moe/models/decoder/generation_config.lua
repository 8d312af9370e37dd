-- The keys of transformers' GenerationConfig. `generate` honours a key, refuses it, or knows that it changes no token.
local check = require "moe.util.check"

local generation_config = {}

---The settings that `generate` honours.
---@type moe.Schema
generation_config.OPTIONS = {
  max_new_tokens = { "natural" },
  max_length = { "count" },
  min_new_tokens = { "natural" },
  min_length = { "natural" },
  do_sample = { "boolean", false },
  temperature = { "nonnegative", 1 },
  top_k = { "natural", 0 },
  top_p = { "fraction", 1 },
  min_p = { "fraction", 0 },
  repetition_penalty = { "positive", 1 },
  no_repeat_ngram_size = { "natural", 0 },
  bad_words_ids = { "table" },
  suppress_tokens = { "table" },
  begin_suppress_tokens = { "table" },
  num_return_sequences = { "count", 1 },
  stop_strings = { "any" },
  eos_token_id = { "any" },
  pad_token_id = { "integer" },
}

---The settings that greedy decoding never reads.
generation_config.SAMPLING = check.set [[temperature top_k top_p min_p typical_p top_h epsilon_cutoff eta_cutoff]]

local ALWAYS = {}

-- The settings that are not built, each with the value that switches it off.
local UNSUPPORTED = {
  num_beams = 1,
  typical_p = 1,
  epsilon_cutoff = 0,
  eta_cutoff = 0,
  penalty_alpha = 0,
  guidance_scale = 1,
  encoder_repetition_penalty = 1,
  encoder_no_repeat_ngram_size = 0,
  token_healing = false,
  is_assistant = false,
  use_mtp = false,
  force_bos_token_to_be_generated = false,
  top_h = ALWAYS,
  sequence_bias = ALWAYS,
  forced_bos_token_id = ALWAYS,
  forced_eos_token_id = ALWAYS,
  exponential_decay_length_penalty = ALWAYS,
  max_time = ALWAYS,
  constraints = ALWAYS,
  force_words_ids = ALWAYS,
  dola_layers = ALWAYS,
  watermarking_config = ALWAYS,
  assistant_ensemble_weight = ALWAYS,
}

-- These concern speed, extra outputs, or only the ways of decoding that are refused.
local NO_EFFECT = check.set [[
  _commit_hash _from_model_config transformers_version bos_token_id decoder_start_token_id
  use_cache cache_implementation cache_config max_cache_len return_legacy_cache prefill_chunk_size low_memory
  compile_config disable_compile continuous_batching_config renormalize_logits remove_invalid_values
  output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
  early_stopping length_penalty num_beam_groups diversity_penalty
  num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold assistant_early_exit
  assistant_lookbehind target_lookbehind prompt_lookup_num_tokens max_matching_ngram_size speculation_type
]]

---@param key string
---@return boolean
function generation_config.knows(key)
  return generation_config.OPTIONS[key] ~= nil or UNSUPPORTED[key] ~= nil or NO_EFFECT[key] ~= nil
end

local reported = setmetatable({}, { __mode = "k" })

---Warns of the keys that transformers does not read either, once for each table.
---@param owner string
---@param settings table
---@param also? table Other keys that are known.
function generation_config.warn_of_unknown(owner, settings, also)
  reported[settings] = reported[settings] or {}
  for _, key in ipairs(check.sorted_keys(settings)) do
    if not (generation_config.knows(key) or also and also[key] or reported[settings][key]) then
      check.warn(("%s: the unknown key %s has no effect"):format(owner, check.describe(key)))
      reported[settings][key] = true
    end
  end
end

---Raises if a setting asks for a way of decoding that is not built.
---@param settings table
---@param samples boolean
function generation_config.check_supported(settings, samples)
  local function refuse(key)
    local text = "generate: generation_config has %s = %s, which is not supported; set model.generation_config.%s = nil"
    check.fail(text, key, check.describe(settings[key]), key)
  end
  for _, key in ipairs(check.sorted_keys(UNSUPPORTED)) do
    local is_read = samples or not generation_config.SAMPLING[key]
    if is_read and settings[key] ~= nil and settings[key] ~= UNSUPPORTED[key] then refuse(key) end
  end
  if settings.cache_implementation == "quantized" then refuse("cache_implementation") end
end

return generation_config
