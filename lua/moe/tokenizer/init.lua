local BPE = require "moe.tokenizer.bpe"
local added = require "moe.tokenizer.added"
local arguments = require "moe.util.arguments"
local byte_level = require "moe.tokenizer.byte_level"
local with_origin = require "moe.formats.with_origin"
local chat_options = require "moe.tokenizer.chat_options"
local chat_templates = require "moe.tokenizer.chat_templates"
local check = require "moe.util.check"
local export = require "moe.tokenizer.export"
local fingerprint = require "moe.tokenizer.fingerprint"
local pack_integer = require("moe.formats.little_endian").pack
local pad = require "moe.tokenizer.pad"
local patterns = require "moe.tokenizer.patterns"
local schemas = require "moe.util.schemas"
local stage = require "moe.tokenizer.stages"
local stream = require "moe.tokenizer.stream"

---Turns text into token ids and back, as transformers' AutoTokenizer does with the same files.
---@class moe.Tokenizer
---@field vocab_size integer One more than its largest id.
---@field files table<string, string> What `moe.hf.save` writes for it.
---@field chat_template? string|table<string, string> One template, or several by name. It may be set, and is saved.
---@field special_tokens_map table<string, string> The text of each named token, such as `eos_token`.
---@field all_special_ids integer[] The ids that `skip_special_tokens` skips, in order.
---@field bos_token_id? integer The token that starts a text. Each named token has such a field.
---@field eos_token_id? integer The token that ends a text.
---@field pad_token_id? integer The token that fills a batch.
---@field unk_token_id? integer The token for what the vocabulary lacks.
---@field padding_side "left"|"right" The default of `pad` and `encode_batch`.
---@field package _settings table Those of tokenizer_config.json.
---@field package _class string The class in transformers that the files were read with.
---@field package _splits_special boolean The default of `split_special_tokens`.
---@field package _model moe.BPE
---@field package _stages table<string, function>
---@field package _decoders table<string, true> The kinds in the decoder.
---@field package _tokens table<integer, string>
---@field package _added table<string, moe.AddedToken> By text.
---@field package _known_fingerprint? string
---@field package _cut_raw function
---@field package _cut_normalized function
local Tokenizer = {}
Tokenizer.__index = Tokenizer

local MAX_BYTES = 2 ^ 26

