-- "MoE++: Accelerating Mixture-of-Experts Methods with Zero-Computation Experts", arXiv:2410.07348.
-- Three more experts need no matmul of their own size: one gives zeros, one copies its token, and one mixes it with a
-- learnt vector. The paper's gating residuals and uneven balance loss are left out.
local moe = require "moe"

local ZeroExperts = moe.nn.Module:extend("ZeroExperts")

function ZeroExperts:init(d_model, d_ff, experts)
  self.moe = moe.nn.MoE {
    d_model = d_model,
    d_ff = d_ff,
    num_experts = experts,
    num_zero_experts = 3,
    zero_expert_type = "zero",
    activation = "gelu",
    policy = moe.policy.topk { norm_topk_prob = false, aux_loss_coef = 0.01 },
  }
  self.vector, self.mix = moe.nn.Parameter({ d_model }, { normal = 0.02 }), moe.nn.Linear(d_model, 2, { bias = false })
end

function ZeroExperts:forward(x)
  local y, plan = self.moe(x)
  local tokens = x:flatten(1, -2)
  local copy, constant = unpack(plan.dense_weights:narrow(2, -2, 2):split(1, 2))
  local own, learnt = unpack(self.mix(tokens):softmax(2):split(1, 2))
  return y + (copy * tokens + constant * (own * tokens + learnt * self.vector)):view(x:shape())
end

return ZeroExperts
