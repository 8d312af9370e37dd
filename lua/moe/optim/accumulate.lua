-- The gradient of the token-weighted mean loss over micro-batches and ranks.
local check = require "moe.util.check"
local core = require "moe.core"
local gradients = require "moe.distributed.gradients"

-- A function that gives each batch's arguments as a list, and then nil.
local function reader(batches)
  if type(batches) == "function" then
    return function()
      local arguments = check.pack(batches())
      return arguments[1] ~= nil and arguments or nil
    end
  end
  local taken = 0
  check.value("accumulate", "the batches", "table", batches)
  return function()
    taken = taken + 1
    return batches[taken] ~= nil and { n = 1, batches[taken] } or nil
  end
end

-- A loss of no tokens has no weight, and its value, which may be NaN, is never used.
local function weighed(device, loss, count)
  loss = check.value("accumulate", "the loss", "tensor", loss):float():reshape({}):to(device)
  if check.is_tensor(count) then return loss, count:detach():float():reshape({}):to(device) end
  check.value("accumulate", "the token count", "nonnegative", count or 1)
  return loss, count ~= 0 and core.full({}, "float32", device, count or 1) or nil
end

-- Runs forward and backward on each batch. Among ranks the last backward is left to the caller, to overlap the
-- reduction, so each batch is read before the backward of the one before.
local function run_batches(mesh, device, read, fn)
  local sums, batch, last, has_weight = core.zeros({ 2 }, "float32", device, 0), read(), {}, false
  while batch do
    local loss, weight = weighed(device, fn(unpack(batch, 1, batch.n)))
    if weight then
      sums = sums + core.cat { core.where(weight:gt(0), loss:detach() * weight, 0):view(1), weight:view(1) }
    end
    if mesh.size == 1 then core.backward_weighted(loss, weight) end
    batch, last, has_weight = read(), { loss = loss, weight = weight }, has_weight or weight ~= nil
    if mesh.size > 1 and batch then core.backward_weighted(loss, weight) end
  end
  return sums, last, has_weight
end

-- If no rank had a token, the gradients are cleared: the collectives have left zeros, where a single rank has none.
local function reduce(leaves, bounds, mesh, last, has_weight, share)
  local own = core.tensor(has_weight, "bool", "cpu")
  if mesh.world:all_reduce(own, { purpose = "whether a step has tokens" }):item() then
    local request = gradients.request(mesh, leaves, bounds)
    return core.reduce_gradients(check.merge(request, last, { scale = share, overlap = true }))
  end
  for _, leaf in ipairs(leaves) do
    core.set_grad(leaf, nil)
  end
end

---Leaves the reduced gradient in `leaves`, which have none yet, and returns the loss. Any other leaf gains this rank's
---own gradient, whose mean over the ranks is that of the same loss.
---@param leaves moe.Tensor[]
---@param bounds moe.Bounds
---@param mesh moe.Mesh
---@param device string
---@param batches any[]|function
---@param fn function
---@return moe.Tensor
return function(leaves, bounds, mesh, device, batches, fn)
  local read = reader(batches)
  local scale = 1 ---@type moe.Operand
  local function run()
    local sums, last, has_weight = run_batches(mesh, device, read, fn)
    if mesh.size > 1 then sums = mesh.world:all_reduce(sums, { purpose = "the loss of a step" }) end
    local share = core.where(sums[2]:gt(0), 1 / sums[2], 0)
    scale = share * mesh.size
    if mesh.size > 1 then reduce(leaves, bounds, mesh, last, has_weight, share) end
    return sums[1] * share
  end
  local function finish() core.end_accumulation(scale) end
  core.begin_accumulation()
  return (check.finally(finish, pcall(run)))
end
