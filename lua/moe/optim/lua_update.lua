-- Runs an `update` that is written in Lua, on a parameter as a single rank would hold it.
local attributes = require "moe.tensor.attributes"
local check = require "moe.util.check"
local core = require "moe.core"
local shards = require "moe.optim.shards"
local slices = require "moe.distributed.slices"

local function run_update(optimizer, tensors, moments, step, options)
  local state = { step = step }
  for slot, moment in pairs(moments) do
    state[moment[1]] = tensors[slot]
  end
  local result = optimizer:update(tensors.weight, tensors.grad, state, options)
  if check.is_tensor(result) and result ~= tensors.weight then
    check.fail("it must change the weight in place, but has returned another tensor")
  end
  state.step = nil
  for slot, moment in pairs(moments) do
    local value, own = check.value("update", "state." .. moment[1], "tensor", state[moment[1]]), tensors[slot]
    if value ~= own then own:copy_(value) end
    state[moment[1]] = nil
  end
  if next(state) then
    check.fail("state.%s would not be kept; name it in the class's `state`", tostring(next(state)))
  end
end

local function run_by_expert(optimizer, tensors, ...)
  for position = 1, #tensors.weight do
    local own = {}
    for slot, tensor in pairs(tensors) do
      own[slot] = tensor[position]
    end
    run_update(optimizer, own, ...)
  end
end

---@class moe.LuaStep
---@field options table The group's, with the scheduled `lr` as a tensor.
---@field moments table<string, moe.Moment>
---@field count moe.Tensor The parameter's updates, this one included.
---@field scale moe.Tensor What clipping multiplies the gradients by, or -1 if the step is skipped.

---The update works on copies, since only the device knows yet whether the step is skipped.
---@param optimizer moe.Optimizer
---@param class table
---@param entry moe.ParameterState
---@param step moe.LuaStep
return function(optimizer, class, entry, step)
  local parameter, is_stack = entry.parameter, attributes.get(entry.parameter).is_stack
  local shard = entry.shard
  if shard and shard.length == 0 then return end
  local placement = parameter:placement() --[[@as moe.Placement]]
  local gathers = not class.elementwise and slices.is_part(placement) and not (is_stack and placement.dim == 1)
  local kept, is_sliced = { weight = entry.master or shards.values(entry) }, { weight = gathers }
  for slot, moment in pairs(step.moments) do
    kept[slot], is_sliced[slot] = entry[slot], gathers and type(moment[2]) == "number"
  end
  local grad = shards.gradient(entry) * step.scale:maximum(0)
  -- Of a stack that is sharded, or cut both ways, a rank updates only its own experts.
  local function gather(slice)
    if shard then return slices.gather_rows(slice, placement, shard.slice_holders) end
    if not (is_stack and placement.rows) then return slices.gather(slice, placement) end
    return slices.gather_rows(slice, placement, attributes.get(parameter).row_order.tensor)
  end
  local within = gathers and is_stack and slices.within_rows(placement) or placement
  local copies = { grad = gathers and gather(grad) or grad }
  for _, slot in ipairs(check.sorted_keys(kept)) do
    copies[slot] = is_sliced[slot] and gather(kept[slot]) or kept[slot]:clone()
  end

  local one_by_one = is_stack and not (class.batched or class.elementwise) or shard and shard.unit == "tensor"
  local run = one_by_one and run_by_expert or run_update
  run(optimizer, copies, step.moments, step.count, step.options)

  local is_skipped = step.scale:lt(0)
  for slot, tensor in pairs(kept) do
    tensor:copy_(core.where(is_skipped, tensor, is_sliced[slot] and slices.own(copies[slot], within) or copies[slot]))
  end
  if entry.master then shards.values(entry):copy_(entry.master) end
end
