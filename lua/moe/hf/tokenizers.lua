-- A tokenizer's files in a model's folder.
local auto = require "moe.tokenizer.auto"
local byte_level = require "moe.tokenizer.byte_level"
local chat_templates = require "moe.tokenizer.chat_templates"
local check = require "moe.util.check"
local classes = require "moe.tokenizer.classes"
local core = require "moe.core"
local documents = require "moe.hf.documents"
local files = require "moe.formats.files"
local json = require "moe.formats.json"
local settings = require "moe.tokenizer.settings"
local sources = require "moe.hf.sources"
local tokenizer = require "moe.tokenizer"
local with_origin = require "moe.formats.with_origin"

local tokenizers = {}

local TEMPLATES = chat_templates.FOLDER

---The folder of the named chat templates.
tokenizers.TEMPLATES = TEMPLATES

-- Saved again as they are: chat templates, and the vocabulary in the forms that other programs read.
local CARRIED =
  { "chat_template.jinja", "chat_template.json", "vocab.json", "merges.txt", "tokenizer.model", "tekken.json" }

local function carried_names(source, stored)
  local names = check.merge(CARRIED)
  for _, name in ipairs(source:list(TEMPLATES)) do
    if name:find("%.jinja$") then names[#names + 1] = TEMPLATES .. "/" .. name end
  end
  for _, reference in pairs(classes.remote_code(stored) or {}) do
    local module = tostring(reference):match("^([%w_]+)%.[%w_]+$")
    names[#names + 1] = module and module .. ".py"
  end
  return names
end

-- transformers needs only the templates among these. The others may be absent from a read-only cache that it filled.
local function read_carried(source, name)
  local is_found, path = pcall(source.find, source, name)
  if is_found then return path and files.read(path) end
  if name:find("%.jinja$") then error(path, 0) end
  check.warn(("%s will not be saved with this tokenizer: %s"):format(name, path))
end

local function warn_of_class(name, class, stored, config)
  local warning
  if classes.remote_code(stored) then
    warning = ("the code that auto_map names is not run, and the tokenizer is read as a %s"):format(class)
  elseif config.model_type and not classes.knows(config.model_type) then
    local text = "the model_type %s is unknown, so transformers may use another tokenizer_class than %s"
    warning = text:format(check.describe(config.model_type), class)
  end
  if class ~= classes.GENERIC and not classes.BY_NAME[class] then
    local text = "the tokenizer_class %s is not supported; tokenizer.json is read without what that class changes"
    warning = text:format(check.describe(class))
  end
  if warning then check.warn(("%s: %s"):format(name, warning)) end
end

-- The side when tokenizer_config.json names none.
local function padding_side(class, definition)
  local direction = type(definition.padding) == "table" and definition.padding.direction
  if type(direction) == "string" then return direction:lower() end
  return (class == "LlamaTokenizer" or class == "GemmaTokenizer") and "left" or "right"
end

---@param source moe.hf.Source
---@return moe.Tokenizer
function tokenizers.load(source)
  local parsed, texts = {}, {}
  for _, name in ipairs(auto.JSON_FILES) do
    local path = name == "tokenizer.json" and sources.need(source, name) or source:find(name)
    texts[name] = path and documents.read_text(path)
    parsed[name] = auto.parse(path or name, texts[name])
  end
  local main, stored = parsed["tokenizer.json"], parsed["tokenizer_config.json"]
  settings.check(stored.path, stored.values)
  if not stored.values.added_tokens_decoder then
    settings.check(parsed["special_tokens_map.json"].path, parsed["special_tokens_map.json"].values)
  end
  for _, name in ipairs(carried_names(source, stored.values)) do
    texts[name] = read_carried(source, name)
  end
  local config_path = source:find("config.json")
  local config = config_path and documents.read(config_path) or {}
  local class = with_origin(source.name, classes.choose, stored.values, config, source.name, main.text)
  local definition, special = auto.resolve(parsed, class)
  local loaded = { files = texts, class = class, settings = auto.settings(parsed), named = special.named }
  loaded.padding_side = padding_side(class, definition)
  local result = tokenizer.new(main.path, definition, loaded)
  if stored.values.fix_mistral_regex then
    settings.check_mistral_fix(stored.path, config, definition, result.vocab_size)
  end
  settings.check_definition(main.path, main.values)
  warn_of_class(source.name, class, stored.values, config)
  return result
end

---@return moe.Tokenizer
function tokenizers.of_bytes()
  local vocab = {}
  for byte = 0, 255 do
    vocab[byte_level.encode(string.char(byte))] = byte
  end
  local bytes = json.object { type = "ByteLevel", add_prefix_space = false, trim_offsets = false, use_regex = true }
  local model = json.object { type = "BPE", vocab = json.object(vocab), merges = {} }
  local definition = { version = "1.0", added_tokens = {}, pre_tokenizer = bytes, decoder = bytes, model = model }
  local texts = {
    ["tokenizer.json"] = documents.encode(definition),
    ["tokenizer_config.json"] = documents.encode { tokenizer_class = "PreTrainedTokenizerFast" },
  }
  return tokenizer.new("hf.byte_tokenizer", definition, { files = texts, class = classes.GENERIC })
end

---The text of each file to save beside a model's config.json. A name may have a folder in it.
tokenizers.files_beside = tokenizer.files_beside

local function class_change(folder, config_text)
  local function read(name)
    local path = folder .. "/" .. name
    return auto.parse(path, core.path_kind(path) and documents.read_text(path) or nil).values
  end
  local stored, text = read("tokenizer_config.json"), files.read(folder .. "/tokenizer.json")
  return classes.choose(stored, read("config.json"), "", text),
    classes.choose(stored, json.decode(config_text), "", text)
end

---Warns if the tokenizer that a folder has would be read with another class beside a new config.json.
---@param folder string
---@param config_text string
function tokenizers.check_kept(folder, config_text)
  local is_readable, old, new = pcall(class_change, folder, config_text)
  if not is_readable or old == new then return end
  local text = "hf.save: beside this model, the tokenizer_class in force in %s changes from %s to %s; "
    .. "give the option `tokenizer` to keep its ids"
  check.warn(text:format(folder, old, new))
end

local IS_OWN = {}
for _, names in ipairs { auto.JSON_FILES, CARRIED } do
  for _, name in ipairs(names) do
    IS_OWN[name] = true
  end
end

---Whether a file, by its path within a model's folder, belongs to the tokenizer, and must go when another is saved.
---@param name string
---@return boolean
function tokenizers.owns(name) return IS_OWN[name] or name:find("^" .. TEMPLATES .. "/[^/]+%.jinja$") ~= nil end

return tokenizers
