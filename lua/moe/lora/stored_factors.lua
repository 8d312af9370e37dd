-- Finding the targets' factors among the tensors of an adapter's file.
local check = require "moe.util.check"
local core = require "moe.core"
local layout = require "moe.lora.layout"

---@class moe.lora.Reading
---@field file moe.SafetensorsFile
---@field config moe.lora.Config
---@field unread table<string, true> The tensors' names, less the prefix.
---@field refuse fun(format: string, ...) For what shows that the adapter is for another model.

---@class moe.lora.Factors
---@field rank integer
---@field alpha number
---@field A moe.Tensor
---@field B moe.Tensor[]

local stored_factors = {}

---Reads a tensor, which must have this shape.
---@param reading moe.lora.Reading
---@param name string
---@param shape integer[]
---@return moe.Tensor
function stored_factors.take(reading, name, shape)
  local entry = reading.file.tensors[layout.PREFIX .. name]
  if not entry then reading.refuse("it lacks %s", name) end
  local got, wanted = check.shape_text(entry.shape), check.shape_text(shape)
  if got ~= wanted then reading.refuse("%s has shape %s, where the model and the rank give %s", name, got, wanted) end
  reading.unread[name] = nil
  return reading.file:read(layout.PREFIX .. name, "cpu")
end

local function is_stored(reading, key) return reading.unread[key .. ".lora_A.weight"] end

-- `name` is what the config's patterns see, and `key` starts the tensors' names.
local function take_pair(reading, sizes, name, key)
  local rank, alpha = reading.config:rank_and_alpha(name)
  local A_shape, B_shape = layout.shapes(sizes, rank)
  local A = stored_factors.take(reading, key .. ".lora_A.weight", A_shape)
  local A_laid, B = layout.from_stored(sizes, A, stored_factors.take(reading, key .. ".lora_B.weight", B_shape))
  return { rank = rank, alpha = alpha, A = A_laid, B = B }
end

local function module_of(name) return name:match("^(.-)%.?[^.]*$") end

-- `later` is the next target. If it is adapted in the same module, peft's wrapper for it lies around this one's.
local function as_parameter(reading, target, sizes, later)
  for i, name in ipairs(target.names) do
    name = target.is_parameter and name or name .. ".weight"
    if reading.config:selects_parameter(name) then
      local outer = later and later.each and later.names[i]
      local is_inner = outer and module_of(outer) == module_of(name) and reading.config:selects_parameter(outer)
      local key = module_of(name) .. (is_inner and ".base_layer" or "")
      if is_stored(reading, key) then return take_pair(reading, sizes, name, key) end
    end
  end
end

local function as_module(reading, target, sizes)
  for _, name in ipairs(sizes.experts and {} or target.names) do
    name = target.is_parameter and module_of(name) or name
    if is_stored(reading, name) and reading.config:selects_module(name) then
      return take_pair(reading, sizes, name, name)
    end
  end
end

-- One projection's factors by expert, from the modules that transformers 4 had for each, and their highest rank.
local function take_each(reading, spellings, sizes, outputs)
  local dense = { inputs = sizes.inputs, outputs = { outputs }, all_outputs = outputs }
  for _, spelling in ipairs(spellings) do
    local found, rank, missing = {}, 0, nil
    for id = 0, sizes.experts - 1 do
      local name = spelling:gsub("%*", id)
      if reading.config:selects_module(name) then
        found[id] = is_stored(reading, name) and take_pair(reading, dense, name, name) or nil
        rank, missing = math.max(rank, found[id] and found[id].rank or 0), missing or not found[id] and name
      end
    end
    if rank > 0 and missing then reading.refuse("it has nothing for %s, which target_modules selects", missing) end
    if rank > 0 then return found, rank end
  end
  return {}, 0
end

-- The ranks of the projections add up, and each B is zero beside its own.
local function as_modules(reading, target, sizes)
  local found, firsts, rank = {}, {}, 0
  for i, spellings in ipairs(target.each or {}) do
    local own_rank
    found[i], own_rank = take_each(reading, spellings, sizes, sizes.outputs[i])
    firsts[i], rank = rank + 1, rank + own_rank
  end
  if rank == 0 then return nil end
  local A, B, scale = core.zeros({ sizes.experts, rank, sizes.inputs }, "float32", "cpu", 0), {}, nil
  for i, by_expert in ipairs(found) do
    B[i] = core.zeros({ sizes.experts, sizes.outputs[i], rank }, "float32", "cpu", 0)
    for _, id in ipairs(check.sorted_keys(by_expert)) do
      local pair = by_expert[id]
      scale = scale or pair.alpha ~= 0 and pair.alpha / pair.rank or 1
      A:at(id):narrow(1, firsts[i], pair.rank):copy_(pair.A)
      B[i]:at(id):narrow(2, firsts[i], pair.rank):copy_(pair.B[1]:float() * (pair.alpha / pair.rank / scale))
    end
  end
  return { rank = rank, alpha = scale * rank, A = A, B = B }
end

---Nil for a target that the adapter leaves alone.
---@param reading moe.lora.Reading
---@param target moe.lora.Target
---@param sizes moe.lora.Sizes
---@param later? moe.lora.Target The next in the model.
---@return moe.lora.Factors?
function stored_factors.of(reading, target, sizes, later)
  local found = as_parameter(reading, target, sizes, later)
    or as_module(reading, target, sizes)
    or as_modules(reading, target, sizes)
  local config, name = reading.config, target.names[1]
  if not found and (target.is_parameter and config.selects_parameter or config.selects_module)(config, name) then
    reading.refuse("it has nothing for %s, which its config selects", name)
  end
  return found
end

return stored_factors
