-- Default MoE, from "Dense Backpropagation Improves Training for Sparse Mixture-of-Experts", arXiv:2504.12463.
-- An expert that a token does not choose gives it a moving average of its outputs, so all the gate's logits learn.
local moe = require "moe"

local TOP2 = moe.policy.topk { norm_topk_prob = false, aux_loss_coef = 0.01, aux_divide_by_k = true }
local averaging = { forward = function(_, logits) return moe.route.apply(TOP2, logits) end }

function averaging:init(layer) self:register_buffer("defaults", moe.zeros { layer.num_experts, layer.d_model }) end

function averaging:update(totals)
  local counts = totals.counts:unsqueeze(2)
  self.defaults:add_(0.1 * counts:gt(0) * (totals.outputs / counts:maximum(1) - self.defaults))
end

local DefaultMoE = moe.nn.Module:extend("DefaultMoE")

function DefaultMoE:init(d_model, d_ff, experts)
  self.gate = moe.Gate { d_model = d_model, num_experts = experts }
  self.policy = moe.route.instantiate(averaging, { d_model = d_model, num_experts = experts })
  self.up, self.down = moe.nn.GroupedLinear(experts, d_model, d_ff), moe.nn.GroupedLinear(experts, d_ff, d_model)
end

function DefaultMoE:forward(x)
  local logits, defaults = self.gate(x):flatten(1, -2), self.policy.defaults
  local plan = moe.route.apply(self.policy, logits)
  local rows = self.down(self.up(moe.route.dispatch(x, plan), plan):gelu(), plan)
  plan:accumulate("outputs", moe.zeros_like(defaults):index_add(1, plan.row_experts, rows:detach()))
  plan:accumulate("counts", plan.counts)
  return (moe.route.combine(rows, plan) + (logits:softmax(2) - plan.dense_weights):matmul(defaults)):view(x:shape())
end

return DefaultMoE