-- `head` is the number of bytes at the text's start that are the input's first character.
local function add_text(self, runs, text, head, o)
  text, head = self._stages.normalizer(text, head)
  local parts, starts = self._cut_normalized(text, o.split_special_tokens)
  for i, part in ipairs(parts) do
    runs[#runs + 1] = type(part) == "string"
        and self._stages.pre_tokenizer(part, math.max(0, head - starts[i] + 1), self._model, o.id_bytes)
      or pack_integer(part, o.id_bytes)
  end
end

-- The ids of valid UTF-8 without the post-processor's, as little-endian integers of `o.id_bytes`, which is 2 or 4.
function Tokenizer:_encode_packed(text, o)
  local runs = {}
  for i, part in ipairs((self._cut_raw(text, o.split_special_tokens))) do
    if type(part) == "string" then
      add_text(self, runs, part, i == 1 and #part:match("^.[\128-\191]*") or 0, o)
    else
      runs[#runs + 1] = pack_integer(part, o.id_bytes)
    end
  end
  return #runs == 1 and runs[1] or table.concat(runs)
end

local ENCODE = { add_special_tokens = { "boolean", true }, split_special_tokens = { "boolean", false } }
schemas.register(ENCODE, "Tokenizer:encode")

---With `split_special_tokens`, a special token's spelling in the text is text like any other. Its default is
---the one in tokenizer_config.json, if that has one.
---@param text string UTF-8, of at most 64 MiB.
---@param options? { add_special_tokens: boolean?, split_special_tokens: boolean? }
---@return integer[] ids
function Tokenizer:encode(text, options)
  local o = check.options("encode", ENCODE, options)
  if not options or options.split_special_tokens == nil then o.split_special_tokens = self._splits_special end
  if #check.value("encode", "the text", "string", text) > MAX_BYTES then
    check.fail("encode: the text has %d bytes, and the limit is 64 MiB; encode it in parts", #text)
  end
  local invalid = patterns.unicode().find_invalid(text)
  if invalid then
    check.fail("encode: byte %d of the text is not UTF-8; moe.data.read_text converts a file", invalid)
  end
  o.id_bytes = 4
  local ids = patterns.unicode().unpack_ids(self:_encode_packed(text, o))
  return o.add_special_tokens and self._stages.post_processor(ids) or ids
end

local PAD = {
  padding_side = { { "left", "right" } },
  pad_token_id = { "integer" },
  pad_to_multiple_of = { "count", 1 },
  device = { "string" },
}
local ENCODE_BATCH = check.merge(ENCODE, PAD)
schemas.register(PAD, "Tokenizer:pad")
schemas.register(ENCODE_BATCH, "Tokenizer:encode_batch")

local function with_own_padding(self, owner, o)
  o.padding_side = check.value(owner, "padding_side", PAD.padding_side[1], o.padding_side or self.padding_side)
  o.pad_token_id = o.pad_token_id or self.pad_token_id
  return o
end

---Pads rows of ids to the longest. The side and the token are the tokenizer's own, unless given.
---@param rows integer[][]
---@param options? { padding_side: string?, pad_token_id: integer?, pad_to_multiple_of: integer?, device: string? }
---@return moe.Tensor input_ids int64 [batch, positions]
---@return moe.Tensor attention_mask bool [batch, positions], false at the padding.
function Tokenizer:pad(rows, options)
  return pad("pad", rows, with_own_padding(self, "pad", check.options("pad", PAD, options)))
end

---Encodes each text, and pads the results. It takes the options of `encode` and of `pad`.
---@param texts string[]
---@param options? table
---@return moe.Tensor input_ids int64 [batch, positions]
---@return moe.Tensor attention_mask bool [batch, positions], false at the padding.
function Tokenizer:encode_batch(texts, options)
  local o, rows = check.options("encode_batch", ENCODE_BATCH, options), {}
  local each =
    { add_special_tokens = o.add_special_tokens, split_special_tokens = (options or {}).split_special_tokens }
  for i, text in ipairs(check.value("encode_batch", "the texts", "table", texts)) do
    rows[i] = self:encode(text, each)
  end
  return pad("encode_batch", rows, with_own_padding(self, "encode_batch", o))
end

---Writes a conversation as the model expects it, with its chat template. An option that is not listed is a variable for
---the template, such as `enable_thinking`.
---@param messages table[]|string Each with a `role` and a `content`; or JSON text.
---@param options? table
---@return any ids With `tokenize = false`, the text.
---@return integer[]? mask With `return_assistant_tokens_mask`, 1 for the assistant's tokens and 0 for the others.
function Tokenizer:apply_chat_template(messages, options)
  local o, variables = chat_options(options, self._settings.sanitize_control_tokens == true)
  return require("moe.tokenizer.chat")(self, messages, o, variables)
end

local DECODE = { skip_special_tokens = { "boolean", false } }
schemas.register(DECODE, "Tokenizer:decode", "Tokenizer:decode_stream")

local function token_to_decode(self, id, skips_special)
  local token = self._tokens[check.value("decode", "each id", "natural", id)]
  if not (skips_special and self._added[token] and self._added[token].special) then return token end
end

---An id with no token gives nothing, as a model's table may have rows to spare.
---@param ids integer[]|moe.Tensor
---@param options? { skip_special_tokens: boolean? }
---@return string text
function Tokenizer:decode(ids, options)
  local o, tokens = check.options("decode", DECODE, options), {}
  if check.is_tensor(ids) then
    ---@cast ids moe.Tensor
    if ids:dim() > 1 and #ids ~= 1 then
      check.fail("decode: give one row of ids, not %s", check.shape_text(ids:shape()))
    end
    ids = ids:reshape(ids:numel()):totable()
  end
  for _, id in ipairs(check.value("decode", "the ids", "table", ids)) do
    tokens[#tokens + 1] = token_to_decode(self, id, o.skip_special_tokens)
  end
  return table.concat(self._stages.decoder(tokens))
end

---Returns a function that takes one id at a time, and gives the text that it completes: nothing for the first part of
---a character. Called without an id, it gives what is left.
---@param options? { skip_special_tokens: boolean? }
---@return fun(id: integer|moe.Tensor|nil): string
function Tokenizer:decode_stream(options)
  local o = check.options("decode_stream", DECODE, options)
  local push = stream(function(tokens) return table.concat(self._stages.decoder(tokens)) end)
  return function(id)
    if id == nil then return push(nil) end
    local token =
      token_to_decode(self, check.is_tensor(id) and (id --[[@as moe.Tensor]]):item() or id, o.skip_special_tokens)
    return token and push(token) or ""
  end
end

---@param token string As the vocabulary spells it.
---@return integer? id
function Tokenizer:token_to_id(token)
  check.value("token_to_id", "the token", "string", token)
  return self._added[token] and self._added[token].id or self._model.vocab[token]
end

---@param id integer
---@return string? token As the vocabulary spells it.
function Tokenizer:id_to_token(id) return self._tokens[check.value("id_to_token", "the id", "natural", id)] end

-- What a token adds to a text, which may be part of a character. Decoders treat a text's first token apart.
function Tokenizer:_bytes_of(id)
  local token = self._tokens[id]
  if not token then return "" end
  local byte = self._decoders.ByteFallback and token:match("^<0x(%x%x)>$")
  if byte then return string.char(tonumber(byte, 16)) end
  if self._decoders.ByteLevel then return byte_level.decode(token) end
  local decode = self._stages.decoder
  return table.concat(decode { "a", token }):sub(#table.concat(decode { "a" }) + 1)
end

-- The ids that the post-processor puts before a text, and those after it.
function Tokenizer:_ids_around_text()
  local TEXT, sides, side = -1, { {}, {} }, 1
  for _, id in ipairs(self._stages.post_processor { TEXT }) do
    side = side + (id == TEXT and 1 or 0)
    if id ~= TEXT and sides[side] then table.insert(sides[side], id) end
  end
  if side ~= 2 then check.fail("a post_processor that has the text %d times is not supported here", side - 1) end
  return sides[1], sides[2]
end

function Tokenizer:_splits_special_tokens() return self._splits_special end

function Tokenizer:_fingerprint()
  local function probe_ids(text) return self:_encode_packed(text, { id_bytes = 4 }) end
  self._known_fingerprint = self._known_fingerprint or fingerprint(self._tokens, self._model, probe_ids)
  return self._known_fingerprint
end

local tokenizer = {}

-- The files that give the same tokenizer in a folder without a model.
function Tokenizer:_files_alone() return tokenizer.files_beside(self, {}) end

function Tokenizer:__tostring() return ("Tokenizer(%d tokens)"):format(self.vocab_size) end

arguments.limit(Tokenizer)

local function add_tokens(self, tokens)
  local raw, normalized = {}, {}
  for _, token in ipairs(tokens) do
    local spelling = token.decodes_normalized and self._stages.normalizer(token.content, 0) or token.content
    self._tokens[token.id], self._added[token.content] = spelling, token
    if not token.normalized then
      raw[token.content] = token
    elseif spelling ~= "" then
      if normalized[spelling] then
        local text = "the added tokens %s and %s are the same once normalized; the second is used"
        check.warn(text:format(check.describe(normalized[spelling].content), check.describe(token.content)))
      end
      normalized[spelling] = token
    end
  end
  self._cut_raw, self._cut_normalized = added(raw), added(normalized)
end

local function name_special_tokens(self, named)
  self.special_tokens_map, self.all_special_ids = {}, {}
  for name, token in pairs(named) do
    self.special_tokens_map[name] = token.content
    if name:find("_token$") then self[name .. "_id"] = self:token_to_id(token.content) end
  end
  for _, token in pairs(self._added) do
    if token.special then table.insert(self.all_special_ids, token.id) end
  end
  table.sort(self.all_special_ids)
end

local function build(definition, loaded)
  local self = { files = loaded.files, _model = BPE(definition.model), _stages = {}, _tokens = {}, _added = {} }
  self._class, self._settings = loaded.class, loaded.settings or {}
  self._splits_special = self._settings.split_special_tokens == true
  self.chat_template = chat_templates.read(self.files, self._settings.chat_template)
  self.padding_side = self._settings.padding_side or loaded.padding_side or "right"
  local kinds = {}
  for _, name in ipairs { "normalizer", "pre_tokenizer", "post_processor", "decoder" } do
    self._stages[name], kinds[name] = stage(name, definition[name])
  end
  self._decoders = kinds.decoder
  if not (kinds.pre_tokenizer.ByteLevel or definition.model.byte_fallback) then
    check.fail("BPE with neither a ByteLevel pre_tokenizer nor byte_fallback is not supported")
  end
  if not definition.decoder then self._stages.decoder = function(tokens) return { table.concat(tokens, " ") } end end
  for token, id in pairs(self._model.vocab) do
    self._tokens[id] = token
  end
  add_tokens(self, definition.added_tokens)
  self.vocab_size = table.maxn(self._tokens) + 1
  name_special_tokens(setmetatable(self, Tokenizer), loaded.named or {})
  return self
end

---@param origin string What errors call the definition.
---@param definition table As `auto.resolve` gives it.
---@param loaded { files: table<string, string>, class: string, settings: table?, named: table?, padding_side: string? }
---@return moe.Tokenizer
function tokenizer.new(origin, definition, loaded)
  local self = with_origin(origin, build, definition, loaded)
  for name, run in pairs(self._stages) do
    self._stages[name] = function(...) return with_origin(origin, run, ...) end
  end
  return self
end

---The files that give the same tokenizer beside a model's config.json.
---@param self moe.Tokenizer
---@param config table
---@return table<string, string>
function tokenizer.files_beside(self, config)
  local files = check.merge(self._class and export(self.files, self._class, config) or self.files)
  if self._settings then
    chat_templates.update(files, self.chat_template, chat_templates.read(self.files, self._settings.chat_template))
  end
  return files
end

return tokenizer
