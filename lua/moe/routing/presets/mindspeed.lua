-- The top-1 and top-2 gates of MindSpeed, which derive from DeepSpeed's.
local check = require "moe.util.check"
local common = require "moe.routing.presets.common"
local create = require "moe.tensor.create"
local dynamic_padding = require "moe.routing.presets.dynamic_padding"
local route = require "moe.routing"

local OPTIONS = check.merge(common.capacity_options(1, 1), common.loss_options(0, 0), {
  min_capacity = { "natural", 4 },
  reshape_index_select = { "table" },
  use_sinkhorn = { "boolean", false },
  no_drop = { "boolean", false },
  dynamic_padding = { "boolean", false },
  dynamic_capacity = { "natural", 256 },
  -- Every plan has these two views, which are worked out when they are read.
  enable_token_rearrange_opt = { "boolean" },
  dense_outputs = { "boolean" },
})
local TOP1 = { noisy_gate_policy = { { "none", "RSample" }, "none" }, use_rts = { "boolean", false } }

local function permuted(logits, order)
  local sorted = create.tensor(order, { dtype = "int64", device = "cpu" }):sort()
  if not sorted:equal(create.arange(logits:size(2), { device = "cpu" })) then
    check.fail("reshape_index_select must hold each of the ids 0 to %d once", logits:size(2) - 1)
  end
  return logits:index_select(2, create.tensor(order, { dtype = "int64", device = logits.device }))
end

local function make(o)
  if o.dynamic_padding and not o.no_drop then check.fail("top%d: dynamic_padding needs no_drop", o.top_k) end

  local function policy(logits, ctx)
    if o.reshape_index_select then logits = permuted(logits, o.reshape_index_select) end
    local keys = ctx.training and o.use_sinkhorn and route.sinkhorn(logits) or logits
    if ctx.training and o.noisy_gate_policy == "RSample" then keys = keys + ctx:gumbel(keys:shape()) end
    local probs, experts = logits:softmax(-1), route.choose(keys, o.top_k)
    local capacity = math.max(o.min_capacity, math.min(math.ceil(common.share(o, ctx)), ctx.tokens))
    local plan = route.plan {
      experts = experts,
      weights = probs:gather(-1, experts),
      order = "choice",
      capacity = not o.no_drop and capacity or nil,
      priority = ctx.training and o.use_rts and ctx:rand { ctx.tokens } or nil,
      aux_loss = common.aux_loss(o, probs, common.first(experts)),
      z_loss = common.z_loss(o, logits),
    }
    return o.top_k == 2 and route.renormalize(plan) or plan
  end
  return o.dynamic_padding and dynamic_padding(policy, o.dynamic_capacity) or policy
end

return {
  top1 = common.preset("top1", { OPTIONS, TOP1, common.fixed_k(1) }, make),
  top2 = common.preset("top2", { OPTIONS, common.fixed_k(2) }, make),
}
