local moe = require "moe"
local support = require "spec.support"

local each, raises, testing = support.on_each_device(it), support.raises, moe.testing

describe("assert.close", function()
  local function failure(...)
    local ok, problem = pcall(assert.close, ...)
    assert.is_false(ok)
    return type(problem) == "table" and problem.message or problem
  end

  each("takes tensors, lists and numbers, with tolerances to suit the type", function()
    local x = moe.tensor { { 1, 2.5 }, { -3, math.huge } }
    assert.close({ { 1, 2.500001 }, { -3, math.huge } }, x)
    assert.close(x * 1.003, x:to("bfloat16"))
    assert.close(3, moe.ones({ 3 }):sum())
    assert.close({ true, false }, moe.tensor { true, false })
    assert.close(x, x + 0.01, { atol = 0.02 })
    assert.close(x, x + 0.01, 0.02)
    assert.is_not.close(x * 1.003, x)
    assert.is_not.close(2 ^ 40 + 1, moe.tensor(2 ^ 40, { dtype = "int64" }))
    assert.is_not.close(0.5, moe.tensor(0, { dtype = "int64" }))
    assert.is_not.close(math.huge, moe.tensor(1), 0.1)
    assert.is_not.close(0 / 0, moe.tensor(0 / 0))
    assert.close(0 / 0, moe.tensor(0 / 0), { equal_nan = true })
  end)

  it("names the worst elements, by subscripts that can be typed", function()
    local want = "2 of 4 elements differ by more than 1e-05 + 1.3e-06 * |expected|; the worst:\n"
      .. "  [{ 2, 1 }] is 7, expected 3 (off by 4)\n  [{ 1, 2 }] is 2.5, expected 2 (off by 0.5)"
    assert.matches(want, failure({ { 1, 2 }, { 3, 4 } }, moe.tensor { { 1, 2.5 }, { 7, 4 } }), 1, true)
    assert.matches(
      "logits: the shape is [3], expected [1, 3]",
      failure(moe.ones { 1, 3 }, moe.ones { 3 }, "logits"),
      1,
      true
    )
    raises("[2] is 1, expected 0", testing.assert_close, moe.arange(2), { 0, 0 })
    raises("got nil", testing.assert_close, nil, 1)
  end)
end)

describe("a user's own specs", function()
  it("have assert.close in each file, though busted loads luamoe afresh for each", function()
    local folder = support.scratch_folder(finally)
    for _, name in ipairs { "a", "b" } do
      local spec = 'local moe = require "moe" it("%s", function() assert.close({ 1 }, moe.ones { %d }) end)'
      support.write_file(("%s/%s_spec.lua"):format(folder, name), spec:format(name, name == "a" and 2 or 1))
    end
    support.write_file(folder .. "/main.lua", 'require "busted.runner" { standalone = false }')
    local output = support.shell(("cd %s && luajit main.lua --ignore-lua ."):format(support.quote(folder)))
    assert.matches("1 success / 1 failure / 0 errors.*a_spec.lua:1: the shape is %[2%], expected %[1%]", output)
  end)
end)

describe("gradcheck", function()
  local function cube_with(factor)
    return moe.autograd.Function {
      forward = function(ctx, x)
        ctx:save_for_backward(x)
        return x ^ 3
      end,
      backward = function(ctx, grad) return factor * 3 * ctx:saved_tensors() ^ 2 * grad end,
    }
  end

  each("finds a gradient that is 3% off, in one element or in all, or missing", function()
    local x = (1 + moe.rand { 2, 3 }):requires_grad_()
    assert.is_true(testing.gradcheck(cube_with(1), x))
    raises("for input 1[{ 1, 1 }]", testing.gradcheck, cube_with(1.03), x)
    raises("for input 1[{ 2, 3 }]", testing.gradcheck, cube_with(moe.tensor { { 1, 1, 1 }, { 1, 1, 0.97 } }), { x })
    raises("for input 1", testing.gradcheck, function(v) return cube_with(1.03)(v):sum() + 100 end, x)
    raises("backward gives 0 for input 2", testing.gradcheck, function(a, b) return a * b:detach() end, { 2, x })
    raises("no input or parameter requires a gradient", testing.gradcheck, moe.exp, x:detach())
  end)

  it("passes layers with kinks, noise and routes, and leaves them as they were", function()
    for seed = 1, 5 do
      moe.seed(seed)
      local layer = moe.nn.MoE {
        d_model = 4,
        d_ff = 3,
        num_experts = 4,
        dropout = 0.2,
        policy = moe.policy.colossal_top2 { noisy_gate_policy = "Jitter" },
      }
      local x = moe.randn({ 16, 4 }, { requires_grad = true })
      local before = layer.experts.w_up:detach():clone()
      assert.is_true(testing.gradcheck(layer, { x }, { samples = 16 }))
      support.equal(layer.experts.w_up, before)
      assert.is_nil(x.grad or layer.gate.weight.grad)
    end
  end)

  it("checks parameters that the function only closes over", function()
    local linear = moe.nn.Linear(2, 2)
    local function detached(x) return moe.linear(x, linear.weight, linear.bias:detach()) end
    raises("for bias[1]", testing.gradcheck, detached, moe.ones { 1, 2 }, { parameters = linear })
  end)
end)

describe("check_policy", function()
  for name, options in pairs(dofile("examples/policies.lua")) do
    it(
      "passes " .. name,
      function() assert.is_true(testing.check_policy(moe.policy[name](options), { tokens = { 0, 9 } })) end
    )
  end

  -- Top-2 routing, with one fault put in.
  local function faulty(fault)
    return function(logits, ctx)
      local weights, experts = logits:softmax(-1):topk(2, -1)
      local request = { experts = experts, weights = weights }
      fault(request, logits, ctx)
      return moe.route.plan(request)
    end
  end

  local function scaled(factor)
    return faulty(function(request, ...) request.weights = request.weights * factor(...) end)
  end

  local calls = 0
  for cause, policy in pairs {
    ["goes to expert 0 twice"] = faulty(function(request) request.experts = 0 * request.experts end),
    ["in training with 0 tokens, the loss is nan"] = faulty(
      function(request, logits) request.aux_loss = logits:mean() end
    ),
    ["has the weight inf"] = scaled(function() return math.huge end),
    ["gradient is not finite"] = scaled(function(logits) return 1 + (logits - logits):sum():sqrt() end),
    ["in evaluation with 0 tokens, it draws random numbers"] = scaled(function(_, ctx) return ctx:rand {} end),
    ["outside its context"] = scaled(function()
      calls = calls + 1
      return calls
    end),
    ["what the padding holds"] = scaled(function(_, ctx) return 1 + ctx.input:abs():sum() end),
    ["under moe.recompute"] = scaled(function(_, ctx) return ctx.recomputing and 2 or 1 end),
    ["expected moe.route.plan"] = function(logits) return logits end,
  } do
    it("reports " .. cause, function() raises(cause, testing.check_policy, policy) end)
  end

  each("leaves the random streams as they were", function()
    local want = moe.rand { 3 }
    moe.seed(1)
    testing.check_policy(faulty(function() end), { tokens = { 3 } })
    support.equal(moe.rand { 3 }, want)
  end)
end)
