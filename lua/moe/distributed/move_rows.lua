-- Moving the rows of a tensor that is sharded along its first dimension.
local core = require "moe.core"

---Where the rows of a sharded tensor are. With n rows on each rank, slot s is position s % n on rank s / n.
---@class moe.RowOrder
---@field group moe.Group
---@field tensor moe.Group The ranks that hold the same rows as this one, each a part of another dimension.
---@field row_replicas moe.Group The replicas of a tensor of which only the rows are cut.
---@field order integer[] The row of the whole tensor in each slot. The list is replaced, and never changed.

local function rows_of(ids, tensor) return core.tensor(ids, "int64", tensor.device) end

---Rearranges a tensor [rows held, ...] in place between the ranks of a group. Only rows that change slots travel.
---@param tensor moe.Tensor
---@param group moe.Group
---@param before integer[] The row in each slot.
---@param after integer[]
return function(tensor, group, before, after)
  local held, old_slot, leaving, arriving = #tensor, {}, {}, {}
  for slot, id in ipairs(before) do
    old_slot[id] = slot - 1
  end
  for rank = 1, group.size do
    leaving[rank], arriving[rank] = {}, {}
  end
  for slot = 0, #after - 1 do
    local from = old_slot[after[slot + 1]]
    local sender, receiver = math.floor(from / held), math.floor(slot / held)
    if from ~= slot and sender == group.rank then table.insert(leaving[receiver + 1], from % held) end
    if from ~= slot and receiver == group.rank then table.insert(arriving[sender + 1], slot % held) end
  end
  local function flattened(by_rank)
    local positions, sizes = {}, {}
    for rank, list in ipairs(by_rank) do
      sizes[rank] = #list
      for _, position in ipairs(list) do
        positions[#positions + 1] = position
      end
    end
    return positions, sizes
  end
  local sources, send_sizes = flattened(leaving)
  local targets, receive_sizes = flattened(arriving)
  local values = tensor:detach()
  local sizes = { send_sizes = send_sizes, receive_sizes = receive_sizes, purpose = "moving experts" }
  local rows = group:all_to_all(values:index_select(1, rows_of(sources, tensor)), sizes)
  for i, position in ipairs(targets) do
    values:at(position):copy_(rows[i])
  end
end
