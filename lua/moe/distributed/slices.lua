-- Between the slice of a parameter that a rank holds and the whole of it.
local check = require "moe.util.check"
local core = require "moe.core"
local meshes = require "moe.distributed.mesh"

local slices = {}

-- The ids along the sliced dimension.
local function held_ids(placement, device)
  if placement.ids then return core.tensor(placement.ids, "int64", device) end
  local starts = core.arange(placement.blocks, device) * (placement.whole[placement.dim] / placement.blocks)
  return (starts:unsqueeze(2) + core.arange(placement.length, device) + (placement.first - 1)):flatten()
end

---@param placement? moe.Placement
---@return boolean
function slices.is_part(placement)
  if not placement then return false end
  return placement.rows ~= nil or placement.length * placement.blocks < (placement.whole[placement.dim] or 1)
end

---How the first dimension alone is cut, as a placement of its own. Nil if another one is cut in its place.
---@param placement moe.Placement
---@return moe.Placement?
function slices.of_rows(placement)
  if placement.rows then return check.merge(placement.rows, { whole = placement.whole, dim = 1, blocks = 1 }) end
  return placement.dim == 1 and placement or nil
end

---Where a slice lies within the rows that it has a part of.
---@param placement moe.Placement
---@return moe.Placement
function slices.within_rows(placement)
  if not placement.rows then return placement end
  local inner = check.merge(placement, { whole = { placement.rows.length, unpack(placement.whole, 2) } })
  inner.rows = nil
  return inner
end

-- The slice in its place in the whole, and zeros around it.
local function padded(slice, placement)
  local shape = slice:shape()
  shape[placement.dim] = placement.whole[placement.dim]
  local wider = core.zeros(shape, slice.dtype, slice.device, 0)
  core.index_copy_(wider, placement.dim, held_ids(placement, slice.device), slice)
  return placement.rows and padded(wider, slices.of_rows(placement)) or wider
end

---The whole tensor, on every rank. All ranks call it.
---@param slice moe.Tensor
---@param placement moe.Placement
---@return moe.Tensor
function slices.gather(slice, placement)
  local world = meshes.required().world
  local own = (placement.group or world).rank == 0 and padded(slice, placement)
    or core.zeros(placement.whole, slice.dtype, slice.device, 0)
  return world:all_reduce(own, { purpose = "the whole of a sliced parameter" })
end

---The whole of the rows that a slice has a part of.
---@param slice moe.Tensor
---@param placement moe.Placement
---@param group moe.Group The ranks that hold those rows between them, which all call it.
---@return moe.Tensor
function slices.gather_rows(slice, placement, group)
  return group:all_reduce(padded(slice, slices.within_rows(placement)), { purpose = "the whole of sliced rows" })
end

---@param whole moe.Tensor
---@param placement moe.Placement
---@return moe.Tensor
function slices.own(whole, placement)
  if placement.rows then whole = slices.own(whole, assert(slices.of_rows(placement))) end
  return whole:index_select(placement.dim, held_ids(placement, whole.device))
end

return slices
