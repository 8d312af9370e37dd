-- Corpora: the inputs of a preparation, a folder of shards, and Megatron's files. The first part says which.
local fuzz = require "spec.fuzz.support"
local moe = require "moe"

-- Inputs are small, so their documents must count as long ones early.
require("moe.data.prepare.pieces").BYTES = 64
require("moe.data.prepare.records").MAX_BYTES = 128

local tokenizer = moe.hf.byte_tokenizer()

local SHARDS, MEGATRON = "spec/formats/corpus/1/shards/", "spec/fixtures/megatron/sentences"
local SHARD_FILES = { "corpus.json", "shard-00001.safetensors", "shard-00002.safetensors" }

local shards = { "shards" }
for i, name in ipairs(SHARD_FILES) do
  shards[i + 1] = fuzz.read(SHARDS .. name)
end

local RECORDS = '{"text": "one"}\n{"a": {"text": 1}, "text": "' .. ("\\ud83d\\ude00\\\\ é"):rep(20) .. '", "b": 2}\n'
local seeds = {
  fuzz.joined(shards),
  fuzz.joined { "megatron", fuzz.read(MEGATRON .. ".idx"), fuzz.read(MEGATRON .. ".bin") },
  fuzz.joined { "records", RECORDS },
  fuzz.joined { "records", fuzz.gzipped(RECORDS) },
  fuzz.joined { "paragraphs", "one\r\ntwo\n \n" .. ("three é "):rep(40) .. "\n\nfour" },
}

local function read_all(path)
  local corpus = moe.data.Corpus(path)
  if corpus.num_tokens > 0 then corpus:read(1, math.min(corpus.num_tokens, 4096)) end
  corpus:verify()
  return corpus
end

local function prepare(name, content, document)
  local options = { tokenizer = tokenizer, workers = 1, overwrite = true, document = document }
  local corpus = moe.data.prepare_corpus(fuzz.file(name, content), fuzz.folder .. "/out", options)
  local text = require("moe.core").encode(corpus:read(1, corpus.num_tokens):to("uint8"))
  fuzz.expect(not require("moe.unicode").find_invalid(text), "the documents are UTF-8")
  return corpus
end

local function run(input)
  local parts = fuzz.parts(input, 4)
  if parts[1] == "shards" then
    for i, name in ipairs(SHARD_FILES) do
      fuzz.file(name, parts[i + 1])
    end
    return fuzz.try(read_all, fuzz.folder)
  elseif parts[1] == "megatron" then
    fuzz.file("input.idx", parts[2])
    return fuzz.try(read_all, fuzz.file("input.bin", parts[3]))
  elseif parts[1] == "records" then
    return fuzz.try(prepare, "input.jsonl", parts[2])
  end
  return fuzz.try(prepare, "input.txt", parts[2], "paragraph")
end

local WORDS = { '"text":"', "\\u", "\\ud83d", "\n\n", "\255\255\255\255", "\40\181\47\253", "\2537zXZ\0", "BZh91AY&SY" }

return { seeds = seeds, run = run, sources = { "moe.data.corpus.index", "moe.data.corpus.shards" }, words = WORDS }
