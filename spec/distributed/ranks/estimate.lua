-- moe.parallel.estimate against the memory and the traffic of real steps, on four ranks.
local assert = require "luassert"
local harness = require "spec.distributed.ranks.harness"
local merge = require("moe.util.check").merge
local moe = require "moe"
local support = require "spec.support"

local parallel = moe.parallel
local world, TOKENS, TOP_K, MICRO_BATCHES = parallel.init().world, 64, 2, 2

local function decoder(dtype)
  return moe.models.Decoder {
    model_type = "qwen3_moe",
    vocab_size = 500,
    hidden_size = 64,
    intermediate_size = 64,
    moe_intermediate_size = 48,
    num_hidden_layers = 2,
    num_attention_heads = 2,
    num_key_value_heads = 1,
    head_dim = 16,
    num_experts = 8,
    num_experts_per_tok = TOP_K,
    dtype = dtype,
  }
end

-- The memory in a step's second micro-batch and after the step, and the bytes sent.
local function measure(case)
  parallel.init(case.layout)
  local before, got = support.memory_at_rest(), {}
  local model = decoder(case.dtype)
  model.gradient_checkpointing = case.recompute
  local optimizer = moe.optim.AdamW(model)
  local function loss_of(seed)
    if seed == MICRO_BATCHES then got.during_backward = support.memory_at_rest() - before end
    local ids = moe.randint(500, { 4, TOKENS / 4 }, { seed = 10 * world.rank + seed })
    return moe.cross_entropy(model(ids), ids)
  end
  for _ = 1, 2 do
    got.bytes_sent = parallel.traffic().bytes_sent
    optimizer:accumulate({ 1, 2 }, loss_of)
    optimizer:step()
    got.bytes_sent = parallel.traffic().bytes_sent - got.bytes_sent
  end
  got.between_steps = support.memory_at_rest() - before
  assert.equal(2, (optimizer:step_counts()))
  return got
end

for i, case in ipairs {
  { dtype = "float32", layout = {} },
  { dtype = "float32", layout = { shard_optimizer = true } },
  { dtype = "bfloat16", layout = { expert = 2, shard_optimizer = true, reduce_dtype = "bfloat16" } },
  { dtype = "bfloat16", layout = { expert = 4, reduce_dtype = "bfloat16" }, recompute = true },
  { dtype = "float32", layout = { expert = 2, tensor = 2, shard_optimizer = true } },
} do
  harness.test("case " .. i, function()
    local got, options = measure(case), merge(case.layout, { ranks = world.size, top_k = TOP_K })
    options.tokens, options.recompute = MICRO_BATCHES * TOKENS, case.recompute
    local want = parallel.estimate(function() return decoder(case.dtype) end, options)
    for _, name in ipairs(harness.sorted_keys(got)) do
      assert.near(1, parallel.mean(got[name]) / want[name], name == "bytes_sent" and 0.03 or 0.05, name)
    end
  end)
end

harness.finish()
