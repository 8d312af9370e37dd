-- Which optimizer holds a parameter, for the parts of a model that follow its steps.
local attributes = require "moe.tensor.attributes"

---@class moe.Holder
---@field steps moe.Tensor The optimizer's count of applied steps, on the device.
---@field number integer A later optimizer has a higher one.

local holders = { count = 0 }

---Notes a new optimizer, which takes the place of any earlier one for these parameters.
---@param parameters moe.Tensor[]
---@param steps moe.Tensor
---@param bounds moe.Bounds
function holders.add(parameters, steps, bounds)
  holders.count = holders.count + 1
  local holder = { steps = steps, number = holders.count }
  for i, parameter in ipairs(parameters) do
    attributes.set(parameter, "holder", holder)
    attributes.set(parameter, "bounds", bounds[i])
  end
end

---Of the optimizers that hold any of the parameters, the newest one's first parameter and its count of steps.
---@param parameters moe.Tensor[]
---@return moe.Tensor? parameter
---@return moe.Tensor? steps
function holders.newest(parameters)
  local found, newest = nil, { number = 0 }
  for _, parameter in ipairs(parameters) do
    local holder = attributes.get(parameter).holder
    if holder and holder.number > newest.number then
      found, newest = parameter, holder
    end
  end
  return found, newest.steps
end

return holders
