-- Finding a dead expert, and re-initializing it. Among ranks, all of them call these together.
local check = require "moe.util.check"
local core = require "moe.core"
local gradients = require "moe.distributed.gradients"
local slices = require "moe.distributed.slices"

local reinit = {}

local function squares(tensor) return tensor:square():sum() end

---The norm of each expert's gradients, as float32 [experts].
---@param experts moe.Module Stacked experts, or modules of a user's own.
---@return moe.Tensor
function reinit.grad_norms(experts)
  local sharding, first = experts._sharding, experts:parameters()[1]
  gradients.gather(experts:parameters(), "grad_norms")
  local sums = core.zeros({ experts.num_experts }, "float32", first and first.device, 0)
  for _, id in ipairs(experts._held or {}) do
    for _, parameter in ipairs(type(experts[id + 1]) ~= "function" and experts[id + 1]:parameters() or {}) do
      if parameter.grad then sums:at(id):add_(squares(parameter.grad)) end
    end
  end
  for _, parameter in ipairs(experts._held and {} or experts:parameters()) do
    -- Under tensor parallelism every rank holds all of b_down, so only the first counts it.
    local counted = not (sharding and parameter == experts.b_down and sharding.tensor.rank > 0)
    if parameter.grad and counted then
      local ids = sharding and core.tensor(sharding:held_ids(), "int64", sums.device)
      sums = sums:index_add(1, ids or core.arange(#sums, sums.device), parameter.grad:square():flatten(2):sum(2))
    end
  end
  for _, group in ipairs(sharding and { sharding.tensor, sharding.group } or {}) do
    sums = group:all_reduce(sums, { purpose = "the experts' gradient norms" })
  end
  return sums:sqrt()
end

---@param id integer
---@param count integer The number of experts.
---@param optimizer? moe.Optimizer
function reinit.check_reset(id, count, optimizer)
  if check.value("reset", "the expert's id", "natural", id) >= count then
    check.fail("reset: there is no expert %d; the ids are 0 to %d", id, count - 1)
  end
  if optimizer ~= nil and not (type(optimizer) == "table" and optimizer.reset_state) then
    check.fail("reset: expected an optimizer, got %s", check.describe(optimizer))
  end
end

-- This rank's slice of one expert's values [1, ...], and the position that the expert has here, if any.
local function own_part(parameter, id, values, sharding)
  local p = slices.within_rows(assert(parameter:placement()))
  if p.dim > 1 then values = slices.own(values, p) end
  if not sharding then return values, id + 1 end
  for position, held in ipairs(sharding:held_ids()) do
    if held == id then return values, position end
  end
  return values, nil
end

---Gives one expert's part of a parameter new values, and clears its gradient and its optimizer's state. Each rank draws
---the whole expert from the stream that they share, so the layout does not change the result.
---@param parameter moe.Tensor [experts, ...]
---@param id integer
---@param draw fun(shape: integer[], device: string): moe.Tensor
---@param optimizer? moe.Optimizer
---@param sharding? moe.Sharding
function reinit.redraw(parameter, id, draw, optimizer, sharding)
  local shape = { 1, unpack(parameter:placement().whole, 2) }
  local values, position = own_part(parameter, id, draw(shape, parameter.device), sharding)
  if optimizer then optimizer:follow_placement() end
  gradients.gather({ parameter }, "reset")
  if not position then return end
  parameter:detach():narrow(1, position, 1):copy_(values)
  if parameter.grad then parameter.grad[position]:zero_() end
  if optimizer then optimizer:reset_state(parameter, position) end
end

return reinit
