-- The naive gate of FastMoE and Paddle: the softmax of the k largest logits, and no capacity.
local common = require "moe.routing.presets.common"
local route = require "moe.routing"

local OPTIONS = { top_k = { "count", 2 }, raw_weights = { "boolean", false } }

return common.preset("naive", { OPTIONS, common.loss_options(0, 0) }, function(o)
  common.warn_if_constant("naive", o.top_k == 1 and not o.raw_weights)

  return function(logits)
    local experts = route.choose(logits, o.top_k)
    local chosen = logits:gather(-1, experts)
    return route.plan {
      experts = experts,
      weights = o.raw_weights and chosen or chosen:softmax(-1),
      aux_loss = o.aux_loss_coef > 0 and common.aux_loss(o, logits:softmax(-1), common.first(experts)) or nil,
      z_loss = common.z_loss(o, logits),
    }
  end
end)
