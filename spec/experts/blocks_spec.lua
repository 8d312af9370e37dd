-- Layers made of dispatch, grouped_linear and combine, and activations in Lua.
local moe = require "moe"
local support = require "spec.support"

local nn, route = moe.nn, moe.route
local close, raises, on_each_device = support.close, support.raises, support.on_each_device(it)
local it_on_cuda = support.on_each_device(it, "^cuda")

local Gated = nn.Module:extend("Gated")

function Gated:init(count, d_model, d_ff, outputs)
  self.gate = nn.GroupedLinear(count, d_model, d_ff)
  self.up = nn.GroupedLinear(count, d_model, d_ff)
  self.down = nn.GroupedLinear(count, d_ff, outputs or d_model, { bias = true })
end

function Gated:forward(x, plan)
  local rows = route.dispatch(x, plan)
  return route.combine(self.down(self.gate(rows, plan):silu() * self.up(rows, plan), plan), plan)
end

local function ids(list) return moe.tensor(list):long() end

local function plan_of(experts, options)
  local request = { experts = ids(experts), num_experts = 3 }
  request.weights = moe.ones(request.experts:shape())
  return route.plan(require("moe.util.check").merge(request, options or {}))
end

local function outputs_and_gradients(layer, x)
  x = x:detach():requires_grad_()
  local y = layer(x)
  y:float():square():sum():backward()
  local results = { y, x.grad }
  for _, parameter in layer:named_parameters() do
    results[#results + 1] = parameter.grad
  end
  return results
end

local function assert_same_layers(a, b, x, tolerance)
  local wanted = outputs_and_gradients(b, x)
  for i, got in ipairs(outputs_and_gradients(a, x)) do
    close(got, wanted[i], tolerance or 1e-4)
  end
end

describe("the routed blocks", function()
  on_each_device("give the rows in expert order, and zeros after them", function()
    local plan = plan_of { { 2, 0 }, { -1, 0 }, { 1, -1 } }
    local rows = route.dispatch(moe.tensor { { 1 }, { 2 }, { 3 } }, plan)
    local out = moe.grouped_linear(rows + 1, moe.tensor({ 10, 20, 30 }):view(3, 1, 1), plan, moe.ones { 3, 1 })
    assert.equal(plan.num_rows, #rows)
    close(rows:flatten(), { unpack({ 1, 2, 3, 1, 0, 0 }, 1, #rows) })
    close(out:flatten(), { unpack({ 21, 31, 81, 61, 0, 0 }, 1, #rows) })
    close(route.combine(out, plan:with_weights(plan.weights * 0.5)), { { 41 }, { 15.5 }, { 40.5 } })
  end)

  on_each_device("name a wrong shape or a foreign plan", function()
    local plan, other = plan_of { { 0 }, { 1 } }, plan_of { { 1 }, { 0 } }
    local rows, weight = route.dispatch(moe.ones { 2, 4 }, plan), moe.ones { 3, 5, 4 }
    raises("the plan is for 2 tokens, but the input has 3", route.dispatch, moe.ones { 3, 4 }, plan)
    raises("expected a plan", route.dispatch, moe.ones { 2, 4 }, {})
    raises("dispatched by another plan", moe.grouped_linear, rows, weight, other)
    raises("dispatched by another plan", route.combine, rows, plan:drop(moe.tensor { false, false }))
    raises("there are 3 rows, but the plan has 2", route.combine, moe.ones { 3, 4 }, plan)
    raises("needs a width of 7", moe.grouped_linear, rows, moe.ones { 3, 5, 7 }, plan)
    raises("the plan is for 3 experts, but the weight has 4", moe.grouped_linear, rows, moe.ones { 4, 5, 4 }, plan)
    raises("must be [experts, outputs, inputs]", moe.grouped_linear, rows, moe.ones { 5, 4 }, plan)
    raises("the bias must have shape [3, 5]", moe.grouped_linear, rows, weight, plan, moe.ones { 5 })
  end)

  for _, recompute in ipairs { false, true } do
    on_each_device("make a layer that equals the fused one" .. (recompute and ", under recompute" or ""), function()
      local policy = moe.policy.topk { drop_tokens = true }
      local own = nn.MoE { d_model = 8, experts = Gated(4, 8, 6), policy = policy, recompute = recompute }
      local fused =
        nn.MoE { d_model = 8, d_ff = 6, num_experts = 4, gated = true, activation = "silu", policy = policy }
      own.experts.down.bias = nil
      for i, parameter in ipairs(own:parameters()) do
        fused:parameters()[i]:detach():copy_(parameter:detach())
      end
      assert_same_layers(own, fused, moe.randn { 3, 7, 8 })
    end)
  end

  on_each_device("may change the width, and take no tokens", function()
    local layer = nn.MoE { d_model = 8, experts = Gated(4, 8, 6, 3) }
    assert.same({ 2, 5, 3 }, layer(moe.randn { 2, 5, 8 }):shape())
    layer(moe.randn { 0, 8 }):sum():backward()
    close(layer.experts.down.bias.grad, moe.zeros { 4, 3 })
    close(layer.experts.up.weight.grad, moe.zeros { 4, 6, 8 })
  end)

  it("must end in combine", function()
    local experts = Gated(4, 8, 6)
    function experts.forward(_, x, plan) return route.dispatch(x, plan) end
    raises("must return [3 tokens, width]", nn.MoE { d_model = 8, experts = experts }, moe.ones { 3, 8 })
  end)

  it_on_cuda("can be captured", function()
    local function losses(wrap)
      moe.seed(2)
      local layer, list = nn.MoE { d_model = 8, experts = Gated(4, 8, 8) }, {}
      local optimizer, calls = moe.optim.AdamW(layer, { lr = 0.01 }), 0
      local step = wrap(function(x)
        calls = calls + 1
        local loss = moe.mse_loss(layer(x), x)
        optimizer:zero_grad()
        loss:backward()
        optimizer:step()
        return loss
      end)
      for i = 1, 5 do
        list[i] = step(moe.randn { 9, 8 }):item()
      end
      return list, calls
    end
    assert.same({ losses(function(step) return step end), 2 }, { losses(moe.graph) })
  end)
end)

describe("an activation", function()
  local function layer_with(options)
    moe.seed(5)
    options.d_model, options.d_ff, options.num_experts, options.bias, options.num_shared_experts = 8, 16, 4, true, 1
    return nn.MoE(options)
  end

  local function clamped(gate, up)
    gate = gate:clamp(nil, 0.4)
    return (up:clamp(-0.4, 0.4) + 1) * gate * (1.702 * gate):sigmoid()
  end

  local function gelu_tanh(h) return 0.5 * h * (1 + (math.sqrt(2 / math.pi) * (h + 0.044715 * h ^ 3)):tanh()) end

  for _, case in ipairs {
    { { activation = "relu2" }, function(h) return h:relu():square() end },
    { { activation = "gelu_tanh" }, gelu_tanh },
    { { activation = "silu", gated = true }, function(gate, up) return gate:silu() * up end, true },
    { { activation = "clamped_swiglu", swiglu_limit = 0.4 }, clamped, true },
  } do
    on_each_device("in Lua equals the fused " .. case[1].activation, function()
      local own = layer_with { activation = case[2], gated = case[3] }
      assert_same_layers(own, layer_with(case[1]), 3 * moe.randn { 20, 8 })
    end)
  end

  on_each_device("that is clamped works in bfloat16", function()
    local x = moe.randn({ 20, 8 }):to("bfloat16")
    local function output(dtype)
      return layer_with { activation = "clamped_swiglu", swiglu_limit = 0.4, dtype = "bfloat16" }:to(dtype)(x:to(dtype))
    end
    close(output("bfloat16"), output("float32"), 0.02)
  end)

  it("may be a module, whose parameters train", function()
    local Scaled = nn.Module:extend("Scaled")
    function Scaled:init() self.scale = nn.Parameter({ 1 }, { constant = 2 }) end
    function Scaled:forward(h) return self.scale * h:relu() end
    local layer = nn.MoE { d_model = 4, d_ff = 4, num_experts = 2, activation = Scaled() }
    moe.testing.gradcheck(layer, moe.randn { 5, 4 })
    assert.is_not_nil(layer:state_dict()["experts.activation.scale"])
    layer.experts:reset(0)
    assert.equal(2, layer.experts.activation.scale:item())
  end)

  it("is refused by its cause", function()
    local function first_column(h) return h:narrow(2, 1, 1) end
    raises("the activation returned shape [6, 1]", layer_with { activation = first_column }, moe.ones { 3, 8 })
    raises("always gated", layer_with, { activation = "clamped_swiglu", gated = false })
    raises("need activation = 'clamped_swiglu'", layer_with, { activation = "silu", swiglu_limit = 7 })
  end)
end)

describe("a plan's rows", function()
  local SPARSE = { { 0, -1, -1 }, { -1, 2, -1 }, { 1, -1, 2 } }

  it("are its kept routes on a CPU", function() assert.equal(4, plan_of(SPARSE).num_rows) end)

  on_each_device("stay within max_routes, and passing that is an error", function(device)
    local experts, x = moe.Experts { d_model = 8, d_ff = 8, num_experts = 3 }, moe.randn { 3, 8 }
    local bounded = plan_of(SPARSE, { max_routes = 5 })
    assert.equal(device == "cpu" and 4 or 5, bounded.num_rows)
    close(experts(x, bounded), experts(x, plan_of(SPARSE)))
    raises("the plan keeps 4 routes, but its max_routes is 3", function()
      local plan = plan_of(SPARSE, { max_routes = 3 }):drop(moe.tensor { false, false, false })
      local y = experts(x, plan) + route.combine(route.dispatch(x, plan), plan)
      y:sum():backward()
    end)
  end)
end)
