-- SparseMixer, from "Sparse Backpropagation for MoE Training", arXiv:2310.00811, in the form that "GRIN:
-- GRadient-INformed MoE", arXiv:2409.12136, gives it. An expert is sampled from those near the best. To estimate the
-- gradient of that choice, one that is not the best is mostly run at a third of its weight, with the whole gradient.
local moe = require "moe"

local JITTER = 0.1

local function policy(logits, ctx)
  local keys = logits:detach()
  local best, best_id = keys:max(2, true)
  local near = logits:masked_fill((best - keys):gt(2 * JITTER * keys:abs():maximum(best)), -math.huge)
  local experts = moe.route.choose(ctx.training and near + ctx:gumbel(near:shape()) or near, 1)
  local weights = near:softmax(2):gather(2, experts)
  if ctx.training then
    local at_a_third = experts:ne(best_id):logical_and(ctx:rand(experts:shape()):lt(0.75))
    weights = weights - moe.where(at_a_third, 2 / 3 * weights:detach(), 0)
  end
  local aux_loss = 0.01 * moe.route.balance_loss(logits:softmax(2), experts)
  return moe.route.plan { experts = experts, weights = weights, aux_loss = aux_loss }
end

return function(d_model, d_ff, count)
  return moe.nn.MoE { d_model = d_model, d_ff = d_ff, num_experts = count, activation = "gelu", policy = policy }
end
