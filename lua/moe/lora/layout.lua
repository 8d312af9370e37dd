-- The factors as peft stores them. Those of a stack are two matrices: A is [experts * rank, inputs] and B is
-- [outputs, rank * experts], where the inputs and outputs are those of the parameter in transformers.
local Adapter = require "moe.lora.adapter"
local core = require "moe.core"
local targets = require "moe.lora.targets"

local layout = {}

---The files of an adapter, and the start of each tensor's name.
layout.CONFIG, layout.WEIGHTS, layout.PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."

---@class moe.lora.Sizes
---@field experts? integer
---@field inputs integer
---@field outputs integer[] Of each of the target's weights.
---@field all_outputs integer
---@field form? "transposed"|"interleaved" How transformers holds the stack, if not as [experts, outputs, inputs].

---@param target moe.lora.Target
---@param family? moe.Family
---@return moe.lora.Sizes
function layout.sizes(target, family)
  local sizes = { outputs = {}, all_outputs = 0 }
  for i, weight in ipairs(targets.weights(target)) do
    local shape = Adapter.whole_shape(weight)
    sizes.experts, sizes.outputs[i], sizes.inputs = #shape == 3 and shape[1] or nil, shape[#shape - 1], shape[#shape]
    sizes.all_outputs = sizes.all_outputs + sizes.outputs[i]
  end
  local stored = target.each and family and family.stored_experts
  sizes.form = (stored == "transposed" or stored == "interleaved" and #sizes.outputs == 2) and stored or nil
  return sizes
end

---@param sizes moe.lora.Sizes
---@param rank integer
---@return integer[] A
---@return integer[] B
function layout.shapes(sizes, rank)
  local count = rank * (sizes.experts or 1)
  if sizes.form == "transposed" then return { count, sizes.all_outputs }, { sizes.inputs, count } end
  return { count, sizes.inputs }, { sizes.all_outputs, count }
end

---@param sizes moe.lora.Sizes
---@param A moe.Tensor
---@param parts moe.Tensor[] The B of each weight.
---@return moe.Tensor A
---@return moe.Tensor B
function layout.to_stored(sizes, A, parts)
  local B = core.cat(parts, A:dim() - 1)
  if not sizes.experts then return A, B end
  if sizes.form == "interleaved" then B = B:view(#B, 2, -1, B:size(3)):transpose(2, 3):flatten(2, 3) end
  if sizes.form == "transposed" then
    A, B = B:transpose(2, 3), A:transpose(2, 3)
  end
  return A:flatten(1, 2), B:permute(2, 3, 1):flatten(2, 3)
end

---The inverse of `to_stored`.
---@param sizes moe.lora.Sizes
---@param A moe.Tensor
---@param B moe.Tensor
---@return moe.Tensor A
---@return moe.Tensor[] parts
function layout.from_stored(sizes, A, B)
  if not sizes.experts then return A, B:split(sizes.outputs, 1) end
  A, B = A:view(sizes.experts, -1, A:size(2)), B:view(#B, -1, sizes.experts):permute(3, 1, 2)
  if sizes.form == "transposed" then
    A, B = B:transpose(2, 3), A:transpose(2, 3)
  end
  if sizes.form == "interleaved" then B = B:reshape(#B, -1, 2, B:size(3)):transpose(2, 3):flatten(2, 3) end
  return A, B:split(sizes.outputs, 2)
end

return layout
