local autograd = require "moe.autograd"
local check = require "moe.util.check"

---Calls a model in evaluation mode and without gradients, and then gives each module its own mode back.
---@param modules moe.Module[] The model and all within it.
---@param model moe.Module
---@param ... any
---@return any ...
return function(modules, model, ...)
  local training = {}
  for _, module in ipairs(modules) do
    if module.training then
      training[#training + 1], module.training = module, false
    end
  end
  local function restore()
    for _, module in ipairs(training) do
      module.training = true
    end
  end
  return check.finally(restore, pcall(autograd.no_grad, model, ...))
end
