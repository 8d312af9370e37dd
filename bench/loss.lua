-- The fused linear and cross-entropy beside the two operations, both passes:  ./run bench/loss.lua --help
local folder = arg[0]:match("^(.*)/") or "."
package.path = folder .. "/?.lua;" .. package.path

local argparse = require "argparse"
local moe = require "moe"
local timing = require "timing"

local MAX_MEMORY_SHARE, MAX_TIME_RATIO, MIB = 0.25, 1.1, 2 ^ 20

local parser = argparse("loss.lua", "Measures the fused loss beside the unfused one, and fails if a target is missed.")
parser:option("--tokens", "Rows of the input.", "4096", tonumber)
parser:option("--features", "Its columns.", "128", tonumber)
parser:option("--classes", "Rows of the weight.", "150000", tonumber)
parser:option("--rounds", "Turns for each side.", "2", tonumber)
local args = parser:parse()

local function unfused(x, weight, labels) return moe.cross_entropy(moe.linear(x, weight), labels) end

-- The seconds and the peak bytes of both passes, with the gradients.
local function measure(loss_of, x, weight, labels)
  x.grad, weight.grad = nil, nil
  collectgarbage()
  moe.synchronize()
  moe.reset_peak_memory()
  local start, before = moe.clock(), moe.memory().used
  loss_of(x, weight, labels):backward()
  moe.synchronize()
  return moe.clock() - start, moe.memory().peak - before
end

local function compare(dtype, element_bytes)
  local x = moe.randn({ args.tokens, args.features }, { dtype = dtype }):requires_grad_()
  local weight = (moe.randn { args.classes, args.features } / math.sqrt(args.features)):to(dtype):requires_grad_()
  local labels, seconds, peaks = moe.randint(args.classes, { args.tokens }), {}, {}
  for _ = 1, args.rounds do
    for side, loss_of in ipairs { moe.linear_cross_entropy, unfused } do
      local taken, peak = measure(loss_of, x, weight, labels)
      seconds[side], peaks[side] = math.min(taken, seconds[side] or taken), peak / MIB
    end
  end
  local logits = args.tokens * args.classes * element_bytes / MIB
  local memory = "%s: the peak is %.0f MiB, or %.0f unfused, for logits of %.0f; the limit is %g of those"
  timing.verdict(peaks[1] < MAX_MEMORY_SHARE * logits, memory, dtype, peaks[1], peaks[2], logits, MAX_MEMORY_SHARE)
  local time = "%s: it takes %.3g s, or %.3g unfused; the limit is %g times that"
  timing.verdict(seconds[1] <= MAX_TIME_RATIO * seconds[2], time, dtype, seconds[1], seconds[2], MAX_TIME_RATIO)
end

moe.seed(0)
print(
  ("%d tokens of %d features, %d classes, on %s"):format(args.tokens, args.features, args.classes, moe.default_device())
)
compare("float32", 4)
compare("bfloat16", 2)
timing.finish()
