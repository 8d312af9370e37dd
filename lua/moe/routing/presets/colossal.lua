-- The routers of ColossalAI's SparseMLP: one rule for any k, with first choices served before second ones.
local check = require "moe.util.check"
local common = require "moe.routing.presets.common"
local route = require "moe.routing"

local OPTIONS = check.merge(common.capacity_options(1.25, 2), common.loss_options(1, 1), {
  top_k = { "count", 2 },
  min_capacity = { "natural", 4 },
  noisy_gate_policy = { { "none", "Jitter", "Gaussian" }, "none" },
  noise_std = { "nonnegative" },
  drop_tks = { "boolean", true },
  select_policy = { { "first", "random" }, "first" },
})

local function with_noise(o, logits, ctx)
  if not ctx.training or o.noisy_gate_policy == "none" then return logits end
  if o.noisy_gate_policy == "Jitter" then return logits * (0.99 + 0.02 * ctx:rand(logits:shape())) end
  return logits + (o.noise_std or ctx.num_experts ^ -2) * ctx:randn(logits:shape())
end

local function make(o, name)
  if o.select_policy == "random" and o.top_k > 1 then check.fail("%s: select_policy 'random' needs top_k = 1", name) end
  if o.noise_std and o.noisy_gate_policy ~= "Gaussian" then
    check.fail("%s: noise_std needs noisy_gate_policy 'Gaussian'", name)
  end

  return function(logits, ctx)
    logits = with_noise(o, logits, ctx)
    local probs, experts = logits:softmax(-1), route.choose(logits, o.top_k)
    local share = math.floor(common.share(o, ctx))
    return route.plan {
      experts = experts,
      weights = probs:gather(-1, experts),
      order = "choice",
      capacity = (ctx.training or o.drop_tks) and math.max(share + share % 2, o.min_capacity, 1) or nil,
      priority = ctx.training and o.select_policy == "random" and ctx:rand { ctx.tokens } or nil,
      aux_loss = common.aux_loss(o, probs, experts, o.top_k),
      z_loss = common.z_loss(o, logits),
    }
  end
end

return {
  top1 = common.preset("colossal_top1", { OPTIONS, common.fixed_k(1) }, make),
  top2 = common.preset("colossal_top2", { OPTIONS, common.fixed_k(2) }, make),
  topk = common.preset("colossal_topk", { OPTIONS }, make),
}
