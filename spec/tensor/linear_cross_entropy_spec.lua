local moe = require "moe"
local support = require "spec.support"

local close, raises = support.close, support.raises
local on_each_device = support.on_each_device(it)

-- Tokens for three chunks.
local function problem()
  local function leaf(shape) return moe.randn(shape):requires_grad_() end
  return leaf { 520, 4 }, leaf { 7, 4 }, leaf { 7 }, moe.randint(7, { 520 })
end

local function take_gradients(...)
  local parts = {}
  for _, leaf in ipairs { ... } do
    parts[#parts + 1] = leaf.grad and leaf.grad:flatten():clone()
    leaf.grad = nil
  end
  return moe.cat(parts)
end

describe("linear_cross_entropy", function()
  it("is cross_entropy of linear, in a first backward pass and in a second", function()
    for _, reduction in ipairs { "mean", "sum", "none" } do
      for frozen = 0, 3 do
        moe.seed(frozen)
        local x, weight, bias, labels = problem()
        if frozen > 0 then select(frozen, x, weight, bias):requires_grad_(false) end
        local options = { reduction = reduction, label_smoothing = 0.2, ignore_index = 3 }
        local want = moe.cross_entropy(moe.linear(x, weight, bias), labels, options)
        local upstream = moe.rand(want:shape()) + 1
        want:backward(upstream)
        local want_gradients = take_gradients(x, weight, bias)
        options.bias = bias
        local got = moe.linear_cross_entropy(x, weight, labels, options)
        close(got, want)
        for _ = 1, 2 do
          got:backward(upstream, { retain_graph = true })
          close(take_gradients(x, weight, bias), want_gradients, 1e-4)
        end
      end
    end
  end)

  on_each_device("gives the same bits in a graph", function()
    local x, weight, bias, labels = problem()
    local function step(targets)
      moe.linear_cross_entropy(x, weight, targets, { bias = bias }):backward()
      return take_gradients(x, weight, bias)
    end
    local captured = moe.graph(step)
    for shift = 1, 3 do
      local targets = (labels + shift):remainder(7)
      support.equal(captured(targets), step(targets))
    end
  end)

  -- The share of the memory is the same for 150,000 classes, which take too long here.
  it("needs under a quarter of the memory of its logits for 4,096 tokens, gradients included", function()
    for dtype, bytes in pairs { float32 = 4, bfloat16 = 2 } do
      for _, reduction in ipairs { "mean", "none" } do
        local x, weight = moe.randn { 4096, 8 }:to(dtype), moe.randn { 5000, 8 }:to(dtype)
        local labels, before = moe.randint(5000, { 4096 }), support.memory_at_rest()
        moe.reset_peak_memory()
        moe
          .linear_cross_entropy(x:requires_grad_(), weight:requires_grad_(), labels, { reduction = reduction })
          :sum()
          :backward()
        assert.is_true(moe.memory().peak - before < 4096 * 5000 * bytes / 4)
      end
    end
  end)

  on_each_device("refuses arguments that do not fit", function()
    local x, weight, bias, labels = problem()
    raises("label 7 is out of range", moe.linear_cross_entropy, x, weight, labels * 0 + 7)
    raises("needs a last dimension of 7", moe.linear_cross_entropy, x, weight:t(), labels)
    raises("[classes, features]", moe.linear_cross_entropy, x, bias, labels)
    raises("the weight", moe.linear_cross_entropy, x, weight:to("bfloat16"), labels)
    raises("the labels", moe.linear_cross_entropy, x, weight, labels:narrow(1, 1, 5))
    raises("the bias", moe.linear_cross_entropy, x, weight, labels, { bias = bias:narrow(1, 1, 5) })
  end)
end)
