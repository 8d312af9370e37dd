-- Top-p: a token takes its likeliest experts until their probabilities reach p, so a sure token takes few.
local common = require "moe.routing.presets.common"
local route = require "moe.routing"

local OPTIONS = { top_p = { "fraction", 0.5 }, max_k = { "count" }, norm_topk_prob = { "boolean", false } }

return common.preset("top_p", { OPTIONS, common.loss_options(0, 0) }, function(o)
  common.warn_if_constant("top_p", o.norm_topk_prob and o.max_k == 1)

  return function(logits, ctx)
    local probs, ranked = logits:softmax(-1), route.choose(logits, o.max_k or ctx.num_experts)
    local weights = probs:gather(-1, ranked)
    local mass_before = weights:detach():cumsum(-1) - weights:detach()
    local experts = ranked:masked_fill(mass_before:ge(math.max(o.top_p, 2 ^ -126)), -1)
    local plan = route.plan {
      experts = experts,
      weights = weights,
      aux_loss = common.aux_loss(o, probs, experts),
      z_loss = common.z_loss(o, logits),
    }
    return o.norm_topk_prob and route.renormalize(plan) or plan
  end
end)
