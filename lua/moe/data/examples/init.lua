-- Examples for supervised fine-tuning, from JSON Lines. docs/finetuning.md gives the records.
local arguments = require "moe.util.arguments"
local check = require "moe.util.check"
local core = require "moe.core"
local create = require "moe.tensor.create"
local each_record = require "moe.data.json_records"
local encode = require "moe.data.examples.encode"
local files = require "moe.formats.files"
local fit_into_rows = require "moe.data.examples.pack"
local schemas = require "moe.util.schemas"

local OWNER, IGNORED, BLOCK_TOKENS = "read_examples", -100, 2 ^ 16

---Tokenized examples, with the tokens of their answers marked.
---@class moe.Examples
---@field count integer
---@field num_tokens integer
---@field num_answer_tokens integer Those that the loss is taken on.
---@field max_length integer
---@field checksum integer The CRC-32 of the file's text.
---@field too_long string[] The places, such as "data.jsonl:7", of the file's records that were beyond that length.
---@field no_answer string[] The same for those left out for having no answer, or none within that length.
---@field package _tokens moe.Tensor [2, tokens]: the ids and the labels of the whole file.
---@field package _spans { first: integer, length: integer, answers: integer, record: integer }[]
local Examples = {}
Examples.__index = Examples

local function with_spans(fields, spans)
  local self = check.merge(fields, { _spans = spans, count = #spans, num_tokens = 0, num_answer_tokens = 0 })
  for _, span in ipairs(spans) do
    self.num_tokens, self.num_answer_tokens = self.num_tokens + span.length, self.num_answer_tokens + span.answers
  end
  return setmetatable(self, Examples)
end

---Holds out some examples, evenly spaced. Those that come from one record stay together.
---@param share number Of the records. At least one is held out, and at least one is not.
---@param most? integer Holds out no more records than this.
---@return moe.Examples rest
---@return moe.Examples held_out
function Examples:split(share, most)
  check.value("split", "the share", "rate", share)
  local records, numbers, rest, held = 0, {}, {}, {}
  for i, span in ipairs(self._spans) do
    records = records + (i > 1 and span.record == self._spans[i - 1].record and 0 or 1)
    numbers[i] = records
  end
  if records < 2 then check.fail("split: at least 2 records are needed to hold one out, but there is %d", records) end
  local count =
    math.min(math.max(1, math.floor(share * records)), check.value("split", "the most", "count", most or records))
  for i, span in ipairs(self._spans) do
    local is_held = math.floor(numbers[i] * count / records) > math.floor((numbers[i] - 1) * count / records)
    table.insert(is_held and held or rest, span)
  end
  return with_spans(self, rest), with_spans(self, held)
end

---Packs whole examples into rows of `max_length` tokens, for a decoder's options of these names. All are int32
---[rows, max_length] on the CPU.
---@return moe.Tensor input_ids
---@return moe.Tensor labels -100 outside the answers.
---@return moe.Tensor document_ids From 1 in each row, and 0 for the padding at its end.
function Examples:pack()
  local lengths = {}
  for i, span in ipairs(self._spans) do
    lengths[i] = span.length
  end
  local rows = fit_into_rows(lengths, self.max_length)
  local packed = core.zeros({ 3, #rows, self.max_length }, "int32", "cpu", 0)
  packed[2]:fill_(IGNORED)
  for r, row in ipairs(rows) do
    local first = 1
    for document, i in ipairs(row) do
      local place = packed:select(2, r):narrow(2, first, lengths[i])
      place:narrow(1, 1, 2):copy_(self._tokens:narrow(2, self._spans[i].first, lengths[i]))
      place[3]:fill_(document)
      first = first + lengths[i]
    end
  end
  return packed[1], packed[2], packed[3]
end

arguments.limit(Examples)

-- The tokens go into tensors a block at a time, so that they are never all in Lua's tables.
local function flush(store)
  table.insert(store.blocks, create.tensor({ store.ids, store.labels }, { dtype = "int32", device = "cpu" }))
  store.ids, store.labels = {}, {}
end

-- Adds the tokens from `from` to `to`, if any of them but the first is an answer's.
local function add(store, sequence, from, to, record)
  local labels, answers = {}, 0
  for i = from, to do
    local is_learnt = i > from and (sequence.mask and sequence.mask[i] == 1 or sequence.prompt and i > sequence.prompt)
    labels[i - from + 1], answers = is_learnt and sequence.ids[i] or IGNORED, answers + (is_learnt and 1 or 0)
  end
  if answers == 0 then return end
  table.move(sequence.ids, from, to, #store.ids + 1, store.ids)
  table.move(labels, 1, #labels, #store.labels + 1, store.labels)
  table.insert(store.spans, { first = store.total + 1, length = #labels, answers = answers, record = record })
  store.total = store.total + #labels
  if #store.ids >= BLOCK_TOKENS then flush(store) end
end

-- Returns whether any was too long. The pieces of a text overlap by a token, so that each token is predicted.
local function add_all(store, sequences, record, o)
  local any_too_long = false
  for _, sequence in ipairs(sequences) do
    local count = #sequence.ids
    local is_too_long = count > o.max_length
    local last_start = is_too_long and o.too_long == "skip" and 0 or sequence.is_text and count or 1
    for from = 1, last_start, o.max_length - 1 do
      add(store, sequence, from, math.min(count, from + o.max_length - 1), record)
    end
    any_too_long = any_too_long or is_too_long
  end
  return any_too_long
end

local OPTIONS = {
  max_length = { "count", 1024 },
  too_long = { { "truncate", "skip" }, "truncate" },
  raw_prompts = { "boolean", false },
  encoding = { "string" },
}
schemas.register(OPTIONS, "moe.data.read_examples")

---@class moe.ExampleOptions
---@field max_length? integer In tokens.
---@field too_long? "truncate"|"skip" With "truncate", a `text` goes on in further examples, and others lose their end.
---@field raw_prompts? boolean Joins a prompt and its completion as they are, even if there is a chat template.
---@field encoding? string

---Reads and tokenizes records that have `messages`, a `prompt` and a `completion`, or a `text`. A malformed one is an
---error that names its line.
---@param path string
---@param tokenizer moe.Tokenizer
---@param options? moe.ExampleOptions
---@return moe.Examples
return function(path, tokenizer, options)
  local o = check.options(OWNER, OPTIONS, options)
  if o.max_length < 2 then check.fail("%s: max_length must be at least 2", OWNER) end
  if not (type(tokenizer) == "table" and tokenizer.apply_chat_template) then
    check.fail("%s: expected a tokenizer, got %s", OWNER, check.describe(tokenizer))
  end
  local text = files.read_text(check.value(OWNER, "the path", "string", path), { encoding = o.encoding })
  local fields = { max_length = o.max_length, checksum = core.crc32(0, text), too_long = {}, no_answer = {} }
  local store, records = { blocks = {}, ids = {}, labels = {}, spans = {}, total = 0 }, 0
  each_record(path, text, function(record, place, line)
    local ok, sequences = pcall(encode, tokenizer, record, line, o)
    if not ok then check.fail("%s: %s", place, (tostring(sequences):gsub("^[^\n]-%.lua:%d+: ", ""))) end
    records = records + 1
    local before = #store.spans
    local is_too_long = add_all(store, sequences, records, o)
    if is_too_long then table.insert(fields.too_long, place) end
    if #store.spans == before and not (is_too_long and o.too_long == "skip") then
      table.insert(fields.no_answer, place)
    end
  end)
  if #store.spans == 0 then
    local cause = "%s gives no example: of its %d records, %d are longer than %d tokens and %d have no answer left"
    check.fail(cause, path, records, #fields.too_long, o.max_length, #fields.no_answer)
  end
  flush(store)
  fields._tokens = core.cat(store.blocks, 2)
  return with_spans(fields, store.spans)
end
