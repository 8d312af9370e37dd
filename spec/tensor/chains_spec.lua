-- Random chains of operations, whose values and gradients must be the reference's on every back end.
local moe = require "moe"
local support = require "spec.support"

local CHAINS, LINKS = support.thorough and 1000 or 24, 10

local function pick(list) return list[math.random(#list)] end

-- A link takes a tensor with three dimensions, one of those, and a maker of new leaves; and gives such a tensor.
local function binary(name)
  return function(x, dim, leaf)
    local shape = x:shape()
    shape[dim] = pick { 1, shape[dim] }
    return x[name](x, leaf(shape):exp())
  end
end

local function ids(limit, shape) return moe.randint(limit, shape) end

local function through_experts(x, _, leaf)
  local tokens, width = x:size(1) * x:size(2), x:size(3)
  local experts = moe.Experts { d_model = width, d_ff = math.random(9), num_experts = 3, gated = math.random(2) == 1 }
  local chosen = moe.rand({ tokens, 3 }):argsort():narrow(2, 1, 2)
  local capacity = pick { tokens, math.ceil(tokens / 2) }
  local plan = moe.route.plan { experts = chosen, weights = leaf { tokens, 2 }, num_experts = 3, capacity = capacity }
  return x + experts(x:reshape(tokens, width), plan):view(x:shape())
end

local KINDS = {
  binary("add"),
  binary("mul"),
  binary("div"),
  binary("maximum"),
  function(x) return x[pick { "gelu", "silu", "sin", "erf", "sigmoid", "softplus", "exp", "abs" }](x) end,
  function(x, dim) return x[pick { "softmax", "log_softmax", "cumsum", "flip" }](x, dim) end,
  function(x, dim) return x - x[pick { "sum", "mean", "logsumexp" }](x, dim, true) / 2 end,
  function(x, dim) return x:transpose(dim, math.random(3)) end,
  function(x, dim) return x:narrow(dim, -math.ceil(x:size(dim) / 2), math.ceil(x:size(dim) / 2)) end,
  function(x, dim) return x:narrow(dim, 1, 1):expand(x:shape()) * x end,
  function(x, dim) return x:size(dim) < 12 and moe.cat({ x, -x }, dim) or x end,
  function(x) return x:reshape(x:size(3), x:size(1), x:size(2)) end,
  function(x, dim) return x:index_select(dim, ids(x:size(dim), { math.random(9) })) end,
  function(x, dim) return x:gather(dim, ids(x:size(dim), x:shape())) end,
  function(x, dim) return x:scatter_add(dim, ids(x:size(dim), x:shape()), x) end,
  function(x, dim, leaf) return ((x + leaf(x:shape())):topk(math.random(x:size(dim)), dim)) end,
  function(x, _, leaf) return moe.where(moe.rand(x:shape()):lt(0.5), x, leaf { x:size(3) }) end,
  function(x, _, leaf) return x:matmul(leaf { x:size(3), math.random(19) }) / x:size(3) end,
  function(x, _, leaf) return moe.linear(x, leaf { 5, x:size(3) }, leaf { 5 }) / 3 end,
  function(x, _, leaf) return moe.layer_norm(x, leaf { x:size(3) }, leaf { x:size(3) }, 0.1) end,
  function(x, _, leaf) return moe.rms_norm(x, leaf { x:size(3) }, 0.1) end,
  function(x) return moe.dropout(x, 0.25) end,
  function(x) return moe.recompute(moe.dropout, x, 0.5) end,
  function(x)
    local heads = x:unsqueeze(1)
    return moe.attention(heads, heads, heads, { causal = math.random(2) == 1 })[1]
  end,
  through_experts,
}

-- The result, and then the gradient of each leaf.
local function run_chain(seed)
  math.randomseed(seed)
  moe.seed(seed)
  local leaves = {}
  local function leaf(shape)
    leaves[#leaves + 1] = moe.randn(shape, { requires_grad = true })
    return leaves[#leaves]
  end
  local x, sum_so_far = leaf { math.random(3), math.random(7), math.random(19) }, 0
  for _ = 1, LINKS do
    x = pick(KINDS)(x, math.random(3), leaf)
    x = x / math.max(1, x:abs():max():item() / 4) -- Or `exp` makes values whose `sin` is all rounding.
    if math.random(3) == 1 then sum_so_far = sum_so_far + x:mean() end
  end
  (sum_so_far + (x * moe.randn(x:shape())):sum()):backward()
  local results = { x:detach() }
  for i, each in ipairs(leaves) do
    results[i + 1] = each.grad
  end
  return results
end

describe("random chains of operations", function()
  for _, device in ipairs(support.devices) do
    it("give the reference's values and gradients #" .. device, function()
      for seed = 1, CHAINS * (device == "cpu" and 8 or 1) do
        local want, got = support.on("reference", run_chain, seed), support.on(device, run_chain, seed)
        assert.equal(#want, #got)
        for i, tensor in ipairs(want) do
          assert.is_true(tensor:isfinite():all():item())
          local ok, problem = pcall(support.close, got[i], tensor, 1e-4, tensor:abs():max():item() + 1)
          assert(ok, ("seed %d, result %d: %s"):format(seed, i, problem))
        end
      end
    end)
  end
end)
