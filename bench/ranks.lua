-- The `fine` layer on two ranks of one thread each, against one such rank:  ./run bench/ranks.lua
-- It starts itself under ./run -n for each turn, and fails if a target is missed.
local folder = arg[0]:match("^(.*)/") or "."
package.path = folder .. "/?.lua;" .. package.path

local json = require "dkjson"
local moe = require "moe"
local timing = require "timing"
local workloads = require "workloads"

local ROUNDS, SECONDS, SPEEDUP_TARGET = 3, 2, 1.6
-- Pairs of steps in each round, and the ratio up to which two steps count as equally fast.
local PAIRS, OVERLAP_LIMIT = 20, 1.01
local SIZES = assert(workloads.parse("fine")).layer --[[@as bench.Layer]]

-- ---- On each rank

-- Favours the first rank's experts, so that about four fifths of the routes go there.
local function skewed(policy)
  local favour = 0.6 * moe.arange(SIZES.experts):lt(SIZES.experts / 2):float()
  return function(logits) return moe.route.apply(policy, logits + favour) end
end

---@param mesh moe.Mesh
---@param options table
---@return fun() step
---@return moe.Module
local function passes_of(mesh, options)
  moe.seed(0)
  local layer = timing.layer(SIZES, options)
  local passes = timing.passes(layer, moe.randn { SIZES.tokens, SIZES.d_model }:chunk(mesh.size)[mesh.rank + 1])
  local function step()
    passes()
    mesh.world:barrier()
  end
  return step, layer
end

-- The fastest step.
local function measure(mesh, step)
  local best, started = math.huge, moe.clock()
  step()
  repeat
    local before = moe.clock()
    step()
    best = math.min(best, moe.clock() - before)
  until moe.parallel.mean(moe.clock() - started) > SECONDS * mesh.size
  return 1e3 * best
end

-- The time of a step with `overlap` over that of the step beside it without, for each of some pairs.
local function overlap_ratios(mesh, overlap, shared_experts, count)
  local steps, ratios = {}, {}
  for i, setting in ipairs { false, overlap } do
    steps[i] = passes_of(mesh, { overlap = setting, num_shared_experts = shared_experts })
    steps[i]()
  end
  for pair = 1, count do
    local seconds = {}
    for _, i in ipairs(pair % 2 == 0 and { 1, 2 } or { 2, 1 }) do
      collectgarbage()
      mesh.world:barrier()
      local before = moe.clock()
      steps[i]()
      seconds[i] = moe.clock() - before
    end
    ratios[pair] = seconds[2] / seconds[1]
  end
  return ratios
end

local function take_turn(ranks, all_cases)
  local mesh, ms = moe.parallel.init { expert = ranks }, {}
  ms.plain = measure(mesh, (passes_of(mesh, {})))
  if ranks > 1 then
    ms.overlap, ms.with_shared = overlap_ratios(mesh, true, 0, PAIRS), overlap_ratios(mesh, true, 2, PAIRS)
    ms.in_chunks = overlap_ratios(mesh, 4, 0, 2)
  end
  if all_cases then
    ms.tensor = measure(mesh, (passes_of(mesh, { parallel = "tensor" })))
    local step, layer = passes_of(mesh, { policy = skewed(moe.policy.topk { top_k = SIZES.top_k }) })
    ms.skewed = measure(mesh, step)
    local report = moe.parallel.rebalance(layer)[1]
    ms.rebalanced, ms.before, ms.after = measure(mesh, step), report.imbalance_before, report.imbalance_after
  end
  moe.parallel.print(json.encode(ms))
end

if arg[1] then return take_turn(tonumber(arg[1]), arg[2] == "all") end

-- ---- In the first process

local JOBS = {
  one = { 1, "some" },
  two = { 2, "all" },
  tcp = { 2, "some", "OMPI_MCA_btl=self,tcp", "OMPI_MCA_btl_tcp_if_include=lo" },
}

local best = {}
for round = 1, ROUNDS do
  io.stderr:write(("bench: round %d of %d\n"):format(round, ROUNDS))
  for name, job in pairs(JOBS) do
    local command = { "env", "MOE_THREADS=1", unpack(job, 3) }
    for _, word in ipairs { folder .. "/../run", "-n", job[1], "--device", "cpu", arg[0], job[1], job[2] } do
      command[#command + 1] = tostring(word)
    end
    best[name] = best[name] or {}
    for case, value in pairs(json.decode(timing.last_line_of(command))) do
      local so_far = best[name][case]
      if type(value) == "table" then
        best[name][case] = table.move(value, 1, #value, #(so_far or {}) + 1, so_far or {})
      else
        best[name][case] = math.min(value, so_far or math.huge)
      end
    end
  end
end

local one, two = best.one, best.two
print(
  ("one rank: %.0f ms; two with whole experts: %.0f ms; two with slices: %.0f ms"):format(
    one.plain,
    two.plain,
    two.tensor
  )
)
local function report_overlap(transport, ms)
  local alone, with_shared = timing.median(ms.overlap), timing.median(ms.with_shared)
  local text = "over %s, overlap takes %.3f of a step's time, and with shared experts %.3f; the limit is %g"
  timing.verdict(math.max(alone, with_shared) <= OVERLAP_LIMIT, text, transport, alone, with_shared, OVERLAP_LIMIT)
  print(
    ("over %s, a step takes %.0f ms, and %.2f of that in 4 chunks"):format(
      transport,
      ms.plain,
      timing.median(ms.in_chunks)
    )
  )
end
report_overlap("shared memory", two)
report_overlap("TCP on loopback", best.tcp)
local speedup = one.plain / two.plain
timing.verdict(
  speedup >= SPEEDUP_TARGET,
  "two ranks are %.2f times as fast as one; the target is %g",
  speedup,
  SPEEDUP_TARGET
)
local text = "rebalancing takes the imbalance from %.2f to %.2f, and the step from %.0f to %.0f ms"
timing.verdict(two.rebalanced < two.skewed, text, two.before, two.after, two.skewed, two.rebalanced)
timing.finish()
