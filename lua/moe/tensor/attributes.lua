-- What the Lua side knows of a tensor. It is kept in the userdata's environment, and so lives as long as the tensor.
require "moe.util.interpreted"

local attributes = {}

---@class moe.TensorAttributes
---@field row_order? moe.RowOrder For a parameter whose rows may move between ranks.
---@field stable_name? moe.StableName For a parameter whose position in a list differs between ranks.
---@field untrainable? string Why this rank must not train the parameter; it follows its name in an error.
---@field step_hooks? moe.StepHook[] They run after the next step of an optimizer that holds the parameter.
---@field grad_hooks? { fn: function }[]
---@field is_stack? boolean A parameter whose first dimension counts experts.
---@field is_table? boolean A parameter whose rows are looked up.
---@field routes? table For rows in a plan's order: what stands for that plan's routes.
---@field holder? moe.Holder The newest optimizer that holds the parameter.
---@field bounds? moe.Tensor Where that optimizer cuts the parameter into shards, if it does.
---@field shard? { of: moe.Tensor, first: integer } It is the elements from `first` on, from 0, of a tensor like `of`.
---@field is_layout? boolean The tensor describes this rank's sharding, so checkpoints leave it out.

local Attributes = {}

local NONE = {}

---For reading only.
---@param tensor moe.Tensor
---@return moe.TensorAttributes
function attributes.get(tensor)
  local found = debug.getfenv(tensor)
  return getmetatable(found) == Attributes and found or NONE
end

---@param tensor moe.Tensor
---@param name string
---@param value any
function attributes.set(tensor, name, value)
  if attributes.get(tensor) == NONE then debug.setfenv(tensor, setmetatable({}, Attributes)) end
  attributes.get(tensor)[name] = value
end

return attributes
