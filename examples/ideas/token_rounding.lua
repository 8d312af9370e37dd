-- Token rounding, from "SonicMoE: Accelerating MoE with IO and Tile-aware Optimizations", arXiv:2512.14080.
-- In training, each expert's count under top-k is rounded to the nearest whole tile of the matmul. The expert drops its
-- weakest tokens, or takes the best of those that did not choose it. Evaluation is plain top-k.
local moe = require "moe"

local route, K, TILE = moe.route, 2, 8

local function policy(logits, ctx)
  local probs, chosen = logits:softmax(2), route.choose(logits, K)
  local request = { aux_loss = 0.01 * route.balance_loss(probs, chosen) }
  request.experts, request.weights = chosen, probs:gather(2, chosen)
  if ctx.training then
    local tiles = (route.counts(chosen, ctx.num_experts) + TILE / 2):floor_divide(TILE)
    local ranking = route.plan {
      experts = moe.arange(ctx.num_experts, { device = ctx.device }):expand(probs:shape()),
      weights = probs,
      priority = probs + moe.zeros_like(probs):scatter(2, chosen, 1),
      capacity = TILE * tiles:minimum(math.floor(ctx.tokens / TILE)),
    }
    request.experts, request.weights = ranking.experts, probs
    request.max_routes = K * ctx.tokens + ctx.num_experts * TILE / 2
  end
  return route.renormalize(route.plan(request))
end

return function(d_model, d_ff, count)
  return moe.nn.MoE { d_model = d_model, d_ff = d_ff, num_experts = count, activation = "gelu", policy = policy }
end
