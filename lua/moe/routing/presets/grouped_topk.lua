-- The router of DeepSeek, GLM and most models since: the k best experts within the best groups, chosen under a bias
-- that evens the load out and is no part of the weights.
local check = require "moe.util.check"
local common = require "moe.routing.presets.common"
local create = require "moe.tensor.create"
local route = require "moe.routing"

-- A group's score is its largest key, or the sum of its two largest.
local function within_best_groups(o, keys, ctx)
  if o.topk_group == o.n_group then return keys end
  local groups = keys:view(ctx.tokens, o.n_group, ctx.num_experts / o.n_group)
  local scores = groups:topk(o.group_score == "max" and 1 or 2):sum(-1)
  local best = create.zeros_like(scores):scatter(2, select(2, scores:topk(o.topk_group)), 1)
  return groups:masked_fill(best:eq(0):unsqueeze(3), -math.huge):flatten(2)
end

---@param name string
---@param o table The policy's options.
---@param num_experts integer
local function check_groups(name, o, num_experts)
  local size, least = num_experts / o.n_group, o.group_score == "max" and 1 or math.min(2, o.n_group)
  if size % 1 ~= 0 or size < least or o.topk_group > o.n_group or o.topk_group * size < o.top_k then
    local text = "%s: %d experts must form n_group = %d groups of %d or more, of which topk_group = %d hold top_k = %d"
    check.fail(text, name, num_experts, o.n_group, least, o.topk_group, o.top_k)
  end
end

local function plan_of(o, logits, ctx, bias)
  local function normalized(scores) return scores / (scores:sum(-1, true) + o.norm_eps) end
  local scores = o.scoring_func == "softmax" and logits:softmax(-1) or logits:sigmoid()
  local experts = route.choose(within_best_groups(o, bias and scores:detach() + bias or scores:detach(), ctx), o.top_k)
  local weights = scores:gather(-1, experts)
  if o.bias_update_rate > 0 then ctx:accumulate("load", route.counts(experts, ctx.num_experts)) end
  local unbiased = o.aux_loss_coef > 0 and select(2, scores:detach():topk(o.top_k))
  return route.plan {
    experts = experts,
    weights = o.routed_scaling_factor * (o.norm_topk_prob and normalized(weights) or weights),
    aux_loss = unbiased and common.aux_loss(o, normalized(scores), unbiased) or nil,
    z_loss = common.z_loss(o, logits),
  }
end

local function with_bias(name, o)
  local policy = {}

  function policy:init(layer)
    check_groups(name, o, layer.num_experts)
    self:register_buffer("expert_bias", create.zeros({ layer.num_experts }, { device = layer.device }))
  end

  function policy:forward(logits, ctx) return plan_of(o, logits, ctx, self.expert_bias) end

  if o.bias_update_rate == 0 then return policy end

  -- The sign of mean - load, in integers.
  function policy:update(totals)
    self.expert_bias:add_(o.bias_update_rate * (totals.load:sum() - #totals.load * totals.load):sign())
  end

  return policy
end

local function make(o, name)
  common.warn_if_constant(name, o.norm_topk_prob and o.top_k == 1)
  if o.use_expert_bias then return with_bias(name, o) end
  if o.bias_update_rate > 0 then check.fail("%s: bias_update_rate needs use_expert_bias", name) end
  return function(logits, ctx)
    check_groups(name, o, ctx.num_experts)
    return plan_of(o, logits, ctx)
  end
end

local OPTIONS = check.merge(common.loss_options(0, 0), {
  top_k = { "count", 2 },
  scoring_func = { { "sigmoid", "softmax" }, "sigmoid" },
  n_group = { "count", 1 },
  topk_group = { "count", 1 },
  group_score = { { "top2", "max" }, "top2" },
  use_expert_bias = { "boolean", true },
  bias_update_rate = { "nonnegative", 0 },
  norm_topk_prob = { "boolean", true },
  norm_eps = { "nonnegative", 1e-20 },
  routed_scaling_factor = { "positive", 1 },
})

local DEEPSEEK_V3 = {
  top_k = { "count", 8 },
  n_group = { "count", 8 },
  topk_group = { "count", 4 },
  routed_scaling_factor = { "positive", 2.5 },
  bias_update_rate = { "nonnegative", 0.001 },
}

return {
  check_groups = check_groups,
  general = common.preset("grouped_topk", { OPTIONS }, make),
  deepseek_v3 = common.preset("deepseek_v3", { OPTIONS, DEEPSEEK_V3 }, make),
}
