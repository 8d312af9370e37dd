-- The small files of a model's folder: the settings that they give a model, and the texts that saving starts from.
local check = require "moe.util.check"
local documents = require "moe.hf.documents"
local files = require "moe.formats.files"
local generation_config = require "moe.models.decoder.generation_config"
local image_processor = require "moe.models.image_processor"
local json = require "moe.formats.json"

---What a model was loaded from. It is the model's `_origin`.
---@class moe.hf.Origin
---@field name string The folder, or the name on the hub.
---@field model_type string That of its config.json, which may be a multimodal model's.
---@field texts table<string, string> By the file's name.
---@field dtype string The model's type when it was loaded.
---@field types table<moe.Tensor, string> Each parameter's stored type.

local origin = {}

---The files that hold the settings of `generate`, and of `preprocess`.
origin.GENERATION, origin.PREPROCESSOR, origin.PROCESSOR =
  "generation_config.json", "preprocessor_config.json", "processor_config.json"

---The settings of `generate`. As in transformers, config.json counts only where there is no generation_config.json.
---@param texts table<string, string>
---@return table
function origin.generation_settings(texts)
  if texts[origin.GENERATION] then return (json.decode(texts[origin.GENERATION])) end
  local settings = {}
  for key, value in pairs(json.decode(texts["config.json"])) do
    if generation_config.knows(key) then settings[key] = value end
  end
  return settings
end

---The settings of `preprocess`, and the file that has them. Those within processor_config.json come first.
---False stands for null.
---@param texts table<string, string>
---@return table
---@return string
function origin.image_settings(texts)
  local nested = json.decode(texts[origin.PROCESSOR] or "{}", false).image_processor
  if nested then return check.value(origin.PROCESSOR, "image_processor", "table", nested), origin.PROCESSOR end
  local settings = json.decode(texts[origin.PREPROCESSOR] or "{}", false)
  if not (settings.image_processor_type or settings.feature_extractor_type) then
    settings.image_processor_type = json.decode(texts["config.json"]).image_processor_type
  end
  return settings, origin.PREPROCESSOR
end

-- config.json keeps its auto_map when it is saved, so the Python files that it names must stay beside it.
local function add_code(texts, source, auto_map)
  for _, target in pairs(type(auto_map) == "table" and auto_map or {}) do
    local module = type(target) == "string" and target:match("^([%w_]+)%.[%w_]+$")
    local path = module and source:find(module .. ".py")
    if path then texts[module .. ".py"] = files.read(path) end
  end
end

---Reads the files beside config.json that a model of this type has.
---@param source moe.hf.Source
---@param stored table The contents of config.json.
---@param text string Its text.
---@return table<string, string> texts
function origin.read_texts(source, stored, text)
  local texts, is_vit = { ["config.json"] = text }, stored.model_type == "vit"
  for _, name in ipairs(is_vit and { origin.PREPROCESSOR, origin.PROCESSOR } or { origin.GENERATION }) do
    local path = source:find(name)
    texts[name] = path and select(2, documents.read(path))
  end
  add_code(texts, source, stored.auto_map)
  return texts
end

---Gives a model the settings of its files.
---@param model moe.models.Decoder|moe.models.ViT
---@param name string What warnings call the folder.
---@param texts table<string, string>
function origin.apply(model, name, texts)
  if model.preprocess then
    local settings, file = origin.image_settings(texts)
    image_processor.warn_of_unknown(name .. "/" .. file, settings)
    model.preprocessor_config = settings
  else
    model.generation_config = origin.generation_settings(texts)
    generation_config.warn_of_unknown(name .. "/" .. origin.GENERATION, model.generation_config)
  end
end

return origin
