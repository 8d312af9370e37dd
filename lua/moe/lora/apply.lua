-- Choosing weights, and giving them new adapters.
local Module = require "moe.nn.module"
local check = require "moe.util.check"
local core = require "moe.core"
local names = require "moe.lora.names"
local schemas = require "moe.util.schemas"
local slices = require "moe.distributed.slices"
local targets = require "moe.lora.targets"

local OWNER = "lora.apply"

local OPTIONS = {
  rank = { "count", 8 },
  alpha = { "positive" },
  dropout = { "rate", 0 },
  targets = { "table" },
  experts = { "table" },
  train_router = { "boolean", false },
}
schemas.register(OPTIONS, "moe.lora.apply")

local function matches(target, wanted)
  if target.group == wanted then return true end
  for _, name in ipairs { target.path, unpack(target.names) } do
    if names.ends_with(name, wanted) or names.ends_with(name, wanted .. ".weight") then return true end
  end
  return false
end

local function refuse_target(owner, list, wanted)
  local known = {}
  for _, target in ipairs(list) do
    known[target.group or target.names[1]], known[target.names[1]:gsub("%.weight$", ""):match("[^.]*$")] = true, true
  end
  local listed = table.concat(check.sorted_keys(known), ", ")
  check.fail("%s: the model has no %s to adapt; its targets are: %s", owner, wanted, listed)
end

local function choose(owner, list, given)
  local is_chosen, chosen = {}, {}
  if given and (#given == 0 or #check.sorted_keys(given) > #given) then
    check.fail("%s: targets must be a list of at least one name", owner)
  end
  for _, wanted in ipairs(given or { "attention", "experts" }) do
    local found = false
    check.value(owner, "each target", "string", wanted)
    for _, target in ipairs(list) do
      if matches(target, wanted) then
        is_chosen[target], found = true, true
      end
    end
    if given and not found then refuse_target(owner, list, check.describe(wanted)) end
  end
  for _, target in ipairs(list) do
    chosen[#chosen + 1] = is_chosen[target] and target or nil
  end
  if #chosen == 0 then refuse_target(owner, list, "attention or experts") end
  return chosen
end

local function mask_of(ids, layer, count)
  local mask, what = {}, ("experts['%s']"):format(layer)
  for i = 1, count do
    mask[i] = 0
  end
  for _, id in ipairs(check.is_tensor(ids) and ids:flatten():totable() or check.value(OWNER, what, "table", ids)) do
    if check.value(OWNER, "each id of " .. what, "natural", id) >= count then
      check.fail("%s: %s has no expert %d; the ids are 0 to %d", OWNER, layer, id, count - 1)
    end
    mask[id + 1] = 1
  end
  return mask
end

-- An expert whose A and B are both zero gets no gradient in either, and so stays as it is.
local function keep_only(adapter, ids, layer)
  local A, place = adapter.A:detach(), adapter.A:placement()
  local mask = core.tensor(mask_of(ids, layer, place.whole[1]), A.dtype, A.device):view(-1, 1, 1)
  local rows = slices.of_rows(place)
  A:mul_(rows and slices.own(mask, rows) or mask)
end

-- The adapters by target. With `experts`, the stacks of a layer that it leaves out get none.
local function new_adapters(chosen, o)
  local made, unmet = {}, check.merge(o.experts)
  for _, target in ipairs(chosen) do
    local is_limited = o.experts and target.layer and targets.weights(target)[1]:shape()[3]
    local ids = is_limited and o.experts[target.layer]
    if ids or not is_limited then made[target] = targets.new_adapters(OWNER, target, o) end
    if ids then
      keep_only(made[target][1], ids, target.layer)
      unmet[target.layer] = nil
    end
  end
  if next(unmet) ~= nil then
    local name = check.describe(check.sorted_keys(unmet)[1])
    check.fail("%s: `experts` has %s, which is no MoE layer with stacked experts among the targets", OWNER, name)
  end
  if not next(made) then check.fail("%s: `experts` names no layer, so nothing is left to adapt", OWNER) end
  return made
end

local function routers_of(list, made)
  local routers = {}
  for _, target in ipairs(list) do
    if target.group == "router" then
      if made[target] then check.fail("%s: train_router cannot go with an adapter on %s", OWNER, target.names[1]) end
      routers[#routers + 1] = target.slots[1].module
    end
  end
  if #routers == 0 then check.fail("%s: train_router needs a model with a router", OWNER) end
  return routers
end

---@class moe.lora.Options
---@field rank? integer
---@field alpha? number The update is scaled by alpha / rank. By default it is the rank.
---@field dropout? number On the adapters' inputs.
---@field targets? string[] "attention", "experts", "mlp", "router", or the ends of modules' names, such as "q_proj".
---@field experts? table<string, integer[]|moe.Tensor> The ids of the only experts to adapt, by their layer's path.
---@field train_router? boolean Whether the routers' own weights train too.

---Freezes a model and gives it low-rank adapters, by default on its attention and its experts. Its output stays as it
---was. Make the optimizer afterwards.
---@generic M: moe.Module
---@param model M
---@param options? moe.lora.Options
---@return M model
local function apply(model, options)
  local o, list = check.options(OWNER, OPTIONS, options), targets.list(OWNER, model)
  o.alpha = o.alpha or o.rank
  targets.check_unadapted(OWNER, list)
  local made = new_adapters(choose(OWNER, list, o.targets), o)
  local routers = o.train_router and routers_of(list, made) or {}
  Module.requires_grad_(model, false)
  for _, router in ipairs(routers) do
    router:requires_grad_(true)
  end
  for _, target in ipairs(list) do
    targets.attach(target, made[target] or {})
  end
  return model
end

return { apply = apply, choose = choose, OPTIONS = OPTIONS }
