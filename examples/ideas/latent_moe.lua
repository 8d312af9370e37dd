-- "LatentMoE: Toward Optimal Accuracy per FLOP and Parameter in Mixture of Experts", arXiv:2601.18089.
-- The gate sees the whole token, but the experts work on a narrower projection of it, which is all that ranks exchange.
-- The saving buys as many times more experts, and more of them for each token.
local moe = require "moe"

local RATIO = 2
local Latent = moe.nn.Module:extend("Latent")

function Latent:init(d_model, d_ff, experts)
  local width = d_model / RATIO
  self.down = moe.nn.Linear(d_model, width, { bias = false })
  self.experts = moe.Experts { d_model = width, d_ff = d_ff, num_experts = experts, activation = "gelu" }
  self.up = moe.nn.Linear(width, d_model, { bias = false })
end

function Latent:forward(x, plan) return self.up(self.experts(self.down(x), plan)) end

return function(d_model, d_ff, experts)
  local policy = moe.policy.topk { top_k = 2 * RATIO, aux_loss_coef = 0.01, aux_divide_by_k = true }
  return moe.nn.MoE { d_model = d_model, experts = Latent(d_model, d_ff, RATIO * experts), policy = policy }
end
