-- What a family's checkpoints call the tensors of a decoder.
local names = {}

-- Where a checkpoint keeps the decoder and its head. The later ones are those of multimodal models.
local ROOTS = {
  { model = "model.", head = "" },
  { model = "model.language_model.", head = "" },
  { model = "language_model.model.", head = "language_model." },
}

-- Most families agree on these.
local FIELDS = { fc_gate = "gate_proj", fc1 = "up_proj", fc2 = "down_proj" }
local PATHS = { ["mlp.policy.expert_bias"] = "mlp.gate.e_score_correction_bias" }

---@class moe.hf.Names
---@field package _family moe.Family
---@field package _root { model: string, head: string }
---@field package _has? fun(name: string): any
local Names = {}
Names.__index = Names

-- The longest start of the path that the family renames decides.
local function spellings(family, path)
  local start = path
  while start do
    local renamed, rest, list = family.names[start] or PATHS[start], path:sub(#start + 1), {}
    for i, name in ipairs(type(renamed) == "table" and renamed or { renamed }) do
      list[i] = name .. rest
    end
    if renamed then return list end
    start = start:match("^(.*)%.")
  end
  return { path }
end

---All that a family calls a path within a layer or the model. The last is the name in transformers' own modules.
---@param family moe.Family
---@param path string
---@return string[]
function names.spellings(family, path) return spellings(family, (path:gsub("[%w_]+", FIELDS))) end

---The name of a tensor or a module: the spelling that the checkpoint has, or else the usual one.
---@param path string Within a layer, or within the model. In an expert's, `*` stands for its id.
---@param layer? integer From 0.
---@return string
function Names:of(path, layer)
  if path == "lm_head_bias" or path:find("^lm_head") then return self._root.head .. path:gsub("_bias$", ".bias") end
  local prefix = self._root.model .. (layer and ("layers.%d."):format(layer) or "")
  local list = spellings(self._family, (path:gsub("[%w_]+", FIELDS)))
  for _, name in ipairs(self._has and list or {}) do
    if self._has(prefix .. name:gsub("%*", "0")) then return prefix .. name end
  end
  return prefix .. list[1]
end

---Whether the checkpoint that is being read has this tensor.
---@param path string
---@param layer? integer
---@return boolean
function Names:exists(path, layer)
  local name = self:of(path, layer):gsub("%*", "0")
  return self._has ~= nil and self._has(name) ~= nil
end

---@param family moe.Family
---@param has? fun(name: string): any Whether a checkpoint has a tensor. Without it, the names are those to write.
---@return moe.hf.Names
function names.new(family, has)
  for _, root in ipairs(has and ROOTS or {}) do
    local found = setmetatable({ _family = family, _root = root, _has = has }, Names)
    if found:exists("norm.weight") then return found end
  end
  return setmetatable({ _family = family, _root = ROOTS[1], _has = has }, Names)
end

return names
