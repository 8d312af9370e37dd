local moe = require "moe"
local support = require "spec.support"

local close, equal, raises = support.close, support.equal, support.raises
local each = support.on_each_device(it)

local function leaf(values, dtype) return moe.tensor(values, { requires_grad = true, dtype = dtype }) end

describe("backward", function()
  each("adds to a gradient until it is cleared", function()
    local x = leaf { 1, 2 }
    assert.is_nil(x.grad)
    moe.sum(x * x):backward()
    moe.backward(3 * x, moe.tensor { 1, 10 })
    equal(x.grad, { 5, 34 })
    x.grad = nil
    x:sum():backward()
    equal(x.grad, { 1, 1 })
  end)

  each("gives each leaf a gradient of its own", function()
    local a, b, seed = leaf { 1, 2 }, leaf { 3, 4 }, moe.ones { 2 }
    moe.backward(a + b, seed)
    moe.backward(a * 2, seed)
    equal(a.grad, { 3, 3 })
    equal(b.grad, { 1, 1 })
    equal(seed, { 1, 1 })
  end)

  each("sums a bfloat16 leaf's gradients in float32", function()
    local x = leaf({ 1 }, "bfloat16")
    for _ = 1, 300 do
      x:sum():backward()
    end
    equal(x.grad, { 300 })
  end)

  each("refuses a second pass unless the graph was retained, and then changes nothing", function()
    local x = leaf { 2 }
    local y = (x * x + x):sum()
    y:backward(nil, { retain_graph = true })
    y:backward()
    raises("retain_graph", y.backward, y)
    equal(x.grad, { 10 })
  end)

  each("catches a change to a saved tensor", function()
    local x, scale = leaf { 2 }, moe.tensor { 3 }
    local y = x * scale
    scale:view(1, 1):add_(1)
    raises({ "mul", "changed in place" }, y.backward, y)
    raises("no_grad", x.add_, x, 1)
    raises("no_grad", scale.copy_, scale, x)
  end)

  it("names what is wrong with its root", function()
    raises("does not require a gradient", moe.backward, moe.ones { 1 })
    raises("explicit gradient", moe.backward, leaf { 1, 2 })
    raises("shape [2], not [3]", moe.backward, leaf { 1, 2 }, moe.ones { 3 })
  end)

  it("runs and frees a graph 100,000 operations deep", function()
    local x = moe.ones({}, { requires_grad = true, device = "cpu" })
    local y = x
    for _ = 1, 100000 do
      y = y + x
    end
    y:backward()
    y:free()
    equal(x.grad, 100001)
  end)

  each("keeps a table's gradient as a list of rows until it is read", function()
    local weight, ids = moe.nn.Parameter { 100, 2 }, moe.tensor({ 7, 7, 3 }, { dtype = "int64" })
    for _ = 1, 2 do
      moe.embedding(ids, weight, { sparse = true }):sum():backward()
    end
    local listed, rows = weight:grad_rows()
    equal(listed, { 7, 7, 3, 7, 7, 3 })
    assert.same({ 6, 2 }, rows:shape())
    equal(weight.grad:at(7), { 4, 4 })
    equal(weight.grad:sum(), 12)
  end)
end)

describe("no_grad", function()
  it("passes values through, and ends even on an error", function()
    local x = leaf { 1 }
    local y, nothing, text = moe.no_grad(function(a, b) return a * 2, nil, b end, x, "text")
    assert.same({ false, "text" }, { y.requires_grad, text })
    assert.is_nil(nothing)
    raises("stop", moe.no_grad, error, "stop")
    assert.is_true((x * 2).requires_grad)
  end)
end)

