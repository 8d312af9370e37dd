-- "SwitchHead: Accelerating Transformers with Mixture-of-Experts Attention", arXiv:2312.07987.
-- Each head of attention has experts for its values and others for its output, which a token picks by sigmoid scores.
local moe = require "moe"

local nn, route, HEADS = moe.nn, moe.route, 2
local SwitchHead = nn.Module:extend("SwitchHead")

local function sigmoid_top2(logits)
  local experts = route.choose(logits, 2)
  return route.plan { experts = experts, weights = logits:gather(2, experts):sigmoid() }
end

function SwitchHead:init(d_model, _, experts)
  local all, d_head, plain = HEADS * experts, d_model / HEADS, { bias = false }
  self.qk, self.gate = nn.Linear(d_model, 2 * d_model, plain), nn.Linear(d_model, 2 * all, plain)
  self.values, self.output = nn.GroupedLinear(all, d_model, d_head), nn.GroupedLinear(all, d_head, d_model)
end

-- `x` is [batch, tokens, heads, width]. Each head of each token is routed, among the experts of that head.
local function project(linear, x, logits, name)
  local count = linear.num_experts / HEADS
  local plan = route.apply(sigmoid_top2, logits:reshape(-1, count), { name = name })
  local firsts = (moe.arange(plan.num_tokens, { device = x.device }) % HEADS * count):unsqueeze(2)
  plan = route.plan { experts = plan.experts + firsts, weights = plan.weights, num_experts = linear.num_experts }
  return route.combine(linear(route.dispatch(x, plan), plan), plan):view(#x, x:size(2), HEADS, -1)
end

function SwitchHead:forward(x)
  local source, destination = unpack(self.gate(x):chunk(2, 3))
  local q, k = unpack(self.qk(x):view(#x, x:size(2), 2 * HEADS, -1):transpose(2, 3):chunk(2, 2))
  local v = project(self.values, x:unsqueeze(3):expand(-1, -1, HEADS, -1), source, "values")
  return project(self.output, moe.attention(q, k, v:transpose(2, 3)):transpose(2, 3), destination, "output"):sum(3)
end

return SwitchHead
