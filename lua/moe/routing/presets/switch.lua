-- The Switch Transformer: top-1 with a capacity, and uniform noise on the logits.
local common = require "moe.routing.presets.common"
local route = require "moe.routing"

local OPTIONS = { switch_eps = { "nonnegative", 0.1 } }
local SCHEMAS = { OPTIONS, common.fixed_k(1), common.capacity_options(1.2, 2.4), common.loss_options(1, 0) }

return common.preset("switch", SCHEMAS, function(o)
  return function(logits, ctx)
    if ctx.training and o.switch_eps > 0 then logits = logits + o.switch_eps * (2 * ctx:rand(logits:shape()) - 1) end
    local probs, experts = logits:softmax(-1), route.choose(logits, 1)
    return route.plan {
      experts = experts,
      weights = probs:gather(-1, experts),
      capacity = math.ceil(common.share(o, ctx)),
      aux_loss = common.aux_loss(o, probs, experts),
      z_loss = common.z_loss(o, logits),
    }
  end
end)
