-- The weights of a model that can take an adapter, cut up as transformers has them.
local Adapter = require "moe.lora.adapter"
local GroupedLinear = require "moe.experts.grouped_linear"
local Linear = require "moe.nn.linear"
local MoE = require "moe.experts.layer"
local attributes = require "moe.tensor.attributes"
local check = require "moe.util.check"
local names = require "moe.lora.names"
local tree = require "moe.nn.tree"

---@class moe.lora.Slot Where an adapter goes.
---@field module moe.Module
---@field field string The module's field for the adapter.
---@field weight string That of the weight.
---@field gate? string That of the gate projection's weight.

---@class moe.lora.Target One matrix of transformers, or a stack of them.
---@field path string
---@field names string[] Those of its module, or with `is_parameter` of the parameter itself.
---@field is_parameter? boolean Whether peft reaches it by `target_parameters`.
---@field each? string[][] For each projection of stacked experts, its names as a module, with * for the expert's id.
---@field group? "attention"|"experts"|"mlp"|"router"
---@field layer? string The path of its MoE layer, if it is a stack.
---@field slots moe.lora.Slot[] Their outputs follow each other, and they share one A.

local targets = {}

local MIXERS = check.set "GatedDeltaNet ShortConv"

local function group_by_class(module)
  local class = type(module) == "table" and getmetatable(module)
  while class do
    local name = rawget(class, "class_name") or ""
    if MIXERS[name] or name:find("Attention") then return "attention" end
    if name == "MLP" then return "mlp" end
    class = getmetatable(class) and getmetatable(class).__index
  end
end

local MOE_PARTS = { gate = "router", experts = "experts", shared_experts = "experts" }

-- An MoE layer decides for its parts, and otherwise the nearest block does.
local function group_of(path, modules)
  local group
  while path ~= "" do
    local parent, field = path:match("^(.-)%.?([^.]*)$")
    if getmetatable(modules[parent]) == MoE and MOE_PARTS[field] then return MOE_PARTS[field], parent end
    group, path = group or group_by_class(modules[parent]), parent
  end
  return group
end

local function join(path, name) return path == "" and name or path .. "." .. name end

local function of_experts(experts, path, names_of)
  local function stack(name, slot, ...)
    local each = {}
    for i, projection in ipairs { ... } do
      each[i] = names_of(join(path, "*." .. projection))
    end
    slot.module = experts
    return { path = join(path, name), is_parameter = true, each = each, slots = { slot } }
  end
  local up = experts.w_gate
      and stack("gate_up_proj", { field = "lora_up", weight = "w_up", gate = "w_gate" }, "gate_proj", "up_proj")
    or stack("up_proj", { field = "lora_up", weight = "w_up" }, "up_proj")
  return { up, stack("down_proj", { field = "lora_down", weight = "w_down" }, "down_proj") }
end

local function of_module(module, path, names_of)
  local class = getmetatable(module)
  if class == "moe.Experts" then return of_experts(module, path, names_of) end
  local slots = { { module = module, field = "lora", weight = "weight" } }
  if class == Linear then return { { path = path, slots = slots } } end
  if class ~= "moe.Gate" and class ~= GroupedLinear then return {} end
  return { { path = join(path, "weight"), is_parameter = true, slots = slots } }
end

---In the order of the model's modules.
---@param owner string
---@param model moe.Module
---@param root? string As for `names.of`.
---@return moe.lora.Target[]
function targets.list(owner, model, root)
  if not tree.is_module(model) then check.fail("%s: expected a model, got %s", owner, check.describe(model)) end
  local list, modules, by_name, names_of = {}, {}, {}, names.of(model, root)
  for path, module in model:named_modules() do
    modules[path] = module
    for _, target in ipairs(of_module(module, path, names_of)) do
      target.names, target.group, target.layer = names_of(target.path), group_of(path, modules)
      target.group = target.group or (target.each or getmetatable(module) == GroupedLinear) and "experts" or nil
      if by_name[target.names[1]] then
        table.insert(by_name[target.names[1]].slots, target.slots[1])
      else
        list[#list + 1], by_name[target.names[1]] = target, target
      end
    end
  end
  return list
end

---@param target moe.lora.Target
---@return moe.lora.Adapter[] adapters One for each slot, or none.
function targets.adapters(target)
  local adapters = {}
  for _, slot in ipairs(target.slots) do
    adapters[#adapters + 1] = slot.module[slot.field]
  end
  return adapters
end

---@param owner string
---@param list moe.lora.Target[]
---@return moe.lora.Target[] adapted At least one.
function targets.adapted(owner, list)
  local adapted = {}
  for _, target in ipairs(list) do
    adapted[#adapted + 1] = targets.adapters(target)[1] and target or nil
  end
  if #adapted == 0 then check.fail("%s: the model has no adapter; see moe.lora.apply", owner) end
  return adapted
end

---@param owner string
---@param list moe.lora.Target[]
function targets.check_unadapted(owner, list)
  for _, target in ipairs(list) do
    if targets.adapters(target)[1] then
      check.fail("%s: %s has an adapter already; moe.lora.merge takes it into the weights", owner, target.names[1])
    end
  end
end

---The frozen weights, in the order of their outputs.
---@param target moe.lora.Target
---@return moe.Tensor[]
function targets.weights(target)
  local weights = {}
  for _, slot in ipairs(target.slots) do
    weights[#weights + 1] = slot.gate and slot.module[slot.gate]
    weights[#weights + 1] = slot.module[slot.weight]
  end
  return weights
end

---@param adapters moe.lora.Adapter[] A target's.
---@return moe.Tensor A
---@return moe.Tensor[] B One for each of its weights.
function targets.factors(adapters)
  local B = {}
  for _, adapter in ipairs(adapters) do
    B[#B + 1] = adapter.B_gate
    B[#B + 1] = adapter.B
  end
  return adapters[1].A, B
end

---New adapters, which are not yet part of the model.
---@param owner string
---@param target moe.lora.Target
---@param settings { rank: integer, alpha: number, dropout: number }
---@return moe.lora.Adapter[]
function targets.new_adapters(owner, target, settings)
  local adapters = {}
  for i, slot in ipairs(target.slots) do
    local module, weight = slot.module, slot.module[slot.weight]
    if attributes.get(weight).stable_name then
      check.fail("%s: %s is in a list of experts that is sharded; stacked experts take adapters", owner, target.path)
    end
    adapters[i] = Adapter(weight, slot.gate and module[slot.gate], settings, adapters[1] and adapters[1].A)
    adapters[i]:train(module.training)
  end
  return adapters
end

---@param target moe.lora.Target
---@param adapters moe.lora.Adapter[] None, to take them away.
function targets.attach(target, adapters)
  for i, slot in ipairs(target.slots) do
    slot.module[slot.field] = adapters[i]
  end
end

return targets
