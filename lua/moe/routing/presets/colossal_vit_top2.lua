-- The router of ColossalAI's ViT-MoE and WideNet: noisy top-2 whose weights are not renormalized. Evaluation has no
-- noise, no capacity and no loss.
local common = require "moe.routing.presets.common"
local route = require "moe.routing"

local OPTIONS = { capacity_factor = { "positive", 1.25 }, noise_std = { "nonnegative" } }

return common.preset("colossal_vit_top2", { OPTIONS, common.loss_options(0.01, 0) }, function(o)
  return function(logits, ctx)
    local noise = ctx.training and (o.noise_std or ctx.num_experts ^ -2) or 0
    if noise > 0 then logits = logits + noise * ctx:randn(logits:shape()) end
    local probs = logits:softmax(-1)
    local experts = route.choose(probs, 2)
    local capacity = math.floor(2 * o.capacity_factor * ctx.tokens / ctx.num_experts)
    return route.plan {
      experts = experts,
      weights = probs:gather(-1, experts),
      order = "choice",
      capacity = ctx.training and math.max(2, capacity + capacity % 2) or nil,
      aux_loss = ctx.training and common.aux_loss(o, probs, experts) or nil,
      z_loss = ctx.training and common.z_loss(o, logits) or nil,
    }
  end
end)
