-- "From Sparse to Soft Mixtures of Experts", arXiv:2308.00951.
-- Each expert has a few slots for each sequence. A slot is a weighted mean of the sequence's tokens, and each token
-- gets a weighted mean of the slots' results. Nothing is chosen or dropped. It does not suit a causal model.
local moe = require "moe"

local SLOTS = 2
local SoftMoE = moe.nn.Module:extend("SoftMoE")

function SoftMoE:init(d_model, d_ff, experts)
  self.slots = moe.nn.Linear(d_model, experts * SLOTS, { bias = false })
  self.experts = moe.Experts { d_model = d_model, d_ff = d_ff, num_experts = experts, activation = "gelu" }
end

function SoftMoE:forward(x)
  local logits, count = self.slots(x), self.experts.num_experts -- [batch, tokens, slots]
  local inputs = logits:softmax(2):transpose(2, 3):matmul(x) -- [batch, slots, d_model]
  local owners = (moe.arange(#x * count * SLOTS, { device = x.device }) % count):unsqueeze(2)
  local plan = moe.route.plan { experts = owners, weights = moe.ones_like(owners):float(), num_experts = count }
  return logits:softmax(3):matmul(self.experts(inputs, plan))
end

return SoftMoE
