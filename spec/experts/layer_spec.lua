-- The options of nn.MoE.
local moe = require "moe"
local support = require "spec.support"

local close, equal, raises = support.close, support.equal, support.raises
local each = support.on_each_device(it)
local nn = moe.nn

local function layer_of(options)
  options.d_model, options.d_ff = 4, 6
  options.num_experts = options.num_experts or (not options.experts and 4 or nil)
  return nn.MoE(options)
end

local function routed(layer, x, plan) return layer.experts(x, plan) end

describe("a layer", function()
  each("adds shared experts, gated or not", function()
    local x = moe.randn { 2, 5, 4 }
    for _, gated in ipairs { false, true } do
      local layer = layer_of { num_shared_experts = 2, shared_expert_gate = gated, gated = true, activation = "silu" }
      local y, plan = layer(x)
      local mlp = layer.shared_experts
      local shared = mlp.fc2(mlp.fc_gate(x):silu() * mlp.fc1(x))
      assert.same({ 12, 4 }, mlp.fc1.weight:shape())
      close(y, routed(layer, x, plan) + (gated and layer.shared_expert_gate(x):sigmoid() * shared or shared))
    end
  end)

  each("mixes in a residual branch", function()
    local layer, x = layer_of { use_residual = true, activation = "swiglu" }, moe.randn { 5, 4 }
    local y, plan = layer(x)
    local share = layer.coefficient(x):softmax(-1):narrow(2, 1, 1)
    close(y, share * routed(layer, x, plan) + (1 - share) * layer.residual(x))
  end)

  for _, name in ipairs { "gshard", "expert_choice" } do
    each("takes modules as experts, which match stacked ones under " .. name, function()
      local stacked, modules = layer_of { bias = true, activation = "gelu", policy = moe.policy[name]() }, {}
      for i = 1, 4 do
        modules[i] = nn.MLP { d_model = 4, d_ff = 6, activation = "gelu" }
        local e = stacked.experts
        modules[i]:load_state_dict {
          ["fc1.weight"] = e.w_up[i],
          ["fc1.bias"] = e.b_up[i],
          ["fc2.weight"] = e.w_down[i],
          ["fc2.bias"] = e.b_down[i],
        }
      end
      local function run(layer, tokens)
        moe.seed(2)
        layer:zero_grad()
        local x = moe.randn({ 1, tokens, 4 }, { requires_grad = true })
        local y = layer(x)
        y:square():sum():backward()
        return { y, x.grad, layer.gate.weight.grad }
      end
      local listed = layer_of { experts = modules, gate = stacked.gate, policy = moe.policy[name]() }
      for _, tokens in ipairs { 0, 1, 9 } do
        local want = run(stacked, tokens)
        for i, got in ipairs(run(listed, tokens)) do
          close(got, want[i])
        end
        for i = 1, 4 do
          close(modules[i].fc1.weight.grad, stacked.experts.w_up.grad[i])
        end
      end
    end)
  end

  each("takes a gate of the user's own", function()
    local layer = layer_of { gate = nn.Sequential { nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 4) } }
    layer(moe.randn { 5, 4 }):square():sum():backward()
    assert.is_true(layer:state_dict()["gate.0.weight"].grad:ne(0):any():item())
  end)

  each("keeps such a gate float32, and NaN in padding away from it", function()
    local layer = layer_of({ gate = nn.Sequential { nn.Linear(4, 4) } }):to("bfloat16")
    local x = moe.randn({ 3, 4 }, { dtype = "bfloat16" })
    x[2] = 0 / 0
    layer(x, { mask = moe.tensor { true, false, true } }):sum():backward()
    assert.equal("float32", layer.gate[1].weight.dtype)
    assert.is_true(layer.gate[1].weight.grad:isfinite():all():item())
    raises("mask must be bool", layer, x, { mask = moe.zeros { 3 } })
  end)

  each("recomputes its experts to the same gradients, keeping less", function()
    local function run(recompute)
      moe.seed(1)
      local layer = nn.MoE { d_model = 4, d_ff = 256, num_experts = 4, dropout = 0.3, recompute = recompute }
      local x = moe.randn({ 32, 4 }, { requires_grad = true })
      local before = support.memory_at_rest()
      local loss = layer(x):square():sum()
      local held = support.memory_at_rest() - before
      loss:backward()
      return held, moe.cat { x.grad:flatten(), layer.gate.weight.grad:flatten(), layer.experts.w_up.grad:flatten() }
    end
    local plain_bytes, plain = run(false)
    local bytes, grads = run(true)
    close(grads, plain)
    assert.is_true(bytes < plain_bytes / 4)
  end)

  each("that shares its gate and experts with another has them summed, clipped, stepped and saved once", function()
    local policy, x = moe.policy.topk { aux_loss_coef = 1 }, moe.randn { 6, 4 }
    local function gradients(model)
      local plans, y = moe.collect(model, x)
      moe.backward(y:square():sum() + plans.loss)
      assert.is_false(plans[1].experts:equal(plans[2].experts))
      return model
    end
    local first = layer_of { policy = policy, bias = true }
    local shared =
      gradients(nn.Sequential { first, layer_of { gate = first.gate, experts = first.experts, policy = policy } })
    local apart = nn.Sequential { layer_of { policy = policy, bias = true }, layer_of { policy = policy, bias = true } }
    apart[1]:load_state_dict(first:state_dict())
    apart[2]:load_state_dict(first:state_dict())
    gradients(apart)
    local sums, before = {}, first.gate.weight:detach():clone()
    for i, parameter in ipairs(shared:parameters()) do
      sums[i] = (apart[1]:parameters()[i].grad + apart[2]:parameters()[i].grad):flatten()
      close(parameter.grad:flatten(), sums[i])
    end
    local norm = moe.cat(sums):norm()
    close(moe.optim.SGD(shared, { lr = 1, max_grad_norm = 0.01 }):step(), norm)
    close((before - first.gate.weight):flatten(), 0.01 * sums[1] / norm, 1e-4, 0.001)
    assert.is_nil(shared:state_dict()["1.gate.weight"])
  end)

  it("refuses parts that do not fit", function()
    raises("num_experts is 3, but there are 1", layer_of, { num_experts = 3, experts = { nn.ReLU() } })
    raises("need num_shared_experts", layer_of, { shared_expert_gate = true })
    raises("expert 1 returned shape [2, 3]", layer_of { experts = { nn.ReLU(), nn.Linear(4, 3) } }, moe.ones { 2, 4 })
    raises("for 3 experts, but there are 4", layer_of { gate = nn.Linear(4, 3) }, moe.ones { 2, 4 })
    raises("so shape [2], not [3]", layer_of {}, moe.ones { 2, 4 }, { mask = moe.full({ 3 }, true) })
  end)
end)

describe("a plan's statistics", function()
  each("give the load, the dropped share, the entropy and the imbalance", function()
    local experts = moe.tensor({ { 0 }, { 0 }, { 1 }, { 2 } }, { dtype = "int64" })
    local plan = moe.route.plan { experts = experts, weights = moe.ones { 4, 1 }, num_experts = 4, capacity = 1 }
    local want =
      { routes = 4, load = { 0.5, 0.25, 0.25, 0 }, dropped = 0.25, entropy = 1.5 * math.log(2), imbalance = 1 }
    assert.same(want, plan:stats())
    assert.equal(8, moe.route.stats({ plan, plan }).routes)
    assert.matches("load █▄▄·,", tostring(plan))
    equal(plan.dispatch_mask:sum { 2, 3 }, { 1, 0, 1, 1 })
  end)
end)
