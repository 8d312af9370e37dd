-- The model of tokenizer.json, checked and handed to bindings/unicode/bpe.c.
local check = require "moe.util.check"
local check_id = require "moe.tokenizer.check_id"
local patterns = require "moe.tokenizer.patterns"

---@class moe.BPE
---@field vocab table<string, integer>
---@field unk_token any
---@field compiled userdata

local function add_merge(merges, vocab, rank, pair)
  if type(pair) ~= "table" then pair = { tostring(pair):match("^(.+) (.+)$") } end
  local left, right = pair[1], pair[2]
  if not (vocab[left or false] and vocab[right or false] and vocab[left .. right]) then
    check.fail("merge %d is not of two tokens of the vocabulary into a third", rank - 1)
  end
  merges[3 * rank - 2], merges[3 * rank - 1], merges[3 * rank] = vocab[left], vocab[right], vocab[left .. right]
end

---@param model table That part of tokenizer.json.
---@return moe.BPE
return function(model)
  local kind = check.value("the tokenizer", "its model", "table", model).type or model.merges and "BPE"
  if kind ~= "BPE" then
    kind = kind or model.unk_id and "Unigram" or model.continuing_subword_prefix and "WordPiece" or "WordLevel"
    check.fail("the model %s is not supported; byte-level BPE and BPE with byte fallback are", check.describe(kind))
  end
  for _, name in ipairs { "dropout", "continuing_subword_prefix", "end_of_word_suffix" } do
    if model[name] and model[name] ~= "" and model[name] ~= 0 then check.fail("BPE with %s is not supported", name) end
  end
  local vocab, merges = check.value("BPE", "vocab", "table", model.vocab), {}
  local options, is_taken = check.merge(model, { has_distinct_ids = true }), {}
  for token, id in pairs(vocab) do
    if is_taken[check_id(token, id)] then options.has_distinct_ids = false end
    is_taken[id] = true
  end
  for rank, pair in ipairs(check.value("BPE", "merges", "table", model.merges)) do
    add_merge(merges, vocab, rank, pair)
  end
  options.unk_id = vocab[model.unk_token or false]
  return { vocab = vocab, unk_token = model.unk_token, compiled = patterns.unicode().new_model(vocab, merges, options) }
end
