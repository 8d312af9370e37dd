-- Reading a folder that peft or `lora.save` has written. The model changes only once all of it is known to fit.
local base = require "moe.lora.base"
local check = require "moe.util.check"
local documents = require "moe.hf.documents"
local layout = require "moe.lora.layout"
local names = require "moe.lora.names"
local propagate_errors = require "moe.distributed.propagate_errors"
local read_config = require "moe.lora.config"
local safetensors = require "moe.formats.safetensors"
local schemas = require "moe.util.schemas"
local slices = require "moe.distributed.slices"
local sources = require "moe.hf.sources"
local stored_factors = require "moe.lora.stored_factors"
local targets = require "moe.lora.targets"
local whole = require "moe.lora.whole"

local OWNER = "lora.load"

local OPTIONS = check.merge(sources.OPTIONS, { check_base = { "boolean", true } })
schemas.register(OPTIONS, "moe.lora.load")

-- Where the decoder lies within a model for text, a multimodal one, or one with no head.
local ROOTS = { "model.", "model.language_model.", "language_model.model.", "" }

local function root_of(unread)
  for _, root in ipairs(ROOTS) do
    for name in pairs(unread) do
      if name:sub(1, #root + #"layers.") == root .. "layers." then return root end
    end
  end
end

local function start_reading(name, file, config, model)
  local reading, trained_on = { file = file, config = config, unread = {} }, config.base_model_name_or_path
  function reading.refuse(format, ...)
    local adapter = trained_on and ("%s, an adapter for %s,"):format(name, trained_on) or "the adapter " .. name
    check.fail("%s does not fit %s: %s", adapter, base.name(model) or "this model", format:format(...))
  end
  for key in pairs(file.tensors) do
    if key:sub(1, #layout.PREFIX) ~= layout.PREFIX then
      check.fail("%s: %s does not start with %s, as peft's names do", file.path, check.describe(key), layout.PREFIX)
    end
    reading.unread[key:sub(#layout.PREFIX + 1)] = true
  end
  return reading
end

local function fill(tensor, values)
  local place = tensor:placement()
  tensor:detach():copy_(slices.is_part(place) and slices.own(values, place) or values)
end

local function read_adapters(reading, model, list)
  local made, config = {}, reading.config
  local kept_rate = tonumber(reading.file.metadata.lora_dropout or "")
  local dropout = config.lora_dropout == 0 and kept_rate or config.lora_dropout
  for i, target in ipairs(list) do
    local factors = stored_factors.of(reading, target, layout.sizes(target, names.family(model)), list[i + 1])
    if factors then
      local rate = check.value(reading.file.path, "lora_dropout", "rate", dropout)
      made[target] = targets.new_adapters(OWNER, target, { rank = factors.rank, alpha = factors.alpha, dropout = rate })
      local A, B = targets.factors(made[target])
      fill(A, factors.A)
      for j, part in ipairs(B) do
        fill(part, factors.B[j])
      end
    end
  end
  return made
end

-- Their values by tensor, and those of them that go on training. peft also stores the table beside an adapted head.
local function read_whole(reading, entries)
  local values, training = {}, {}
  for _, entry in ipairs(entries) do
    for _, name in ipairs(entry.names) do
      local key = reading.unread[name] and name or name:gsub("%.([^.]*)$", ".base_layer.%1")
      if reading.unread[key] then
        if entry.obstacle then reading.refuse("it replaces %s, but %s", name, entry.obstacle) end
        values[entry.tensor] = stored_factors.take(reading, key, entry.shape)
        training[entry.tensor] = entry.tensor:placement() and reading.config:saves(name) or nil
      end
    end
  end
  return values, training
end

local function read(name, file, config, model, o)
  local reading = start_reading(name, file, config, model)
  local root = root_of(reading.unread)
  local list = targets.list(OWNER, model, root)
  local made, values, training = read_adapters(reading, model, list), read_whole(reading, whole.list(model, list, root))
  if next(reading.unread) then
    reading.refuse("the model and the config's targets have no place for %s", check.sorted_keys(reading.unread)[1])
  end
  if not next(made) then reading.refuse("it adapts nothing") end
  local trained_on = { name = config.base_model_name_or_path, checksum = file.metadata.base_checksum }
  if o.check_base then base.check(name, model, trained_on, values) end
  model:requires_grad_(false)
  model._tuned = {}
  for tensor, stored in pairs(values) do
    fill(tensor, stored:numel() == tensor:numel() and stored:view(tensor:shape()) or stored)
    model._tuned[tensor] = training[tensor] or not tensor:placement() or nil
    if training[tensor] then tensor:requires_grad_(true) end
  end
  for _, target in ipairs(list) do
    targets.attach(target, made[target] or {})
  end
end

local function load(name, model, options)
  local o = check.options(OWNER, OPTIONS, options)
  targets.check_unadapted(OWNER, targets.list(OWNER, model))
  local source = sources.open(OWNER, name, o)
  local config = read_config(sources.need(source, layout.CONFIG))
  if not source:find(layout.WEIGHTS) and source:find("adapter_model.bin") then
    check.fail("%s has its weights in a pickle, which is never read; have peft save them as safetensors", source.name)
  end
  local path = sources.need(source, layout.WEIGHTS)
  documents.check_not_pointer(path)
  local file = safetensors.open(path)
  check.finally(function() file:close() end, pcall(read, source.name, file, config, model, o))
  return model
end

---@class moe.lora.LoadOptions: moe.hf.HubOptions
---@field check_base? boolean False takes an adapter that was trained on another model of the same shapes.

---Freezes a model and gives it the adapters of a folder, or of a name on the hub. They can go on training.
---@generic M: moe.Module
---@param name string
---@param model M
---@param options? moe.lora.LoadOptions
---@return M model
return function(name, model, options) return propagate_errors(load, name, model, options) end
