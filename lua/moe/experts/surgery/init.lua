-- Changing a trained model's experts: how many there are, and how many a token takes.
local check = require "moe.util.check"
local core = require "moe.core"
local policies = require "moe.routing.policy"
local propagate_errors = require "moe.distributed.propagate_errors"
local remade_policy = require "moe.experts.surgery.remade_policy"
local schemas = require "moe.util.schemas"
local shrink = require "moe.experts.surgery.shrink"
local usage = require "moe.experts.surgery.usage"

local surgery = { usage = usage.measure }

local function update_configs(model)
  for _, module in model:named_modules() do
    if module._follow_layers then module:_follow_layers() end
  end
end

-- Gives a function that makes the change.
local function with_top_k(name, layer, top_k)
  local policy, settings = policies.describe(layer.policy)
  if not (settings and settings.top_k and remade_policy.is_possible(layer.policy)) then
    local text =
      "set_top_k: the layer '%s' has the policy %s, which is no preset with top_k, or has state beyond a bias"
    check.fail(text, name, policy)
  end
  ---@cast settings -nil
  local within_reach = layer.experts.num_experts * (settings.topk_group or 1) / (settings.n_group or 1)
  if top_k > within_reach then
    check.fail("set_top_k: the layer '%s' has only %d experts for a token to choose from", name, within_reach)
  end
  return remade_policy.prepare(layer, { top_k = top_k })
end

---Has each token take `top_k` experts in every MoE layer. The policies' other options stay.
---@param model moe.Module
---@param top_k integer
function surgery.set_top_k(model, top_k)
  check.value("set_top_k", "top_k", "count", top_k)
  local found, changed = usage.layers_of("set_top_k", model), {}
  for i, each in ipairs(found) do
    changed[i] = with_top_k(each.name, each.layer, top_k)
  end
  for _, apply in ipairs(changed) do
    apply()
  end
  update_configs(model)
end

-- Each expert joins the kept one whose row of the gate points most nearly the same way, and counts by its routes. The
-- half route decides where none has had any.
local function mix_for(layer, kept, counts)
  local directions = layer.gate.weight:detach():to("cpu"):normalize()
  local nearest = directions:matmul(directions:index_select(1, kept):t()):argmax(2)
  local homes = nearest:scatter(1, kept, core.arange(#kept, "cpu")):one_hot(#kept):t():float()
  return (homes * (counts + 0.5)):normalize(1)
end

local OPTIONS = { num_experts = { "count", required = true }, by = { { "saliency", "counts", "weights" }, "saliency" } }
schemas.register(OPTIONS, "moe.surgery.prune", "moe.surgery.merge")

local function check_layers(owner, found, stats, o)
  local first_with = {}
  for i, each in ipairs(found) do
    local layer, scores = each.layer, type(stats[i]) == "table" and stats[i].name == each.name and stats[i][o.by]
    shrink.check(owner, each.name, layer, o.num_experts)
    if #stats ~= #found or not (scores and check.is_tensor(scores)) or scores:numel() ~= layer.experts.num_experts then
      check.fail("%s: the usage does not fit the layer '%s' as it is now; measure it again", owner, each.name)
    end
    local twin = first_with[layer.experts] or first_with[layer.gate]
    if twin then
      check.fail("%s: the layers '%s' and '%s' share their experts or their gate", owner, twin, each.name)
    end
    first_with[layer.experts], first_with[layer.gate] = each.name, each.name
  end
end

-- Where a router chooses among groups, each keeps the same number.
local function best_experts(layer, scores, count)
  local groups = (select(2, policies.describe(layer.policy)) or {}).n_group or 1
  local _, best = scores:reshape(groups, -1):topk(count / groups)
  return ((best + core.arange(groups, "cpu"):unsqueeze(2) * (#scores / groups)):flatten():long():sort())
end

local function shrink_all(owner, model, stats, options)
  local o, found, kept = check.options(owner, OPTIONS, options), usage.layers_of(owner, model), {}
  check_layers(owner, found, check.value(owner, "the usage", "table", stats), o)
  for i, each in ipairs(found) do
    local ids = best_experts(each.layer, stats[i][o.by]:to("cpu"), o.num_experts)
    shrink.run(each.layer, ids, owner == "merge" and mix_for(each.layer, ids, stats[i].counts:to("cpu")) or nil)
    kept[i] = ids:totable()
  end
  update_configs(model)
  return kept
end

---Keeps the `num_experts` experts of each MoE layer that rank highest `by` a statistic of their usage. All ranks call
---it. Make the optimizer afterwards.
---@param model moe.Module
---@param stats moe.ExpertUsage[]
---@param options { num_experts: integer, by: string? }
---@return integer[][] kept For each layer, the ids that its experts had before.
function surgery.prune(model, stats, options) return propagate_errors(shrink_all, "prune", model, stats, options) end

---As `prune`, but each expert that goes is averaged into the kept one whose tokens are most like its own.
---@param model moe.Module
---@param stats moe.ExpertUsage[]
---@param options { num_experts: integer, by: string? }
---@return integer[][] kept
function surgery.merge(model, stats, options) return propagate_errors(shrink_all, "merge", model, stats, options) end

return surgery
