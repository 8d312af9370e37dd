-- Trains with a batch size that changes at every step, in a process of its own, and reports on memory as it goes:
--   long_run.lua STEPS REPORTS MEGABYTES_OF_LUA_TABLES
-- Each report is a line of bytes. The first three are the most after any step since the last one.
local moe = require "moe"

local steps, reports, ballast_bytes = tonumber(arg[1]), tonumber(arg[2]), 1e6 * arg[3]
local MAX_ROWS = 512

jit.off() -- Traces are on the heap too.

local function heap_bytes() return 1024 * collectgarbage("count") end

local function resident_bytes()
  local file = assert(io.open("/proc/self/status"))
  local kibibytes = file:read("*a"):match("VmRSS:%s*(%d+) kB")
  file:close()
  return 1024 * kibibytes
end

-- Many small tables, which is what makes a collection slow.
local ballast = {}
while heap_bytes() < ballast_bytes do
  ballast[#ballast + 1] = { #ballast, 0, 0, 0 }
end

moe.seed(1)
math.randomseed(1)
local function layer(policy, recompute)
  local options = { d_model = 32, d_ff = 32, num_experts = 8, dropout = 0.1, policy = policy, recompute = recompute }
  return moe.nn.MoE(options)
end
local bag = moe.nn.CachedEmbeddingBag(10000, 32, { cache_rows = 2 * MAX_ROWS, evict_strategy = "lfu" })
local layers = moe.nn.Sequential {
  layer(moe.policy.colossal_vit_top2 { capacity_factor = 1 }, true),
  moe.nn.LayerNorm(32),
  layer(moe.policy.deepseek_v3 { top_k = 2, n_group = 2, topk_group = 1 }),
}
local optimizer = moe.optim.AdamW({ bag, layers }, { max_grad_norm = 1, schedule = moe.optim.schedule.inverse_sqrt() })

local function loss_of(ids)
  local plans, y = moe.collect(layers, bag(ids))
  return moe.cross_entropy(y, ids:select(2, 1) % 32) + plans.loss, #ids
end

local function step(rows)
  optimizer:accumulate({ moe.randint(10000, { rows, 2 }) }, loss_of)
  optimizer:step()
end

-- What is left after a batch of one size, once all garbage has gone.
local function at_rest()
  step(MAX_ROWS)
  optimizer:zero_grad()
  for _ = 1, 8 do
    collectgarbage()
  end
  return moe.memory().used, heap_bytes()
end

print(("With %d tables: resident, pool, in use, in use at rest, heap at rest"):format(#ballast))
for _ = 1, reports do
  local resident, pool = 0, 0
  moe.reset_peak_memory()
  for _ = 1, steps / reports do
    step(math.random(MAX_ROWS))
    resident, pool = math.max(resident, resident_bytes()), math.max(pool, moe.memory().used + moe.memory().cached)
  end
  print(resident, pool, moe.memory().peak, at_rest())
end
