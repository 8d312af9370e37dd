-- Training on several ranks. docs/distributed.md describes it.
local balancer = require "moe.experts.parallel.rebalance"
local check = require "moe.util.check"
local core = require "moe.core"
local meshes = require "moe.distributed.mesh"
local messages = require "moe.distributed.messages"
local reduced_leaves = require "moe.optim.reduced_leaves"

local parallel = {
  init = meshes.init,
  rebalance = balancer.rebalance,
  balance = balancer.balance,
  estimate = require "moe.experts.parallel.estimate",
  propagate_errors = require "moe.distributed.propagate_errors",
}

---Another name for `propagate_errors`.
---@param fn function
---@param ... any
---@return any ...
function parallel.together(fn, ...) return parallel.propagate_errors(fn, ...) end

---The present layout. A process that runs alone has one without `init`.
---@return moe.Mesh
function parallel.mesh() return meshes.required() end

---Makes each gradient that of the mean of the ranks' losses, for a loop that has no optimizer to do so.
---@param parameters moe.Parameters
function parallel.reduce_gradients(parameters) reduced_leaves("reduce_gradients", parameters) end

---The sum of a number or a tensor over the ranks. Ranks that share a batch count once.
---@generic T: number|moe.Tensor
---@param value T
---@return T
function parallel.sum(value)
  local mesh, total = meshes.required("sum"), 0
  if check.is_tensor(value) then
    local own = (value --[[@as moe.Tensor]]):detach()
    own = own:is_floating_point() and own:float() or own:long()
    return mesh.world:all_reduce(
      mesh.shared_batch.rank == 0 and own or core.zeros(own:shape(), own.dtype, own.device, 0)
    )
  end
  if type(value) ~= "number" then check.fail("sum: expected a number or a tensor, got %s", check.describe(value)) end
  for _, part in ipairs(messages.gather(mesh.world, mesh.shared_batch.rank == 0 and value or 0, "moe.parallel.sum")) do
    total = total + part
  end
  return total
end

---The mean over the ranks of a number or a tensor that is itself a mean of `count` things.
---@generic T: number|moe.Tensor
---@param value T
---@param count? number 1 if left out.
---@return T
function parallel.mean(value, count)
  count = check.value("mean", "the count", "nonnegative", count or 1)
  if type(value) ~= "number" then check.value("mean", "a value that is no number", "tensor", value) end
  ---@type any
  local weighted = value
  weighted = (check.is_tensor(value) and weighted:detach():float() or weighted) * count
  -- The mean of nothing is NaN, and stays so when it is multiplied by 0.
  if count == 0 then weighted = check.is_tensor(value) and weighted:zero_() or 0 end
  return parallel.sum(weighted) / parallel.sum(count)
end

---Lua's `print`, on rank 0 alone.
---@param ... any
function parallel.print(...)
  if core.job().rank == 0 then print(...) end
end

---What this rank has sent so far, and how long its host has waited for others.
---@return { collectives: integer, bytes_sent: integer, seconds_waited: number }
function parallel.traffic() return core.traffic() end

return parallel
