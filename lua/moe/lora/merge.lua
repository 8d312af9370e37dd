-- Adding the adapters' updates to the weights.
local targets = require "moe.lora.targets"

-- One matrix at a time, in float32, so that it is rounded once.
local function add_update(weight, A, B, scale)
  if weight:dim() == 2 then return weight:copy_(weight:float() + (B:float() * scale):matmul(A:float())) end
  for i = 1, #weight do
    add_update(weight[i], A[i], B[i], scale)
  end
end

local function merge(model)
  for _, target in ipairs(targets.adapted("lora.merge", targets.list("lora.merge", model))) do
    local adapters = targets.adapters(target)
    local A, B = targets.factors(adapters)
    -- The matrices of a set of experts must all have one encoding.
    for _, slot in ipairs(target.slots) do
      for _, weight in ipairs(slot.module:parameters()) do
        weight:dequantize_()
      end
    end
    for i, weight in ipairs(targets.weights(target)) do
      add_update(weight:detach(), A:detach(), B[i]:detach(), adapters[1].alpha / adapters[1].rank)
    end
    targets.attach(target, {})
  end
  model._tuned = nil
  return model
end

---Adds each adapter's update to its weight and removes it, which leaves a plain, frozen model. The layers that had one
---are then neither quantized nor cached.
---@generic M: moe.Module
---@param model M
---@return M model
return function(model) return merge(model) end
