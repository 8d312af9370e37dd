-- Measuring what each expert contributes.
local MoE = require "moe.experts.layer"
local autograd = require "moe.autograd"
local check = require "moe.util.check"
local core = require "moe.core"
local meshes = require "moe.distributed.mesh"
local plans = require "moe.routing.plan"
local tree = require "moe.nn.tree"

local usage = {}

---The MoE layers of a model, each with its name.
---@param owner string
---@param model moe.Module
---@return { name: string, layer: moe.nn.MoE }[]
function usage.layers_of(owner, model)
  if not tree.is_module(model) then check.fail("%s: expected a model, got %s", owner, check.describe(model)) end
  local found = {}
  for name, module in model:named_modules() do
    found[#found + 1] = getmetatable(module) == MoE and { name = name, layer = module } or nil
  end
  if #found == 0 then check.fail("%s: the model has no moe.nn.MoE layer", owner) end
  return found
end

-- The norm of what each route adds to its token.
local function contributions(layer, x, plan)
  return layer:_run_routed(plans.route_by_route(x:reshape(plan.num_tokens, x:size(-1)), plan)):float():norm(2, -1)
end

-- float32 [3, experts]: the routes of one call, their weights, and their contributions.
local function sums_of(layer, x, plan)
  local ids, kept = plan.experts:flatten(), plan.kept:flatten()
  local by_route = core.cat { kept:float(), plan.weights:flatten(), contributions(layer, x, plan) }:view(3, #ids)
  local sums = core.zeros({ 3, plan.num_experts }, "float32", ids.device, 0)
  return sums:index_add(2, ids:maximum(0), core.where(kept, by_route, 0))
end

---One MoE layer's statistics, each float32 [experts] on the CPU.
---@class moe.ExpertUsage
---@field name string The layer's path in the model.
---@field counts moe.Tensor The routes that each expert has had.
---@field weights moe.Tensor The sum of their weights.
---@field saliency moe.Tensor The mean over those routes of the weight times the norm of the expert's output.

---Calls `fn`, which runs the model on sample inputs, and measures the use of each layer's experts over all ranks. The
---experts run twice for it.
---@param model moe.Module
---@param fn function
---@param ... any
---@return moe.ExpertUsage[]
function usage.measure(model, fn, ...)
  check.value("usage", "the second argument", "callable", fn)
  local found, mesh, totals, hooks = usage.layers_of("usage", model), meshes.required("usage"), {}, {}
  if mesh.shared_batch.size > 1 then check.fail("usage: the ranks must not share a batch") end
  local function remove_hooks()
    for _, hook in ipairs(hooks) do
      hook:remove()
    end
  end
  local function run(...)
    for i, each in ipairs(found) do
      if each.layer._zero_experts then check.fail("usage: %s has zero-computation experts", each.name) end
      hooks[i] = each.layer:register_forward_hook(
        function(layer, arguments, _, plan) totals[i] = (totals[i] or 0) + sums_of(layer, arguments[1], plan) end
      )
    end
    autograd.no_grad(fn, ...)
  end
  check.finally(remove_hooks, pcall(run, ...))
  local results = {}
  for i, each in ipairs(found) do
    if not totals[i] then check.fail("usage: the function has not called the layer '%s'", each.name) end
    local counts, weights, norms =
      unpack(mesh.world:all_reduce(totals[i]:to("cpu"), { purpose = "the experts' usage" }):unbind())
    results[i] = { name = each.name, counts = counts, weights = weights, saliency = norms / counts:maximum(1) }
  end
  return results
end

return usage
