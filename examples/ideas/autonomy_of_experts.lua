-- "Autonomy-of-Experts Models", arXiv:2501.13074.
-- There is no gate. Every expert makes a low-rank start on every token, and those with the largest norms go on from it.
local moe = require "moe"

local nn, route = moe.nn, moe.route
local TOP2 = moe.policy.topk { aux_loss_coef = 0.01, aux_divide_by_k = true }
local Autonomy = nn.Module:extend("AutonomyOfExperts")

function Autonomy:init(d_model, d_ff, experts)
  self.rank = math.ceil(d_model / 3)
  self.start = nn.Linear(d_model, experts * self.rank, { bias = false })
  self.widen, self.up = nn.GroupedLinear(experts, self.rank, d_ff), nn.GroupedLinear(experts, d_model, d_ff)
  self.down = nn.GroupedLinear(experts, d_ff, d_model)
end

function Autonomy:forward(x)
  local starts = self.start(x):view(-1, self.up.num_experts, self.rank)
  local plan = route.apply(TOP2, starts:norm(2, 3))
  local chosen = starts:flatten(1, 2)[plan.row_tokens * plan.num_experts + plan.row_experts]
  local hidden = self.widen(chosen, plan):silu() * self.up(route.dispatch(x, plan), plan)
  return route.combine(self.down(hidden, plan), plan):view(x:shape())
end

return Autonomy
