-- The decoder's cache and masks, generation, upcycling and freezing.
local checkpoints = require "spec.support.checkpoints"
local moe = require "moe"
local support = require "spec.support"

local close, equal, raises = support.close, support.equal, support.raises
local on_each_device = support.on_each_device(it)

local function load(case)
  local recorded = checkpoints.recorded(case)
  return moe.hf.load(checkpoints.folder(case)), recorded["in.input_ids"] or recorded["in.pixel_values"], recorded
end

local function integers(values) return moe.tensor(values, { dtype = "int64" }) end

describe("a decoder", function()
  on_each_device("gives the same logits in pieces, through a cache that has to grow", function()
    for _, case in ipairs { "mistral_window", "qwen3_moe_tied" } do
      local model, cache, pieces = load(case), moe.models.KVCache(), {}
      local ids = moe.randint(48, { 2, 70 })
      for i, piece in ipairs(ids:split({ 2, 1, 7, 1, 52, 7 }, 2)) do
        pieces[i] = moe.no_grad(model, piece, { past_key_values = cache })
      end
      local whole = moe.no_grad(model, ids)
      close(moe.cat(pieces, 2), whole, 1e-4)
      cache.length = 60
      local again = moe.no_grad(model, ids:narrow(2, 61, 10), { past_key_values = cache, logits_to_keep = 2 })
      close(again, whole:narrow(2, 69, 2), 1e-4)
    end
  end)

  on_each_device("skips padding, and routes none of it", function()
    local model, ids, recorded = load("mixtral_bf16_v4_window")
    local padded = moe.cat({ integers { { 5, 6, 7 }, { 8, 9, 10 } }, ids:long() }, 2)
    local mask = moe.arange(13):ge(3):expand(2, -1)
    local plans, logits = moe.collect(model, padded, { attention_mask = mask })
    close(logits:narrow(2, 4, 10), recorded["out.logits"], 1e-4)
    assert.equal(2 * 10 * 2, plans[1].counts:sum():item())
    equal(
      model:generate(padded, { attention_mask = mask, max_new_tokens = 8 }):narrow(2, 14, 8),
      recorded["out.greedy"]
    )
  end)

  on_each_device("gives each packed document the logits and the loss that it has alone", function()
    for _, case in ipairs { "mistral_window", "qwen3_moe_tied" } do
      local model, ids = load(case), moe.randint(48, { 1, 20 })
      local options, alone, total = { document_ids = moe.arange(20):ge(9):long() + moe.arange(20):ge(10) }, {}, 0
      options.document_ids = options.document_ids:view(1, 20)
      for i, document in ipairs(ids:split({ 9, 1, 10 }, 2)) do
        alone[i] = model(document)
        total = total + model(document, { labels = document }):item() * (document:size(2) - 1)
      end
      close(model(ids, options), moe.cat(alone, 2), 1e-4)
      close(model(ids, { document_ids = options.document_ids, labels = ids }), total / 17, 1e-4)

      local cache, pieces = moe.models.KVCache(), {}
      for i, piece in ipairs(ids:split({ 8, 1, 1, 1, 1, 8 }, 2)) do
        local so_far = options.document_ids:narrow(2, 1, cache.length + piece:size(2))
        pieces[i] = moe.no_grad(model, piece, { past_key_values = cache, document_ids = so_far })
      end
      close(moe.cat(pieces, 2), moe.cat(alone, 2), 1e-4)
    end
  end)

  it("needs memory in proportion to the length for a window, padding and documents", function()
    local model = load("mistral_window")
    local function peak(length)
      local ids, at = moe.randint(48, { 1, length }), moe.arange(length):view(1, length)
      local options = { attention_mask = at:ge(5), document_ids = at:floor_divide(100), logits_to_keep = 1 }
      local before = support.memory_at_rest()
      moe.reset_peak_memory()
      moe.no_grad(model, ids, options)
      return moe.memory().peak - before
    end
    assert.is_true(peak(16000) < 8 * peak(2000))
  end)

  it("has the same gradients with gradient_checkpointing", function()
    local model, ids = load("qwen2_moe")
    local function gradients(checkpointing)
      model.gradient_checkpointing = checkpointing
      model:train():zero_grad()
      local logits, routing_loss = model(ids)
      assert.is_true(routing_loss:item() > 0);
      (moe.cross_entropy(logits, ids) + routing_loss):backward()
      return moe.cat { model.embed_tokens.weight.grad, model.layers[1].mlp.gate.weight.grad }
    end
    close(gradients(true), gradients(false))
  end)

  it("gives the loss of its logits for labels, whatever its head", function()
    for _, case in ipairs { "granitemoe_v4_tied", "granitemoe_fused", "qwen2" } do
      local model, ids = load(case)
      local labels = moe.where(ids:lt(8), -100, ids:long())
      local function with_gradients(loss)
        model:zero_grad()
        loss:backward()
        return moe.cat {
          loss:view(1),
          (model.lm_head or model.embed_tokens).weight.grad:flatten(),
          model.norm.weight.grad,
        }
      end
      local function check_loss()
        local want = with_gradients(moe.cross_entropy(model(ids):narrow(2, 1, 9), labels:narrow(2, 2, 9)))
        close(with_gradients(model(ids, { labels = labels })), want)
        close(with_gradients(model(ids:narrow(2, 1, 9), { shift_labels = labels:narrow(2, 2, 9) })), want)
      end
      check_loss()
      model.lm_head = moe.nn.Linear(model.config.hidden_size, model.config.vocab_size)
      check_loss()
      model.lm_head:register_forward_hook(function(_, _, logits) return logits:tanh() end)
      check_loss()
    end
  end)

  it("refuses what it cannot do", function()
    local model, ids = load("qwen2")
    local cache = moe.models.KVCache()
    raises("[batch, positions], not [10]", model, ids[1])
    raises("48", model, integers { { 48 } })
    raises("attention_mask must have shape [2, 10]", model, ids, { attention_mask = moe.ones { 2, 9 } })
    raises("document_ids must have shape [2, 10]", model, ids, { document_ids = ids[1] })
    raises("labels must have shape [2, 10]", model, ids, { labels = ids[1] })
    raises("shift_labels must be token ids", model, ids, { shift_labels = ids:float() })
    raises("labels or shift_labels", model, ids, { labels = ids, shift_labels = ids })
    raises("logits_to_keep cannot go with labels", model, ids, { labels = ids, logits_to_keep = 1 })
    raises("no_grad", model, ids, { past_key_values = cache })
    moe.no_grad(model, ids, { past_key_values = cache })
    raises("a batch of another size", moe.no_grad, model, ids:narrow(1, 1, 1), { past_key_values = cache })
    raises("length must be an integer of at least 0", function() cache.length = -1 end)
    assert.equal(10, cache.length)
    local options = { model_type = "llama", vocab_size = 8, hidden_size = 8, intermediate_size = 8, num_experts = 2 }
    options.num_hidden_layers, options.num_attention_heads = 1, 2
    raises("the family llama has no setting num_experts", moe.models.Decoder, options)
  end)
end)

