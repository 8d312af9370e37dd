-- The options that presets share, and what they mean.
local check = require "moe.util.check"
local policies = require "moe.routing.policy"
local route = require "moe.routing"
local schemas = require "moe.util.schemas"

local common = {}

---@param aux_loss_coef number
---@param z_loss_coef number
---@return moe.Schema
function common.loss_options(aux_loss_coef, z_loss_coef)
  return {
    aux_loss_coef = { "nonnegative", aux_loss_coef },
    aux_loss_scope = { { "batch", "sequence", "step" }, "batch" },
    z_loss_coef = { "nonnegative", z_loss_coef },
  }
end

---@param training number
---@param evaluation number
---@return moe.Schema
function common.capacity_options(training, evaluation)
  return { capacity_factor = { "positive", training }, eval_capacity_factor = { "positive", evaluation } }
end

---The option `top_k` of a preset that allows only one value.
---@param k integer
---@return moe.Schema
function common.fixed_k(k) return { top_k = { { k }, k } } end

---An expert's share of the routes, by the factor for training or for evaluation.
---@param o table
---@param ctx moe.Context
---@return number
function common.share(o, ctx)
  return route.share(ctx, o.top_k, ctx.training and o.capacity_factor or o.eval_capacity_factor)
end

---@param o table
---@param probs moe.Tensor
---@param experts moe.Tensor The choices that count.
---@param factor? number
---@return moe.Tensor?
function common.aux_loss(o, probs, experts, factor)
  if o.aux_loss_coef == 0 then return nil end
  return o.aux_loss_coef * (factor or 1) * route.balance_loss(probs, experts, o.aux_loss_scope)
end

---@param o table
---@param logits moe.Tensor
---@return moe.Tensor?
function common.z_loss(o, logits) return o.z_loss_coef > 0 and o.z_loss_coef * route.z_loss(logits) or nil end

---Warns of a setting under which each token's only weight is divided by itself.
---@param name string
---@param is_constant boolean?
function common.warn_if_constant(name, is_constant)
  local text = "%s: normalizing a token's only route makes every weight 1, so the task's loss cannot train the gate"
  if is_constant then check.warn(text:format(name)) end
end

---@param experts moe.Tensor
---@return moe.Tensor
function common.first(experts) return experts:narrow(2, 1, 1) end

---A preset: a function from options, checked against the union of `parts`, to a policy that errors call by `name`.
---@param name string
---@param parts moe.Schema[]
---@param make fun(o: table, name: string): moe.Policy
---@return fun(options: table?): moe.Policy
function common.preset(name, parts, make)
  local schema = check.merge(unpack(parts))
  schemas.register(schema, "moe.policy." .. name)
  return function(options)
    local o = check.options(name, schema, options)
    return policies.from_preset(make(o, name), name, o)
  end
end

return common
