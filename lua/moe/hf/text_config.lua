-- The config.json of the model that is loaded, where the folder's describes more: a multimodal model around it, or
-- quantized files.
local check = require "moe.util.check"
local documents = require "moe.hf.documents"
local families = require "moe.models.decoder.families"
local generation_config = require "moe.models.decoder.generation_config"
local json = require "moe.formats.json"

local INHERITED = check.set "dtype torch_dtype transformers_version transformers_weights"

local function unwrapped(path, outer, family)
  local inner = outer.text_config
  if type(inner) ~= "table" or inner == json.null then check.fail("%s has no text_config", path) end
  for key, value in pairs(outer) do
    if value ~= json.null and (INHERITED[key] or generation_config.knows(key)) then inner[key] = value end
  end
  if outer.tie_word_embeddings == true then inner.tie_word_embeddings = true end
  inner.model_type, inner.architectures = family.model_type, { family.class }
  return inner
end

---@param path string
---@param stored table With false for null.
---@param text string
---@return table stored
---@return string text
---@return table? quantization_config
return function(path, stored, text)
  local family = families.find(stored.model_type)
  local is_wrapped = family and family.wrapper == stored.model_type
  if not (is_wrapped or family and stored.quantization_config) then return stored, text end
  local document, inner = json.decode(text, json.null), type(stored.text_config) == "table" and stored.text_config or {}
  if is_wrapped then document = unwrapped(path, document, family) end
  document.quantization_config = nil
  text = documents.encode(document, not is_wrapped and text or nil)
  return json.decode(text, false), text, stored.quantization_config or is_wrapped and inner.quantization_config or nil
end
