-- Matmuls whose operands are not simply of one type: a router's on bfloat16 input, and TF32.
local moe = require "moe"
local support = require "spec.support"

local each = support.on_each_device(it)

local function relative_error(got, want)
  got, want = got:detach():to("cpu"):float(), want:detach():to("cpu"):float()
  return ((got - want):abs():max() / want:abs():max()):item()
end

describe("a router on bfloat16 input", function()
  -- Two backward passes, so that the second adds to the weights' gradient.
  local function passes(device, x, grad, view)
    moe.seed(2)
    local gate = moe.Gate { d_model = view(x):size(2), num_experts = grad:size(2), bias = true, device = "cpu" }
    gate:to(device)
    x = x:to(device):detach():requires_grad_()
    gate(view(x):detach()):backward(grad:to(device))
    local logits = gate(view(x))
    logits:backward(grad:to(device))
    return logits, gate.weight.grad, gate.bias.grad, x.grad
  end

  local LAYOUTS = {
    packed = function(x) return x end,
    transposed = function(x) return x:t():contiguous():t() end,
    unaligned = function(x) return x:narrow(2, 2, x:size(2) - 1) end,
  }

  -- On a GPU the last three are large enough to be split into terms for the tensor cores.
  for _, case in ipairs {
    { 1, 264, 12, "packed" },
    { 5, 38, 3, "unaligned" },
    { 9, 20, 7, "transposed" },
    { 523, 264, 32, "packed" },
    { 701, 212, 29, "unaligned" },
    { 701, 212, 29, "transposed" },
  } do
    local tokens, d_model, experts, layout = unpack(case)
    each(("is as exact as in float32, for %d %s tokens"):format(tokens, layout), function(device)
      local x = moe.randn({ tokens, d_model }, { dtype = "bfloat16", device = "cpu" })
      local grad = moe.randn({ tokens, experts }, { device = "cpu" })
      local got = { passes(device, x, grad, LAYOUTS[layout]) }
      local want = { passes("reference", x:float(), grad, LAYOUTS[layout]) }
      assert.equal("float32", got[1].dtype)
      -- Tensor cores round their sums towards zero. Weights rounded to bfloat16 would be off by 2e-3.
      assert.is_true(relative_error(got[1], want[1]) < 4e-6)
      assert.is_true(relative_error(got[2], want[2]) < 1e-5)
      assert.is_true(relative_error(got[3], want[3]) < 1e-5)
      support.close(got[4], want[4], 2 ^ -8, 0.01) -- Rounded once.
    end)
  end

  for _, size in ipairs { 8, 384 } do
    each(("keeps every bit of the weights and the gradient, for %d one-hot tokens"):format(size), function()
      local gate, grad = moe.Gate { d_model = size, num_experts = 32 }, moe.randn { size, 32 }
      local logits = gate(moe.arange(size):view(-1, 1):eq(moe.arange(size)):to("bfloat16"))
      logits:backward(grad)
      support.equal(logits, gate.weight:detach():t())
      support.equal(gate.weight.grad, grad:t())
    end)
  end

  each("works on no tokens", function()
    local gate = moe.Gate { d_model = 8, num_experts = 3 }
    gate(moe.zeros({ 0, 8 }, { dtype = "bfloat16", requires_grad = true })):sum():backward()
    support.equal(gate.weight.grad, moe.zeros { 3, 8 })
  end)

  each("makes no float32 copy of it, or of its gradient", function()
    local tokens, d_model = 4096, 1024
    local gate = moe.Gate { d_model = d_model, num_experts = 8 }
    local leaf = moe.zeros({ 1, d_model }, { dtype = "bfloat16", requires_grad = true })
    local x, grad = leaf:expand(tokens, d_model):contiguous(), moe.ones { tokens, 8 }
    local function growth(fn)
      local before = support.memory_at_rest()
      moe.reset_peak_memory()
      fn()
      return (moe.memory().peak - before) / (2 * tokens * d_model)
    end
    local logits
    assert.is_true(growth(function() logits = gate(x) end) < 0.9)
    assert.is_true(growth(function() logits:backward(grad) end) < 1.9) -- The input's gradient is 1.
  end)
end)

describe("TF32", function()
  -- TF32 has 10 bits of mantissa, and so takes 1 + 2^-12 for 1.
  local function diagonal_product(device)
    local a = moe.full({ 256, 256 }, 1 + 2 ^ -12, { device = device })
    local identity = moe.arange(256, { device = device }):view(-1, 1):eq(moe.arange(256, { device = device })):float()
    return a:matmul(identity):mean():item()
  end

  each("is used on a GPU while it is asked for, and never on the CPU", function(device)
    assert.near(1 + 2 ^ -12, diagonal_product(device), 2 ^ -16)
    moe.set_float32_matmul_precision("high", device)
    finally(function() moe.set_float32_matmul_precision("highest", device) end)
    assert.near(device == "cpu" and 1 + 2 ^ -12 or 1, diagonal_product(device), 2 ^ -16)
    local ones = moe.ones({ 8, 8 }, { dtype = "bfloat16" })
    support.equal(ones:matmul(ones), 8 * ones)
    moe.set_float32_matmul_precision("highest", device)
    assert.near(1 + 2 ^ -12, diagonal_product(device), 2 ^ -16)
  end)
end)
