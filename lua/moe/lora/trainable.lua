-- A model without its frozen weights, for checkpoints.
local Module = require "moe.nn.module"
local check = require "moe.util.check"
local tree = require "moe.nn.tree"

-- It is a module, so that a checkpoint finds the placement of the model's experts.
local Trainable = Module:extend("Trainable")

function Trainable:init(model) self.model = model end

function Trainable:state_dict()
  local state = self.model:state_dict()
  for name, parameter in self.model:named_parameters() do
    state[name] = parameter.requires_grad and parameter or nil
  end
  return state
end

-- The model itself checks where the experts lie.
local function without_layout(state)
  local rest = {}
  for name, tensor in pairs(check.value("load_state_dict", "the state", "table", state)) do
    rest[name] = not tostring(name):find("%f[^.%z]seated$") and tensor or nil
  end
  return rest
end

function Trainable:load_state_dict(state)
  tree.check_fit("load_state_dict", without_layout(self:state_dict()), without_layout(state), true)
  self.model:load_state_dict(state, { strict = false })
end

---Stands for a model in `moe.save` and `moe.load`, with only its buffers and the parameters that train.
---@param model moe.Module
---@return moe.Module
return function(model)
  if not tree.is_module(model) then check.fail("lora.trainable: expected a model, got %s", check.describe(model)) end
  return Trainable(model)
end
