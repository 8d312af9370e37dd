-- Writing a folder that peft loads.
local base = require "moe.lora.base"
local check = require "moe.util.check"
local core = require "moe.core"
local files = require "moe.formats.files"
local folders = require "moe.formats.folders"
local json = require "moe.formats.json"
local layout = require "moe.lora.layout"
local names = require "moe.lora.names"
local propagate_errors = require "moe.distributed.propagate_errors"
local safetensors = require "moe.formats.safetensors"
local schemas = require "moe.util.schemas"
local slices = require "moe.distributed.slices"
local targets = require "moe.lora.targets"
local whole = require "moe.lora.whole"

local OWNER = "lora.save"

local OPTIONS = { base_model_name_or_path = { "string" } }
schemas.register(OPTIONS, "moe.lora.save")

local function gathered(tensor)
  local place = tensor:placement()
  return (slices.is_part(place) and slices.gather(tensor:detach(), place) or tensor:detach()):to("cpu")
end

-- peft wraps a module once for each of its parameters that it adapts, so the first lies deepest.
local function stored_names(adapted)
  local stored, wrappers = {}, {}
  for i = #adapted, 1, -1 do
    local name = adapted[i].names[1]
    local module = adapted[i].is_parameter and name:match("^(.-)%.?[^.]*$") or name
    stored[i], wrappers[module] = module .. (".base_layer"):rep(wrappers[module] or 0), (wrappers[module] or 0) + 1
  end
  return stored
end

local function factors_of(model, adapted)
  local tensors = {}
  for i, name in ipairs(stored_names(adapted)) do
    local A, B = targets.factors(targets.adapters(adapted[i]))
    for j, part in ipairs(B) do
      B[j] = gathered(part)
    end
    local key, sizes = layout.PREFIX .. name, layout.sizes(adapted[i], names.family(model))
    tensors[key .. ".lora_A.weight"], tensors[key .. ".lora_B.weight"] = layout.to_stored(sizes, gathered(A), B)
  end
  return tensors
end

-- peft takes these names alone for the experts' too.
local AMBIGUOUS = check.set "gate_proj up_proj down_proj gate_up_proj w1 w2 w3 gate weight"

-- The shortest ends of the names that select these targets and no other. The rest of a multimodal model is not known.
local function endings(model, list, chosen)
  local found, is_chosen, is_taken = {}, {}, check.merge(AMBIGUOUS)
  local function candidates(name) return { name:match("[^.]*$"), name:match("^.-%.%d+%.(.*)$") or name, name } end
  for _, target in ipairs(chosen) do
    is_chosen[target] = true
  end
  for _, target in ipairs(list) do
    local name = not is_chosen[target] and target.names[1] or nil
    while name do
      is_taken[name], name = true, name:match("%.(.*)$")
    end
  end
  for _, target in ipairs(chosen) do
    local short, middle, full = unpack(candidates(target.names[1]))
    found[names.root(model) and full or not is_taken[short] and short or not is_taken[middle] and middle or full] = true
  end
  return check.sorted_keys(found)
end

local function config_of(model, list, adapted, modules_to_save)
  local first, modules, parameters, ranks, alphas = targets.adapters(adapted[1])[1], {}, {}, {}, {}
  for _, target in ipairs(adapted) do
    local adapter, name = targets.adapters(target)[1], target.names[1]
    table.insert(target.is_parameter and parameters or modules, target)
    ranks[name] = adapter.rank ~= first.rank and adapter.rank or nil
    alphas[name] = adapter.alpha ~= first.alpha and adapter.alpha or nil
  end
  return {
    peft_type = "LORA",
    task_type = names.family(model) and "CAUSAL_LM" or json.null,
    inference_mode = true,
    bias = "none",
    r = first.rank,
    lora_alpha = first.alpha,
    -- peft refuses dropout on a parameter, so the rate is in the weights' metadata too.
    lora_dropout = json.real(parameters[1] and 0 or first.dropout),
    rank_pattern = json.object(ranks),
    alpha_pattern = json.object(alphas),
    target_modules = endings(model, list, modules),
    target_parameters = parameters[1] and endings(model, list, parameters) or json.null,
    modules_to_save = modules_to_save[1] and modules_to_save or json.null,
  }
end

local function check_destination(folder)
  if core.path_kind(folder) == "file" then check.fail("%s: %s is a file, and not a folder", OWNER, folder) end
  if core.path_kind(folder .. "/config.json") then
    check.fail("%s: %s holds a model, to which transformers would then always add the adapter", OWNER, folder)
  end
end

local function is_stale(name) return name == layout.CONFIG or name == layout.WEIGHTS end

local function save(folder, model, options)
  if check.value(OWNER, "the folder", "string", folder) == "" then check.fail("%s: the folder has no name", OWNER) end
  local o, list, world = check.options(OWNER, OPTIONS, options), targets.list(OWNER, model), core.world()
  local adapted = targets.adapted(OWNER, list)
  local trained, modules_to_save = whole.to_save(model, list)
  local config, tensors, replaced = config_of(model, list, adapted, modules_to_save), factors_of(model, adapted), {}
  for _, entry in ipairs(trained) do
    tensors[layout.PREFIX .. entry.names[1]], replaced[entry.tensor] = gathered(entry.tensor):reshape(entry.shape), true
  end
  config.base_model_name_or_path = o.base_model_name_or_path or base.name(model) or json.null
  local dropout = ("%.17g"):format(targets.adapters(adapted[1])[1].dropout)
  local metadata = { format = "pt", base_checksum = base.checksum(model, replaced), lora_dropout = dropout }
  if world.rank == 0 then
    check_destination(folder)
    folders.update(folder, is_stale, function(temporary)
      safetensors.write(temporary .. "/" .. layout.WEIGHTS, tensors, metadata)
      files.replace(temporary .. "/" .. layout.CONFIG, json.encode(config, true) .. "\n")
    end)
  end
  world:barrier { purpose = "the end of lora.save" }
end

---Writes a model's adapters as a folder that peft loads, with any other weights that train, such as routers. All ranks
---call it.
---@param folder string
---@param model moe.Module
---@param options? { base_model_name_or_path: string? } By default, what the model was loaded from.
return function(folder, model, options) propagate_errors(save, folder, model, options) end
