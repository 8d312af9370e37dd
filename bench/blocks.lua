-- What a layer of your own costs beside the fused one:  ./run bench/blocks.lua
local moe = require "moe"

local nn, route = moe.nn, moe.route

local MAX_TIME_RATIO, MAX_MEMORY_RATIO, ROUNDS = 1.3, 1.5, 7

-- Tokens, d_model, d_ff, experts and k: the benchmark's `fine`, and shapes near it.
local SHAPES =
  { { 2048, 512, 256, 64, 8 }, { 2048, 512, 384, 48, 6 }, { 1500, 640, 256, 64, 8 }, { 4096, 384, 256, 64, 4 } }

local SwiGLU = nn.Module:extend("SwiGLU")

function SwiGLU:init(count, d_model, d_ff)
  self.gate, self.up = nn.GroupedLinear(count, d_model, d_ff), nn.GroupedLinear(count, d_model, d_ff)
  self.down = nn.GroupedLinear(count, d_ff, d_model)
end

function SwiGLU:forward(x, plan)
  local rows = route.dispatch(x, plan)
  return route.combine(self.down(self.gate(rows, plan):silu() * self.up(rows, plan), plan), plan)
end

local function swiglu(gate, up) return gate:silu() * up end

local function seconds_of(layer, x, grad)
  layer:zero_grad()
  x.grad = nil
  moe.synchronize()
  local started = moe.clock()
  layer(x):backward(grad)
  moe.synchronize()
  return moe.clock() - started
end

-- The best time of both passes, for the fused layer, one of the three blocks, and one with an activation in Lua.
local function times_for(tokens, d_model, d_ff, count, k)
  local policy = moe.policy.topk { top_k = k }
  local function with_activation(activation)
    local options = { d_model = d_model, d_ff = d_ff, num_experts = count, gated = true, policy = policy }
    options.activation = activation
    return nn.MoE(options)
  end
  local own = nn.MoE { d_model = d_model, experts = SwiGLU(count, d_model, d_ff), policy = policy }
  local x, grad = moe.randn({ tokens, d_model }, { requires_grad = true }), moe.randn { tokens, d_model }
  local layers, best = { with_activation("silu"), own, with_activation(swiglu) }, { math.huge, math.huge, math.huge }
  for _ = 1, ROUNDS do
    for i, layer in ipairs(layers) do
      best[i] = math.min(best[i], seconds_of(layer, x, grad))
    end
  end
  return unpack(best)
end

-- The peak of both passes over the same 4,096 routes, listed with this many columns. The others are -1.
local function peak_for(columns)
  local tokens, count = 2048, 128
  local experts = moe.Experts { d_model = 512, d_ff = 256, num_experts = count, gated = true, activation = "silu" }
  local chosen = moe.full({ tokens, columns }, -1, { dtype = "int64" })
  chosen:narrow(2, 1, 2):copy_(moe.rand({ tokens, count }, { seed = 1 }):argsort(2):narrow(2, 1, 2))
  local x, weights =
    moe.randn({ tokens, 512 }, { requires_grad = true }), moe.rand({ tokens, columns }, { requires_grad = true })
  local function both_passes()
    local plan = route.plan { experts = chosen, weights = weights, num_experts = count, max_routes = 2 * tokens }
    experts(x, plan):sum():backward()
  end
  both_passes() -- It leaves the gradients, which are no part of the cost.
  for _ = 1, 3 do
    collectgarbage()
  end
  moe.reset_peak_memory()
  local before = moe.memory().used
  both_passes()
  return (moe.memory().peak - before) / 1e6
end

local met = true
print(("%-24s %9s %14s %14s"):format("shape", "fused, ms", "three blocks", "Lua activation"))
for _, shape in ipairs(SHAPES) do
  local fused, own, activated = times_for(unpack(shape))
  print(("%-24s %9.0f %13.2fx %13.2fx"):format(table.concat(shape, ","), 1e3 * fused, own / fused, activated / fused))
  met = met and math.max(own, activated) / fused <= MAX_TIME_RATIO
end
local narrow, dense = peak_for(2), peak_for(128)
print(
  ("4,096 routes take %.1f MB as [tokens, 2] and %.1f MB as [tokens, 128]: %.2fx"):format(narrow, dense, dense / narrow)
)
met = met and dense / narrow <= MAX_MEMORY_RATIO
print(
  ("the limits of %gx the time and %gx the memory are %s"):format(
    MAX_TIME_RATIO,
    MAX_MEMORY_RATIO,
    met and "met" or "missed"
  )
)
os.exit(met and 0 or 1)
