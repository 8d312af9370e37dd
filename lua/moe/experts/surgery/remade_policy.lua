-- A layer's preset, made again for other options or fewer experts. Its selection bias goes with it.
local check = require "moe.util.check"
local policies = require "moe.routing.policy"
local presets = require "moe.routing.presets"
local tree = require "moe.nn.tree"

local remade_policy = {}

---Whether a policy has no state that would be lost.
---@param policy any
---@return boolean
function remade_policy.is_possible(policy)
  local _, settings = policies.describe(policy)
  return not tree.is_module(policy) or settings ~= nil and settings.use_expert_bias == true
end

---Checks the options now, and gives a function that gives the layer its new policy.
---@param layer moe.nn.MoE
---@param changes table
---@return fun(kept: moe.Tensor?) apply With the ids of the experts that have stayed.
function remade_policy.prepare(layer, changes)
  local old, options = layer.policy, check.merge(select(2, policies.describe(layer.policy)), changes)
  local preset = presets[options.preset]
  options.preset = nil
  local new = preset(options)
  return function(kept)
    layer:set_policy(new)
    local bias = tree.is_module(old) and old.expert_bias
    if bias then layer.policy.expert_bias:copy_(kept and bias[kept:to(bias.device)] or bias) end
  end
end

return remade_policy
