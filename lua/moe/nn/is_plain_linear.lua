local Linear = require "moe.nn.linear"
local capture = require "moe.cuda_graph.capture"

---Whether a module's weight and bias may be used in place of calling it, unlike an adapter or a layer with hooks.
---@param module any
---@return boolean
return function(module)
  if getmetatable(module) ~= Linear then return false end
  if capture.current then capture.current:depend_on_fields(module, "_hooks", "lora") end
  return not module._hooks and not module.lora and not rawget(module, "forward")
end
