-- A training step with a sharded optimizer against one without, and the memory between steps:
--   ./run bench/sharded.lua [ROUNDS]
-- It starts itself under ./run -n, with one thread for each rank, and fails if a target is missed.
local folder = arg[0]:match("^(.*)/") or "."
package.path = folder .. "/?.lua;" .. package.path

local json = require "dkjson"
local moe = require "moe"
local timing = require "timing"

local SLOWDOWN_TARGET, BYTES_TARGET = 1.1, 10.5

-- With so few tokens the reduction and the update are much of a step, so that a cost in them shows.
local TOKENS, WORDS = 128, 4096

-- ---- On each rank

local function new_run(rule, layout)
  local rank = moe.parallel.init(layout).rank
  moe.seed(0)
  local model = moe.models.Decoder {
    model_type = "qwen3_moe",
    vocab_size = WORDS,
    hidden_size = 256,
    intermediate_size = 256,
    moe_intermediate_size = 128,
    num_hidden_layers = 4,
    num_attention_heads = 4,
    num_key_value_heads = 2,
    head_dim = 64,
    num_experts = 16,
    num_experts_per_tok = 2,
  }
  local optimizer = moe.optim[rule](model, { lr = 1e-4, max_grad_norm = 1 }) --[[@as moe.Optimizer]]
  local batches = { moe.randint(WORDS, { 2, TOKENS / 2 }, { seed = rank }) }
  local function step()
    optimizer:accumulate(batches, function(ids) return moe.cross_entropy(model(ids), ids) end)
    optimizer:step()
  end
  step()
  return step, model:num_parameters()
end

local function memory_at_rest()
  for _ = 1, 4 do
    collectgarbage()
  end
  return moe.memory().used
end

-- The two take turns, so that the machine's noise falls on both alike.
local function take_turn(rule, rounds)
  local world, steps, result = moe.parallel.init().world, {}, { ms = {}, bytes = {} }
  for i, is_sharded in ipairs { false, true } do
    local before = memory_at_rest()
    local step, count = new_run(rule, { shard_optimizer = is_sharded })
    local bytes = moe.tensor((memory_at_rest() - before) / count)
    steps[i], result.bytes[i], result.count = step, world:all_reduce(bytes, { op = "max" }):item(), count
  end
  local times = { {}, {} }
  for round = 1, rounds do
    for i, step in ipairs(steps) do
      world:barrier()
      local started = moe.clock()
      step()
      world:barrier()
      times[i][round] = 1e3 * (moe.clock() - started)
    end
  end
  result.ms = rounds > 0 and { timing.median(times[1]), timing.median(times[2]) } or nil
  moe.parallel.print(json.encode(result))
end

if arg[2] then return take_turn(arg[2], tonumber(arg[1])) end

-- ---- In the first process

local rounds = tonumber(arg[1] or 15)
if not rounds or rounds < 1 then timing.fail("the number of rounds must be at least 1, not %s", arg[1]) end

local function run(ranks, rule, turns, ...)
  local command = { "env", "MOE_THREADS=1", ... }
  for _, word in ipairs { folder .. "/../run", "-n", ranks, "--device", "cpu", arg[0], turns, rule } do
    command[#command + 1] = tostring(word)
  end
  return json.decode(timing.last_line_of(command))
end

local function compare(title, ...)
  local whole, sharded = unpack(run(2, ...).ms)
  local text = "%s on two ranks: a step takes %.0f ms, and sharded %.0f ms, or %.2f times as long; the limit is %g"
  timing.verdict(sharded <= SLOWDOWN_TARGET * whole, text, title, whole, sharded, sharded / whole, SLOWDOWN_TARGET)
end

compare("AdamW", "AdamW", rounds)
compare("AdamW over TCP", "AdamW", rounds, "OMPI_MCA_btl=self,tcp", "OMPI_MCA_btl_tcp_if_include=lo")
compare("Muon", "Muon", math.ceil(rounds / 3))
local four = run(4, "AdamW", 0)
local text =
  "AdamW on four ranks: %.2f bytes for each of %d parameters between steps, and sharded %.2f; the limit is %g"
timing.verdict(four.bytes[2] <= BYTES_TARGET, text, four.bytes[1], four.count, four.bytes[2], BYTES_TARGET)
timing.finish()
