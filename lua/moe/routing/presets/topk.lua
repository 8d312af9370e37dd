-- Softmax, then the k likeliest experts: the router of Mixtral, Qwen3, OLMoE and DeepSpeed.
local common = require "moe.routing.presets.common"
local route = require "moe.routing"

local OPTIONS = {
  top_k = { "count", 2 },
  norm_topk_prob = { "boolean" },
  drop_tokens = { "boolean", false },
  drop_policy = { { "probs", "position" }, "probs" },
  min_capacity = { "natural", 4 },
  aux_divide_by_k = { "boolean", false },
}

return common.preset("topk", { OPTIONS, common.capacity_options(1, 1), common.loss_options(0, 0) }, function(o)
  if o.norm_topk_prob == nil then o.norm_topk_prob = o.top_k > 1 end
  common.warn_if_constant("topk", o.norm_topk_prob and o.top_k == 1)

  -- Where routes are dropped, the weights can be normalized only afterwards.
  local at_once = { normalize = o.norm_topk_prob and not o.drop_tokens }

  return function(logits, ctx)
    local weights, experts = route.softmax_topk(logits, o.top_k, at_once)
    local probs = o.aux_loss_coef > 0 and logits:softmax(-1) or nil
    local plan = route.plan {
      experts = experts,
      weights = weights,
      capacity = o.drop_tokens and math.max(o.min_capacity, math.ceil(common.share(o, ctx))) or nil,
      priority = o.drop_policy == "probs" and weights or nil,
      aux_loss = probs and common.aux_loss(o, probs, experts, o.aux_divide_by_k and 1 or o.top_k),
      z_loss = common.z_loss(o, logits),
    }
    return o.norm_topk_prob and o.drop_tokens and route.renormalize(plan) or plan
  end
end)
