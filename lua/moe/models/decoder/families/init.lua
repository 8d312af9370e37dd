-- The families of decoders, by their `model_type`. Each is a file in this folder, and docs/families.md has their form.
local check = require "moe.util.check"
local lacking = require "moe.models.decoder.families.lacking"
local schemas = require "moe.util.schemas"
local settings = require "moe.models.decoder.settings"

---@class moe.FamilyDefinition
---@field class? string Its class in transformers.
---@field extends? string A family whose definition this one changes. Tables of settings and of names are merged.
---@field settings? table What a config may set beyond the common settings, with the defaults. False stands for null.
---@field options? moe.Schema The kinds of the settings that no other family has.
---@field fixed? table What a config cannot set, where that differs from a plain decoder.
---@field without? string Those of the common settings, or of the extended family's, that it lacks.
---@field derive? fun(config: table, owner: string) Fills in the settings that follow from others.
---@field layer_types? string[] What its setting of this name may hold.
---@field attention? table|fun(config: table, layer: moe.LayerPlace): table More options of nn.GroupedQueryAttention.
---@field mixer? fun(config: table, layer: moe.LayerPlace): moe.Module?, string? A block in place of that attention, and
---the layer's field for it, if not `self_attn`.
---@field experts? table|fun(config: table): table More options of nn.MoE.
---@field layer? any A class in place of the usual layer.
---@field extra_inputs? fun(config: table, place: table): moe.Module? From token ids and embeddings to a layer's input.
---@field may_be_dense? boolean Whether it has experts only under some settings.
---@field names? table<string, string|string[]> A checkpoint's name for a path within a layer or the model. Of a list,
---the first is written and any is read.
---@field shapes? table<string, fun(shape: integer[]): integer[]> A checkpoint's shape for a layer's tensor.
---@field stored_experts? "each"|"stacked"|"transposed"|"interleaved"
---@field keeps_empty_shared_experts? boolean Whether a checkpoint has their tensors even at a width of 0.
---@field aliases? table<string, string[]> The spellings of a setting in config.json. The first is written.
---@field absent? table What transformers takes for a key that config.json lacks, where that is not the default here.
---@field keys? string Further keys of its config.json, which change nothing.
---@field implied? table Further keys that change nothing at these values.
---@field read? fun(stored: table, path: string) Rewrites the keys of a config.json that no alias can.
---@field write? fun(document: table, config: table) Its inverse, after a setting has changed.
---@field wrapper? string The `model_type` of the multimodal model that has this one as its `text_config`.

---@class moe.Family: moe.FamilyDefinition
---@field model_type string
---@field has_experts boolean
---@field is_built_in boolean
---@field settings table With the common ones.
---@field options moe.Schema With the common ones.
---@field fixed table
---@field layer_types string[]
---@field names table<string, string|string[]>
---@field shapes table
---@field aliases table<string, string[]>
---@field absent table
---@field implied table
---@field keys string

local families = {}

local DEFINITION = {
  class = { "string" },
  extends = { "string" },
  settings = { "table" },
  options = { "table" },
  fixed = { "table" },
  without = { "string" },
  derive = { "callable" },
  layer_types = { "table" },
  attention = { "any" },
  mixer = { "callable" },
  experts = { "any" },
  layer = { "table" },
  extra_inputs = { "callable" },
  may_be_dense = { "boolean" },
  names = { "table" },
  shapes = { "table" },
  stored_experts = { { "each", "stacked", "transposed", "interleaved" } },
  keeps_empty_shared_experts = { "boolean" },
  aliases = { "table" },
  absent = { "table" },
  keys = { "string" },
  implied = { "table" },
  read = { "callable" },
  write = { "callable" },
  wrapper = { "string" },
}
schemas.register(DEFINITION, "moe.models.register_family")

local MERGED = { "settings", "options", "fixed", "names", "shapes", "aliases", "absent", "implied" }

