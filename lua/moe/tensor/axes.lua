-- Helpers for operations that work along one dimension.
local core = require "moe.core"

local axes = {}

---A dimension counted from the front, after the runtime has checked it.
---@param tensor moe.Tensor
---@param dim integer
---@return integer
function axes.positive(tensor, dim)
  tensor:size(dim)
  return dim < 0 and tensor:dim() + dim + 1 or dim
end

---The tensor's shape with another size in one dimension.
---@param tensor moe.Tensor
---@param dim integer
---@param size integer
---@return integer[]
function axes.shape_with(tensor, dim, size)
  local shape = tensor:shape()
  shape[axes.positive(tensor, dim)] = size
  return shape
end

---A constant block that can be joined to the tensor along a dimension.
---@param tensor moe.Tensor
---@param dim integer
---@param size integer
---@param value number|boolean
---@return moe.Tensor
function axes.block(tensor, dim, size, value)
  return core.full(axes.shape_with(tensor, dim, size), tensor.dtype, tensor.device, value)
end

return axes
