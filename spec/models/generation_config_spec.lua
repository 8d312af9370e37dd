-- The settings of `generate`, given in a call or stored with the model. The expected tokens are from transformers 5.27.
local checkpoints = require "spec.support.checkpoints"
local moe = require "moe"
local support = require "spec.support"

local equal, raises = support.equal, support.raises
local on_each_device = support.on_each_device(it)

local PROMPT, GREEDY = { 1, 5, 9, 2, 7 }, { 14, 21, 21, 21, 21, 21, 14, 21, 21, 21 }

local function load(stored)
  local model = moe.hf.load(checkpoints.folder("qwen2"))
  model.generation_config = stored or {}
  return model
end

local function new_tokens(model, options)
  local ids = model:generate(PROMPT, options)[1]:totable()
  return { unpack(ids, #PROMPT + 1) }
end

describe("generate", function()
  on_each_device("follows the lengths and the bans, from the call or the model", function()
    for _, case in ipairs {
      { { max_length = 8 }, { 14, 21, 21 } },
      { { no_repeat_ngram_size = 1 }, { 14, 21, 8, 42, 18, 25, 26, 23, 20, 32 } },
      { { no_repeat_ngram_size = 2 }, { 14, 21, 21, 18, 18, 14, 14, 8, 42, 21 } },
      { { suppress_tokens = { 14, 21, 500 } }, { 25, 18, 20, 8, 20, 20, 25, 20, 20, 20 } },
      { { begin_suppress_tokens = { 14 } }, { 25, 21, 21, 21, 21, 21, 18, 14, 21, 14 } },
      { { bad_words_ids = { { 21, 21 } } }, { 14, 21, 8, 21, 20, 14, 14, 21, 8, 21 } },
      { { eos_token_id = 21, bad_words_ids = { { 21 } } }, { 14, 21 } },
      { { eos_token_id = 21, min_new_tokens = 4 }, { 14, 18, 18, 18, 14, 21 } },
      { { eos_token_id = 21, min_length = 7 }, { 14, 18, 18, 18, 14, 21 } },
    } do
      local settings, want = unpack(case)
      settings.max_new_tokens = not settings.max_length and 10 or nil
      assert.same(want, new_tokens(load(), settings))
      assert.same(want, new_tokens(load(settings)))
    end
  end)

  it("lets a length in the call outrank a stored one", function()
    assert.equal(2, #new_tokens(load { max_new_tokens = 9 }, { max_length = 7 }))
    assert.equal(9, #new_tokens(load { max_length = 7 }, { max_new_tokens = 9 }))
    raises("max_length = 5 leaves no room", new_tokens, load { max_length = 5 })
  end)

  it("reads the settings of sampling only when it samples", function()
    local model = load { top_k = -1, typical_p = 0.5, max_new_tokens = 10 }
    assert.same(GREEDY, new_tokens(model))
    raises("typical_p", new_tokens, model, { do_sample = true })
    model.generation_config.typical_p = 1
    raises("generation_config: top_k", new_tokens, model, { do_sample = true })
    assert.same(GREEDY, new_tokens(model, { top_k = 1 }))
  end)

  it("refuses by name a stored way of decoding that is not built", function()
    for key, value in pairs {
      num_beams = 4,
      penalty_alpha = 0.6,
      forced_eos_token_id = 2,
      sequence_bias = { { { 3 }, 1 } },
      cache_implementation = "quantized",
    } do
      raises({ key, "not supported" }, new_tokens, load { [key] = value })
    end
    assert.same(GREEDY, new_tokens(load { num_beams = 1, length_penalty = 2, max_new_tokens = 10 }))
    assert.matches("'temprature'", (checkpoints.warnings(new_tokens, load { temprature = 2, max_new_tokens = 1 })))
  end)

  -- How many different tokens are drawn from 60, of which each is 2% less likely than the one before.
  local function variety(stored, options)
    local sizes = { model_type = "llama", vocab_size = 60, hidden_size = 2, intermediate_size = 1 }
    sizes.num_hidden_layers, sizes.num_attention_heads, options.max_new_tokens, options.seed = 1, 1, 1, 1
    local model = moe.models.Decoder(sizes)
    function model.forward(_, ids) return (moe.arange(60) * math.log(0.98)):expand(#ids, 1, 60) end
    model.generation_config = stored
    local tokens = model:generate(moe.zeros({ 3000, 1 }, { dtype = "int64" }), options):select(2, 2)
    return tokens:bincount(60):gt(0):sum():item()
  end

  it("samples by min_p, and from the 50 likeliest where a stored config leaves top_k out", function()
    assert.equal(6, variety({}, { min_p = 0.9 }))
    assert.equal(6, variety({}, { min_p = 0.9, top_k = 20 }))
    assert.equal(50, variety({ do_sample = true }, {}))
    assert.equal(60, variety({ do_sample = true, top_k = 0 }, {}))
    assert.equal(60, variety({}, { do_sample = true }))
  end)

  it("takes pad tokens on the left for padding, unless they are end tokens too", function()
    local padded = { 0, 0, 0, unpack(PROMPT) }
    local function continuation(stored)
      return load(stored):generate(padded, { max_new_tokens = 10 })[1]:narrow(1, 9, 10)
    end
    equal(continuation { pad_token_id = 0 }, GREEDY)
    equal(continuation { pad_token_id = 0, eos_token_id = 0 }, continuation {})
    assert.are_not.same(GREEDY, continuation({}):totable())
    assert.matches("pad_token_id", (checkpoints.warnings(continuation, { pad_token_id = 9 })))
  end)
end)
