-- What `generate` and `stream` are given, checked and merged with the model's `generation_config`.
local check = require "moe.util.check"
local core = require "moe.core"
local generation_config = require "moe.models.decoder.generation_config"
local pad = require "moe.tokenizer.pad"
local sampling = require "moe.models.decoder.sampling"

---@alias moe.LogitsProcessor fun(input_ids: moe.Tensor, logits: moe.Tensor): moe.Tensor?

---@class moe.GenerationOptions
---@field max_new_tokens? integer
---@field max_length? integer The most positions, with the prompt's. `max_new_tokens` comes first.
---@field min_new_tokens? integer No end token comes before so many others.
---@field min_length? integer The same, counting the prompt. `min_new_tokens` comes first.
---@field do_sample? boolean Giving `temperature`, `top_k`, `top_p` or `min_p` switches it on.
---@field temperature? number 0 is greedy.
---@field top_k? integer Draws from so many of the likeliest tokens. 0 is all.
---@field top_p? number Draws from the fewest tokens whose probabilities reach this.
---@field min_p? number Draws from the tokens that have this share of the likeliest one's probability.
---@field repetition_penalty? number Above 1, it lowers the logits of the tokens so far.
---@field no_repeat_ngram_size? integer No run of so many tokens comes twice.
---@field bad_words_ids? integer[][] Runs of tokens that are never completed.
---@field suppress_tokens? integer[] Tokens that never come.
---@field begin_suppress_tokens? integer[] Tokens that never come first.
---@field logits_processor? moe.LogitsProcessor|moe.LogitsProcessor[] Changes the logits before the temperature does.
---@field num_return_sequences? integer Draws so many continuations of each prompt, in consecutive rows.
---@field stop_strings? string|string[] A row ends with the token that completes one. It needs `tokenizer`.
---@field tokenizer? moe.Tokenizer
---@field eos_token_id? integer|integer[] What ends a row. With an empty list, nothing does.
---@field pad_token_id? integer What a row is filled with after its end. By default, the first end token.
---@field attention_mask? moe.Tensor 0 for the padding on the left of the shorter prompts.
---@field seed? integer Draws from this seed, and leaves the stream of `moe.rand` alone.
---@field past_key_values? moe.models.KVCache Kept between calls, it saves reading a prompt's start again.
---@field return_logprobs? boolean Adds a second result: the log-probabilities of the new tokens.
---@field logprobs_mode? "processed"|"raw" After the penalties, processors and sampling filters, or before them all.

local OPTIONS = check.merge(generation_config.OPTIONS, {
  attention_mask = { "tensor" },
  seed = { "natural" },
  tokenizer = { "table" },
  logits_processor = { "any" },
  past_key_values = { "table" },
  return_logprobs = { "boolean", false },
  logprobs_mode = { { "processed", "raw" }, "processed" },
})

local MAX_NEW_TOKENS, TRANSFORMERS_TOP_K = 64, 50

local function settings_of(model, options)
  local given, stored = check.value("generate", "the options", "table", options or {}), model.generation_config
  local samples, defaults = given.do_sample, {}
  if samples == nil then
    samples = stored.do_sample or (given.temperature or given.top_k or given.top_p or given.min_p) ~= nil
  end
  generation_config.warn_of_unknown("generation_config", stored, OPTIONS)
  generation_config.check_supported(stored, samples)
  for name, rule in pairs(OPTIONS) do
    local is_read = stored[name] ~= nil and given[name] == nil and (samples or not generation_config.SAMPLING[name])
    if is_read then defaults[name] = check.value("generate: generation_config", name, rule[1], stored[name]) end
  end
  -- A generation_config that asks for sampling was written for the default of transformers.
  if stored.do_sample then defaults.top_k = defaults.top_k or TRANSFORMERS_TOP_K end
  -- A length in the call outranks the stored one, whichever way each is given.
  if given.max_length then defaults.max_new_tokens = nil end
  if given.min_length then defaults.min_new_tokens = nil end
  defaults.do_sample = samples
  return check.options("generate", OPTIONS, check.merge(defaults, given))
