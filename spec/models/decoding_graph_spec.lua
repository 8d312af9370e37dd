-- Decoding in a graph: the tokens of ordinary calls, with no call of the model.
local emulator = require "spec.support.emulator"
local lora = require "spec.support.lora"
local moe = require "moe"
local support = require "spec.support"

local equal, raises = support.equal, support.raises

local it_on_cuda = support.on_each_device(it, "^cuda")
local it_on_cpu = support.on_each_device(it, "^cpu")

local function it_on_both(name, fn)
  it_on_cpu(name, fn)
  it_on_cuda(name, fn)
end

local VOCABULARY = 24

local function new_model(options)
  local all = {
    model_type = "mixtral",
    vocab_size = VOCABULARY,
    hidden_size = 8,
    intermediate_size = 8,
    num_hidden_layers = 1,
    num_attention_heads = 2,
    num_key_value_heads = 1,
    num_experts = 4,
    num_experts_per_tok = 2,
  }
  for name, value in pairs(options or {}) do
    all[name] = value
  end
  local model = moe.models.Decoder(all)
  local attention = model.layers[1].self_attn -- Sharp and loud, so that a wrong key changes the token.
  for _, weight in ipairs { attention.q_proj.weight, attention.o_proj.weight } do
    moe.no_grad(weight.mul_, weight, 4)
  end
  return model
end

-- Counts the calls of a model's first norm, with no code in the model that would keep it from being captured.
local function count_calls(model, fn, ...)
  local core, calls = require "moe.core", 0
  local rms_norm, weight = core.ops.rms_norm, model.layers[1].input_layernorm.weight
  function core.ops.rms_norm(x, gain, eps)
    calls = calls + (rawequal(gain, weight) and 1 or 0)
    return rms_norm(x, gain, eps)
  end
  local ok, result = pcall(fn, ...)
  core.ops.rms_norm = rms_norm
  assert(ok, result)
  return calls, result
end

-- Calls `story` twice from one seed, and returns how often the model ran the second time. The first time is inside
-- `collect`, where nothing is captured.
local function same_as_ordinary(new, story)
  moe.seed(2)
  local _, want = moe.collect(story, new())
  local want_draw = moe.rand { 2 }
  moe.seed(2)
  local model = new()
  local calls, got = count_calls(model, story, model)
  equal(got, want)
  equal(moe.rand { 2 }, want_draw)
  return calls, got
end

local function generating(batch, options)
  return function(model) return model:generate(moe.randint(VOCABULARY, { batch, 5 }), options) end
end

