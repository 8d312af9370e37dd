-- Adding one number to a whole row changes no softmax, however large the number is.
local moe = require "moe"
local support = require "spec.support"

local on_each_device = support.on_each_device(it)

-- Powers of two, beside which the small whole numbers below are still exact in float32.
local OFFSETS = { 2 ^ 14, 2 ^ 22, -2 ^ 22 }

local function leaf(tensor) return tensor:detach():clone():requires_grad_() end

local LABELS = { 0, 2 }
local LOSSES = {
  cross_entropy = function(x, labels) return moe.cross_entropy(x, labels) end,
  ["smoothed cross_entropy"] = function(x, labels) return moe.cross_entropy(x, labels, { label_smoothing = 0.25 }) end,
  linear_cross_entropy = function(x, labels) return moe.linear_cross_entropy(x, moe.eye(x:size(2)), labels) end,
  log_softmax = function(x, labels) return x:log_softmax(2):gather(2, labels:unsqueeze(2)):sum() end,
  softmax = function(x, labels) return x:softmax(2):gather(2, labels:unsqueeze(2)):sum() end,
  softmax_topk = function(x) return (moe.route.softmax_topk(x, 2)):square():sum() end,
}

describe("at large logits", function()
  for _, name in ipairs(require("moe.util.check").sorted_keys(LOSSES)) do
    on_each_device(name .. " keeps its value and its gradient", function()
      for _, classes in ipairs { 3, 100 } do
        local small, labels = leaf(moe.randint(4, { 2, classes }):float()), moe.tensor(LABELS):long()
        local wanted = LOSSES[name](small, labels)
        wanted:backward()
        for _, offset in ipairs(OFFSETS) do
          local large = leaf(small + offset)
          local loss = LOSSES[name](large, labels)
          loss:backward()
          support.close(loss, wanted)
          support.close(large.grad, small.grad)
        end
      end
    end)
  end

  on_each_device("equal logits share the gradient of cross_entropy and of logsumexp", function()
    for _, value in ipairs { 1e8, -1e9, 1e38 } do
      local x = moe.full({ 1, 3 }, value, { requires_grad = true })
      moe.cross_entropy(x, moe.tensor({ 0 }):long()):backward()
      support.close(x.grad, { { -2 / 3, 1 / 3, 1 / 3 } })
      x.grad = nil
      x:logsumexp(2):sum():backward()
      support.close(x.grad, { { 1 / 3, 1 / 3, 1 / 3 } })
    end
  end)
end)

describe("attention", function()
  local function results(attend, inputs, grad)
    local leaves = { leaf(inputs[1]), leaf(inputs[2]), leaf(inputs[3]), leaf(inputs[4]) }
    local out = attend(unpack(leaves))
    out:backward(grad:to(out.dtype))
    return { out, leaves[1].grad, leaves[2].grad, leaves[3].grad, leaves[4].grad }
  end

  -- 300 keys for few queries are split unevenly between a GPU's blocks.
  for _, case in ipairs { { "float32", 5, 1e-4 }, { "float32", 300, 1e-4 }, { "bfloat16", 300, 3e-2 } } do
    local dtype, keys, tolerance = unpack(case)
    on_each_device(("of %d %s keys under a mask of -1e9 equals the plain softmax"):format(keys, dtype), function()
      local inputs = { moe.randn { 1, 2, 3, 8 }, moe.randn { 1, 2, keys, 8 }, moe.randn { 1, 2, keys, 8 } }
      inputs = { inputs[1]:to(dtype), inputs[2]:to(dtype), inputs[3]:to(dtype), moe.tensor { -1e9, 0 } }
      local mask, grad = moe.zeros { 3, keys }, moe.randn { 1, 2, 3, 8 }
      mask[2] = -1e9
      local got = results(
        function(q, k, v, sinks) return moe.attention(q, k, v, { mask = mask, sinks = sinks }) end,
        inputs,
        grad
      )
      local wanted = results(function(q, k, v, sinks)
        local scores = q:float():matmul(k:float():t()) / math.sqrt(8) + mask
        local all = moe.cat({ scores, sinks:view(1, 2, 1, 1):expand(1, 2, 3, 1) }, 4)
        return all:softmax(4):narrow(4, 1, keys):matmul(v:float())
      end, inputs, grad)
      for i = 1, 5 do
        support.close(got[i]:float(), wanted[i], tolerance, 0.1)
      end
    end)
  end

  on_each_device("with equal large scores gives each value an equal gradient", function()
    local q, k, v = moe.full({ 1, 1, 1, 4 }, 1e4), moe.full({ 1, 1, 64, 4 }, 1e4), leaf(moe.randn { 1, 1, 64, 4 })
    moe.attention(q, k, v):sum():backward()
    support.close(v.grad, moe.full(v:shape(), 1 / 64), 1e-5, 0)
  end)
end)