end

local function token_ids(name, list)
  for key, id in pairs(check.value("generate", name, "table", list)) do
    if type(key) ~= "number" then check.fail("generate: %s must be a list of token ids", name) end
    check.value("generate", name, "natural", id)
  end
  return list
end

local function settle_lengths(o, prompt_length)
  if not o.max_new_tokens and (o.max_length or math.huge) <= prompt_length then
    local text = "generate: max_length = %d leaves no room after a prompt of %d tokens; give max_new_tokens"
    check.fail(text, o.max_length, prompt_length)
  end
  o.max_new_tokens = o.max_new_tokens or o.max_length and o.max_length - prompt_length or MAX_NEW_TOKENS
  o.min_new_tokens = #o.ends > 0 and (o.min_new_tokens or (o.min_length or 0) - prompt_length) or 0
end

-- transformers skips suppressed ids that lie beyond the vocabulary.
local function known_ids(name, list, vocabulary)
  local known = {}
  for _, id in ipairs(token_ids(name, list or {})) do
    known[#known + 1] = id < vocabulary and id or nil
  end
  return known
end

-- A bad word of one token joins `suppress_tokens`, unless it is an end token. Longer ones become `bad_sequences`.
local function settle_bans(o, vocabulary)
  local is_end = {}
  for _, id in ipairs(o.ends) do
    is_end[id] = true
  end
  o.suppress_tokens, o.bad_sequences = known_ids("suppress_tokens", o.suppress_tokens, vocabulary), {}
  o.begin_suppress_tokens = known_ids("begin_suppress_tokens", o.begin_suppress_tokens, vocabulary)
  for _, word in pairs(o.bad_words_ids or {}) do
    if #known_ids("each of bad_words_ids", word, vocabulary) < math.max(1, #word) then
      check.fail("generate: each of bad_words_ids must be one or more ids below %d", vocabulary)
    end
    if #word > 1 then table.insert(o.bad_sequences, word) end
    if #word == 1 and not is_end[word[1]] then table.insert(o.suppress_tokens, word[1]) end
  end
end

local function list_of(name, kind, given)
  local list = given
  if type(given) ~= "table" or kind == "callable" and (getmetatable(given) or {}).__call then list = { given } end
  for key, item in pairs(list) do
    if type(key) ~= "number" then check.fail("generate: %s must be %s, or a list of them", name, check.wanted(kind)) end
    check.value("generate", "each of " .. name, kind, item)
  end
  return list
end

local function settle_stop_strings(o)
  o.stop_strings = list_of("stop_strings", "string", o.stop_strings)
  for _, text in ipairs(o.stop_strings) do
    if text == "" then check.fail("generate: stop_strings has an empty string") end
  end
  if o.tokenizer and not o.tokenizer._bytes_of then check.fail("generate: tokenizer must be a moe.Tokenizer") end
  if o.stop_strings[1] and not o.tokenizer then
    check.fail("generate: stop_strings, in the call or in generation_config, needs the option tokenizer")
  end
end

local function is_ragged(rows)
  local ragged = false
  for i, row in ipairs(type(rows) == "table" and rows or {}) do
    if type(row) ~= "table" then return false end
    if #row == 0 then check.fail("generate: prompt %d has no tokens", i) end
    ragged = ragged or #row ~= #rows[1]
  end
  return ragged
end

-- Padding is embedded like any token, so it must be in the vocabulary.
local function pad_prompts(rows, o, vocabulary, device)
  if o.attention_mask then check.fail("generate: prompts of different lengths take no attention_mask") end
  local id = (o.pad_token_id or vocabulary) < vocabulary and o.pad_token_id or 0
  return pad("generate", rows, { padding_side = "left", pad_token_id = id, pad_to_multiple_of = 1, device = device })
end

local function as_batch(prompt, device)
  if type(prompt) == "table" then prompt = core.tensor(prompt, "int64", device) end
  if not check.is_tensor(prompt) or prompt:is_floating_point() or prompt:dim() < 1 or prompt:dim() > 2 then
    check.fail(
      "generate: the prompt must be token ids, [positions] or [batch, positions], not %s",
      check.describe(prompt)
    )
  end
  if prompt:numel() == 0 then check.fail("generate: the prompt has no tokens") end
  return (prompt:dim() == 1 and prompt:unsqueeze(1) or prompt):long():to(device)
end

local function is_on_the_left(mask) return mask:eq(mask:long():cumsum(2):gt(0)):all():item() end

local function left_padding(mask, prompt)
  mask = mask:to(prompt.device):bool()
  if check.shape_text(mask:shape()) ~= check.shape_text(prompt:shape()) or not mask:select(2, -1):all():item() then
    local text = "generate: attention_mask must have the prompts' shape %s, with their padding on the left"
    check.fail(text, check.shape_text(prompt:shape()))
  end
  if not is_on_the_left(mask) then
    check.warn("generate: attention_mask has a 0 after a 1, which takes up a position here but not in transformers")
  end
  return mask
end

-- Without a mask, transformers takes each pad token for padding, unless it is an end token too.
local function inferred_mask(prompt, o)
  for _, id in ipairs(o.ends) do
    if id == o.pad_token_id then return nil end
  end
  local mask = o.pad_token_id and prompt:ne(o.pad_token_id)
  if not mask or mask:all():item() then return nil end
  if is_on_the_left(mask) and mask:select(2, -1):all():item() then return mask end
  check.warn(
    "generate: a prompt has pad_token_id elsewhere than on the left. All its tokens are read here, "
      .. "where transformers would mask those; give attention_mask to say which is meant"
  )
end

local function repeat_rows(prompt, o)
  local times = o.num_return_sequences
  if times == 1 then return prompt end
  if not sampling.draws(o) then
    check.fail("generate: num_return_sequences = %d needs sampling, or all the rows would be the same", times)
  end
  o.attention_mask = o.attention_mask and o.attention_mask:repeat_interleave(times, 1)
  return prompt:repeat_interleave(times, 1)
end

---@param model moe.models.Decoder
---@param input_ids moe.Tensor|integer[]|integer[][]
---@param options? moe.GenerationOptions
---@return moe.Tensor prompt int64 [batch, positions], on the model's device.
---@return table options With the defaults filled in, the end tokens as the list `ends`, and a bool mask.
---@return integer vocabulary The number of logits.
return function(model, input_ids, options)
  local o, vocabulary, device =
    settings_of(model, options), #model.embed_tokens.weight, model.embed_tokens.weight.device
  o.ends = token_ids("eos_token_id", type(o.eos_token_id) == "table" and o.eos_token_id or { o.eos_token_id })
  local is_pad_negative = (o.pad_token_id or 0) < 0
  if is_pad_negative or not o.pad_token_id then o.pad_token_id = o.ends[1] end
  if is_ragged(input_ids) then
    input_ids, o.attention_mask = pad_prompts(input_ids, o, vocabulary, device)
  end
  local prompt = as_batch(input_ids, device)
  o.attention_mask = o.attention_mask and left_padding(o.attention_mask, prompt) or inferred_mask(prompt, o)
  prompt = repeat_rows(prompt, o)
  if is_pad_negative and o.ends[1] and #prompt > 1 then
    check.warn("generate: pad_token_id is negative, so a row that has ended is filled with the first end token")
  end
  settle_lengths(o, prompt:size(2))
  settle_bans(o, vocabulary)
  settle_stop_strings(o)
  o.logits_processor = list_of("logits_processor", "callable", o.logits_processor)
  if o.past_key_values and not o.past_key_values.crop then
    check.fail("generate: past_key_values must be a moe.models.KVCache")
  end
  return prompt, o, vocabulary
end
