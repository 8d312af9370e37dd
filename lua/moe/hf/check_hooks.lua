-- A folder cannot hold a hook. To tell one that only watches from one that changes results, the model runs on a small
-- input with its hooks and without them.
local check = require "moe.util.check"
local core = require "moe.core"
local dispatch = require "moe.experts.dispatch"
local evaluate = require "moe.models.evaluate"
local nested = require "moe.util.nested"
local safetensors = require "moe.formats.safetensors"

local POSITIONS = 8

local function sample_input(model)
  if model.embed_tokens then
    local rows = model.embed_tokens.weight
    return core.arange(POSITIONS, rows.device):remainder(#rows):long():unsqueeze(1)
  end
  local channels, height, width = unpack(model.patches.picture)
  return core.arange(channels * height * width, model.cls_token.device):sin():view(1, channels, height, width)
end

-- Each tensor among the values, and how often it has been changed in place.
local function tensor_states(values)
  local states = {}
  nested.map_tensors(values, function(tensor)
    states[#states + 1] = { tensor, tensor:version() }
    return tensor
  end)
  return states
end

-- A stand-in for a hook, which calls `report` if the hook replaces or changes what it is given.
local function watched(hook, report)
  local function call(module, arguments, ...)
    local given = hook._early and check.merge(arguments) or check.pack(...)
    local before = tensor_states { arguments, ... }
    local returned = check.pack(hook._fn(module, arguments, ...))
    for i = 1, returned[1] == nil and 0 or returned.n do
      if not rawequal(returned[i], given[i]) then report() end
    end
    if not nested.equal(before, tensor_states { arguments, ... }) then report() end
    return unpack(returned, 1, returned.n)
  end
  return { _fn = call, _early = hook._early }
end

-- The checksum of the logits, while each hooked module has the hooks that `hooks_for` gives it.
local function run(model, modules, hooked, hooks_for)
  local function restore()
    for _, each in ipairs(hooked) do
      each.module._hooks = each.hooks
    end
  end
  for _, each in ipairs(hooked) do
    each.module._hooks = hooks_for(each)
  end
  local ok, logits = pcall(evaluate, modules, model, sample_input(model))
  restore()
  if ok then return safetensors.crc32(logits) end
  return check.fail("hf.save: the model has hooks, and fails on the input that tries them: %s", logits)
end

local function find_changing_hook(model, modules, hooked)
  local culprit
  local with_hooks = run(model, modules, hooked, function(each)
    local list = {}
    for i, hook in ipairs(each.hooks) do
      list[i] = watched(hook, function() culprit = culprit or each.name end)
    end
    return list
  end)
  local without = run(model, modules, hooked, function() end)
  return culprit or with_hooks ~= without and "one of the modules"
end

---Raises if a hook changes what the model computes.
---@param model moe.models.Decoder|moe.models.ViT
---@param world? moe.Group All the ranks, if all are calling. Without it, a model that needs them all is not run.
return function(model, world)
  local modules, hooked, is_collective, first = {}, {}, false, nil
  for name, module in model:named_modules() do
    modules[#modules + 1], is_collective = module, is_collective or dispatch.is_collective(module)
    if module._hooks then
      hooked[#hooked + 1] = { name = name == "" and "the model" or name, module = module, hooks = module._hooks }
      first = first or hooked[1].name
    end
  end
  local count = first and 1 or 0
  if is_collective then
    count = world and world:all_reduce(core.tensor({ count }, "int64", "cpu"), { purpose = "hf.save" }):item() or 0
  end
  local culprit = count > 0 and find_changing_hook(model, modules, hooked)
  if culprit then
    check.fail("hf.save: a hook on %s changes what the model computes, and cannot be saved; remove it first", culprit)
  end
  if not first then return end
  local text = "hf.save: hooks, such as the one on %s, are not saved; they changed nothing on a trial input"
  check.warn(text:format(first))
end
