local moe = require "moe"
local support = require "spec.support"

local close, equal, raises = support.close, support.equal, support.raises
local each = support.on_each_device(it)
local route = moe.route

local function ids(values) return moe.tensor(values, { dtype = "int64" }) end

local function plan_of(experts, options)
  options = options or {}
  options.experts, options.num_experts = ids(experts), options.num_experts or 3
  options.weights = options.weights or moe.ones(options.experts:shape())
  return route.plan(options)
end

local function small_layer(options)
  options.d_model, options.d_ff, options.num_experts = options.d_model or 4, options.d_ff or 6, options.num_experts or 4
  return moe.nn.MoE(options)
end

describe("a plan", function()
  local CHOICES = { { 0, 1 }, { 1, 0 }, { 0, 1 }, { 1, -1 } }

  each("queues in token order or in choice order", function()
    local plan = plan_of(CHOICES, { capacity = 2 })
    equal(plan.slots, { { 0, 0 }, { 1, 1 }, { -1, -1 }, { -1, -1 } })
    equal(plan.weights, plan.kept)
    plan = plan_of(CHOICES, { capacity = 2, order = "choice" })
    equal(plan.experts, { { 0, -1 }, { 1, -1 }, { 0, -1 }, { 1, -1 } })
    equal(plan.counts, { 2, 2, 0 })
    equal(plan.demand, { 3, 4, 0 })
    equal(plan_of(CHOICES).capacity, 4)
  end)

  each("keeps the highest priorities, and gives their slots in queue order", function()
    local plan = plan_of({ { 0 }, { 0 }, { 0 }, { 0 } }, { capacity = 2, priority = moe.tensor { 1, 5, 5, 9 } })
    equal(plan.slots, { { -1 }, { 0 }, { -1 }, { 1 } })
  end)

  each("drops routes after capacity without refilling their room", function()
    local plan = plan_of({ { 0 }, { 0 }, { 0 } }, { capacity = 2, aux_loss = 0.5, z_loss = moe.tensor(2) })
    plan = plan:drop(moe.tensor { true, false, false }):with_weights(moe.full({ 3, 1 }, 7))
    equal(plan.slots, { { -1 }, { 0 }, { -1 } })
    equal(plan.weights, { { 0 }, { 7 }, { 0 } })
    equal(plan.loss, 2.5)
    assert.equal("Plan(3 tokens, load █··, dropped 66.7%, entropy 0.00, imbalance 2.00, loss 2.5)", tostring(plan))
  end)

  each("may be a flat list, and may leave its sizes to be inferred", function()
    local experts, x = moe.Experts { d_model = 4, d_ff = 6, num_experts = 5 }, moe.randn { 3, 4 }
    local listed = route.plan { tokens = ids { 2, 0, 2 }, experts = ids { 0, 1, 2 }, weights = moe.tensor { 1, 2, 3 } }
    local weights = moe.tensor { { 2, 0 }, { 0, 0 }, { 1, 3 } }
    close(
      experts(x, listed),
      experts(x, plan_of({ { 1, -1 }, { -1, -1 }, { 0, 2 } }, { weights = weights, num_experts = 5 }))
    )
    close(route.renormalize(listed).weights, { 0.25, 1, 0.75 })
  end)

  each("refuses what is wrong with it by name", function()
    raises({ "expert id 3", "0 to 2" }, plan_of, { { 3 } })
    raises({ "token id 4", "0 to 1" }, plan_of, { 0 }, { tokens = ids { 4 }, num_tokens = 2 })
    raises("weights must have shape [1, 1], not [2]", plan_of, { { 0 } }, { weights = moe.ones { 2 } })
    raises("capacity must be an integer of at least 0, not 2.5", plan_of, { { 0 } }, { capacity = 2.5 })
    raises("priority must have shape", plan_of, { { 0 } }, { priority = moe.ones { 3 } })
    raises({ "routing_spec.lua", "but got nil" }, small_layer { policy = function() end }, moe.ones { 1, 4 })
    raises(
      { "cannot choose 5 of only 4", "topk" },
      small_layer { policy = moe.policy.topk { top_k = 5 } },
      moe.ones { 1, 4 }
    )
  end)
end)

