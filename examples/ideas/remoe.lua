-- "ReMoE: Fully Differentiable Mixture-of-Experts with ReLU Routing", arXiv:2412.14711.
-- A token takes every expert whose logit is positive. An L1 penalty, heavier for a busy expert, keeps the mean number
-- near `TARGET`, since its strength follows the excess. Here each layer has a strength of its own.
local moe = require "moe"

local TARGET = 2
local policy = { name = "relu_routing" }

function policy:init(layer) self:register_buffer("strength", moe.full({}, 1e-8, { device = layer.device })) end

function policy:forward(logits, ctx)
  local weights = logits:relu()
  local active = weights:gt(0)
  local shares = moe.route.token_mean(active:float())
  ctx:accumulate("excess", shares:sum() - TARGET)
  ctx:log("experts per token", shares:sum())
  return moe.route.plan {
    experts = moe.where(active, moe.arange(ctx.num_experts, { device = ctx.device }), -1),
    weights = weights,
    aux_loss = self.strength * ctx.num_experts / TARGET * (shares * moe.route.token_mean(weights)):sum(),
  }
end

function policy:update(totals) self.strength:mul_(1.2 ^ totals.excess:sign()):clamp_(1e-12, 1e4) end

return function(d_model, d_ff, count)
  return moe.nn.MoE { d_model = d_model, d_ff = d_ff, num_experts = count, activation = "gelu", policy = policy }
end
