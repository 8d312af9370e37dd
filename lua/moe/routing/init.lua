-- The vocabulary of routing policies. Inside a policy, these functions take the sizes and the mask from its context.
local apply = require "moe.routing.apply"
local capacities = require "moe.routing.capacities"
local check = require "moe.util.check"
local context = require "moe.routing.context"
local core = require "moe.core"
local forward_context = require "moe.autograd.forward_context"
local losses = require "moe.routing.losses"
local plans = require "moe.routing.plan"
local policies = require "moe.routing.policy"
local replay = require "moe.routing.replay"
local rows = require "moe.routing.rows"
local schemas = require "moe.util.schemas"

local route = {
  balance_loss = losses.balance_loss,
  z_loss = losses.z_loss,
  counts = losses.counts,
  token_mean = losses.token_mean,
  apply = apply.apply,
  instantiate = apply.instantiate,
  dispatch = rows.dispatch,
  combine = rows.combine,
  named = policies.named,
  record = replay.record,
  replay = replay.replay,
  stats = require("moe.routing.stats").of,
}

local PLAN = {
  experts = { "tensor", required = true },
  weights = { "tensor", required = true },
  tokens = { "tensor" },
  capacity = { "any" },
  max_routes = { "count" },
  order = { { "token", "choice" }, "token" },
  priority = { "tensor" },
  aux_loss = { "any" },
  z_loss = { "any" },
  num_tokens = { "natural" },
  num_experts = { "count" },
}
schemas.register(PLAN, "moe.route.plan")

local function scalar(name, value, dtype, device)
  if type(value) == "number" then return core.full({}, dtype, device, value) end
  if value and check.value("plan", name, "tensor", value):numel() ~= 1 then
    check.fail("plan: %s must be a scalar, not of shape %s", name, check.shape_text(value:shape()))
  end
  return value and (value:dim() == 0 and value or value:reshape {}):to(dtype) or nil
end

-- With no context to ask, the largest id gives the size. That waits for the device.
local function inferred_size(ids) return ids:numel() > 0 and math.max(0, ids:long():max():item()) + 1 or 1 end

-- Routes of a wrong shape or type pass through, for the runtime to refuse in its own words.
local function unpadded(experts, tokens, ctx)
  if not ctx.mask or experts:is_floating_point() then return experts end
  if tokens then return core.where(ctx.mask[tokens], experts:long(), -1) end
  return experts:dim() == 2 and #experts == ctx.tokens and context.without_padding(experts:long(), -1) or experts
end

---@class moe.PlanOptions
---@field experts moe.Tensor [tokens, k] expert ids, best first; -1 is no route.
---@field weights moe.Tensor
---@field tokens? moe.Tensor Makes the routes a flat list: these three then have shape [routes].
---@field capacity? integer|moe.Tensor The most routes that an expert keeps, or [experts] of those. Nil drops none.
---@field max_routes? integer A bound on the kept routes, by which a GPU sizes its memory. Passing it is an error.
---@field order? "token"|"choice" How routes queue: token by token, or all first choices before all second ones.
---@field priority? moe.Tensor For each token or route. A full expert keeps the highest.
---@field aux_loss? moe.Tensor|number
---@field z_loss? moe.Tensor|number
---@field num_tokens? integer Outside a policy.
---@field num_experts? integer Outside a policy.

---Queues the routes at their experts and drops those that do not fit.
---@param options moe.PlanOptions
---@return moe.Plan
function route.plan(options)
  local o, ctx = check.options("plan", PLAN, options), context.current or {}
  local device, recorded = o.experts.device, ctx._recorded
  local on_device = check.is_tensor(o.capacity)
  if o.capacity ~= nil and not on_device then check.value("plan", "capacity", "natural", o.capacity) end
  local stated = on_device and o.capacity:dim() == 1 and #o.capacity
  local metadata = {
    device = device,
    chosen = unpadded(o.experts, o.tokens, ctx),
    aux_loss = scalar("aux_loss", o.aux_loss, "float32", device),
    z_loss = scalar("z_loss", o.z_loss, "float32", device),
    open_ended = not (o.num_experts or ctx.num_experts or stated),
    by_choice = o.order == "choice",
    max_routes = o.max_routes,
    replayed = o.experts == ctx._choice,
  }
  o.num_experts = o.num_experts or ctx.num_experts or stated or inferred_size(o.experts)
  if on_device then capacities.check(o.capacity, o.num_experts) end
  o.num_tokens = o.num_tokens or ctx.tokens or (o.tokens and inferred_size(o.tokens)) or o.experts:shape()[1] or 0
  o.experts, o.by_choice = metadata.chosen, metadata.by_choice
  if recorded and metadata.replayed then
    o.experts, o.capacity = recorded.experts, nil
  elseif on_device then
    o.experts, metadata.demand = capacities.admit(o)
    o.capacity, o.priority, metadata.has_capacities = nil, nil, true
  end
  return plans.annotate(core.plan(o), metadata)