describe("experts", function()
  local function swiglu(v) return v:chunk(2, -1)[1] * v:chunk(2, -1)[2]:silu() end

  each("compute each kind's formula", function()
    for _, gated in ipairs { false, true } do
      for name, activation in pairs { relu = moe.relu, gelu = moe.gelu, silu = moe.silu, swiglu = swiglu } do
        local e = moe.Experts { d_model = 4, d_ff = 6, num_experts = 3, gated = gated, activation = name, bias = true }
        local x = 5 * moe.randn { 2, 4 }
        local function expert(id)
          local up = moe.linear(x, e.w_up:at(id), e.b_up:at(id))
          local hidden = gated and activation(moe.linear(x, e.w_gate:at(id), e.b_gate:at(id))) * up or activation(up)
          return moe.linear(hidden, e.w_down:at(id), e.b_down:at(id))
        end
        local plan = plan_of({ { 2, 0 }, { -1, -1 } }, { weights = moe.tensor { { 0.5, 2 }, { 1, 1 } } })
        close(e(x, plan), moe.stack { 0.5 * expert(2)[1] + 2 * expert(0)[1], moe.zeros { 4 } })
      end
    end
  end)

  each("have the gradients of the mean loss", function()
    local experts = moe.Experts { d_model = 1, d_ff = 1, num_experts = 2, activation = "identity" }
    moe.no_grad(function() return experts.w_up:fill_(1), experts.w_down:fill_(1) end)
    local plan = plan_of({ { 0 }, { 1 }, { 0 }, { 1 } }, { num_experts = 2 })
    experts(moe.tensor { { 1 }, { 2 }, { 3 }, { 4 } }, plan):mean():backward()
    equal(experts.w_up.grad:flatten(), { 1, 1.5 })
  end)

  each("that are idle get exact zeros from dirty memory, or keep what they have accumulated", function()
    local experts = moe.Experts { d_model = 4, d_ff = 6, num_experts = 4, bias = true, activation = "gelu" }
    local function run(choices) experts(moe.randn { 8, 4 }, plan_of(choices, { num_experts = 4 })):sum():backward() end
    local all, some =
      { { 0 }, { 1 }, { 2 }, { 3 }, { 0 }, { 1 }, { 2 }, { 3 } },
      { { 0 }, { 0 }, { 2 }, { 0 }, { 2 }, { 0 }, { 2 }, { 0 } }
    run(all)
    local earlier = experts.w_up.grad:clone()
    run(some)
    equal(experts.w_up.grad:at(1), earlier:at(1))
    assert.is_false(experts.w_up.grad:at(0):equal(earlier:at(0)))

    experts:zero_grad()
    local dirt = {}
    for i = 1, 200 do
      dirt[i] = moe.full({ 2 ^ (5 + i % 12) * (1 + i % 5 / 8) }, 0 / 0)
    end
    for _, tensor in ipairs(dirt) do
      tensor:free()
    end
    run(some)
    for _, parameter in ipairs(experts:parameters()) do
      assert.is_true(parameter.grad:isfinite():all():item())
      equal(parameter.grad:flatten(2):ne(0):any(2), { true, false, true, false })
    end
  end)

  each("keep one token's infinity from the others", function()
    local x = moe.randn { 6, 4 }
    x[3] = math.huge
    local experts = moe.Experts { d_model = 4, d_ff = 6, num_experts = 3 }
    equal(
      experts(x, plan_of { { 0 }, { 0 }, { 0 }, { 0 }, { 1 }, { 1 } }):isfinite():all(2),
      { true, true, false, true, true, true }
    )
  end)
end)

describe("a bfloat16 layer", function()
  local function route_with(rows, top_k)
    local layer = small_layer { d_model = 2, policy = moe.policy.topk { top_k = top_k } }:to("bfloat16")
    moe.no_grad(moe.copy_, layer.gate.weight, moe.tensor(rows))
    local y, plan = layer(moe.ones({ 1, 2 }, { dtype = "bfloat16" }))
    assert.same({ "bfloat16", "float32" }, { y.dtype, plan.weights.dtype })
    return plan.experts
  end

  each(
    "breaks ties towards the lower ids",
    function() equal(route_with({ { 1, 1 }, { 1, 1 }, { 1, 1 }, { 1, 1 } }, 2), { { 0, 1 } }) end
  )

  each(
    "tells logits apart that bfloat16 could not",
    function() equal(route_with({ { 1, 0 }, { 1, 2 ^ -10 }, { 1, 2 ^ -9 }, { 0, 0 } }, 1), { { 2 } }) end
  )
end)

