-- "Mixture-of-Depths: Dynamically allocating compute in transformer-based language models", arXiv:2404.02258.
-- Only the best half of each sequence passes through a block, and attends within itself. The block is the one expert.
-- The choice depends on later tokens; the paper's predictor for generation is left out.
local moe = require "moe"

local function best_half(logits, ctx)
  local scores = logits:view(-1, ctx.sequence_length)
  local positions = select(2, scores:topk(math.ceil(ctx.sequence_length / 2))):sort(2)
  local tokens = (positions + ctx.sequence_length * moe.arange(#scores, { device = ctx.device }):unsqueeze(2)):flatten()
  return moe.route.plan { tokens = tokens, experts = moe.zeros_like(tokens), weights = logits:flatten()[tokens] }
end

local Depths = moe.nn.Module:extend("MixtureOfDepths")

function Depths:init(d_model, d_ff)
  self.gate = moe.Gate { d_model = d_model, num_experts = 1 }
  self.attention = moe.nn.SelfAttention { d_model = d_model, num_heads = 2 }
  self.mlp = moe.nn.MLP { d_model = d_model, d_ff = d_ff, activation = "gelu" }
end

function Depths:forward(x)
  local plan = moe.route.apply(best_half, self.gate(x):flatten(1, 2), { sequence_length = x:size(2) })
  local chosen = moe.route.dispatch(x, plan):view(#x, -1, x:size(3))
  local mixed = self.attention(chosen)
  return moe.route.combine((mixed + self.mlp(chosen + mixed)):flatten(1, 2), plan):view(x:shape())
end

return Depths
