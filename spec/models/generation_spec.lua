-- Batches of prompts, stop strings, log-probabilities, logits processors, and a cache that is kept between calls.
local checkpoints = require "spec.support.checkpoints"
local moe = require "moe"
local support = require "spec.support"

local close, equal, raises = support.close, support.equal, support.raises
local on_each_device = support.on_each_device(it)

local PROMPT = { 1, 5, 9, 2, 7 }

local function load() return moe.hf.load(checkpoints.folder("qwen2")) end

local function last(tensor, count) return tensor:narrow(2, tensor:size(2) - count + 1, count) end

describe("generate", function()
  on_each_device("pads prompts of different lengths on the left", function()
    local model, prompts = load(), { { 0, 3 }, PROMPT }
    local ids = model:generate(prompts, { max_new_tokens = 3, pad_token_id = 3 })
    equal(ids[1]:narrow(1, 1, 5), { 3, 3, 3, 0, 3 })
    for row, prompt in ipairs(prompts) do
      equal(last(ids, 3)[row], last(model:generate(prompt, { max_new_tokens = 3 }), 3)[1])
    end
    equal(last(model:generate(prompts, { max_new_tokens = 3 }), 3), last(ids, 3))
  end)

  it("draws several continuations of each prompt, in consecutive rows", function()
    local model, options = load(), { max_new_tokens = 6, temperature = 2, seed = 1 }
    local want = model:generate({ { 4 }, { 4 }, PROMPT, PROMPT }, options)
    model.generation_config.num_return_sequences = 2
    equal(model:generate({ { 4 }, PROMPT }, options), want)
    assert.is_false(want[3]:equal(want[4]))
    raises("num_return_sequences = 2 needs sampling", model.generate, model, PROMPT)
  end)

  on_each_device("gives log-probabilities after the filters or before them, and 0 after a row's end", function()
    local model = load()
    local options = { max_new_tokens = 3, temperature = 2, top_k = 4, seed = 1, return_logprobs = true }
    local ids, processed = model:generate({ PROMPT, PROMPT }, options)
    local logits, new = moe.no_grad(model, ids):narrow(2, #PROMPT, 3), last(ids, 3):unsqueeze(3)
    local kept = moe.where(logits:lt(logits:topk(4, 3):narrow(3, 4, 1)), -math.huge, logits)
    close(processed, (kept / 2):log_softmax(3):gather(3, new):squeeze(3), 1e-4)

    options.logprobs_mode = "raw"
    local raw, streamed = logits:log_softmax(3):gather(3, new):squeeze(3), {}
    for _, logprobs in model:stream({ PROMPT, PROMPT }, options) do
      streamed[#streamed + 1] = logprobs
    end
    close(moe.stack(streamed, 2), raw, 1e-4)

    options = { max_new_tokens = 3, eos_token_id = 14, return_logprobs = true }
    equal(select(2, model:generate({ PROMPT, { 4 } }, options))[1]:ne(0):long(), { 1, 0, 0 })
  end)

  it("calls each logits processor in turn, after the bans and before the filters", function()
    local model, inputs = load(), {}
    local function watch(input_ids, logits)
      inputs[#inputs + 1] = input_ids
      assert.equal(-math.huge, logits[1][1]:item())
    end
    local function count_up(so_far, logits) return logits:scatter(2, last(so_far, 1) + 1, moe.full({ 2, 1 }, 99)) end
    local options = { max_new_tokens = 3, top_k = 1, suppress_tokens = { 0 }, logits_processor = { watch, count_up } }
    local ids = model:generate({ { 4 }, { 9, 20 } }, options)
    equal(ids, { { 0, 4, 5, 6, 7 }, { 9, 20, 21, 22, 23 } })
    equal(inputs[3], ids:narrow(2, 1, 4))
  end)

  it("names what is wrong with its arguments", function()
    local model, tokenizer = load(), moe.hf.byte_tokenizer()
    for cause, options in pairs {
      ["must return logits of shape"] = { logits_processor = function(_, logits) return logits[1] end },
      ["logits_processor must be a function"] = { logits_processor = { 3 } },
      ["needs the option tokenizer"] = { stop_strings = "." },
      ["empty string"] = { stop_strings = { ".", "" }, tokenizer = tokenizer },
      ["stop_strings must be a string"] = { stop_strings = 3, tokenizer = tokenizer },
      ["must be a moe.Tokenizer"] = { tokenizer = {} },
      ["must be a moe.models.KVCache"] = { past_key_values = {} },
    } do
      raises(cause, model.generate, model, PROMPT, options)
    end
    raises("prompt 2 has no tokens", model.generate, model, { { 1 }, {} })
    raises("take no attention_mask", model.generate, model, { { 1 }, { 1, 2 } }, { attention_mask = moe.ones { 2, 2 } })
  end)
end)

describe("stop strings", function()
  local tokenizer = moe.hf.byte_tokenizer()

  -- Each row is made to go on with its text, whose bytes are the ids.
  local function recite(prompts, texts, stop_strings)
    local sizes = { model_type = "llama", vocab_size = 256, hidden_size = 2, intermediate_size = 1 }
    sizes.num_hidden_layers, sizes.num_attention_heads = 1, 1
    local model, rows, made = moe.models.Decoder(sizes), {}, 0
    local function force(_, logits)
      made = made + 1
      for row, text in ipairs(texts) do
        logits[row][text:byte(made) + 1]:fill_(99)
      end
    end
    for row, prompt in ipairs(prompts) do
      rows[row] = { prompt:byte(1, -1) }
    end
    model.generation_config = { stop_strings = stop_strings, pad_token_id = ("_"):byte() }
    local ids = model:generate(rows, { max_new_tokens = #texts[1], tokenizer = tokenizer, logits_processor = force })
    for row, tokens in ipairs(ids:totable()) do
      rows[row] = string.char(unpack(tokens))
    end
    return rows
  end

  it(
    "end each row at the token that completes one",
    function()
      assert.same({ "_ab%.__", "abcdeé" }, recite({ "a", "ab" }, { "b%.cdef", "cdeéfg" }, { "%.", "é", "b." }))
    end
  )

  it("may start in the prompt, but not end in it or start in its padding", function()
    assert.same({ "stop" }, recite({ "sto" }, { "ps" }, "stop"))
    assert.same({ "stopped" }, recite({ "stop" }, { "ped" }, "stop"))
    assert.same({ "_abc", "aabc" }, recite({ "a", "aa" }, { "bc", "bc" }, "_ab"))
  end)
end)

describe("a cache that is kept between calls", function()
  local model, cache

  local function start()
    model, cache = load(), moe.models.KVCache()
    return model:generate(PROMPT, { max_new_tokens = 3, past_key_values = cache })[1]:totable()
  end

  -- Checks a call against one with no cache, and returns how many positions of the prompt the model read.
  local function positions_read(prompt)
    local options, count = { max_new_tokens = 2, return_logprobs = true }, nil
    local want_ids, want = model:generate(prompt, options)
    local hook = model.embed_tokens:register_forward_hook(function(_, _, x) count = count or x:size(2) end)
    options.past_key_values = cache
    local ids, got = model:generate(prompt, options)
    hook:remove()
    equal(ids, want_ids)
    close(got, want, 1e-4)
    return count
  end

  on_each_device("is read from where the prompt differs", function()
    local ids = start()
    table.insert(ids, 3)
    assert.equal(2, positions_read(ids))
    assert.equal(1, positions_read(ids))
    ids[4] = 11
    assert.equal(6, positions_read(ids))
    assert.equal(1, positions_read { 1, 5 })
    assert.equal(3, positions_read { 5, 5, 5 })
  end)

  it("keeps what all the rows of a batch share with it, padding included", function()
    start()
    assert.equal(5, positions_read { PROMPT, { 3, 4, 5 } })
    assert.equal(3, positions_read { { 1, 5, 9, 2, 7, 8, 8 }, { 3, 4, 6, 8, 8 } })
    assert.equal(7, positions_read { { 1, 5, 9, 2, 7, 8, 8 }, { 0, 0, 3, 4, 6, 8, 8 } })
  end)

  on_each_device("holds the tokens of a stream that was abandoned", function()
    local ids = start()
    for token in model:stream(ids, { past_key_values = cache, max_new_tokens = 20 }) do
      table.insert(ids, token:item())
      if #ids == 12 then break end
    end
    assert.equal(1, positions_read(ids))
  end)

  on_each_device("starts again after a direct call, in a graph too, but follows a crop", function()
    local ids, other = start(), moe.tensor({ { 30 } }, { dtype = "int64" })
    local step = moe.graph(function(x) return (moe.no_grad(model, x, { past_key_values = cache })) end)
    for _ = 1, 3 do -- An ordinary call, the capture and a replay.
      cache:crop(6)
      step(other)
      assert.equal(8, positions_read(ids))
    end
    cache:crop(3)
    assert.equal(5, positions_read(ids))
  end)

  it("starts again for another model, or for changed weights", function()
    local ids = start()
    model.layers[1].self_attn.k_proj.weight:detach():mul_(3)
    assert.equal(8, positions_read(ids))
    model = load()
    assert.equal(8, positions_read(ids))
  end)

  it("stops a stream whose cache has been used meanwhile", function()
    start()
    local next_ids = model:stream(PROMPT, { past_key_values = cache })
    positions_read { 3, 4 }
    equal(next_ids(), { 14 })
    positions_read { 3, 4, 5, 6 }
    raises("something else has used past_key_values", next_ids)
  end)
end)
