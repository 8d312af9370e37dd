local arguments = require "moe.util.arguments"
local check = require "moe.util.check"
local core = require "moe.core"
local index = require "moe.data.corpus.index"
local open_megatron = require "moe.data.corpus.megatron"
local schemas = require "moe.util.schemas"
local shards = require "moe.data.corpus.shards"

---Tokenized documents, one after another, in files of any size. They are read as they are needed.
---@class moe.Corpus
---@field path string
---@field num_tokens integer
---@field num_documents integer In its files, also after `split`.
---@field vocab_size? integer Its tokenizer's. Megatron's files have none, unless a tokenizer is given.
---@field tokenizer_folder? string For `moe.hf.tokenizer`. Megatron's files have none.
---@field checksum integer Tells it from other tokens, wherever its files lie.
---@field package _made_with? string Its tokenizer's fingerprint.
---@field package _files moe.TokenFile[]
---@field package _ends integer[] The tokens up to the end of each file.
---@field package _skipped integer The tokens of the files that come before its first.
local Corpus = {}
Corpus.__index = Corpus

local MAX_IDS, BLOCK_TOKENS = 2 ^ 31, 2 ^ 20

-- The number of the file that has the token after so many.
local function file_after(ends, tokens)
  local low, high = 1, #ends
  while low < high do
    local middle = math.floor((low + high) / 2)
    if ends[middle] > tokens then
      high = middle
    else
      low = middle + 1
    end
  end
  return low
end

---A run of tokens, on the CPU.
---@param first integer Counted from 1.
---@param count integer
---@return moe.Tensor ids int64 [count]
---@return moe.Tensor starts bool [count]: whether a document starts with this token.
function Corpus:read(first, count)
  local last = check.value("read", "first", "count", first) + check.value("read", "count", "count", count) - 1
  if last > self.num_tokens then
    check.fail("read: %s has %.0f tokens, and so no token %.0f", self.path, self.num_tokens, last)
  end
  local ids, starts, done = {}, {}, self._skipped + first - 1
  while count > 0 do
    local number = file_after(self._ends, done)
    local file, left = self._files[number], self._ends[number] - done
    local taken = math.min(count, left)
    local run, marks = core.read_tokens(file.layout(), file.tokens - left, taken, self.vocab_size or MAX_IDS)
    if not run then check.fail("%s", marks) end
    ids[#ids + 1], starts[#starts + 1], done, count = run, marks, done + taken, count - taken
  end
  if #ids == 1 then return ids[1], starts[1] end
  return core.cat(ids), core.cat(starts)
end

local function part_of(self, skipped, count)
  local checksum = core.crc32(self.checksum, ("%.0f %.0f"):format(skipped, count))
  local part = { _skipped = self._skipped + skipped, num_tokens = count, checksum = checksum }
  return setmetatable(check.merge(self, part), Corpus)
end

---Holds out the last tokens.
---@param share number Of the tokens. At least one is held out, and at least one is not.
---@param most? integer Holds out no more tokens than this.
---@return moe.Corpus rest
---@return moe.Corpus held_out
function Corpus:split(share, most)
  local count = math.max(1, math.floor(check.value("split", "the share", "rate", share) * self.num_tokens))
  count = math.min(count, check.value("split", "the most", "count", most or count))
  if self.num_tokens < 2 then check.fail("split: %s has %d tokens, and needs 2", self.path, self.num_tokens) end
  return part_of(self, 0, self.num_tokens - count), part_of(self, self.num_tokens - count, count)
end

---Reads all of its files, and raises for one that is damaged. Megatron's have no checksums, so there only an id or a
---document's start that is out of range shows.
function Corpus:verify()
  for _, file in ipairs(self._files) do
    if file.verify then file.verify() end
  end
  for first = 1, self.num_tokens, BLOCK_TOKENS do
    self:read(first, math.min(BLOCK_TOKENS, self.num_tokens - first + 1))
  end
end

function Corpus:__tostring() return ("Corpus(%s, %.0f tokens)"):format(self.path, self.num_tokens) end

arguments.limit(Corpus)

local OPTIONS = { tokenizer = { "table" } }
schemas.register(OPTIONS, "moe.data.Corpus")

local function open_files(path, tokenizer)
  if core.path_kind(path .. "/" .. index.NAME) then return shards.open((path:gsub("([^/])/+$", "%1")), tokenizer) end
  local prefix = path:match("^(.*)%.bin$") or path:match("^(.*)%.idx$")
  if prefix or core.path_kind(path .. ".idx") then
    return open_megatron(core.path_kind(path .. ".idx") and path or prefix)
  end
  local text = "%s is neither a folder with a %s, nor Megatron's .bin and .idx; `moe prepare` makes a corpus of text"
  check.fail(text, path, index.NAME)
end

local corpora = {}

---Opens the folder that `prepare_corpus` has written, or Megatron's `.bin` and `.idx`, by either name or their prefix.
---@param path string
---@param options? { tokenizer: moe.Tokenizer? } With a tokenizer, a corpus that was made with another is refused.
---@return moe.Corpus
function corpora.open(path, options)
  local tokenizer = check.options("Corpus", OPTIONS, options).tokenizer
  if tokenizer then corpora.check_tokenizer("Corpus", tokenizer) end
  local opened = open_files(check.value("Corpus", "the path", "string", path), tokenizer)
  local self = { path = path, num_tokens = 0, num_documents = opened.documents, checksum = opened.checksum }
  self.vocab_size = opened.vocab_size or tokenizer and tokenizer.vocab_size
  self.tokenizer_folder, self._made_with = opened.tokenizer_folder, opened.fingerprint
  self._files, self._ends, self._skipped = opened.files, {}, 0
  for i, file in ipairs(opened.files) do
    self.num_tokens = self.num_tokens + file.tokens
    self._ends[i] = self.num_tokens
  end
  return setmetatable(self, Corpus)
end

---@param owner string
---@param tokenizer table
function corpora.check_tokenizer(owner, tokenizer)
  if not tokenizer._fingerprint then check.fail("%s: tokenizer must be one from moe.hf.tokenizer", owner) end
end

---@param owner string
---@param list moe.Corpus[]
function corpora.check_same_tokenizer(owner, list)
  local known
  for _, corpus in ipairs(list) do
    known = known or corpus._made_with and corpus
    if known and corpus._made_with and corpus._made_with ~= known._made_with then
      check.fail("%s: %s was made with another tokenizer than %s", owner, corpus.path, known.path)
    end
  end
end

---@param value any
---@return boolean
function corpora.is_corpus(value) return getmetatable(value) == Corpus end

return corpora
