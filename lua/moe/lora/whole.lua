-- The tensors that an adapter holds whole, such as a router that has trained: peft's `modules_to_save`.
local Adapter = require "moe.lora.adapter"
local MoE = require "moe.experts.layer"
local check = require "moe.util.check"
local names = require "moe.lora.names"
local targets = require "moe.lora.targets"
local tree = require "moe.nn.tree"

---@class moe.lora.WholeTensor
---@field tensor moe.Tensor
---@field path string
---@field names string[]
---@field shape integer[] In transformers.
---@field obstacle? string Why the format cannot hold it.

local whole = {}

local function obstacles(model, list)
  local found = {}
  for _, target in ipairs(list) do
    if target.each then
      for _, tensor in ipairs(target.slots[1].module:parameters()) do
        found[tensor] = "it is part of stacked experts"
      end
    end
    for _, weight in ipairs(#target.slots > 1 and targets.weights(target) or {}) do
      found[weight] = "transformers joins it with another"
    end
  end
  if names.family(model) and not model.lm_head then found[model.embed_tokens.weight] = "it is tied to the head" end
  return found
end

---All of a model's state but its adapters.
---@param model moe.Module
---@param list moe.lora.Target[]
---@param root? string
---@return moe.lora.WholeTensor[]
function whole.list(model, list, root)
  local found, skipped, names_of, blocked = {}, {}, names.of(model, root), obstacles(model, list)
  local shapes = names.family(model) and names.family(model).shapes or {}
  for _, module in model:named_modules() do
    for _, factor in ipairs(getmetatable(module) == Adapter and module:parameters() or {}) do
      skipped[factor] = true
    end
  end
  for _, member in ipairs(tree.members(model, { parameter = true, buffer = true })) do
    local path, tensor = member.name, member.value
    local shape, reshape = Adapter.whole_shape(tensor), shapes[path:gsub("^layers%.%d+%.", "")]
    local entry = { tensor = tensor, path = path, names = names_of(path), shape = reshape and reshape(shape) or shape }
    entry.obstacle = blocked[tensor] or tensor:encoding() and "it is quantized" or nil
    found[#found + 1] = not skipped[tensor] and entry or nil
  end
  return found
end

-- A policy's state, such as a bias that balances the load, moves when its router trains.
local function policy_states(model)
  local found = {}
  for _, layer in model:named_modules() do
    local gate = getmetatable(layer) == MoE and tree.is_module(layer.gate) and layer.gate:parameters()[1]
    local moves = gate and gate.requires_grad and tree.is_module(layer.policy) and layer.policy.update
    for _, tensor in pairs(moves and layer.policy:state_dict() or {}) do
      found[tensor] = true
    end
  end
  return found
end

local function is_within(name, modules)
  while name and not modules[name] do
    name = name:match("^(.*)%.")
  end
  return name
end

---What has trained beside the adapters, with the rest of the modules that hold it.
---@param model moe.Module
---@param list moe.lora.Target[]
---@return moe.lora.WholeTensor[] tensors
---@return string[] modules
function whole.to_save(model, list)
  local all, modules, chosen = whole.list(model, list), {}, {}
  local changed = check.merge(policy_states(model), model._tuned)
  local function refuse(path, reason)
    check.fail("lora.save: %s trains, but an adapter cannot hold it, since %s; moe.save keeps any model", path, reason)
  end
  for _, entry in ipairs(all) do
    if entry.tensor:placement() and (entry.tensor.requires_grad or changed[entry.tensor]) then
      modules[entry.names[1]:match("^(.*)%.") or entry.names[1]] = entry.path
    end
  end
  for _, entry in ipairs(all) do
    local module = is_within(entry.names[1], modules)
    if module and entry.obstacle then refuse(modules[module], entry.obstacle) end
    chosen[#chosen + 1] = (module or changed[entry.tensor]) and entry or nil
  end
  for _, target in ipairs(list) do
    local module = targets.adapters(target)[1] and is_within(target.names[1], modules)
    if module then refuse(modules[module], "its module has an adapter too") end
  end
  return chosen, check.sorted_keys(modules)
end

return whole