local ROOT = {
  settings = settings.COMMON,
  options = settings.OPTIONS,
  aliases = { num_experts = { "num_experts", "num_local_experts" } },
  layer_types = { "full_attention" },
  stored_experts = "each",
  keys = "",
}

---@type table<string, moe.Family>
local by_type = {}

local function extended(base, definition)
  local family = check.merge(base, definition)
  for _, name in ipairs(MERGED) do
    family[name] = check.merge(base[name] or {}, definition[name])
  end
  for name in pairs(check.merge(check.set(definition.without or ""), definition.fixed)) do
    family.settings[name] = nil
  end
  for name in pairs(definition.settings or {}) do
    family.fixed[name] = nil
  end
  family.keys, family.wrapper = base.keys .. " " .. (definition.keys or ""), definition.wrapper
  return family
end

local function add(model_type, definition, is_built_in)
  local owner = "register_family"
  if by_type[check.value(owner, "the model_type", "string", model_type)] or model_type == "vit" then
    check.fail("%s: there is a family %s already", owner, model_type)
  end
  definition = check.options(owner, DEFINITION, definition)
  local family = extended(definition.extends and families.get(owner, definition.extends) or ROOT, definition)
  check.value(owner, "class", "string", family.class)
  for _, name in ipairs(check.sorted_keys(family.settings)) do
    if not family.options[name] then check.fail("%s: the setting %s needs its kind in `options`", owner, name) end
  end
  for _, name in ipairs(check.sorted_keys(family.fixed)) do
    if settings.PLAIN[name] == nil and not family.options[name] then
      check.fail("%s: a decoder has no setting %s to fix", owner, name)
    end
  end
  family.model_type, family.is_built_in = model_type, is_built_in
  family.has_experts = family.settings.num_experts ~= nil
  by_type[model_type], by_type[family.wrapper or model_type] = family, family
end

---Adds a family of decoders, which `moe.models.Decoder` then builds, and `moe.hf` loads and saves.
---@param model_type string
---@param definition moe.FamilyDefinition
function families.register(model_type, definition) add(model_type, definition, false) end

---@param model_type any
---@return moe.Family?
function families.find(model_type) return by_type[model_type] end

---Raises for a type that has no family, and says what it would take.
---@param owner string
---@param model_type any
---@return moe.Family
function families.get(owner, model_type)
  if by_type[model_type] then return by_type[model_type] end
  if model_type == nil then check.fail("%s: option 'model_type' is required", owner) end
  local reason = lacking.reason(model_type) or ("these are: " .. table.concat(check.sorted_keys(by_type), ", "))
  return check.fail("%s: model_type = %s is not supported; %s", owner, check.describe(model_type), reason) --[[@as any]]
end

---A copy of some settings, under the names that the decoder knows.
---@param family moe.Family
---@param values table
---@return table
function families.without_aliases(family, values)
  local renamed = check.merge(values)
  for name, spellings in pairs(family.aliases) do
    for _, spelling in ipairs(spellings) do
      if spelling ~= name and values[spelling] ~= nil then
        renamed[name], renamed[spelling] = values[spelling] or renamed[name] or false, nil
      end
    end
  end
  return renamed
end

-- A family comes after the one that it extends.
local BUILT_IN = [[
  llama mistral qwen2 qwen3 mixtral qwen2_moe qwen3_moe olmoe granitemoe granitemoeshared gpt_oss deepseek_v3
  deepseek_v2 kimi_k2 glm4_moe glm4_moe_lite dots1 solar_open minicpm5_moe exaone_moe hy_v3 qwen3_next qwen3_5_moe_text
  gemma4_text llama4_text ernie4_5_moe minimax_m2 lfm2_moe hunyuan_v1_moe mellum flex_olmo
]]
for model_type in BUILT_IN:gmatch("%S+") do
  add(model_type, require("moe.models.decoder.families." .. model_type), true)
end

return families
