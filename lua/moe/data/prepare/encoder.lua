-- What a worker does: from the parts of a job to packed ids, and where the documents start among them.
local check = require "moe.util.check"
local core = require "moe.core"
local little_endian = require "moe.formats.little_endian"
local pieces = require "moe.data.prepare.pieces"
local records = require "moe.data.prepare.records"

---@class moe.CorpusEncoder
---@field id_bytes integer
---@field encode moe.Encode
---@field package _prefix string The ids before each document.
---@field package _suffix string And after it.
---@field package _options table
local Encoder = {}
Encoder.__index = Encoder

local FIELDS_PER_PART = 5

local function add_piece(self, out, text, context, is_last)
  local ids = pieces.encode(self.encode, text, context)
  ids = (context == "" and self._prefix or "") .. ids .. (is_last and self._suffix or "")
  if context == "" and ids ~= "" then table.insert(out.starts, out.tokens) end
  out.runs[#out.runs + 1], out.tokens = ids, out.tokens + #ids / self.id_bytes
end

local function add_document(self, out, text)
  if not text:find("%S") then return end
  if #text <= pieces.BYTES then return add_piece(self, out, text, "", true) end
  pieces.cutter(self.encode, function(...) add_piece(self, out, ...) end)(text, true)
end

-- An iterator over the texts between separators, of which the last may lack one.
local function split(text, separator)
  local from = 1
  return function()
    if from > #text then return nil end
    local first, stop = from, text:find(separator, from, true) or #text + 1
    from = stop + #separator
    return text:sub(first, stop - 1)
  end
end

local ADD = { file = add_document }

function ADD.piece(self, out, text, context) add_piece(self, out, text, context, false) end

ADD["last piece"] = function(self, out, text, context)
  if context == "" then return add_document(self, out, text) end
  add_piece(self, out, text, context, true)
end

function ADD.line(self, out, text)
  for line in split(text, "\n") do
    add_document(self, out, line)
    out.line = out.line + 1
  end
end

function ADD.paragraph(self, out, text)
  for paragraph in split(text, "\n\n") do
    add_document(self, out, paragraph:sub(paragraph:match("^\n*()"), paragraph:byte(-1) == 10 and -2 or -1))
  end
end

function ADD.record(self, out, text)
  for line in split(text, "\n") do
    local document, problem = records.text_of(line, self._options.text_key)
    if problem and not self._options.skip_bad_records then check.fail("%s", problem) end
    if problem then table.insert(out.skipped, ("%s:%d: %s"):format(out.path, out.line, problem)) end
    add_document(self, out, document or "")
    out.line = out.line + 1
  end
end

local function add_parts(self, out, request)
  for i = 1, #request, FIELDS_PER_PART do
    out.path, out.line = request[i + 1], tonumber(request[i + 2])
    ADD[request[i]](self, out, request[i + 3], request[i + 4])
  end
end

---@param request string[] A job's.
---@return string[] reply The ids, the starts as int64, and a message for each record that was skipped. Or only a
---message, if the job has failed.
function Encoder:run(request)
  local out = { runs = {}, tokens = 0, starts = {}, skipped = {} }
  local is_done, failure = pcall(add_parts, self, out, request)
  if not is_done then
    local cause = tostring(failure):gsub("^[^\n]-:%d+: ", "")
    return { ("%s:%d: %s"):format(out.path, out.line, cause) }
  end
  local reply = { table.concat(out.runs), (core.encode(core.tensor(out.starts, "int64", "cpu"))) }
  for i, message in ipairs(out.skipped) do
    reply[2 + i] = message
  end
  return reply
end

local function packed(ids, id_bytes)
  local bytes = {}
  for i, id in ipairs(ids) do
    bytes[i] = little_endian.pack(id, id_bytes)
  end
  return table.concat(bytes)
end

---@param o table The options of `prepare_corpus`, with the defaults filled in.
---@return moe.CorpusEncoder
return function(o)
  local tokenizer = o.tokenizer
  local before, after = tokenizer:_ids_around_text()
  if o.append_eos and after[#after] ~= tokenizer.eos_token_id then after[#after + 1] = tokenizer.eos_token_id end
  if math.max(0, unpack(before)) >= tokenizer.vocab_size or math.max(0, unpack(after)) >= tokenizer.vocab_size then
    check.fail("prepare_corpus: the tokenizer's post_processor adds an id that is beyond its vocabulary")
  end
  local how = { id_bytes = tokenizer.vocab_size <= 2 ^ 16 and 2 or 4, split_special_tokens = o.split_special_tokens }
  local self = { id_bytes = how.id_bytes, _options = o }
  self._prefix, self._suffix = packed(before, how.id_bytes), packed(after, how.id_bytes)
  function self.encode(text) return tokenizer:_encode_packed(text, how) end
  return setmetatable(self, Encoder)
end
