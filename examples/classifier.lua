-- The image classifier of train.lua and predict.lua. A recipe is a plain table, which the checkpoint keeps.
local moe = require "moe"

local classifier = {
  MODELS = { vit_moe = moe.models.ViTMoE, widenet = moe.models.WideNet },
  POLICIES = dofile(debug.getinfo(1, "S").source:match("^@(.-)[^/]*$") .. "policies.lua"),
}

---@class Recipe
---@field model string
---@field policy string
---@field picture integer[] [channels, height, width]
---@field classes string[]
---@field mean number Of the training images' values.
---@field deviation number

---@param model string
---@param policy string
---@param images moe.Tensor
---@param classes string[]
---@return Recipe
function classifier.recipe(model, policy, images, classes)
  local sample = images:narrow(1, 1, math.min(#images, 2048)):float()
  local mean, deviation = sample:mean():item(), math.max(sample:std():item(), 1e-6)
  return {
    model = model,
    policy = policy,
    picture = images[1]:shape(),
    classes = classes,
    mean = mean,
    deviation = deviation,
  }
end

---@param recipe Recipe
---@return moe.Module model
---@return fun(images: moe.Tensor): moe.Tensor normalize
function classifier.build(recipe)
  local channels, height, width = unpack(recipe.picture)
  local model = classifier.MODELS[recipe.model] {
    img_size = { height, width },
    in_chans = channels,
    num_classes = #recipe.classes,
    patch_size = math.min(height, width, math.max(7, math.floor(math.max(height, width) / 4))),
    d_model = 64,
    num_heads = 4,
    d_kv = 16,
    d_ff = 128,
    depth = 4,
    drop_rate = 0,
    num_experts = 8,
    policy = moe.policy[recipe.policy](classifier.POLICIES[recipe.policy]),
  }
  return model, function(images) return (images:float() - recipe.mean) / recipe.deviation end
end

return classifier
