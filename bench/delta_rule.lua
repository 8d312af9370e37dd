-- The gated delta rule at Qwen3-Next's sizes, and on the CPU beside transformers:  ./run bench/delta_rule.lua
local folder = arg[0]:match("^(.*)/") or "."
package.path = folder .. "/?.lua;" .. package.path
local moe = require "moe"
local timing = require "timing"

local SHORT, LONG, MAX_RATIO = 2048, 20480, 12

local function best_ms(work, rounds)
  local best = math.huge
  for _ = 1, rounds do
    collectgarbage()
    moe.synchronize()
    local started = moe.clock()
    work()
    moe.synchronize()
    best = math.min(best, moe.clock() - started)
  end
  return 1e3 * best
end

-- The milliseconds of the forward pass and of both, and the megabytes that both take beyond their inputs.
local function measure(positions)
  local keys, gates, values = { 1, positions, 16, 128 }, { 1, positions, 32 }, { 1, positions, 32, 128 }
  local q, k, v, g, beta = moe.randn(keys), moe.randn(keys), moe.randn(values), -0.1 * moe.rand(gates), moe.rand(gates)
  local options, grad = { normalize = true, state = moe.randn { 1, 32, 128, 128 } }, moe.randn(values)
  local function forward() return (moe.gated_delta_rule(q, k, v, g, beta, options)) end
  local rounds = positions == 1 and 200 or 3
  local alone = best_ms(forward, rounds)

  local inputs = { q, k, v, g, beta }
  for _, input in ipairs(inputs) do
    input:requires_grad_()
  end
  collectgarbage()
  moe.reset_peak_memory()
  local before = moe.memory().used
  local both = best_ms(function() moe.autograd.grad(forward(), inputs, { grad_outputs = grad }) end, rounds)
  return { alone, both, (moe.memory().peak - before) / 1e6 }
end

local function show(who, positions, figures)
  local memory = figures[3] and ("%.0f"):format(figures[3]) or ""
  print(("%-12s %9d %12.2f %12.2f %9s"):format(who, positions, figures[1], figures[2], memory))
end

print(("%-12s %9s %12s %12s %9s"):format("", "positions", "forward, ms", "both, ms", "peak, MB"))
local ours = {}
for _, positions in ipairs { 1, SHORT, LONG } do
  ours[positions] = measure(positions)
  show("luamoe", positions, ours[positions])
end

if moe.default_device() == "cpu" then
  local python = timing.last_line_of { folder .. "/../tools/find-pytorch", "cpu" }
  if python == "" then timing.fail("there is no PyTorch to compare with") end
  local times =
    timing.last_line_of({ python, "-B", folder .. "/peer_delta_rule.py", "1", tostring(SHORT) }):gmatch("%S+")
  for _, positions in ipairs { 1, SHORT } do
    show("transformers", positions, { tonumber((times())), tonumber((times())) })
  end
end

local worst = 0
for i = 1, 3 do
  worst = math.max(worst, ours[LONG][i] / ours[SHORT][i])
end
print(("ten times the positions cost at most %.1f times as much; the limit is %d"):format(worst, MAX_RATIO))
os.exit(worst <= MAX_RATIO and 0 or 1)
