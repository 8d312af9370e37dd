-- A whole training step of a decoder, with AdamW.
local checks = require "gpu.checks"
local moe = require "moe"
local qwen3 = require "gpu.qwen3"

local kind = {
  RATE = "tokens/s",
  WAYS = {
    { name = "luamoe", paths = qwen3.PATHS },
    {
      name = "luamoe, nondeterministic",
      paths = qwen3.PATHS,
      needs = "cudnn_attention_backward",
      nondeterministic = true,
    },
    { name = "luamoe, no fast path" },
  },
}

function kind.describe(sizes)
  local model = qwen3.describe(sizes)
  return ("%s; %d x %d tokens"):format(model, sizes.batch, sizes.positions)
end

function kind.rate(sizes, result) return ("%.0f"):format(1e3 * sizes.batch * sizes.positions / result.step_ms) end

function kind.measure(sizes, _, stopwatch)
  local model, shape = qwen3.new(sizes), { sizes.batch, sizes.positions }
  local optimizer = moe.optim.AdamW(model, { lr = sizes.lr })
  local ids, labels = moe.randint(sizes.vocabulary, shape), moe.randint(sizes.vocabulary, shape)
  local function step()
    optimizer:zero_grad()
    local loss = model(ids, { shift_labels = labels })
    loss:backward()
    optimizer:step()
    return loss
  end
  local result = checks.learns(step)
  result.parameters = model:num_parameters()
  return stopwatch:measure(step, result)
end

return kind
