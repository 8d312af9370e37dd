-- What spec/ops/composed.lua cannot say of those operations: values, distributions and errors.
local moe = require "moe"
local support = require "spec.support"

local close, equal, raises = support.close, support.equal, support.raises
local it_on_each_device = support.on_each_device(it)

local INF, NAN = math.huge, 0 / 0

describe("composed operations", function()
  it_on_each_device("are right at zeros, ties and infinities", function()
    local x = moe.tensor({ 2, 0, 3, 0 }, { requires_grad = true })
    equal(moe.autograd.grad(x:cumprod(1):sum(), x)[1], { 1, 8, 0, 0 })
    local largest = moe.full({ 3 }, -INF):scatter_reduce(1, moe.tensor({ 0, 1, 0, 1 }, { dtype = "int64" }), x, "amax")
    equal(largest, { 3, 0, -INF })
    equal(moe.autograd.grad(largest:narrow(1, 1, 2):sum(), x)[1], { 0, 0.5, 1, 0.5 })
    equal(moe.tensor({ 1, NAN, 2 }):quantile(0), NAN)
    equal(moe.tensor({ 1, 2, 2, 4 }):searchsorted(moe.tensor { -INF, 2, 5, NAN }), { 0, 1, 4, 4 })
    equal(moe.arange(4):searchsorted(2, { right = true }), 3)
    equal(moe.zeros({ 1, 2 }):normalize(), { { 0, 0 } })
    equal(moe.cross_entropy(moe.tensor { { 0, -INF } }, moe.tensor { { 1, 0 } }), 0)
    equal(moe.kl_div(moe.tensor { 0, -INF }, moe.tensor { 1, 0 }), 0)
    equal(moe.tensor({ 1e8, 3 }):lerp_(moe.tensor { 1, 5 }, 1), { 1, 5 })
  end)

  it_on_each_device("draw ids as often as their chances say", function()
    local chances = moe.tensor { 0, 1, 3, 0, 4, 0 }
    close(chances:multinomial(8000, { replacement = true }):bincount(6) / 8000, chances / 8, 0.02)
    local pairs_drawn = chances:expand(8000, 6):multinomial(2)
    assert.is_false(pairs_drawn:select(2, 1):eq(pairs_drawn:select(2, 2)):any():item())
    close(pairs_drawn:select(2, 1):bincount(6) / 8000, chances / 8, 0.02)
    close(pairs_drawn:select(2, 2):bincount(6) / 8000, { 0, 0.2, 3 / 56 + 3 / 8, 0, 1 / 14 + 0.3, 0 }, 0.02)
    equal(chances:multinomial(3, { seed = 4 }), chances:multinomial(3, { seed = 4 }))
  end)

  it_on_each_device("do not draw from what are no chances", function(device)
    for _, bad in ipairs { { 1, -1, 2 }, { 1, NAN, 2 }, { 0, 0, 1 } } do
      if device == "cpu" then
        raises("finite and not negative", moe.multinomial, moe.tensor(bad), 2)
      else
        equal(moe.tensor(bad):multinomial(2), { -1, -1 })
      end
    end
  end)

  it("name what is wrong with their arguments", function()
    local x, ids = moe.ones { 2, 3 }, moe.arange(2)
    raises("'j' has size 3 and size 2", moe.einsum, "ij,jk", x, x)
    raises("'ijk' does not fit operand 1", moe.einsum, "ijk", x)
    raises("'k' is in no operand", moe.einsum, "ij->k", x)
    raises("'i' twice", moe.einsum, "ij->ii", x)
    raises("sizes 1 and 3 in one operand", moe.einsum, "ii", x:narrow(1, 1, 1))
    raises("1 operands, but 2", moe.einsum, "ij", x, x)
    raises("operand 2 must be a tensor", moe.einsum, "ij,jk", x)
    raises("cannot read", moe.einsum, "i..j", x)
    raises("at most 2 to a side", moe.pad, x, { 3, 0 }, "reflect")
    raises("a pair of amounts", moe.pad, x, { 1 })
    raises("2 shifts for 1 dimensions", moe.roll, x, { 1, 2 }, 1)
    raises("give the dimension", moe.normalize, x:unsqueeze(1))
    raises("q must be from 0 to 1", moe.quantile, x, 50)
    raises("differ before their last", moe.searchsorted, x, ids)
    raises("the index has shape [2], but the source [2, 3]", moe.scatter_reduce, x, 1, ids, x, "sum")
    raises("ignore_index", moe.cross_entropy, x, x, { ignore_index = 0 })
    raises("unless they are probabilities of shape [2, 3]", moe.cross_entropy, x, ids:float())
  end)
end)

local it_with_lapack = support.it_if(it, pending)
local has_lapack = pcall(require("moe.tensor.lapack").load, "") or not io.open("BUNDLE")

describe("decompositions", function()
  local function check_orthonormal(columns)
    local products = columns:t():matmul(columns)
    close(products, moe.eye(columns:size(-1)):expand(products:shape()))
  end

  for _, shape in ipairs { { 1, 1 }, { 7, 3 }, { 2, 3, 4, 9 }, { 0, 2, 2 } } do
    it_with_lapack(has_lapack, "give back matrices of shape " .. table.concat(shape, " x "), function()
      local x = moe.randn(shape, { seed = 1 })
      local u, s, vh = x:svd()
      close((u * s:unsqueeze(-2)):matmul(vh), x)
      local full_u, _, full_vh = x:svd { full_matrices = true }
      local q, r = x:qr()
      local full_q, full_r = x:qr { mode = "complete" }
      close(q:matmul(r), x)
      close(full_q:matmul(full_r), x)
      assert.same({ x:size(-2), x:size(-1), x:size(-2) }, { full_u:size(-1), full_vh:size(-2), full_q:size(-1) })
      local symmetric = x:matmul(x:t())
      local values, vectors = symmetric:tril():eigh()
      close((vectors * values:unsqueeze(-2)):matmul(vectors:t()), symmetric, 1e-4)
      for _, columns in ipairs { u, vh:t(), full_u, full_vh, q, full_q, vectors } do
        check_orthonormal(columns)
      end
    end)
  end

  it_with_lapack(has_lapack, "take a weight, but refuse a gradient and what is not finite", function()
    local weight = moe.nn.Parameter(moe.tensor({ { 3, 0 }, { 0, 4 } }, { dtype = "bfloat16" }))
    local _, s = weight:svd()
    equal(s, { 4, 3 })
    raises("svd has no gradient", moe.backward, s:sum() + weight:sum())
    raises("not finite", moe.svd, weight:detach() / 0)
    raises("square", moe.eigh, moe.ones { 2, 3 })
  end)
end)
