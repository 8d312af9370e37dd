-- What the short convolution and the gated delta rule promise beyond agreeing with the reference.
local moe = require "moe"
local support = require "spec.support"

local it_on_each_device = support.on_each_device(it)
local close, equal, raises = support.close, support.equal, support.raises

local function delta_inputs(positions)
  local gates = { 1, positions, 2 }
  local q, k, v = moe.randn { 1, positions, 1, 6 }, moe.randn { 1, positions, 1, 6 }, moe.randn { 1, positions, 2, 5 }
  return { q, k, v, -0.05 * moe.rand(gates), moe.rand(gates) }
end

local function delta_rule(inputs, state, starts)
  local q, k, v, g, beta = unpack(inputs)
  return moe.gated_delta_rule(q, k, v, g, beta, { normalize = true, state = state, starts = starts })
end

local function convolve(inputs, state, starts)
  local weight = moe.randn({ 5, 4 }, { seed = 1 })
  return moe.causal_conv1d(inputs[1], weight, { activation = "silu", state = state, starts = starts })
end

local function part(inputs, first, count)
  local parts = {}
  for i, input in ipairs(inputs) do
    parts[i] = input:narrow(2, first, count)
  end
  return parts
end

local function start_at(position, positions) return moe.arange(positions):eq(position - 1):view(1, positions) end

for name, layer in pairs {
  causal_conv1d = { run = convolve, inputs = function(positions) return { moe.randn { 1, positions, 5 } } end },
  gated_delta_rule = { run = delta_rule, inputs = delta_inputs },
} do
  describe(name, function()
    it_on_each_device("goes on from a state as if in one call, and leaves that state alone", function()
      local inputs = layer.inputs(90)
      local whole, last = layer.run(inputs)
      local first, state = 1, nil
      for _, count in ipairs { 1, 67, 0, 2, 1, 19 } do
        local before = state and state:clone()
        local out, after = layer.run(part(inputs, first, count), state)
        close(out, whole:narrow(2, first, count))
        if state then equal(state, before) end
        first, state = first + count, after
      end
      close(state, last)
    end)

    it_on_each_device("sees nothing from before a start, in its output or its state", function()
      local inputs = layer.inputs(70)
      local _, earlier = layer.run(layer.inputs(4))
      for _, start in ipairs { 1, 30, 65, 70 } do
        local out, state = layer.run(inputs, earlier, start_at(start, 70))
        local alone, own_state = layer.run(part(inputs, start, 71 - start))
        close(out:narrow(2, start, 71 - start), alone)
        close(state, own_state)
      end
    end)

    it_on_each_device("replays in a graph, with both passes", function()
      local inputs = layer.inputs(18)
      local weight = moe.nn.Parameter(moe.ones {})
      local function step(x, state)
        weight.grad = nil
        local out, after = layer.run({ x * weight, unpack(inputs, 2) }, state, start_at(3, 18))
        out:square():sum():backward()
        return after:detach(), weight.grad:clone()
      end
      local graph, state = moe.graph(step), select(2, layer.run(inputs))
      for _ = 1, 3 do
        local x = moe.randn(inputs[1]:shape())
        local want, got = { step(x, state) }, { graph(x, state) }
        equal(got[1], want[1])
        equal(got[2], want[2])
        state = got[1]
      end
    end)
  end)
end

