local c = require "spec.support.cases"
local moe = require "moe"

local N, normal = c.N, c.normal
local EXPERTS = 5

local function choices(k) return c.integers("int64", -1, EXPERTS - 2)(N, k) end -- The last expert stays idle.
local function weights(...) return c.float32(c.positive(...)) end

local function parts(plan) return plan.weights, plan.experts, plan.slots, plan.counts, plan.demand, plan.capacity end

local function plan_case(name, options, sizes)
  local function fn(experts, w, priority)
    local request = { experts = experts, weights = w, num_experts = EXPERTS, order = options.order }
    request.capacity = options.share and math.floor(options.share * #experts)
    request.priority = options.priority and (options.priority == "token" and priority:select(2, 1) or priority)
    return parts(moe.route.plan(request))
  end
  return {
    name,
    { choices(3), weights(N, 3), c.ids(4, N, 3) },
    fn,
    sizes = sizes or { 0, 1, 5, 67, 1500 },
    bfloat16 = false,
  }
end

-- The experts' gradients reach the case's inputs through a Function, since a module owns its weights.
local function run_experts(options, twice, x, plan, ...)
  options.dtype, options.num_experts = x.dtype, EXPERTS
  local experts, scale = moe.Experts(options), options.d_model ^ -0.5
  local own = experts:parameters()
  return moe.autograd.Function {
    forward = function(ctx, input, route_weights, ...)
      for i, parameter in ipairs(own) do
        parameter:copy_(scale * select(i, ...))
      end
      ctx.x, ctx.weights = input:detach():requires_grad_(), route_weights:detach():requires_grad_()
      ctx.y = moe.enable_grad(function()
        local weighted = plan:with_weights(ctx.weights)
        local y = experts(ctx.x, weighted)
        return twice and y + experts(ctx.x, weighted) or y
      end)
      return ctx.y
    end,
    backward = function(ctx, grad)
      ctx.y:backward(grad)
      local grads = { ctx.x.grad, ctx.weights.grad }
      for i, parameter in ipairs(own) do
        grads[i + 2] = scale * parameter.grad
      end
      return unpack(grads)
    end,
  }(x, plan.weights, ...)
end

local function experts_case(name, options, extra)
  extra = extra or {}
  options.d_model, options.d_ff = options.d_model or 12, options.d_ff or 10
  local inputs = { normal(N, options.d_model), choices(2), weights(N, 2) }
  options.num_experts, options.device = EXPERTS, "cpu"
  for _, parameter in ipairs(moe.Experts(options):parameters()) do
    inputs[#inputs + 1] = normal(unpack(parameter:shape()))
  end
  options.device = nil
  local function fn(x, experts, w, ...)
    local request =
      { experts = experts, weights = w, num_experts = EXPERTS, num_tokens = #x, capacity = extra.capacity }
    if extra.flat then
      request.experts, request.weights = experts:flatten(), w:flatten()
      request.tokens = (moe.arange(2 * #x) ^ 2):long() % math.max(1, #x)
    end
    return run_experts(options, extra.twice, x, moe.route.plan(request), ...)
  end
  return { name, inputs, fn, sizes = extra.sizes, smooth = extra.smooth, bfloat16 = extra.bfloat16, tolerance = 2e-5 }
end

-- Dispatch, a grouped linear layer and combine. The rows are compared as far as every device has them.
local function blocks_case(name, inputs, outputs, extra)
  local function fn(x, experts, w, weight, bias)
    local request =
      { experts = experts, weights = w, num_experts = EXPERTS, num_tokens = #x, capacity = extra.capacity }
    if extra.flat then
      request.experts, request.weights = experts:flatten(), w:flatten()
      request.tokens = (moe.arange(2 * #x) ^ 2):long() % math.max(1, #x)
    end
    local plan = moe.route.plan(request)
    local rows = moe.route.dispatch(x, plan)
    local out = moe.grouped_linear(rows, weight, plan, bias)
    if extra.twice then out = out + moe.grouped_linear(rows, weight, plan, bias) end
    return moe.route.combine(out, plan) * inputs ^ -0.5, rows:narrow(1, 1, plan.counts:sum():item())
  end
  local tensors = { normal(N, inputs), choices(2), weights(N, 2), normal(EXPERTS, outputs, inputs) }
  tensors[5] = extra.bias and normal(EXPERTS, outputs) or nil
  return { name, tensors, fn, sizes = extra.sizes, smooth = extra.smooth, tolerance = 2e-5 }
end

local list = {
  blocks_case("routed blocks", 16, 8, {}),
  blocks_case("routed blocks of odd widths", 7, 3, { bias = true, capacity = 2 }),
  blocks_case("routed blocks on a flat list, used twice", 8, 24, { bias = true, flat = true, twice = true }),
  blocks_case("routed blocks over several tiles", 72, 264, { bias = true, sizes = { 3, 900 }, smooth = false }),
  plan_case("a dropless plan", {}),
  plan_case("a plan in token order", { share = 0.4 }),
  plan_case("a plan in choice order", { share = 0.4, order = "choice" }),
  plan_case("a plan with priorities by route", { share = 0.4, priority = "route" }),
  plan_case("a plan with priorities by token", { share = 0.4, priority = "token", order = "choice" }),
  {
    "a plan for many experts",
    { c.ids(700, N, 4), weights(N, 4) },
    function(experts, w)
      return parts(moe.route.plan { experts = experts, weights = w, num_experts = 700, capacity = 3 })
    end,
    sizes = { 600 },
    smooth = false,
    bfloat16 = false,
  },
  {
    "dropping and renormalizing",
    { choices(3), weights(N, 3), c.mask(N, 3) },
    function(experts, w, keep)
      local plan = moe.route.plan { experts = experts, weights = w, num_experts = EXPERTS, capacity = 20 }
      return parts(moe.route.renormalize(plan:drop(keep:logical_not())))
    end,
    bfloat16 = false,
  },
  {
    "softmax with top-k",
    { c.spaced(N, 11) },
    function(logits)
      local probs, experts = moe.route.softmax_topk(logits, 3)
      return probs, experts, moe.route.softmax_topk(logits, 4, { normalize = true })
    end,
    floor = 0.1,
  },
  {
    "softmax with top-k of long rows, with ties and hidden experts",
    { c.ids(5, 3, N), c.mask(3, N) },
    function(levels, shown)
      local logits = moe.where(shown, levels:float(), -math.huge):requires_grad_()
      local probs, experts = moe.route.softmax_topk(logits, math.min(20, logits:size(2)))
      probs:backward(moe.arange(probs:size(2)):float():expand(probs:shape()))
      return probs:detach(), experts, logits.grad
    end,
    sizes = { 9, 130, 600 },
    smooth = false,
    bfloat16 = false,
  },
  {
    "sinkhorn",
    { normal(N, EXPERTS) },
    function(logits) return moe.route.sinkhorn(3 * logits):softmax(-1) end,
    sizes = { 0, 1, 5, 1000 },
    smooth = false,
    tolerance = 5e-4, -- Rounding may tip the test of convergence by a round.
  },
  {
    "routing losses",
    { normal(N, EXPERTS), choices(2) },
    function(logits, experts)
      return moe.route.balance_loss(logits:float():softmax(-1), experts), moe.route.z_loss(logits)
    end,
  },
  experts_case("experts with dropout", { activation = "gelu", bias = true, dropout = 0.2, output_dropout = 0.3 }),
  experts_case(
    "clamped experts",
    { activation = "clamped_swiglu", swiglu_limit = 0.8, bias = true },
    { smooth = false, bfloat16 = false }
  ),
  experts_case("experts with a capacity", { activation = "silu", bias = true }, { capacity = 2 }),
  experts_case("experts on a flat list of routes", { activation = "gelu", bias = true }, { flat = true }),
  experts_case("experts used twice", { activation = "silu", gated = true, bias = true }, { twice = true }),
  experts_case("experts of odd widths", { activation = "gelu", gated = true, d_model = 7, d_ff = 3 }),
  experts_case(
    "experts over several tiles",
    { activation = "silu", gated = true, d_model = 72, d_ff = 136 },
    { sizes = { 3, 190 }, smooth = false }
  ),
}

for _, activation in ipairs { "identity", "relu", "gelu", "silu", "swiglu", "relu2", "gelu_tanh" } do
  local extra = { sizes = { 1, 2, 9 }, smooth = not activation:find("relu") }
  list[#list + 1] =
    experts_case("plain " .. activation .. " experts", { activation = activation, d_model = 16, d_ff = 8 }, extra)
  list[#list + 1] =
    experts_case("gated " .. activation .. " experts", { activation = activation, gated = true, bias = true }, extra)
end

return list
