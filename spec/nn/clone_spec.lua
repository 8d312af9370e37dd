local moe = require "moe"
local support = require "spec.support"

local nn, equal = moe.nn, support.equal
local it_on_each_device = support.on_each_device(it)

local function train(model, x)
  local optimizer = moe.optim.AdamW(model, { lr = 0.1 })
  for _ = 1, 2 do
    optimizer:accumulate({ x }, function() return model(x):square():mean() end)
    optimizer:step()
  end
  return (model(x))
end

local SIZES =
  { vocab_size = 11, hidden_size = 8, intermediate_size = 8, num_hidden_layers = 2, num_attention_heads = 2 }

local function decoder()
  local options = require("moe.util.check").merge(SIZES, { num_key_value_heads = 2, num_experts = 4 })
  options.model_type, options.tie_word_embeddings = "mixtral", true
  return moe.models.Decoder(options), moe.arange(6):view(2, 3)
end

describe("the clone of a module", function()
  it_on_each_device("trains as the original does, and apart from it", function()
    local policy = moe.policy.deepseek_v3 { top_k = 2, n_group = 1, topk_group = 1 }
    for _, case in ipairs {
      { nn.MoE { d_model = 4, d_ff = 6, num_experts = 4, bias = true, policy = policy }, moe.randn { 9, 4 } },
      { nn.MoE { d_model = 4, d_ff = 6, num_experts = 4, activation = moe.tanh }, moe.randn { 9, 4 } },
      { nn.MoE { d_model = 4, experts = { nn.Linear(4, 4), nn.Linear(4, 4) } }, moe.randn { 9, 4 } },
      { decoder() },
    } do
      local model, x = unpack(case)
      train(model, x)
      local copy, before = model:clone(), model:eval()(x)
      assert.equal(tostring(model), tostring(copy))
      local trained = train(copy, x)
      equal((model(x)), before)
      assert.is_false(trained:equal(before))
      model:train()
    end
  end)

  it("goes on from the same state", function()
    local model, x =
      nn.MoE {
        d_model = 4,
        d_ff = 6,
        num_experts = 4,
        policy = moe.policy.deepseek_v3 { top_k = 2, n_group = 1, topk_group = 1 },
      }, moe.randn { 9, 4 }
    train(model, x)
    local copy = model:clone()
    equal(train(copy, x), train(model, x))
    for name, tensor in pairs(model:state_dict()) do
      equal(copy:state_dict()[name], tensor)
    end
    equal(model:clone().gate.load, model.gate.load)
  end)

  it("keeps what is shared, frozen and hooked, but no gradient", function()
    local linear, calls = nn.Linear(2, 2), {}
    local model = nn.Sequential { linear, linear }
    linear.bias.requires_grad = false
    local hook = linear:register_forward_hook(function(module) table.insert(calls, module) end)
    model(moe.ones { 2 }):sum():backward()
    local copy = model:clone()
    hook:remove()
    copy(moe.ones { 2 })
    assert(copy[1] == copy[2] and copy[1] ~= linear and calls[3] == copy[1])
    assert(copy[1].weight.requires_grad and not copy[1].weight.grad and not copy[1].bias.requires_grad)
  end)

  it("is refused for a cached table", function()
    local bag = nn.CachedEmbeddingBag(10, 2, { cache_ratio = 0.5 })
    support.raises("cannot be copied", bag.clone, bag)
  end)
end)

describe("a decoder's hidden states", function()
  it("are each layer's input and the head's", function()
    local model, ids = decoder()
    local logits, _, states = model(ids, { output_hidden_states = true, logits_to_keep = 1 })
    assert.equal(3, #states)
    equal(states[1], model.embed_tokens(ids))
    support.close(moe.linear(states[3], model.embed_tokens.weight), (model(ids)))
    support.close(logits, model(ids):narrow(2, 3, 1))
    assert.equal(2, select("#", model(ids)))
  end)
end)