describe("generation in a graph", function()
  local WAYS = {
    greedy = {},
    ["with a penalty"] = { repetition_penalty = 1.5 },
    ["from the random stream"] = { temperature = 0.8 },
    ["from a seed"] = { temperature = 1.5, top_k = 9, top_p = 0.9, seed = 2 ^ 50, repetition_penalty = 1.2 },
  }
  for name, options in pairs(WAYS) do
    it_on_both("gives the ordinary tokens " .. name, function()
      options.max_new_tokens = 9
      assert.equal(3, (same_as_ordinary(new_model, generating(2, options)))) -- The prompt, a warm-up and the capture.
    end)
  end

  it_on_both("gives the CPU's tokens in a window, past padding, whatever the default device", function(device)
    local mask = moe.tensor { { 0, 0, 1, 1, 1 }, { 1, 1, 1, 0, 1 } }
    local options = { attention_mask = mask, max_new_tokens = 9, temperature = 0.5, seed = 3, repetition_penalty = 2 }
    support.on("cpu", function()
      local model, prompt = new_model { sliding_window = 8 }, moe.randint(VOCABULARY, { 2, 5 })
      local want = model:generate(prompt, options)
      local calls, got = count_calls(model:to(device), model.generate, model, prompt, options)
      equal(got, want)
      assert.equal(3, calls)
    end)
  end)

  it_on_both("pads the rows that have ended and stops, with no memory for the tokens that it did not make", function()
    local options = { max_new_tokens = 1e12, temperature = 5, seed = 4, eos_token_id = { 1, 2 }, pad_token_id = 3 }
    local calls, tokens = same_as_ordinary(new_model, generating(3, options))
    assert.is_true(calls == 3 and tokens:size(2) > 9 and tokens:select(2, -1):eq(options.pad_token_id):any():item())
  end)

  it_on_both("gives the ordinary log-probabilities, and ends rows at stop strings", function()
    local stop_strings = { "\1", "\2", "\3\4" } -- The byte tokenizer's ids are the bytes.
    for mode, pad in pairs { raw = 5, processed = -1 } do
      local options = { max_new_tokens = 30, temperature = 3, top_k = 20, seed = 1, num_return_sequences = 2 }
      options.stop_strings, options.tokenizer, options.pad_token_id = stop_strings, moe.hf.byte_tokenizer(), pad
      options.return_logprobs, options.logprobs_mode = true, mode
      local calls, both = same_as_ordinary(new_model, function(model)
        local ids, logprobs = model:generate({ { 7 }, { 8, 9 } }, options)
        return moe.cat({ ids:float(), logprobs }, 2)
      end)
      assert.is_true(calls == 3 and both:select(2, -1):eq(0):any():item())
    end
  end)

  it_on_both("is captured again in each turn with a cache that is kept", function()
    local calls = same_as_ordinary(new_model, function(model)
      local options = { past_key_values = moe.models.KVCache(), max_new_tokens = 7, temperature = 1, seed = 2 }
      local ids = model:generate({ 1, 2, 3 }, options)
      return model:generate(moe.cat({ ids, ids }, 2), options)
    end)
    assert.equal(6, calls)
  end)

  it_on_both("gives way to a logits_processor", function()
    local options = { max_new_tokens = 7, logits_processor = function(_, logits) return -logits end }
    assert.equal(7, (same_as_ordinary(new_model, generating(2, options))))
  end)

  it_on_both("is captured again when the cache has grown", function()
    local function new() return new_model { dtype = "bfloat16", num_attention_heads = 1 } end
    -- With 16 rows the cache starts with 64 spare positions.
    local calls = same_as_ordinary(new, generating(16, { max_new_tokens = 71, temperature = 1, seed = 5 }))
    assert.equal(6, calls)
  end)

  it_on_both("works with each preset policy", function()
    for name, options in pairs(dofile("examples/policies.lua")) do
      local function new() return new_model { policy = moe.policy[name](options), num_experts = 8 } end
      assert.equal(3, same_as_ordinary(new, generating(2, { max_new_tokens = 6 })), name)
    end
  end)

  it_on_both("runs the adapters of dense layers and of experts", function()
    local function new() return lora.disturb(moe.lora.apply(new_model(), { rank = 2 })) end
    local function logprobs(model)
      return select(2, model:generate({ 1, 2, 3 }, { max_new_tokens = 8, return_logprobs = true }))
    end
    assert.equal(3, (same_as_ordinary(new, logprobs)))
  end)

  local topk = moe.policy.topk {}
  local USER_CODE = {
    ["a hook"] = function(model)
      model.norm:register_forward_hook(function() end)
    end,
    ["a policy"] = function(model)
      model.layers[1].mlp.policy = function(...) return topk(...) end
    end,
    ["a method"] = function(model)
      function model.lm_head.forward(self, x) return -moe.linear(x, self.weight) end
    end,
    ["a class"] = function(model)
      local Negation = moe.nn.Module:extend("Negation")
      function Negation.forward(_, x) return -x end
      model.norm = moe.nn.Sequential { model.norm, Negation() }
    end,
    ["a callable table"] = function(model)
      model.norm = setmetatable({}, { __call = function(_, x) return -x end })
    end,
    ["experts that are modules"] = function(model)
      local function mlp() return moe.nn.MLP { d_model = 8, d_ff = 4 } end
      model.layers[1].mlp = moe.nn.MoE { d_model = 8, experts = { mlp(), mlp() } }
    end,
  }

  -- Calls `change` after the token `step`, and returns them all.
  local function streaming(step, change)
    return function(model)
      local tokens = {}
      for ids in model:stream({ 1, 2, 3 }, { max_new_tokens = 11, temperature = 0.3, seed = 1 }) do
        tokens[#tokens + 1] = ids
        if #tokens == step then change(model) end
      end
      return moe.stack(tokens)
    end
  end

  for name, change in pairs(USER_CODE) do
    it_on_both(
      ("gives way to %s, even in the middle of a stream"):format(name),
      function() assert.equal(3 + 7, (same_as_ordinary(new_model, streaming(4, change)))) end
    )
  end

  it_on_both("follows a module that is replaced in the middle of a stream", function()
    local function change(model)
      model._old_head, model.lm_head = model.lm_head, moe.nn.Linear(8, VOCABULARY)
    end
    assert.equal(3 + 2, (same_as_ordinary(new_model, streaming(4, change))))
  end)

  it_on_both("follows a setting that changes in the middle of a stream", function()
    local function change(model) model.config.logits_scaling = -1 end
    assert.equal(3 + 2, (same_as_ordinary(new_model, streaming(4, change))))
  end)

  it_on_both("reports a bad id in the prompt, which a capture is the first to wait for", function()
    local model = new_model()
    raises("embedding id 24 is out of range", model.generate, model, { 1, VOCABULARY }, { max_new_tokens = 8 })
  end)

  it_on_both("goes on with a warning where a capture is refused", function()
    local check, warnings = require "moe.util.check", {}
    local warn = check.warn
    finally(function() check.warn = warn end)
    function check.warn(message) warnings[#warnings + 1] = message end
    local function new()
      local model = new_model()
      model.norm = moe.nn.Sequential { model.norm, moe.totable, moe.tensor } -- A wait, in the library's own code.
      return model
    end
    assert.equal(6 + 1, (same_as_ordinary(new, generating(2, { max_new_tokens = 6 }))))
    assert.equal(1, #warnings)
    assert.matches("without a graph, because: .*a wait for the device", warnings[1])
  end)

  it_on_both("can be profiled", function()
    local function profiled(model) return select(2, moe.profile(generating(1, { max_new_tokens = 6 }), model)) end
    assert.equal(3, (same_as_ordinary(new_model, profiled)))
  end)

  it_on_cpu("shows a profile the operations of each replay", function()
    local function calls_of(name, tokens)
      for _, operation in ipairs(moe.profile(generating(1, { max_new_tokens = tokens }), new_model()).operations) do
        if operation.name == name then return operation.calls end
      end
    end
    assert.equal(5, calls_of("experts", 12) - calls_of("experts", 7))
  end)

  it_on_cpu("reports a fault of a replay at once, and leaves a cache that can go on", function()
    local model, cache, made = new_model(), moe.models.KVCache(), 0
    local want, weight = model:generate({ 1, 2 }, { max_new_tokens = 9 }), model.layers[1].mlp.gate.weight:detach()
    local options, saved = { max_new_tokens = 9, past_key_values = cache }, weight:clone()
    raises("logits", function()
      for _ in model:stream({ 1, 2 }, options) do
        made = made + 1
        if made == 4 then weight:fill_(0 / 0) end
      end
    end)
    assert.same({ 4, 5 }, { made, cache.length })
    weight:copy_(saved)
    equal(model:generate({ 1, 2 }, options), want)
  end)

  it_on_both("streams tokens that a tape may save", function()
    local weight, loss = moe.ones { VOCABULARY, 1 }:requires_grad_(), 0
    for ids in new_model():stream({ 1 }, { max_new_tokens = 6 }) do
      loss = loss + weight:index_select(1, ids):sum()
    end
    loss:backward()
    equal(weight.grad:sum(), 6)
  end)

  if emulator then
    it("launches once for each token, and waits only to look for an end token #cuda", function()
      local one_read = emulator.count("host_syncs", moe.item, moe.zeros({}, { device = "cuda" }))
      for reads, ends in pairs { [0] = {}, [1] = { VOCABULARY } } do
        local options = { eos_token_id = ends, temperature = 0.7, top_k = 5, top_p = 0.9, repetition_penalty = 1.1 }
        options.seed, options.attention_mask = reads == 1 and 7 or nil, moe.tensor { { 0, 1 } }
        local model = support.on("cuda", new_model)
        local next_ids = model:stream({ 1, 2 }, options)
        for _ = 1, 3 do
          next_ids()
        end
        for counter, want in pairs { launches = 1, host_syncs = reads * one_read, allocations = 0 } do
          assert.equal(want, emulator.count(counter, next_ids), counter)
        end
        local function launches(count)
          options.max_new_tokens = count
          return emulator.count("launches", model.generate, model, { 1, 2 }, options)
        end
        assert.equal(3, launches(10) - launches(7))
      end
    end)
  end
end)

describe("a graph around a call with a KVCache", function()
  local function start(batch, length)
    local model, cache = new_model():eval(), moe.models.KVCache()
    local function call(ids, options)
      options = options or {}
      options.past_key_values = cache
      return (moe.no_grad(model, ids, options))
    end
    call(moe.randint(VOCABULARY, { batch, length }))
    return call, cache, model
  end

  it_on_cuda("follows the length, when it is lowered and when the cache grows", function()
    local function story(wrap)
      moe.seed(3)
      local call, cache, model = start(16, 2) -- Room for 66 positions.
      local step, logits = wrap(call), {}
      local function steps(count)
        for _ = 1, count do
          logits[#logits + 1] = step(moe.randint(VOCABULARY, { 16, 1 }))
        end
      end
      local calls = count_calls(model, function()
        steps(3)
        cache.length = 3
        steps(1)
        call(moe.randint(VOCABULARY, { 16, 60 }))
        steps(5)
      end)
      assert.equal(69, cache.length)
      return moe.cat(logits, 2), calls
    end
    local got, calls = story(moe.graph)
    equal(got, (story(function(fn) return fn end)))
    assert.equal(5, calls) -- A warm-up and a capture for each capacity, and the long call.
  end)

  it_on_cuda("refuses what a replay could not repeat, and leaves the cache as it was", function()
    local call, cache = start(1, 2)
    local function refuses(text, count, fn)
      local step, ids = moe.graph(fn), moe.ones({ 1, count }, { dtype = "int64" })
      step(ids)
      cache.length = 2
      raises(text, step, ids)
      assert.equal(2, cache.length)
    end
    refuses("adds 2 positions to a KVCache", 2, call)
    refuses("a second call with the same KVCache", 1, function(ids) return call(ids), call(ids) end)
    refuses(
      "attention_mask with a KVCache",
      1,
      function(ids) return call(ids, { attention_mask = moe.ones { 1, 3 } }) end
    )
    refuses("setting a KVCache's length", 1, function(ids)
      cache.length = 1
      call(ids)
    end)
  end)
end)