describe("gated_delta_rule", function()
  it_on_each_device("keeps the state exactly where beta and g are 0", function()
    for _, dtype in ipairs { "float32", "bfloat16" } do
      for _, positions in ipairs { 1, 66 } do
        local q, k, v, g, beta = unpack(delta_inputs(positions))
        local state = moe.randn { 1, 2, 6, 5 }
        equal(select(2, delta_rule({ q:to(dtype), k:to(dtype), v:to(dtype), 0 * g, 0 * beta }, state)), state)
      end
    end
  end)

  it_on_each_device("loses no precision after a very negative g, in either pass", function()
    local function results(g_there, starts)
      moe.seed(2)
      local inputs = delta_inputs(70)
      inputs[4] = inputs[4]:masked_fill(start_at(3, 70):unsqueeze(3), g_there)
      for _, input in ipairs(inputs) do
        input:requires_grad_()
      end
      local out, state = delta_rule(inputs, nil, starts)
      return { out, state, unpack(moe.autograd.grad(out:sin():sum() + state:sum(), inputs)) }
    end
    local want = results(0, start_at(3, 70))
    for _, g in ipairs { -100, -1e9, -math.huge } do
      for i, got in ipairs(results(g)) do
        close(got, want[i], 1e-6)
      end
    end
  end)

  it("keeps no state for each position #cpu", function()
    local function peak(positions)
      local k, g = moe.randn({ 1, positions, 1, 64 }, { requires_grad = true }), -moe.rand { 1, positions, 1 }
      local before = support.memory_at_rest()
      moe.reset_peak_memory()
      moe.gated_delta_rule(k, k, k, g, -g, { normalize = true }):sum():backward()
      return moe.memory().peak - before
    end
    local for_each_position = (support.on("cpu", peak, 4096) - support.on("cpu", peak, 2048)) / 2048
    assert.is_true(for_each_position < 64 * 64 * 4 / 4)
  end)
end)

describe("bad input", function()
  it("to rotary is named", function()
    local x, angles = moe.zeros { 2, 1, 3, 5 }, moe.zeros { 3, 2 }
    for _, shape in ipairs { { 3, 3 }, { 4, 2 }, { 3, 3, 2 }, { 2 }, {} } do
      raises(
        "cos must have shape [3, 2] or [2, 3, 2], or fewer pairs",
        moe.rotary,
        x,
        moe.zeros(shape),
        moe.zeros(shape)
      )
    end
    raises("sin must have shape [3, 2]", moe.rotary, x, angles, angles:narrow(2, 1, 1))
    raises("options", moe.rotary, x, angles, angles, moe.arange(3))
  end)

  it("to causal_conv1d is named", function()
    local x, weight, conv = moe.zeros { 2, 3, 4 }, moe.zeros { 4, 2 }, moe.causal_conv1d
    raises("the input must be [batch, positions, channels]", conv, x[1], weight)
    raises("the weight must be [4, width], not [4, 1, 2]", conv, x, weight:unsqueeze(2))
    raises("the weight must be float32, not bfloat16", conv, x, weight:to("bfloat16"))
    raises("the width is 17; allowed are 1 to 16", conv, x, moe.zeros { 4, 17 })
    raises("the bias must have shape [4]", conv, x, weight, { bias = weight })
    raises("the state must have shape [2, 1, 4]", conv, x, weight, { state = x })
    raises("the state gets no gradient", conv, x, weight, { state = moe.zeros({ 2, 1, 4 }):requires_grad_() })
    raises("starts must be bool", conv, x, weight, { starts = moe.zeros { 2, 3 } })
    raises("starts must have shape [2, 3]", conv, x, weight, { starts = x:bool() })
    raises("'silu'", conv, x, weight, { activation = "relu" })
  end)

  it("to gated_delta_rule is named", function()
    local rule, q, k, v, g, beta = moe.gated_delta_rule, unpack(delta_inputs(3))
    local three, wide = moe.zeros { 1, 3, 3, 6 }, moe.zeros { 1, 3, 1, 257 }
    raises("q and v must be [batch, positions, heads, head_dim]", rule, q[1], k, v, g, beta)
    raises("k must have shape [1, 3, 1, 6]", rule, q, v, v, g, beta)
    raises("v must be float32", rule, q, k, v:to("bfloat16"), g, beta)
    raises("2 value heads cannot share 3 key heads evenly", rule, three, three, v, g, beta)
    raises("key_dim is 257; allowed are 1 to 256", rule, wide, wide, v, g, beta)
    raises("g must have shape [1, 3, 2]", rule, q, k, v, g[1], beta)
    raises("beta must be float32 or bfloat16", rule, q, k, v, g, beta:long())
    raises("the state must have shape [1, 2, 6, 5]", rule, q, k, v, g, beta, { state = v })
    raises("the state must be float32", rule, q, k, v, g, beta, { state = v:to("bfloat16") })
    raises("starts must have shape [1, 3]", rule, q, k, v, g, beta, { starts = g:bool() })
  end)
end)
