-- Sums each layer's routing over its training calls. The sums stay on the device until they are taken.
local check = require "moe.util.check"
local core = require "moe.core"
local meshes = require "moe.distributed.mesh"
local layer_names = require "moe.monitor.report.layer_names"
local plans = require "moe.routing.plan"
local publish = require "moe.routing.publish"
local text = require "moe.util.text"

---@class moe.LayerRouting
---@field load number[] Each expert's share of the routes, before dropping.
---@field dropped number The share of the routes that was dropped.
---@field unrouted number The share of the tokens that was left with no route.

---@class moe.WatchedRouter
---@field name string
---@field sums? moe.Tensor
---@field metrics table<string, moe.Tensor> For each that the policy logs, its sum and the number of calls.

---@class moe.Watch
---@field package _modules { routers: moe.WatchedRouter[], remove: fun() }[]
local Watch = {}
Watch.__index = Watch

-- To six significant digits, which keeps metrics.jsonl small.
local function share(part, whole)
  if part <= 0 then return 0 end
  local scale = 1e6
  while part * scale < 1e5 * whole do
    scale = 10 * scale
  end
  return math.floor(part * scale / math.max(1, whole) + 0.5) / scale
end

-- Of the layer whose sums are `counts[first]` to `counts[last]`, in the order of `counts_of`.
local function summary(counts, first, last)
  local kept, tokens, routed = unpack(counts, last - 2, last)
  if tokens == 0 then return nil end
  local routes, load = 0, {}
  for i = first, last - 3 do
    routes = routes + counts[i]
  end
  for i = first, last - 3 do
    load[i - first + 1] = share(counts[i], routes)
  end
  return { load = load, dropped = share(routes - kept, routes), unrouted = share(tokens - routed, tokens) }
end

jit.on(share) -- See moe/util/interpreted.lua.
jit.on(summary)

-- The elements of the tensors in one list, summed over the ranks. The tensors start again from zero.
local function drain(tensors)
  if #tensors == 0 then return {} end
  local world, on_one_device = meshes.required("Report").world, {}
  for i, tensor in ipairs(tensors) do
    on_one_device[i] = tensor:to(tensors[1].device)
  end
  local values = world:all_reduce(core.cat(on_one_device), { purpose = "a report" }):totable()
  for _, tensor in ipairs(tensors) do
    tensor:zero_()
  end
  return values
end

local function take_routing(routers, names)
  local routing, active, sums = {}, {}, {}
  for i, router in ipairs(routers) do
    if router.sums then
      active[#active + 1], sums[#sums + 1] = names[i], router.sums
    end
  end
  local counts, last = drain(sums), 0
  for i, sum in ipairs(sums) do
    routing[active[i]], last = summary(counts, last + 1, last + #sum), last + #sum
  end
  return routing
end

local function take_metrics(routers, names)
  local means, labels, sums = {}, {}, {}
  for i, router in ipairs(routers) do
    for _, name in ipairs(check.sorted_keys(router.metrics)) do
      labels[#labels + 1], sums[#sums + 1] = text.printable(name) .. "/" .. names[i], router.metrics[name]
    end
  end
  local values = drain(sums)
  for i, label in ipairs(labels) do
    means[label] = values[2 * i] > 0 and values[2 * i - 1] / values[2 * i] or nil
  end
  return means
end

---What has happened since the last call, over all ranks. Each result takes one collective and one wait for the device.
---@return table<string, moe.LayerRouting> routing By layer.
---@return table<string, number> metrics The means of what the policies have logged, by "name/layer".
function Watch:take()
  meshes.required("Report")
  local routers, names = {}, {}
  for _, module in ipairs(self._modules) do
    for _, router in ipairs(module.routers) do
      routers[#routers + 1], names[#names + 1] = router, router.name
    end
  end
  names = layer_names(names)
  return take_routing(routers, names), take_metrics(routers, names)
end

function Watch:stop()
  for _, module in ipairs(self._modules) do
    module.remove()
  end
end

-- Each expert's demand, and then the routes kept, the tokens without padding, and the tokens that kept a route.
local function counts_of(plan, mask)
  local kept, tokens = plan.kept, plan.tokens
  local routed = tokens and tokens:where(kept, -1):bincount(plan.num_tokens):gt(0) or kept:any(2)
  local real = mask and mask:sum():view(1) or core.full({ 1 }, "int64", kept.device, plan.num_tokens)
  return core.cat { plan.demand, kept:sum():view(1), real, routed:sum():view(1) }
end

-- In place, so that a graph's replays add to the same tensor.
local function add(total, more) return total and total:add_(more) or more end

local function count(watched, plan, mask)
  watched.sums = add(watched.sums, counts_of(plan, mask))
  local metrics = plan.metrics
  for _, name in ipairs(check.sorted_keys(metrics)) do
    local once = core.ones({ 1 }, "float32", metrics[name].device, 1)
    watched.metrics[name] = add(watched.metrics[name], core.cat { metrics[name]:view(1), once })
  end
end

-- Any module may turn out to apply a policy. An MoE layer is known to, so its name is settled from the start.
local function watch_module(path, module)
  local routers, by_router = {}, {}
  local function entry_of(router)
    if not by_router[router] then
      by_router[router] = { name = plans.name_of(router, path), metrics = {} }
      routers[#routers + 1] = by_router[router]
    end
    return by_router[router]
  end
  if module._router then entry_of(module._router) end
  local function hook(router, plan, mask) count(entry_of(router), plan, mask) end
  return { routers = routers, remove = publish.add_hook(module, hook) }
end

---@param model? moe.Module
---@return moe.Watch
return function(model)
  local modules = {}
  for path, module in model and model:named_modules() or function() end do
    modules[#modules + 1] = watch_module(path, module)
  end
  return setmetatable({ _modules = modules }, Watch)
end