end

---An expert's even share of the routes, times `factor`. A result within 1e-7 of a whole number is that number, so
---that rounding it up or down does not turn on the last bit of the factor.
---@param ctx { tokens: integer, num_experts: integer }
---@param top_k integer
---@param factor number
---@return number
function route.share(ctx, top_k, factor)
  check.value("share", "the context", "table", ctx)
  local routes = check.value("share", "top_k", "natural", top_k) * check.value("share", "the factor", "number", factor)
  local tokens = check.value("share", "the context's tokens", "natural", ctx.tokens)
  local share = routes * tokens / check.value("share", "the context's num_experts", "count", ctx.num_experts)
  local nearest = math.floor(share + 0.5)
  return math.abs(share - nearest) <= 1e-7 * share and nearest or share
end

local function recorded_choice(ctx, num_experts, k)
  local recorded = ctx._recorded
  if not recorded or recorded.tokens or num_experts ~= recorded.num_experts or recorded.chosen:size(2) ~= k then
    return
  end
  ctx._choice = ctx._choice or recorded.chosen:maximum(0) -- Padding has no choice, but must be safe to gather by.
  return ctx._choice
end

---The `k` experts with the largest keys for each token, best first. Of equal keys the lower id wins. Under `replay`
---it gives the recorded choices instead.
---@param keys moe.Tensor [tokens, experts]
---@param k integer
---@return moe.Tensor experts
function route.choose(keys, k)
  local count = check.value("choose", "the keys", "tensor", keys):size(-1)
  if check.value("choose", "k", "count", k) > count then check.fail("cannot choose %d of only %d experts", k, count) end
  return recorded_choice(context.current or {}, count, k) or select(2, keys:detach():topk(k, -1)) --[[@as moe.Tensor]]
end

local MIN_TOTAL = 2 ^ -23
local SOFTMAX_TOPK = { normalize = { "boolean", false } }
schemas.register(SOFTMAX_TOPK, "moe.route.softmax_topk")

---Each token's `k` likeliest experts and their probabilities: `choose` and a softmax, in one kernel each way.
---@param logits moe.Tensor [tokens, experts]
---@param k integer
---@param options? { normalize: boolean? } With `normalize`, each token's weights add up to 1.
---@return moe.Tensor weights float32
---@return moe.Tensor experts
function route.softmax_topk(logits, k, options)
  local normalize, ctx = check.options("softmax_topk", SOFTMAX_TOPK, options).normalize, context.current or {}
  local count = check.value("softmax_topk", "the logits", "tensor", logits):size(-1)
  local experts = recorded_choice(ctx, count, check.value("softmax_topk", "k", "count", k))
  if not experts then return core.softmax_topk(logits, k, normalize, context.take_check(logits)) end
  local weights = logits:float():softmax(-1):gather(-1, experts)
  if not normalize then return weights, experts end
  weights = core.where(ctx._recorded.experts:ge(0), weights, 0)
  return weights / weights:sum(-1, true):maximum(MIN_TOTAL), experts
end

---Keys that spread the tokens evenly over the experts: the log of the Sinkhorn plan of the logits, up to a constant
---for each token. The rounds stop on the device, when the experts' factors move by 1e-4 on average, or after 1000.
---@param logits moe.Tensor [tokens, experts]
---@return moe.Tensor
function route.sinkhorn(logits)
  logits = check.value("sinkhorn", "logits", "tensor", logits):detach():float()
  local shifted, mask = logits - logits:max(-1, true), context.current and context.current.mask
  local tokens = mask and mask:sum():float() or core.full({}, "float32", logits.device, #logits)
  return shifted + core.sinkhorn(context.without_padding(shifted:exp(), 0), tokens, 1e-4, 1000):log()
end

---Divides each token's weights by their sum over the routes that it kept.
---@param plan moe.Plan
---@return moe.Plan
function route.renormalize(plan)
  if not plans.is_plan(plan) then check.fail("renormalize: expected a plan, got %s", check.describe(plan)) end
  local weights, tokens = plan.weights, plan.tokens
  local sums = plans.token_sums(plan, weights):maximum(MIN_TOTAL)
  return plan:with_weights(weights / (tokens and sums:flatten()[tokens] or sums))
end

local NOISE_SOURCES = { rand = { "callable" }, randn = { "callable" }, gumbel = { "callable" } }
schemas.register(NOISE_SOURCES, "moe.route.with_draws")

---Calls `fn` with the draws of `ctx` replaced by functions of a shape: for tests, and recorded noise.
---@param draws moe.NoiseSources
---@param fn function|moe.Module
---@param ... any
---@return any ...
function route.with_draws(draws, fn, ...)
  local nested = forward_context.nested()
  nested.noise = check.options("with_draws", NOISE_SOURCES, draws)
  return forward_context.run(nested, check.value("with_draws", "the second argument", "callable", fn), ...)
end

return route
