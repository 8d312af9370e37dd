-- Reading an input as parts of bounded length, each of which can be tokenized by itself.
local check = require "moe.util.check"
local core = require "moe.core"
local pieces = require "moe.data.prepare.pieces"
local records = require "moe.data.prepare.records"

---@class moe.TextPart
---@field kind "record"|"line"|"paragraph"|"file"|"piece"|"last piece" Whole documents of one kind, or a piece of one.
---@field text string
---@field context string For a piece that is not its document's first.
---@field line integer Where it starts; for a piece, where its document does.
---@field offset integer How much of the file has been read.

local SEPARATORS = { record = "\n", line = "\n", paragraph = "\n\n" }

local function count_lines(text) return select(2, text:gsub("\n", "")) end

-- Such a file would be tokenized with its quotes and escapes, and nothing would show it.
local function refuse_records(path, block)
  local line = block:match("^%s*({[^\n]*)")
  if line and core.check_json(line) then
    check.fail("%s looks like JSON Lines, but is not named so; give the format, 'jsonl' or 'text'", path)
  end
end

local Reader = {}
Reader.__index = Reader

function Reader:emit(kind, text, context)
  self.visit { kind = kind, text = text, context = context or "", line = self.line, offset = self.offset }
end

function Reader:begin_long_document()
  local add = pieces.cutter(
    self.encode,
    function(text, context, is_last) self:emit(is_last and "last piece" or "piece", text, context) end
  )
  if self.kind == "paragraph" then self.rest = self.rest:gsub("^\n+", "") end
  if self.kind ~= "record" then return add end
  return records.reader(self.text_key, ("%s:%d"):format(self.path, self.line), add)
end

-- Hands on the text of a long document. A last newline is kept back, since it may be half of the separator.
function Reader:continue_long_document()
  local first, last = nil, nil
  if self.separator then
    first, last = self.rest:find(self.separator, 1, true)
  end
  local stop = first or self.rest:find("\n", -1, true) or #self.rest + 1
  self.add_to_long(self.rest:sub(1, stop - 1), first ~= nil)
  self.rest = self.rest:sub(last and last + 1 or stop)
  if first then self.add_to_long = nil end
end

-- `rest` always ends where the block does, so that the block's first line tells the line that `rest` starts in.
function Reader:add(block, first_line)
  self.rest = self.rest .. block
  if self.kind == "paragraph" then self.rest = self.rest:gsub("\n[ \t]+%f[\n]", "\n") end
  local function find_line() self.line = first_line + count_lines(block) - count_lines(self.rest) end
  if self.add_to_long then
    self:continue_long_document()
    if self.add_to_long then return end
    find_line()
  end
  local ends_document = self.separator and block:find("\n", 1, true)
  local after = ends_document and self.rest:match("^.*" .. self.separator .. "()")
  if after then
    self:emit(self.kind, self.rest:sub(1, after - 1))
    self.rest = self.rest:sub(after)
    find_line()
  end
  if #self.rest > (self.kind == "record" and records.MAX_BYTES or pieces.BYTES) then
    self.add_to_long = self:begin_long_document()
    self:continue_long_document()
  end
end

function Reader:finish()
  if self.add_to_long then return self.add_to_long(self.separator and "" or self.rest, true) end
  if self.rest ~= "" then self:emit(self.kind, self.rest) end
end

---Calls `visit` with each part. The parts depend on the text, the settings and the tokenizer alone.
---@param input moe.CorpusInput
---@param o { document: string, text_key: string, encoding: string?, format: string? }
---@param encode moe.Encode
---@param visit fun(part: moe.TextPart)
return function(input, o, encode, visit)
  local kind, lines = input.format == "jsonl" and "record" or o.document, core.open_text(input.path, o.encoding)
  local reader = { path = input.path, kind = kind, separator = SEPARATORS[kind], text_key = o.text_key }
  reader.encode, reader.visit, reader.rest, reader.line = encode, visit, "", 1
  setmetatable(reader, Reader)
  while true do
    local block, first_line, offset = core.Lines.next_block(lines, pieces.BYTES)
    if not block and first_line then check.fail("%s", first_line) end
    if not block then break end
    if not (reader.offset or o.format or kind == "record") then refuse_records(input.path, block) end
    reader.offset = offset or input.bytes
    reader:add(block, first_line)
  end
  core.Lines.close(lines)
  reader:finish()
end
