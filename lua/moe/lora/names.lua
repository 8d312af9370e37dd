-- What transformers calls the parts of a decoder. Those of any other model keep their paths.
local Decoder = require "moe.models.decoder"
local families = require "moe.models.decoder.families"
local spellings = require("moe.hf.names").spellings

local names = {}

---@param model moe.Module
---@return moe.Family?
function names.family(model) return getmetatable(model) == Decoder and families.find(model.config.model_type) or nil end

-- For these, AutoModelForCausalLM builds the whole multimodal model, and not the decoder alone.
local WRAPPED_ROOTS = { gemma4 = "model.language_model." }

---What comes before "layers" in transformers, if the model is part of a larger one there.
---@param model moe.Module
---@return string?
function names.root(model) return model._origin and WRAPPED_ROOTS[model._origin.model_type] end

---A function that gives the names of a path in the model: that of transformers 5 first, and then any older ones.
---@param model moe.Module
---@param root? string What comes before "layers", if not the usual.
---@return fun(path: string): string[]
function names.of(model, root)
  local family = names.family(model)
  if not family then
    return function(path) return { path } end
  end
  root = root or names.root(model) or "model."
  return function(path)
    local layer, rest = path:match("^(layers%.%d+%.)(.*)$")
    local prefix = path:find("^lm_head") and (root:match("^language_model%.") or "") or root .. (layer or "")
    local found = {}
    for _, name in ipairs(spellings(family, rest or path)) do
      table.insert(found, 1, prefix .. name)
    end
    return found
  end
end

---Whether a name is `ending`, or ends with it after a dot.
---@param name string
---@param ending string
---@return boolean
function names.ends_with(name, ending) return name == ending or name:sub(-#ending - 1) == "." .. ending end

return names
