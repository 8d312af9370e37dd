-- What the operations mean, by values worked out apart from any back end.
local moe = require "moe"
local support = require "spec.support"

local close, equal, raises = support.close, support.equal, support.raises
local each = support.on_each_device(it)

local function ids(values) return moe.tensor(values, { dtype = "int64" }) end
local function grid() return moe.tensor { { 1, 2, 3 }, { 4, 5, 6 } } end

describe("a tensor", function()
  each("goes to and from Lua values", function()
    assert.same({ { 1, 2, 3 }, { 4, 5, 6 } }, grid():totable())
    assert.same({ true, false }, moe.tensor({ true, false }):totable())
    assert.equal(2 ^ 53, ids(2 ^ 53):item())
    assert.same({ 2, 0 }, moe.tensor({ {}, {} }):shape())
    assert.equal(1.0078125, moe.tensor(1.005, { dtype = "bfloat16" }):item())
    equal(moe.arange(1, 2, 0.25), { 1, 1.25, 1.5, 1.75 })
    equal(moe.arange(5, 0, -2), { 5, 3, 1 })
    equal(moe.eye(2), { { 1, 0 }, { 0, 1 } })
  end)

  each("counts positions from 1 and ids from 0", function()
    local t = grid()
    equal(t[2], { 4, 5, 6 })
    equal(t[-1][1], 4)
    equal(t:at(0), { 1, 2, 3 })
    equal(t[{ {}, { 2, -1 } }], { { 2, 3 }, { 5, 6 } })
    equal(t[ids { 1, 1, 0 }]:select(2, 1), { 4, 4, 1 })
    equal(t[t:gt(4)], { 5, 6 })
    equal(t:argmax(2), { 2, 2 })
    raises("positions start at 1", function() return t[0] end)
    raises("positions start at 1", t.sum, t, 0)
    raises({ "position 3", "1 to 2" }, function() return t[3] end)
    raises({ "id -1", "0 to 1" }, t.at, t, -1)
  end)

  each("shares memory with its views", function()
    local t = grid()
    t:t()[1] = 0
    t[{ 2, { 2, 3 } }] = moe.tensor { 8, 9 }
    t:view(6):narrow(1, 2, 1):mul_(10)
    equal(t, { { 0, 20, 3 }, { 0, 8, 9 } })
    raises("use reshape", t.view, t:t(), 6)
    raises("share memory", moe.fill_, t[1]:expand(2, 3), 1)
  end)

  each("is copied correctly onto an overlapping view of itself", function()
    local t = moe.arange(6)
    t:narrow(1, 2, 5):copy_(t:narrow(1, 1, 5))
    equal(t, { 0, 0, 1, 2, 3, 4 })
  end)

  it("reshapes any view to the elements of its copy", function()
    math.randomseed(1)
    for _ = 1, 300 do
      local t = moe.arange(720, { device = "cpu" }):view(2, 3, 4, 5, 6):transpose(math.random(5), math.random(5))
      local dim = math.random(5)
      t = t:narrow(dim, 1, math.random(t:size(dim))):unsqueeze(math.random(6))
      local shape, left = {}, t:numel()
      while left > 1 and #shape < 7 do
        local size = math.random(6)
        if left % size == 0 then
          shape[#shape + 1], left = size, left / size
        end
      end
      shape[#shape + 1] = -1
      assert.same(t:clone():view(shape):totable(), t:reshape(shape):totable())
    end
  end)

  each("promotes types as PyTorch does", function()
    local half, int, byte = moe.ones({ 1 }, { dtype = "bfloat16" }), ids { 7 }, moe.tensor({ 200 }, { dtype = "uint8" })
    assert.equal("bfloat16", (half * 0.5 + moe.tensor(1) + int).dtype)
    assert.equal("float32", (half + moe.ones { 1 }).dtype)
    assert.equal("int64", (int * 2 + byte).dtype)
    equal(int / 2, { 3.5 })
    equal(-int % 3, { 2 })
    equal((-int):floor_divide(2), { -4 })
    equal(byte:lt(300), { true })
    equal(moe.tensor({ true, true }):sum(), 2)
    raises("division by zero", moe.remainder, int, 0)
    raises("uint8 cannot hold 256", byte.fill_, byte, 256)
    raises("int64 cannot hold 1.5", ids, { 1.5 })
  end)

  each("computes known values", function()
    local t = grid()
    close(moe.tensor({ -1, 0.5 }):gelu(), { -0.15865525, 0.34573123 })
    close(moe.tensor({ -1, 0.5 }):silu(), { -0.26894142, 0.31122967 })
    equal(t:matmul(t:t()), { { 14, 32 }, { 32, 77 } })
    equal(t:cumsum(2), { { 1, 3, 6 }, { 4, 9, 15 } })
    equal(t:flip(2):tril(), { { 3, 0, 0 }, { 6, 5, 0 } })
    equal(t:flip(1, 2)[1], { 6, 5, 4 })
    equal(t:repeat_interleave(2, 2)[1], { 1, 1, 2, 2, 3, 3 })
    close(t:var(), 3.5)
    close(t:norm(2, 1), { 17 ^ 0.5, 29 ^ 0.5, 45 ^ 0.5 })
    close(t[1]:softmax(1), { 0.09003057, 0.24472847, 0.66524096 })
    close(t:logsumexp(2), { 3.40760596, 6.40760596 })
    close(moe.layer_norm(t[1], nil, nil, 0), { -(1.5 ^ 0.5), 0, 1.5 ^ 0.5 })
    close(moe.rms_norm(moe.tensor { 3, 4 }, moe.tensor { 1, 2 }, 0), { 3 / 12.5 ^ 0.5, 8 / 12.5 ^ 0.5 })
    close(moe.cross_entropy(t, ids { 2, -100 }), 0.40760596)
    close(moe.cross_entropy(t, ids { 2, 2 }, { label_smoothing = 0.3 }), 0.70760596)
    close(moe.binary_cross_entropy_with_logits(moe.tensor { 0, 100 }, moe.tensor { 1, 0 }), (math.log(2) + 100) / 2)
  end)

  each("indexes and orders", function()
    local t = grid()
    equal(t:gather(2, ids { { 2 }, { 0 } }), { { 3 }, { 4 } })
    equal(t:scatter(2, ids { { 2 }, { 0 } }, -1), { { 1, 2, -1 }, { -1, 5, 6 } })
    equal(t:index_add(1, ids { 0, 0 }, t), { { 6, 9, 12 }, { 4, 5, 6 } })
    equal(ids({ 2, 0 }):one_hot(3), { { 0, 0, 1 }, { 1, 0, 0 } })
    equal((t % 2):nonzero(), { { 0, 0 }, { 0, 2 }, { 1, 1 } })
    equal(ids({ 1, -1, 1, 0 }):bincount(3), { 1, 2, 0 })
    equal(moe.tensor({ 2, 1, 2, 1 }):argsort(), { 1, 3, 0, 2 })
    equal(moe.tensor({ 2, 1, 2, 1 }):argsort(1, true), { 0, 2, 1, 3 })
  end)

  each("attends as the formula says", function()
    local q, k, v = moe.randn { 2, 4, 3, 8 }, moe.randn { 2, 2, 5, 8 }, moe.randn { 2, 2, 5, 8 }
    local function formula(diagonal)
      local scores = q:matmul(k:repeat_interleave(2, 2):t()) / 8 ^ 0.5
      local visible = moe.full({ 3, 5 }, true):tril(diagonal)
      return scores:where(visible, -math.huge):softmax(-1):matmul(v:repeat_interleave(2, 2))
    end
    close(moe.attention(q, k, v), formula(5))
    close(moe.attention(q, k, v, { causal = true }), formula(2))
    close(moe.scaled_dot_product_attention(q, k, v, { is_causal = true }), formula(0))
    equal(moe.attention(q, k, v, { mask = moe.tensor(false) }), moe.zeros_like(q))
  end)

  it("prints aligned, and abridged when large", function()
    assert.equal(
      "[[ 1.0000, -2.5000],\n [30.0000,     nan]]\n(float32 [2, 2] on cpu)",
      tostring(moe.tensor({ { 1, -2.5 }, { 30, 0 / 0 } }, { device = "cpu" }))
    )
    assert.equal(
      "[   0,    1,    2, ..., 4997, 4998, 4999] (int64 [5000] on cpu)",
      tostring(moe.arange(5000, { device = "cpu" }))
    )
    assert.equal("true (bool [] on cpu)", tostring(moe.tensor(true, { device = "cpu" })))
  end)
end)

describe("random numbers", function()
  each("have the stated distributions", function()
    local uniform, normal = moe.rand { 40000 }, moe.randn { 40000 }
    close(moe.stack { uniform:mean(), uniform:var() }, { 0.5, 1 / 12 }, 0.005)
    close(moe.stack { normal:mean(), normal:var(), normal:abs():gt(2):mean() }, { 0, 1, 0.0455 }, 0.02)
    close(moe.randint(4, { 40000 }):bincount(4) / 40000, { 0.25, 0.25, 0.25, 0.25 }, 0.01)
    local dropped = moe.dropout(moe.ones { 40000 }, 0.25)
    close(moe.stack { dropped:mean(), dropped:eq(0):mean() }, { 1, 0.25 }, 0.01)
    assert.is_true(moe.rand({ 5000 }, { dtype = "bfloat16" }):max():item() < 1)
  end)

  each("repeat after a seed, on any mix of devices", function(device)
    moe.seed(5)
    local first, second = moe.randn({ 9 }, { device = "cpu" }), moe.randn({ 9 }, { device = "cpu" })
    assert.is_false(first:equal(second))
    moe.seed(5)
    moe.randn({ 9 }, { device = "cpu" })
    close(moe.randn({ 9 }, { device = device }), second)
  end)

  each("come from three streams that do not disturb each other", function()
    local function draws(meddle)
      moe.seed(3)
      if meddle then moe.rand { 3 } end
      return moe.nn.Parameter({ 4 }, { normal = 1 }), moe.dropout(moe.ones { 64 }, 0.5)
    end
    local weight, mask = draws(false)
    local same_weight, same_mask = draws(true)
    equal(same_weight, weight)
    equal(same_mask, mask)
  end)
end)

describe("an empty tensor with 2^44 rows", function()
  support.on_each_device(it)("is not walked", function()
    local x = moe.zeros({ 2 ^ 22, 2 ^ 22, 0 }, { requires_grad = true })
    local none, heads = x:detach():long(), x:unsqueeze(4):expand(2 ^ 22, 2 ^ 22, 0, 2)
    local turns = moe.zeros { 0, 1 }
    local results = { x:cumsum(3), x:softmax(3), x:gather(3, none), x:scatter_add(3, none, x), (x:sort(3)) }
    results[6], results[7] = moe.attention(heads, heads, heads):sum(4), moe.rotary(heads, turns, turns):sum(4)
    moe.stack(results):sum():backward()
    assert.same(x:shape(), x.grad:shape())
  end)
end)