describe("topk", function()
  each("leaves a lone weight its gradient by default", function()
    local logits = moe.tensor({ { math.log(3), 0 } }, { requires_grad = true })
    local plan = route.apply(moe.policy.topk { top_k = 1 }, logits)
    close(plan.weights, { { 0.75 } })
    plan.weights:sum():backward()
    close(logits.grad, { { 0.1875, -0.1875 } })
  end)

  it("warns of a setting that makes every weight 1", function()
    local output = support.shell [[luajit -e 'require("moe").policy.topk { top_k = 1, norm_topk_prob = true }']]
    assert.matches("warning: topk: .* every weight 1", output)
  end)

  each("drops the least likely routes, or the last", function()
    local logits = moe.tensor { { 1, 0 }, { 3, 0 }, { 2, 0 }, { 4, 0 } }
    local function kept(drop_policy)
      local policy = moe.policy.topk { top_k = 1, drop_tokens = true, min_capacity = 0, drop_policy = drop_policy }
      return route.apply(policy, logits).kept:flatten()
    end
    equal(kept("probs"), { false, true, false, true })
    equal(kept("position"), { true, true, false, false })
    assert.equal(30, route.share({ tokens = 100, num_experts = 4 }, 1, 1.2000000476837158))
  end)

  each("keeps padding out of capacity, counts and losses", function()
    local logits = moe.tensor({ { 0.9, 0.1 }, { 0.9, 0.1 }, { 0.75, 0.25 }, { 0.25, 0.75 } }):log()
    local policy =
      moe.policy.topk { top_k = 1, aux_loss_coef = 1, z_loss_coef = 1, drop_tokens = true, min_capacity = 0 }
    local plan = route.apply(policy, logits + 2, { mask = moe.tensor { false, false, true, true } })
    equal(plan.experts:flatten(), { -1, -1, 0, 1 })
    close(moe.stack { plan.aux_loss, plan.z_loss }, { 1, 4 })
    equal(plan.demand, { 1, 1 })
    equal(route.apply(policy, logits, { mask = moe.full({ 4 }, false) }).loss, 0)

    local function gradient(rows, mask)
      rows = (rows + 2):requires_grad_()
      local routed = route.apply(policy, rows, { mask = mask and moe.tensor(mask) })
      moe.backward(routed.loss + routed.weights:sum())
      return rows.grad
    end
    local real = gradient(logits:narrow(1, 3, 2))
    close(gradient(logits, { false, false, true, true }), moe.cat { moe.zeros { 2, 2 }, real })
    equal(gradient(logits, { false, false, false, false }), moe.zeros { 4, 2 })
  end)
end)

describe("a layer", function()
  each("takes any leading shape, and no tokens at all", function()
    local layer, x = small_layer { policy = moe.policy.topk { aux_loss_coef = 1 } }, moe.randn { 2, 3, 4 }
    close(layer(x):flatten(1, 2), (layer(x:flatten(1, 2))))
    close(layer(x[1][1]), layer(x)[1][1])
    local y, plan = layer(moe.ones { 0, 4 })
    moe.backward(y:sum() + plan.loss)
    equal(layer.experts.w_up.grad, moe.zeros_like(layer.experts.w_up))
  end)

  each("is found by collect, in order and by name", function()
    local policy = moe.policy.topk { aux_loss_coef = 1 }
    local shared = small_layer { policy = policy }
    local model = moe.nn.Sequential { shared, moe.nn.ReLU(), small_layer { policy = policy, name = "own" }, shared }
    local plans, y = moe.collect(function(x) return model(x) end, moe.randn { 5, 4 })
    assert.same({ "0", "own", "0" }, { plans[1].name, plans[2].name, plans[3].name })
    close(plans.loss, plans[1].loss + plans[2].loss + plans[3].loss)
    assert.same({ 5, 4 }, y:shape())
    equal(shared.gate.load, plans[1].demand + plans[3].demand)
    assert.equal(6, #model:parameters())
  end)
end)

describe("a policy with state", function()
  local balancing = {
    init = function(self, layer) self:register_buffer("bias", moe.full({ layer.num_experts }, 0.5)) end,
    forward = function(self, logits, ctx)
      local experts = route.choose(logits + self.bias, 1)
      ctx:accumulate("tokens", moe.tensor(ctx.tokens))
      return route.plan { experts = experts, weights = logits:sigmoid():gather(2, experts) }
    end,
    update = function(self, totals) self.bias:add_(0.001 * totals.tokens) end,
  }

  each("is updated once a step from the training totals, in float32, by its own layer's optimizer", function()
    local layer, other = small_layer { policy = balancing }:to("bfloat16"), small_layer { policy = balancing }
    local optimizer, x = moe.optim.SGD(layer:parameters()), moe.ones({ 1, 4 }, { dtype = "bfloat16" })
    other(x:float())
    for _ = 1, 5 do
      layer:eval()(x)
      layer:train()(x)
      moe.recompute(layer, x):sum():backward()
      optimizer:step()
    end
    close(layer:state_dict()["policy.bias"], { 0.51, 0.51, 0.51, 0.51 })
    equal(other.policy.bias, { 0.5, 0.5, 0.5, 0.5 })
  end)

  it("is forgotten with its layer, even while that waits to be freed", function()
    local gate = moe.Gate { d_model = 4, num_experts = 4 }
    small_layer { gate = gate, policy = balancing }(moe.ones { 1, 4 })
    collectgarbage()
    assert.equal(0, moe.optim.SGD(gate):step():item())
  end)

  each("is left alone by a skipped step", function()
    local layer = small_layer { policy = balancing }
    moe.backward(layer(moe.ones { 1, 4 }):sum() * math.huge)
    moe.optim.SGD(layer, { on_nonfinite = "skip" }):step()
    equal(layer.policy.bias, { 0.5, 0.5, 0.5, 0.5 })
  end)
end)
