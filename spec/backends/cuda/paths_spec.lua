-- Shapes that take the CUDA kernels down paths of their own: tile edges, extra launches and the widest heads.
local c = require "spec.support.cases"
local moe = require "moe"
local support = require "spec.support"

local N, normal, ids = c.N, c.normal, c.ids

local function integer_case(name, inputs, fn, sizes) return { name, inputs, fn, sizes = sizes, bfloat16 = false } end

local function attention_case(name, queries, keys, head_dim, options, sizes, value_dim)
  local inputs =
    { normal(1, 2, queries, head_dim), normal(1, 1, keys, head_dim), normal(1, 1, keys, value_dim or head_dim) }
  return { name, inputs, function(q, k, v) return moe.attention(q, k, v, options) end, sizes = sizes }
end

local PATHS = {
  integer_case("a sort at the edges of its tiles", { ids(50, 2, N) }, function(x)
    local sorted, places = x:sort(-1)
    return sorted, places, x:topk(5)
  end, { 512, 1024, 1025, 4100 }),
  integer_case("top-k of more than a tile", { ids(900, N) }, function(x) return x:topk(1500, -1, false) end, { 3100 }),
  integer_case("top-k of more rows than a block takes", { ids(9, N, 7) }, function(x) return x:topk(2) end, { 300 }),
  integer_case("top-k of a few floats, for teams of each size", { ids(40, 3, N) }, function(x)
    x = moe.where(x:eq(7), 0 / 0, moe.where(x:eq(8), -math.huge, x:float() - 20))
    local least, places = x:topk(16, -1, false)
    return least, places, x:to("bfloat16"):topk(3)
  end, { 16, 130, 1100 }),
  integer_case("reductions in two launches", { ids(1000, N, 3) }, function(x)
    local largest, place = x:max(1)
    return x:sum(), x:sum(1), x:argmin(), largest, place
  end, { 6000 }),
  integer_case(
    "running sums at the edges of their stretches",
    { ids(9, 2, N, 2) },
    function(x) return x:cumsum(2) end,
    { 32, 33, 1024, 1025 }
  ),
  {
    "scatter_add with a list of ids for each line",
    { normal(2, 3, 2), ids(3, 2, N, 2), normal(2, N, 2) },
    function(x, index, source) return x:scatter_add(2, index, source) end,
    sizes = { 32, 33, 400 },
  },
  {
    "rows that move in words of each width",
    { normal(5, N), ids(5, 40) },
    function(x, index) return x:index_select(1, index), x:gt(0):index_select(1, index) end,
    sizes = { 1, 2, 16, 4, 8 },
  },
  {
    "rows for teams of each size",
    { normal(3, N), normal(N), normal(N) },
    function(x, gain, bias) return moe.layer_norm(x, gain, bias), x:log_softmax(-1) end,
    sizes = { 30, 250, 500, 1000, 2500 },
  },
  {
    "a norm's parameter gradients in two launches",
    { normal(N, 20), normal(20), normal(20) },
    moe.layer_norm,
    sizes = { 600 },
  },
  integer_case("a plan of more than a warp of segments", { ids(3, N, 2) }, function(experts)
    local plan = moe.route.plan { experts = experts, weights = experts:float(), num_experts = 3, capacity = 2800 }
    return plan.slots, plan.counts, plan.demand
  end, { 4300 }),
  integer_case("a plan with long segments", { ids(1500, N, 1) }, function(experts)
    local plan = moe.route.plan { experts = experts, weights = experts:float(), num_experts = 1500, capacity = 1 }
    return plan.slots, plan.counts
  end, { 900 }),
  {
    "Sinkhorn's rounds on many blocks, and any that remain on one",
    { normal(N, 40) },
    function(logits)
      local skewed = 12 * logits:narrow(1, 1, 830) + moe.arange(40) / 8
      return moe.route.sinkhorn(logits):softmax(-1), moe.route.sinkhorn(skewed):softmax(-1)
    end,
    sizes = { 1300 },
    bfloat16 = false,
    tolerance = 5e-4,
  },
  attention_case("attention at the edge of a tile", N, N, 8, { causal = true, dropout = 0.2 }, { 64, 65 }),
  attention_case("causal attention with more keys than queries", 3, N, 8, { causal = true }, { 130 }),
  attention_case("causal attention with more queries than keys", N, 3, 8, { causal = true }, { 130 }),
  attention_case("attention in short tiles of each head_dim", 18, 35, N, {}, { 65, 129, 256 }),
  attention_case("attention in tall tiles of each head_dim", 33, 70, N, { causal = true }, { 64, 80, 128 }),
  attention_case("attention in tall tiles of 192 and 128", N, 66, 192, {}, { 33 }, 128),
  attention_case(
    "attention with keys split between blocks",
    2,
    N,
    8,
    { causal = true, dropout = 0.2 },
    { 256, 1100 },
    20
  ),
  attention_case("attention with a negative scale", 40, N, 8, { causal = true, scale = -0.5 }, { 70 }),
  attention_case("attention with a scale of 0", 40, N, 8, { causal = true, scale = 0 }, { 70 }),
}

for _, device in ipairs(support.devices) do
  for _, case in ipairs(device:find("^cuda") and PATHS or {}) do
    it(("%s #%s"):format(case[1], device), function() c.check_against_reference(case, device) end)
  end
end