describe("generation", function()
  it("streams its tokens, in evaluation, and leaves the model's mode as it was", function()
    local model, ids, recorded = load("olmoe")
    local step = 0
    for tokens in model:train():stream(ids, { max_new_tokens = 3 }) do
      step = step + 1
      equal(tokens, recorded["out.greedy"]:select(2, step))
      assert.is_true(model.layers[1].mlp.experts.training and moe.is_grad_enabled())
    end
    assert.same({ 3, 0 }, { step, model.layers[1].mlp.gate.load:sum():item() })
  end)

  on_each_device("pads a row that has ended, and stops when all have", function()
    local model, ids, recorded = load("olmoe")
    local first, second = unpack(recorded["out.greedy"]:totable())
    assert.is_true(first[1] ~= second[1] and second[1] ~= second[2] and first[1] ~= second[2])
    model.generation_config.eos_token_id = { first[1], second[2] }
    equal(model:generate(ids, { pad_token_id = 0 }):narrow(2, 11, 2), { { first[1], 0 }, { second[1], second[2] } })
    assert.same({ 2, 12 }, model:generate(ids):shape())
  end)

  -- The shares of the first four tokens in draws from a model whose probabilities are 0.4, 0.3, 0.2 and 0.1.
  local function shares(options, rows)
    local model = moe.models.Decoder {
      model_type = "llama",
      vocab_size = 4,
      hidden_size = 2,
      intermediate_size = 1,
      num_hidden_layers = 1,
      num_attention_heads = 1,
    }
    function model.forward(_, ids) return moe.tensor({ 0.4, 0.3, 0.2, 0.1 }):log():expand(#ids, 1, 4) end
    options.max_new_tokens, rows = 1, rows or 4000
    return model:generate(moe.zeros({ rows, 1 }, { dtype = "int64" }), options):select(2, 2):bincount(4) / rows
  end

  on_each_device("draws by the temperature, top-k and top-p", function()
    close(shares { do_sample = true }, { 0.4, 0.3, 0.2, 0.1 }, 0.02)
    close(shares { temperature = 0.5 }, { 16 / 30, 9 / 30, 4 / 30, 1 / 30 }, 0.02)
    close(shares { top_k = 2 }, { 4 / 7, 3 / 7, 0, 0 }, 0.02)
    close(shares { top_p = 0.75 }, { 4 / 9, 3 / 9, 2 / 9, 0 }, 0.02)
    close(shares { top_k = 3, top_p = 0.75 }, { 4 / 7, 3 / 7, 0, 0 }, 0.02)
    for _, greedy in ipairs { {}, { temperature = 0 }, { temperature = 1e-60 }, { top_p = 0 }, { top_k = 1 } } do
      equal(shares(greedy, 20), { 1, 0, 0, 0 })
    end
    equal(shares({ repetition_penalty = 1.4 }, 2), { 0, 1, 0, 0 })
    equal(shares({ repetition_penalty = 1.3 }, 2), { 1, 0, 0, 0 })
  end)

  it("repeats for a seed", function()
    local model, ids = load("qwen2")
    local function draw(seed) return model:generate(ids, { temperature = 2, seed = seed, max_new_tokens = 8 }) end
    assert.is_true(draw(1):equal(draw(1)) and not draw(1):equal(draw(2)))
  end)

  it("refuses a prompt or a setting that is none", function()
    local model, ids = load("qwen2")
    raises("no tokens", model.generate, model, {})
    raises("token ids", model.generate, model, "text")
    raises("top_p", model.generate, model, ids, { top_p = 2 })
    raises("padding on the left", model.generate, model, ids, { attention_mask = moe.arange(10):lt(9):expand(2, -1) })
  end)
end)

describe("upcycling", function()
  on_each_device("keeps the output, and then trains the routers and the experts apart", function()
    for _, case in ipairs { "llama_tied_biases", "vit" } do
      local model, inputs, recorded = load(case)
      local _, layers = moe.upcycle(model, { num_experts = 4 })
      assert.same({ 2, layers[2], false }, { #layers, model.layers[2].mlp, layers[2].training })
      local logits, routing_loss = model(inputs)
      close(logits, recorded["out.logits"], 1e-4);
      (logits:square():mean() + routing_loss):backward()
      local grad = layers[1].experts.w_down.grad
      assert.is_true(layers[1].gate.weight.grad:abs():max():item() > 0 and not grad[1]:equal(grad[2]))
    end
  end)

  it("takes the chosen MLPs of any model, and keeps a shared one shared", function()
    local function mlp(activation) return moe.nn.MLP { d_model = 6, d_ff = 5, activation = activation } end
    local shared, x = mlp("swiglu"), moe.randn { 7, 6 }
    local model = moe.nn.Sequential(shared, mlp("relu"), shared, mlp("gelu"))
    local before = model(x)
    raises("layer 5 has no dense MLP", moe.upcycle, model, { layers = { 0, 5 } })
    raises("cannot go with `policy`", moe.upcycle, model, { top_k = 1, policy = moe.policy.topk {} })
    raises("top_k is 9", moe.upcycle, model, { top_k = 9 })
    moe.upcycle(model, { layers = { 0 } })
    moe.upcycle(model, { layers = function(id) return id == 3 end, top_k = 3 })
    local plans, after = moe.collect(model, x)
    close(after, before)
    assert.same({ 3, plans[1].name }, { #plans, plans[2].name })
    moe.upcycle(model)
    raises("no moe.nn.MLP", moe.upcycle, model)
  end)

  on_each_device("leaves frozen weights without a gradient, optimizer state or change", function()
    local model, ids = load("qwen3")
    local _, layers = moe.upcycle(model:requires_grad_(false))
    layers[2].experts.w_up:requires_grad_(true)
    local optimizer, before, trained = moe.optim.AdamW(model, { lr = 0.1 }), {}, {}
    for name, parameter in model:named_parameters() do
      before[name] = parameter:detach():clone()
    end
    local logits, routing_loss = model:train()(ids);
    (moe.cross_entropy(logits, ids) + routing_loss):backward()
    optimizer:step()
    local state = optimizer:state_dict().tensors
    for name, parameter in model:named_parameters() do
      local learns = parameter.requires_grad
      trained[#trained + 1] = learns and name or nil
      assert.same({ learns, learns }, { parameter.grad ~= nil, state[name .. ".exp_avg"] ~= nil }, name)
      assert.equal(learns, not parameter:equal(before[name]), name)
    end
    assert.same({ "layers.0.mlp.gate.weight", "layers.1.mlp.gate.weight", "layers.1.mlp.experts.w_up" }, trained)
  end)
end)
