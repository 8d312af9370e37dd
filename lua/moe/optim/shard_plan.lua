-- Which replica updates which part of each parameter, under `shard_optimizer`. Every rank works out the same answer.
local attributes = require "moe.tensor.attributes"
local core = require "moe.core"
local elements_from = require("moe.formats.slices").elements_from
local slices = require "moe.distributed.slices"

---This rank's shard of a parameter: a run of the units that it is cut into.
---@class moe.Shard
---@field group moe.Group The replicas.
---@field unit "element"|"row"|"tensor" A row is a position of the first dimension.
---@field lengths integer[] Each replica's number of units.
---@field first integer From 0.
---@field length integer
---@field slice_holders? moe.Group For a rule that needs whole experts: the ranks that hold the slices of these.

-- Elements are handed out in runs that keep a kernel's loads aligned.
local RUN = 16

local function is_elementwise(rule)
  for _, first in pairs(rule.class and rule.class.state or {}) do
    if type(first) == "function" then return false end
  end
  return not rule.class or rule.class.elementwise
end

-- Nil for anything but a tensor-parallel stack.
local function slice_holders(mesh, marks, placement)
  if not marks.is_stack then return nil end
  if placement.rows then return marks.row_order.tensor end
  if not placement.group or table.concat(placement.group.ranks, " ") ~= table.concat(mesh.data.ranks, " ") then
    return nil
  end
  if mesh.expert.size > 1 and mesh.tensor.size > 1 then return mesh:group("expert", "tensor") end
  return mesh.expert.size > 1 and mesh.expert or mesh.tensor
end

-- How a parameter is cut for a rule: into `count` pieces, each of which weighs `size`. Nil if it is not.
local function cut_of(mesh, parameter, rule)
  if core.cache_device(parameter) or not parameter:is_contiguous() then return nil end
  local marks, placement, shape = attributes.get(parameter), parameter:placement(), parameter:shape()
  local whole = placement and placement.whole or shape
  if is_elementwise(rule) then
    if parameter:numel() == 0 then return nil end
    if #shape ~= 2 then return { unit = "element", count = math.ceil(parameter:numel() / RUN), size = RUN } end
    -- The sums of a row that is split between ranks are taken by all of them.
    if rule.rowwise and whole[2] ~= shape[2] then return nil end
    return { unit = "row", count = shape[1], size = shape[2] }
  end
  local is_sliced = slices.is_part(placement) and not (marks.is_stack and placement and placement.dim == 1)
  local holders = is_sliced and slice_holders(mesh, marks, placement) or nil
  if is_sliced and not holders then return nil end
  if not marks.is_stack then return { unit = "tensor", count = 1, size = parameter:numel() } end
  -- Ranks with slices of the same experts must choose alike, however unequal the slices are.
  return { unit = "row", count = shape[1], size = elements_from(whole, 2), slice_holders = holders }
end

local function lightest(loads)
  local found = 1
  for rank = 2, #loads do
    if loads[rank] < loads[found] then found = rank end
  end
  return found
end

-- Fills the lightest ranks up to `level`, so that a small parameter mostly stays in one piece.
local function hand_out(cut, loads, level)
  local pieces, left = {}, cut.count
  for rank = 1, #loads do
    pieces[rank] = 0
  end
  while left > 0 do
    local rank = lightest(loads)
    local taken = math.min(left, math.max(1, math.floor((level - loads[rank]) / math.max(1, cut.size))))
    pieces[rank], loads[rank], left = pieces[rank] + taken, loads[rank] + taken * cut.size, left - taken
  end
  return pieces
end

local function give(cut, group, pieces)
  local entry, unit = cut.entry, cut.unit
  local total, bounds, lengths, first = entry.parameter:numel(), { 0 }, {}, 0
  local width = unit == "row" and elements_from(entry.parameter:shape(), 2) or unit == "tensor" and total or 1
  for rank, count in ipairs(pieces) do
    lengths[rank] = unit == "element" and math.min(count * RUN, total - bounds[rank]) or count
    bounds[rank + 1] = bounds[rank] + lengths[rank] * width
    first = first + (rank <= group.rank and lengths[rank] or 0)
  end
  entry.shard = { group = group, unit = unit, lengths = lengths, first = first, length = lengths[group.rank + 1] }
  entry.shard.slice_holders = cut.slice_holders
  entry.bounds = core.tensor(bounds, "int64", "cpu")
end

-- The shards are evened out after each bucket's worth of parameters, so that each bucket's parts are even too.
local function share_out(pool, bucket_elements)
  local loads, total, first = {}, 0, 1
  for rank = 1, pool.group.size do
    loads[rank] = 0
  end
  while pool[first] do
    local last, elements = first - 1, 0
    repeat
      last = last + 1
      elements = elements + pool[last].count * pool[last].size
    until not pool[last + 1] or elements + pool[last + 1].count * pool[last + 1].size > bucket_elements
    total = total + elements
    for i = first, last do
      give(pool[i], pool.group, hand_out(pool[i], loads, total / #loads))
    end
    first = last + 1
  end
end

---Gives a `shard` and `bounds` to each entry whose parameter has replicas and can be cut.
---@param mesh moe.Mesh
---@param entries moe.ParameterState[]
---@param rule_of fun(entry: moe.ParameterState): { name: string, class: table?, rowwise: boolean? }
return function(mesh, entries, rule_of)
  local pools = {}
  -- The last come first, as their gradients do. Each rule is evened out apart, and so is what is frozen.
  for i = #entries, 1, -1 do
    local parameter, rule = entries[i].parameter, rule_of(entries[i])
    local group = parameter:placement() and parameter:placement().group or mesh.world
    local cut = group.size > 1 and cut_of(mesh, parameter, rule)
    if cut then
      local kind = ("%s %s %s"):format(rule.name, parameter.requires_grad, cut.slice_holders ~= nil)
      local key = kind .. " " .. table.concat(group.ranks, " ")
      pools[key], cut.entry = pools[key] or { group = group }, entries[i]
      table.insert(pools[key], cut)
    end
  end
  for _, pool in pairs(pools) do
    share_out(pool, mesh.bucket_bytes / 4)
  end
end
