-- What the exchange of tokens waits for, and what it overlaps. It needs 2 ranks.
local assert = require "luassert"
local harness = require "spec.distributed.ranks.harness"
local merge = require("moe.util.check").merge
local moe = require "moe"
local support = require "spec.support"

local nn, parallel, route, test = moe.nn, moe.parallel, moe.route, harness.test
local rank, on_gpu = parallel.init({ expert = 2 }).rank, moe.ones({}).device ~= "cpu"

local function new_layer(options)
  moe.seed(1)
  return nn.MoE(merge({ d_model = 4, d_ff = 4, num_experts = 4 }, options))
end

local function batch(tokens) return moe.randn({ tokens or 5 + rank, 4 }, { seed = rank, requires_grad = true }) end
local function collectives() return parallel.traffic().collectives end

test("overlap changes no bit of a result or a gradient", function()
  local options = { gated = true, bias = true, dropout = 0.2, output_dropout = 0.2, num_shared_experts = 1 }
  local variants = { { recompute = true }, { parallel = "tensor" }, { dtype = "bfloat16", exchange = "padded" } }
  for _, more in ipairs(variants) do
    local results = {}
    for i, overlap in ipairs { false, true } do
      local layer, x = new_layer(merge(options, more, { overlap = overlap })), batch()
      local y = layer(x:to(more.dtype or "float32")):float()
      y:sin():sum():backward(nil, { retain_graph = true })
      y:sum():backward()
      results[i] = { y, x.grad }
      for _, parameter in ipairs(layer:parameters()) do
        table.insert(results[i], parameter.grad)
      end
    end
    assert.equal(#results[1], #results[2])
    for i, want in ipairs(results[1]) do
      support.equal(results[2][i], want)
    end
  end
end)

test("autograd.grad gets a deferred gradient, or leaves it out", function()
  local plain, layer, x = new_layer {}, new_layer { overlap = true }, batch()
  local function gradient(model, input) return moe.autograd.grad(model(x):sum(), { input })[1] end
  support.equal(gradient(layer, layer.experts.w_down), gradient(plain, plain.experts.w_down))
  support.equal(gradient(layer, x), gradient(plain, x))
  assert.is_nil(layer.experts.w_down.grad)
end)

test("a number of chunks is kept to, and `true` makes chunks only of many rows", function()
  local function chunks(overlap, tokens)
    local layer, x = new_layer { overlap = overlap, num_experts = 2 }, batch(tokens)
    local y = layer(x)
    local before = collectives()
    y:sum():backward()
    return (collectives() - before) / 3
  end
  assert.same({ 1, 1, 3, 1 }, { chunks(false), chunks(1), chunks(3), chunks(true) })
  if on_gpu then return end
  assert.same({ 2, 4 }, { chunks(true, 9000 * rank), chunks(true, 20000) })
end)

test(
  "ranks that differ in `overlap` get an error",
  function() support.raises("MoE layer", new_layer { overlap = rank + 2 }, batch()) end
)

test("a token with no routes at all gets zeros", function()
  local experts = moe.Experts { d_model = 4, d_ff = 4, num_experts = 4 }
  local none = moe.zeros { 3, 0 }
  support.equal(
    experts(batch(3), route.plan { experts = none:long(), weights = none, num_experts = 4 }),
    moe.zeros { 3, 4 }
  )
end)

if not on_gpu then return harness.finish() end

local emulator = require "spec.support.emulator"

local Grouped = nn.Module:extend("Grouped")
function Grouped:init()
  self.up, self.down = nn.GroupedLinear(4, 4, 3), nn.GroupedLinear(4, 3, 4)
end
function Grouped:forward(x, plan)
  local hidden = self.up(route.dispatch(x, plan), plan)
  return route.combine(self.down(hidden, plan), plan)
end

local capped = moe.policy.topk { drop_tokens = true, capacity_factor = 1 }
local dynamic = moe.policy.top2 { no_drop = true, dynamic_padding = true, dynamic_capacity = 1 }

-- The waits in the forward pass, and the layer's options.
local WAITS = {
  ragged = { 1, {} },
  overlapped = { 1, { overlap = true, num_shared_experts = 1 } },
  chunks = { 1, { overlap = 2, recompute = true } },
  flat = { 1, { policy = moe.policy.expert_choice {}, exchange = "ragged" } },
  modules = {
    1,
    { experts = { nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4) }, recompute = true },
  },
  grouped = { 1, { experts = Grouped() } },
  dynamic_padding = { 1, { policy = dynamic, exchange = "padded" } },
  padded = { 0, { policy = capped, overlap = 2 } },
  tensor = { 0, { parallel = "tensor", overlap = true } },
}

for _, name in ipairs(harness.sorted_keys(WAITS)) do
  test(name .. ": at most one wait forward and none backward, under recompute too", function()
    local waits, layer, x = WAITS[name][1], new_layer(WAITS[name][2]), batch()
    assert.same({ waits, 0 }, harness.waits(function() return (layer(x)) end))
    assert.same({ waits, 0 }, harness.waits(function() return (moe.recompute(layer, x)) end))
  end)
end

test("the shared experts and the gradient of w_down run during transfers, which get room", function()
  -- It has more tiles than the emulator has room for blocks, so its launches show whether a transfer has room.
  local probe = moe.Experts { d_model = 4, d_ff = 4, num_experts = 7, parallel = "none" }
  local ids = moe.arange(70):view(70, 1) % 7
  local rows, plan = batch(70):detach(), route.plan { experts = ids, weights = ids:float(), num_experts = 7 }
  local function blocks() return emulator.count("blocks", moe.no_grad, probe, rows, plan) end
  blocks()
  local free = blocks()
  for _, overlap in ipairs { false, true } do
    local layer, fewer = new_layer { overlap = overlap, num_shared_experts = 1 }, {}
    local function note(name)
      return function() fewer[name] = blocks() < free end
    end
    layer.shared_experts:register_forward_hook(note "shared")
    layer.shared_experts.fc2.weight:register_hook(note "shared_backward")
    layer.experts.w_up:register_hook(note "w_up")
    layer.experts.w_down:register_hook(note "w_down")
    layer(batch()):sum():backward()
    assert.same({ shared = overlap, shared_backward = overlap, w_up = false, w_down = overlap }, fewer)
    assert.equal(free, blocks())
  end
end)

harness.finish()
