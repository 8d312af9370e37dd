-- GShard: top-2 with a capacity, where a token keeps its second expert with a chance of twice that one's weight.
local common = require "moe.routing.presets.common"
local functional = require "moe.tensor.functional"
local route = require "moe.routing"

local OPTIONS = { random_routing = { "boolean", true } }
local SCHEMAS = { OPTIONS, common.fixed_k(2), common.capacity_options(1.2, 2.4), common.loss_options(1, 0) }

return common.preset("gshard", SCHEMAS, function(o)
  return function(logits, ctx)
    local experts = route.choose(logits, 2)
    local weights = logits:gather(-1, experts):softmax(-1)
    local plan = route.plan {
      experts = experts,
      weights = weights,
      capacity = math.ceil(common.share(o, ctx)),
      aux_loss = common.aux_loss(o, logits:softmax(-1), common.first(experts)),
      z_loss = common.z_loss(o, logits),
    }
    if not (ctx.training and o.random_routing) then return plan end
    local unlucky = (2 * weights:detach():select(2, 2)):lt(ctx:rand { ctx.tokens })
    return plan:drop(functional.stack({ unlucky:clone():zero_(), unlucky }, 2))
  end
end)
