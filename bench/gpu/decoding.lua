-- Greedy decoding of one sequence, after a long prompt.
local checks = require "gpu.checks"
local moe = require "moe"
local qwen3 = require "gpu.qwen3"

-- Rounding may swap tokens whose logits are close. A token chosen at random falls short by 1.
local MAX_SHORTFALL = 0.15

local kind =
  { RATE = "tokens/s", WAYS = { { name = "luamoe", paths = qwen3.PATHS }, { name = "luamoe, no fast path" } } }

function kind.describe(sizes)
  local model = qwen3.describe(sizes)
  return ("%s; one sequence, after %d tokens"):format(model, sizes.prompt)
end

function kind.rate(_, result) return ("%.1f"):format(1e3 / result.step_ms) end

-- How far the chosen tokens' logits lie below the best in one pass with no cache, as a part of the way to the mean.
local function shortfall(model, prompt, tokens)
  local ids = moe.cat({ prompt, tokens:narrow(1, 1, #tokens - 1):unsqueeze(1) }, 2)
  local logits = moe.no_grad(model, ids, { logits_to_keep = #tokens })[1]:float()
  local best = logits:max(2)
  return ((best - logits:gather(2, tokens:unsqueeze(2)):squeeze(2)) / (best - logits:mean(2))):mean():item()
end

function kind.measure(sizes)
  local model, prompt = qwen3.new(sizes), moe.randint(sizes.vocabulary, { 1, sizes.prompt })
  local next_token, tokens = model:stream(prompt, { max_new_tokens = sizes.warmup + sizes.tokens }), {}
  local function seconds_for(count)
    local started = moe.clock()
    for _ = 1, count do
      tokens[#tokens + 1] = next_token()
    end
    moe.synchronize()
    return moe.clock() - started
  end
  seconds_for(sizes.warmup) -- The prompt, and the capture of a graph.
  local result = { step_ms = 1e3 * seconds_for(sizes.tokens) / sizes.tokens }
  result.peak_bytes, result.parameters = moe.memory().peak, model:num_parameters()
  local short = shortfall(model, prompt, moe.cat(tokens, 1))
  return checks.note(result, short < MAX_SHORTFALL, ("%.1f%% below the best logits"):format(100 * short))
end

return kind