describe("a Function", function()
  local powers = moe.autograd.Function {
    name = "powers",
    forward = function(ctx, factor, x)
      ctx:save_for_backward(x)
      ctx.factor = factor
      return factor * x ^ 2, "between", x ^ 3
    end,
    backward = function(ctx, grad_square, grad_cube)
      local x = ctx:saved_tensors()
      return nil, grad_square * 2 * ctx.factor * x + grad_cube * 3 * x ^ 2
    end,
  }

  each("takes any arguments and results, and gets zeros for a result that is unused", function()
    local x = leaf { 1, 2 }
    local square, text, cube = powers(5, x)
    assert.equal("between", text)
    moe.sum(square + cube):backward()
    close(x.grad, { 13, 32 })
    x.grad = nil
    select(3, powers(5, x)):sum():backward()
    close(x.grad, { 3, 12 })
  end)

  it("reports faults in its backward by name", function()
    local function broken(backward)
      return moe.autograd.Function { name = "broken", forward = function(_, x) return x end, backward = backward }(
        leaf { 1 }
      )
    end
    raises({ "broken", "no luck" }, moe.backward, broken(function() error("no luck") end))
    raises("shape [2] for an input of shape [1]", moe.backward, broken(function() return moe.ones { 2 } end))
    local x = leaf { 1 }
    local square = powers(1, x)
    moe.no_grad(x.add_, x, 1)
    raises("changed in place", square.backward, square)
    assert.is_true(moe.is_grad_enabled())
  end)

  it("runs in reverse order of creation, and with `always` even when no gradient reaches it", function()
    local order = {}
    local note = moe.autograd.Function {
      always = true,
      forward = function(ctx, name, x)
        ctx.name = name
        return x
      end,
      backward = function(ctx, grad) order[#order + 1] = ctx.name .. grad:item() end,
    }
    local first = note("a", moe.ones {})
    local second, third = note("b", moe.ones {}), note("c", first)
    moe.backward(third + second)
    assert.same({ "c1", "b1", "a0" }, order)
  end)

  it("is collected although its context holds its result", function()
    local hoard = moe.autograd.Function {
      forward = function(ctx, x)
        ctx.result = x * moe.ones { 2 ^ 18 }
        return ctx.result
      end,
      backward = function() end,
    }
    local before = support.memory_at_rest()
    for _ = 1, 8 do
      hoard(leaf { 1 })
    end
    assert.equal(before, support.memory_at_rest())
  end)
end)

describe("recompute", function()
  local function layer_with(options)
    moe.seed(1)
    options.d_model, options.d_ff, options.num_experts = 4, 8, 4
    return moe.nn.MoE(options), moe.randn({ 16, 4 }, { requires_grad = true })
  end

  each("follows tensors into tables and plans", function()
    local function gradients(call)
      local layer, x = layer_with { policy = moe.policy.topk { aux_loss_coef = 1, norm_topk_prob = false } }
      local shared = { x = x:tanh() }
      local function block(arguments) return moe.collect(layer, arguments.x) end
      local plans, _, plan = call(block, shared)
      local routed = call(moe.route.apply, layer.policy, layer.gate(shared.x))
      moe.backward(
        plans.loss + plan.weights:sum() + select(2, call(block, shared)):sum() + layer.experts(x, routed):sum()
      )
      return moe.cat { x.grad, layer.gate.weight.grad }
    end
    close(gradients(moe.recompute), gradients(function(fn, ...) return fn(...) end))
  end)

  each("repeats the modes of the first call, and notices a changed parameter", function()
    local function gradient(recompute)
      local layer, x = layer_with { dropout = 0.5, recompute = recompute }
      local y = layer(x)
      layer:eval()
      y:sum():backward()
      assert.is_false(layer.experts.training)
      y = layer(x)
      layer.experts.w_up:detach():mul_(2)
      raises("changed in place", moe.backward, y:sum())
      return x.grad
    end
    close(gradient(true), gradient(false))
  end)

  it("leaves memory bounded when backward never comes, even through upvalues", function()
    local before = support.memory_at_rest()
    local heap_bytes = 1024 * collectgarbage("count")
    moe.reset_peak_memory()
    for _ = 1, 60 do
      local h = moe.ones({ 2 ^ 14 }, { requires_grad = true })
      for _ = 1, 32 do
        local input = h
        h = moe.recompute(function() return input * 2 end)
      end
    end
    -- A collection is due after 16 MiB and four times Lua's heap. Without any, the peak would be 120 MiB.
    assert.is_true(moe.memory().peak - before < 2 ^ 25 + before + 4 * heap_bytes)
  end)

  each("gives the same gradients, losses and counts with less memory", function()
    local function run(call)
      moe.seed(2)
      local policy = moe.policy.colossal_vit_top2 { capacity_factor = 1, aux_loss_coef = 1, noise_std = 1 }
      local layer = moe.nn.MoE { d_model = 8, d_ff = 256, num_experts = 4, dropout = 0.2, policy = policy }
      local x = moe.randn({ 32, 8 }, { requires_grad = true })
      local before = support.memory_at_rest()
      local plans, y = moe.collect(call, function(input) return (layer(moe.dropout(input, 0.1))) end, x)
      local held = support.memory_at_rest() - before
      moe.backward(y:square():sum() + plans.loss)
      return held,
        { y, plans.loss, x.grad, layer.gate.weight.grad, layer.experts.w_up.grad, layer.gate.load, moe.dropout(x, 0.5) }
    end
    local plain_bytes, plain = run(function(fn, x) return fn(x) end)
    local bytes, again = run(moe.recompute)
    for i = 1, #plain do
      close(again[i], plain[i])
    end
    assert.is_true(bytes < plain_bytes / 4)
  end)
end)
