-- Gradients other than those left in leaves: autograd.grad, retain_grad and hooks.
local moe = require "moe"
local support = require "spec.support"

local close, equal, raises, grad = support.close, support.equal, support.raises, moe.autograd.grad
local it_on_each_device = support.on_each_device(it)

local function leaf(values) return moe.tensor(values, { requires_grad = true }) end

describe("autograd.grad", function()
  it_on_each_device("gives what backward would, and changes no leaf", function()
    for _, run in ipairs { moe.enable_grad, moe.recompute } do
      local layer, x =
        moe.nn.MoE { d_model = 4, d_ff = 6, num_experts = 3 }, moe.randn({ 5, 4 }, { requires_grad = true })
      local function loss() return run(layer, 2 * x):square():sum() end
      loss():backward()
      local before = { x.grad:clone(), layer.experts.w_up.grad:clone(), layer.gate.weight.grad:clone() }
      layer.experts.w_down.grad = nil
      local found = grad(3 * loss(), { x, layer.experts.w_up })
      close(found[1], 3 * before[1])
      close(found[2], 3 * before[2])
      equal(x.grad, before[1])
      equal(layer.experts.w_up.grad, before[2])
      equal(layer.gate.weight.grad, before[3])
      assert.is_nil(layer.experts.w_down.grad)
      loss():backward()
      close(layer.gate.weight.grad, 2 * before[3])
    end
  end)

  it("stops at a result, so that backward can go on from there", function()
    local x = leaf { 1, 2 }
    local hidden = x * x
    local found = grad((hidden * hidden + hidden * x):sum(), hidden)[1]
    equal(found, { 3, 10 })
    assert.is_nil(hidden.grad)
    hidden:backward(found)
    equal(x.grad, { 6, 40 })
  end)

  it("takes several outputs, an output as an input, and a sparse table", function()
    local x, embedding = leaf { 1, 2 }, moe.nn.Embedding(3, 1, { sparse = true })
    local y = x * x
    local found = grad({ y, x }, { x, y }, { grad_outputs = { moe.ones { 2 }, moe.full({ 2 }, 10) } })
    equal(found[1], { 12, 14 })
    equal(found[2], { 1, 1 })
    equal(grad(embedding(moe.arange(2)):sum(), embedding.weight)[1], { { 1 }, { 1 }, { 0 } })
  end)

  it("leaves an accumulation as it is", function()
    local x = leaf { 1 }
    moe.optim.SGD(x):accumulate({ 1, 3 }, function(factor) return (x * grad(factor * x:sum(), x)[1]):sum() end)
    equal(x.grad, { 2 })
  end)

  it("names an input that gets nothing, and tidies up after a failure", function()
    local x, unused = leaf { 1 }, leaf { 2 }
    x.grad = moe.ones { 1 }
    raises("do not depend on input 2", grad, 2 * x, { x, unused })
    assert.is_nil(grad(2 * x, { unused, x }, { allow_unused = true })[1])
    raises("input 1 does not require", grad, 2 * x, x:detach())
    local y = 2 * x
    y:register_hook(function() error("in the hook") end)
    raises("in the hook", grad, y:sum(), x)
    x:sum():backward()
    equal(x.grad, { 2 })
  end)
end)

describe("retain_grad", function()
  it_on_each_device("adds up a result's gradients", function()
    local hidden = leaf { 1, 2 } * 2
    hidden:retain_grad()
    local loss = (hidden * hidden + hidden):sum()
    loss:backward(nil, { retain_graph = true })
    equal(hidden.grad, { 5, 9 })
    loss:backward()
    equal(hidden.grad, { 10, 18 })
    hidden.grad = nil
    assert.is_nil(hidden.grad)
    raises("does not require a gradient", moe.retain_grad, hidden:detach())
  end)
end)

describe("a gradient hook", function()
  it_on_each_device("sees a leaf's whole gradient once in each pass, and may replace it", function()
    local linear, x, seen = moe.nn.Linear(2, 1, { bias = false }), moe.tensor { { 1, 2 } }, {}
    local watching = linear.weight:register_hook(function(g) table.insert(seen, g:totable()) end)
    local clipping = linear.weight:register_hook(function(g) return g:clamp(0, 4) end)
    for _ = 1, 2 do
      (linear(x) + linear(2 * x)):sum():backward()
    end
    assert.same({ { { 3, 6 } }, { { 3, 6 } } }, seen)
    equal(linear.weight.grad, { { 6, 8 } })
    watching:remove()
    clipping:remove()
    linear(10 * x):sum():backward()
    equal(linear.weight.grad, { { 16, 28 } })
    assert.equal(2, #seen)
  end)

  it("changes what flows on from a result", function()
    local x = leaf { 1, 2 }
    local hidden, hook = 3 * x, nil
    hook = hidden:register_hook(function(g)
      hook:remove()
      return -g
    end)
    hidden:retain_grad()
    moe.backward((hidden + hidden):sum())
    equal(x.grad, { -6, -6 })
    equal(hidden.grad, { -2, -2 })
  end)

  it("must return a gradient of the same shape", function()
    for text, result in pairs { ["shape"] = moe.ones { 3 }, ["must be a tensor"] = 1 } do
      local x = leaf { 1, 2 }
      x:register_hook(function() return result end)
      raises(text, moe.backward, x:sum())
      assert.is_nil(x.grad)
    end
  end)

  it("is let go with its tape, although it refers to its tensor", function()
    local x, before = leaf { 1 }, support.memory_at_rest()
    local function run()
      local hidden = x:expand(1000) * 2
      hidden:register_hook(function(g) return g * hidden end)
      hidden:sum():backward()
      x.grad = nil
    end
    run()
    assert.equal(before, support.memory_at_rest())
  end)
end)
