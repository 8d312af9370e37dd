-- Which weights of a model are quantized, and which go behind an expert cache.
local Embedding = require "moe.nn.embedding"
local GroupedLinear = require "moe.experts.grouped_linear"
local Linear = require "moe.nn.linear"
local attributes = require "moe.tensor.attributes"
local check = require "moe.util.check"
local tree = require "moe.nn.tree"

---@class moe.WeightTarget
---@field name string
---@field weight moe.Tensor
---@field module moe.Module
---@field is_stack boolean It is [experts, outputs, inputs].
---@field is_vocabulary boolean It is a table of embeddings, or a language model's head.

local targets = {}

local function is_a(module, class)
  local own = getmetatable(module)
  while type(own) == "table" and own ~= class do
    own = (getmetatable(own) or {}).__index
  end
  return own == class
end

-- A layer with one output is a gate, as a shared expert has. Latent attention decodes with parts of kv_b_proj's matrix.
local function keys_of(module, name)
  if getmetatable(module) == "moe.Experts" then return { "w_gate", "w_up", "w_down" } end
  local is_layer = is_a(module, Linear) and module.weight:size(1) > 1 and not name:find("kv_b_proj$")
  return (is_layer or is_a(module, Embedding) or is_a(module, GroupedLinear)) and { "weight" } or {}
end

---The matrices of the experts, the linear layers and the embedding tables. Those of routers and policies are left out.
---@param owner string
---@param model moe.Module
---@return moe.WeightTarget[]
function targets.of(owner, model)
  if not tree.is_module(model) then check.fail("%s: expected a module, got %s", owner, check.describe(model)) end
  local found, seen = {}, {}
  for _, member in ipairs(tree.members(model, { module = true })) do
    local module = member.value
    for _, key in ipairs((member.keeps_float32 or module.keeps_float32) and {} or keys_of(module, member.name)) do
      local weight = module[key]
      if weight and not seen[weight] then
        seen[weight] = true
        found[#found + 1] = {
          name = member.name == "" and key or member.name .. "." .. key,
          weight = weight,
          module = module,
          is_stack = weight:dim() == 3,
          is_vocabulary = attributes.get(weight).is_table or ("." .. member.name):find("%.lm_head$") ~= nil,
        }
      end
    end
  end
  return found
end

---The vocabulary's matrices are a small part of a model and the most sensitive, so they keep 8 bits.
---@param target moe.WeightTarget
---@param wanted "int8"|"int4"
---@return "int8"|"int4"
function targets.encoding(target, wanted) return target.is_vocabulary and "int8" or wanted end

return targets
