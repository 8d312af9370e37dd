local attributes = require "moe.tensor.attributes"
local gradients = require "moe.distributed.gradients"
local propagate_errors = require "moe.distributed.propagate_errors"
local sort_into_groups = require "moe.optim.groups"

---Reduces the parameters' gradients between ranks, and returns the parameters as a list.
---@param owner string
---@param parameters moe.Parameters
---@param into_shards? boolean Whether a sharded optimizer's parameter needs only its shard of the gradient.
---@return moe.Tensor[]
return function(owner, parameters, into_shards)
  local leaves, bounds = {}, {}
  for _, group in ipairs(sort_into_groups(owner, parameters)) do
    for _, entry in ipairs(group.entries) do
      leaves[#leaves + 1] = entry.parameter
      bounds[#leaves] = into_shards and attributes.get(entry.parameter).bounds or nil
    end
  end
  propagate_errors(gradients.reduce, leaves, owner, bounds)
  return leaves
end
