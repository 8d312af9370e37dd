-- Optimizers. Each takes a module, a tensor, a group `{ params = ..., lr = ... }`, or a list of those.
local Optimizer = require "moe.optim.optimizer"
local check = require "moe.util.check"
local core = require "moe.core"
local propagate_errors = require "moe.distributed.propagate_errors"
local reduced_leaves = require "moe.optim.reduced_leaves"
local rules = require "moe.optim.rules"
local schemas = require "moe.util.schemas"

for name, rule in pairs(rules) do
  schemas.register(check.merge(rule.options, Optimizer.OPTIONS), "moe.optim." .. name)
end

---@class moe.OptimizerOptions
---@field max_grad_norm? number Clips the gradients to this joint norm.
---@field schedule? moe.Schedule|fun(step: integer): number A factor on the rate for step 1, 2, ...
---@field on_nonfinite? "error"|"skip" A step whose gradient is not finite changes nothing either way.
---@field [string] any

local optim = {
  ---The base of optimizers that are written in Lua.
  Optimizer = require("moe.optim.class").Base,
  ---Orthogonalizes the momentum of each matrix, and of each expert's. Embedding tables and all that is no matrix get
  ---AdamW, with the same `lr` and `weight_decay` unless `adamw` has others.
  Muon = require "moe.optim.muon",
  WeightAverage = require "moe.optim.weight_average",
  schedule = require "moe.optim.schedule",
}

---Stochastic gradient descent.
---@param parameters moe.Parameters
---@param options? moe.OptimizerOptions
---@return moe.Optimizer
function optim.SGD(parameters, options) return Optimizer.new(rules.SGD, parameters, options) end

---Adam, with weight decay kept apart from the gradient.
---@param parameters moe.Parameters
---@param options? moe.OptimizerOptions
---@return moe.Optimizer
function optim.AdamW(parameters, options) return Optimizer.new(rules.AdamW, parameters, options) end

---Divides each element's step by the root of its summed squared gradients.
---@param parameters moe.Parameters
---@param options? moe.OptimizerOptions
---@return moe.Optimizer
function optim.Adagrad(parameters, options) return Optimizer.new(rules.Adagrad, parameters, options) end

---Adagrad with one sum for each row of a matrix, of the mean square of its gradient. It is made for embedding tables.
---@param parameters moe.Parameters
---@param options? moe.OptimizerOptions
---@return moe.Optimizer
function optim.RowWiseAdagrad(parameters, options) return Optimizer.new(rules.RowWiseAdagrad, parameters, options) end

---Scales the gradients in place so that their joint norm is at most `max_norm`, and returns the norm that they had.
---Among ranks it reduces them first. An optimizer's `max_grad_norm` does the same without the extra pass.
---@param parameters moe.Parameters
---@param max_norm number
---@return moe.Tensor
function optim.clip_grad_norm_(parameters, max_norm)
  check.value("clip_grad_norm_", "max_norm", "positive", max_norm)
  local leaves = reduced_leaves("clip_grad_norm_", parameters, true)
  local norm = propagate_errors(core.grad_norm, leaves)
  local factor = (max_norm / (norm + 1e-6)):minimum(1)
  for _, leaf in ipairs(leaves) do
    core.scale_grad(leaf, factor)
  end
  return norm
end

return optim
