-- From a tokenizer's files to the definition that AutoTokenizer ends up with, in the form of tokenizer.json.
local added_ids = require "moe.tokenizer.added_ids"
local check = require "moe.util.check"
local classes = require "moe.tokenizer.classes"
local json = require "moe.formats.json"
local special_tokens = require "moe.tokenizer.special_tokens"
local with_origin = require "moe.formats.with_origin"

local auto = {}

---@class moe.TokenizerFile
---@field path string What errors call it.
---@field text string
---@field values table Without the nulls.
---@field is_null table<string, true>

auto.JSON_FILES = { "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json" }

---@param path string
---@param text? string An absent file reads as an empty one.
---@return moe.TokenizerFile
function auto.parse(path, text)
  text = text or "{}"
  local values, cause = json.decode(text)
  if type(values) ~= "table" or not text:find("^%s*{") then
    check.fail("%s is not a JSON object%s", path, cause and ": " .. cause or "")
  end
  local is_null = {}
  -- In the files of settings, a null overrides a default. tokenizer.json is too large to parse twice.
  for key in pairs(not values.model and json.decode(text, false) or {}) do
    is_null[key] = values[key] == nil or nil
  end
  return { path = path, text = text, values = values, is_null = is_null }
end

---The settings in force. Without `added_tokens_decoder`, special_tokens_map.json overrides tokenizer_config.json.
---@param files table<string, moe.TokenizerFile>
---@return table
function auto.settings(files)
  local settings = files["tokenizer_config.json"].values
  return check.merge(settings, not settings.added_tokens_decoder and files["special_tokens_map.json"].values or {})
end

local function with_class(definition, class, settings, named)
  local parts, model = class.parts(settings, named), definition.model
  if model.merges then
    model = check.merge(parts.model, { type = model.type, vocab = model.vocab, merges = model.merges })
  end
  if parts.post_processor == nil then parts.post_processor = definition.post_processor end
  return check.merge(parts, { model = model, padding = definition.padding, truncation = definition.truncation })
end

---@param files table<string, moe.TokenizerFile> Each of JSON_FILES.
---@param class_name string An unknown class is read as the generic one.
---@return table definition
---@return moe.SpecialTokens
function auto.resolve(files, class_name)
  local class, main = classes.BY_NAME[class_name], files["tokenizer.json"]
  local definition, defaults = check.merge(main.values), check.merge(class and class.tokens or {})
  local vocab = check.value(main.path, "the model", "table", definition.model).vocab
  check.value(main.path, "the vocabulary", "table", vocab)
  if type(definition.padding) == "table" and (not class or class_name == "LlamaTokenizer") then
    defaults.pad_token = definition.padding.pad_token -- The other classes have a default of their own, if only null.
  end
  local tokens = special_tokens.read(files, defaults)
  local present = class and {} or special_tokens.of_definition(main)
  local batches = { present, special_tokens.to_add(tokens, present) }
  if class then
    definition = with_class(definition, class, auto.settings(files), tokens.named)
    if class.resets_special_tokens then batches[3] = special_tokens.without_flags(tokens) end
  end
  definition.added_tokens = with_origin(main.path, added_ids, vocab, batches)
  return definition, tokens
end

return auto
