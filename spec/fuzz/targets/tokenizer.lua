-- tokenizer.json with its patterns and tokenizer_config.json, and then a text through the tokenizer and back.
local dkjson = require "dkjson"
local fuzz = require "spec.fuzz.support"
local moe = require "moe"
local text = require "moe.util.text"

local KEPT_MERGES = 4

-- Nearly all of a tokenizer is its vocabulary, where a change shows little.
local function shortened(source)
  local definition = dkjson.decode(source)
  local model, vocab, merges = definition.model, {}, {}
  for rank = 1, math.min(KEPT_MERGES, #model.merges) do
    local pair = model.merges[rank]
    local left, right = unpack(type(pair) == "table" and pair or { pair:match("^(.+) (.+)$") })
    merges[rank] = pair
    for _, token in ipairs { left, right, left .. right, "<0xC3>", "<0xA9>", "<unk>" } do
      vocab[token] = model.vocab[token]
    end
  end
  model.vocab, model.merges = vocab, merges
  return dkjson.encode(definition)
end

local SETTINGS = {
  "{}",
  '{"tokenizer_class":"LlamaTokenizer","legacy":false,"pad_token":null,"extra_special_tokens":{"a_token":"<a>"}}',
  '{"tokenizer_class":"Qwen2Tokenizer","added_tokens_decoder":{"9":{"content":"<s>","rstrip":true}},'
    .. '"eos_token":{"__type":"AddedToken","content":"e"},"additional_special_tokens":["<b>"],"auto_map":["a.B"]}',
}

local seeds = {}
for i, source in ipairs(fuzz.samples("spec/fixtures/tokenizers", "tokenizer%.json$")) do
  seeds[i] =
    fuzz.joined { shortened(source), "<s> The théâtre's 2025  tokens,\nİ ﬁ <|endoftext|>", SETTINGS[i % 3 + 1] }
end

local function use(tokenizer, words)
  local ids, stream = tokenizer:encode(words), tokenizer:decode_stream()
  for i, id in ipairs(ids) do
    fuzz.expect(type(id) == "number" and id >= 0 and id % 1 == 0, "each id is a whole number")
    if i <= 8 then stream(id) end
  end
  return tokenizer:decode(ids)
end

local function run(input)
  local parts = fuzz.parts(input, 3)
  fuzz.file("tokenizer.json", parts[1])
  fuzz.file("tokenizer_config.json", parts[3])
  local tokenizer, refusal = fuzz.try(moe.hf.tokenizer, fuzz.folder)
  if not tokenizer then return nil, refusal end
  return fuzz.try(use, tokenizer, text.lossy(parts[2]))
end

local SOURCES = {
  "moe.tokenizer.stages",
  "moe.tokenizer.bpe",
  "moe.tokenizer.added",
  "moe.tokenizer.patterns",
  "moe.tokenizer.special_tokens",
  "moe.tokenizer.classes",
}
local WORDS = { [[\\s]], [[\\S]], [[\\K]], [[\\p{L}]], "(?R)", "(?<=", "(?i:", "(.*)*", "{9999}", "[^", "(*ACCEPT)" }

return { seeds = seeds, run = run, sources = SOURCES, words = WORDS, is_json = true }
