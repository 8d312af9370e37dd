-- Expert choice: each expert takes the tokens that want it most, so the load is even and a token may get any number
-- of experts. A token's routes depend on the other tokens, later ones too, so it does not suit a causal model.
local common = require "moe.routing.presets.common"
local create = require "moe.tensor.create"
local route = require "moe.routing"

local OPTIONS = { z_loss_coef = { "nonnegative", 0 } }

return common.preset("expert_choice", { OPTIONS, common.capacity_options(2, 2) }, function(o)
  o.top_k = 1

  return function(logits, ctx)
    local capacity = math.min(ctx.tokens, math.ceil(common.share(o, ctx)))
    local probs = logits:softmax(-1):t()
    local weights, tokens = (ctx.mask and probs:where(ctx.mask, -1) or probs):topk(capacity)
    return route.plan {
      tokens = tokens:flatten(),
      experts = create.arange(ctx.num_experts, { device = ctx.device }):repeat_interleave(capacity, 1),
      weights = weights:flatten(),
      capacity = capacity,
      z_loss = common.z_loss(o, logits),
    }
  end
end)
