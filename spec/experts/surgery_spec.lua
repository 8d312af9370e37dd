local checkpoints = require "spec.support.checkpoints"
local moe = require "moe"
local support = require "spec.support"

local nn, surgery, close, equal, raises = moe.nn, moe.surgery, support.close, support.equal, support.raises
local it_on_each_device = support.on_each_device(it)

local function new_layer(policy)
  return nn.MoE { d_model = 4, d_ff = 6, num_experts = 6, gated = true, bias = true, policy = policy }:eval()
end

-- The layer's output if only these experts may be chosen.
local function restricted(layer, x, ids)
  local allowed = moe.tensor(ids, { dtype = "int64" }):bincount(6):bool()
  return layer.experts(x, moe.route.apply(layer.policy, moe.where(allowed, layer.gate(x), -1e4)))
end

describe("the usage of experts", function()
  it_on_each_device("is that of each expert run alone, whatever the form of the plan", function()
    for _, policy in ipairs { moe.policy.topk { drop_tokens = true, min_capacity = 1 }, moe.policy.expert_choice {} } do
      local layer, x = new_layer(policy), moe.randn { 12, 4 }
      local usage, weights =
        surgery.usage(layer, function() return layer(x), layer(x) end)[1], select(2, layer(x)).dense_weights
      equal(usage.counts, 2 * weights:gt(0):sum(1))
      close(usage.weights, 2 * weights:sum(1))
      for id = 0, 5 do
        local plan =
          moe.route.plan { experts = moe.full({ 12, 1 }, id, { dtype = "int64" }), weights = moe.ones { 12, 1 } }
        local own = weights:at(id, 2)
        close(usage.saliency:at(id), (own * layer.experts(x, plan):norm(2, 2)):sum() / own:gt(0):sum():maximum(1))
      end
      assert.is_nil(layer._hooks)
    end
  end)
end)

describe("surgery", function()
  it_on_each_device("prunes the lowest experts, as if they could not be chosen", function()
    for _, by in ipairs { "saliency", "counts", "weights" } do
      local layer, x = new_layer(), moe.randn { 20, 4 }
      layer.experts.w_up.requires_grad = false
      local original, usage = layer:clone(), surgery.usage(layer, layer, x)
      local kept = surgery.prune(layer, usage, { num_experts = 4, by = by })[1]
      local scores = usage[1][by]
      equal(scores[moe.tensor(kept, { dtype = "int64", device = "cpu" })]:sort(1, true), (scores:topk(4)))
      close(layer(x), restricted(original, x, kept))
      assert(not layer.experts.w_up.requires_grad and layer.experts.w_down.requires_grad and not layer.experts.training)
    end
  end)

  it("merges an expert into the one with the most similar gate, by their routes", function()
    local layer = nn.MoE { d_model = 2, d_ff = 1, num_experts = 3 }
    layer.gate.weight:detach():copy_(moe.tensor { { 1, 0 }, { 0, 1 }, { 1, 9 } })
    layer.experts.w_up:detach():copy_(moe.tensor({ 1, 2, 6 }):view(3, 1, 1))
    local usage = { { name = "", counts = moe.tensor { 1.5, 2.5, 0.5 } } }
    assert.same({ { 0, 1 } }, surgery.merge(layer, usage, { num_experts = 2, by = "counts" }))
    close(layer.experts.w_up:flatten(), { 1, 1, 3, 3 })
    equal(layer.gate.weight, { { 1, 0 }, { 0, 1 } })
  end)

  it("leaves a config and an export that are true", function()
    for _, case in ipairs { "mixtral", "qwen2_moe", "qwen3_moe_tied", "granitemoe_fused" } do
      local model, folder, ids =
        moe.hf.load(checkpoints.folder(case)), support.scratch_folder(finally), moe.arange(23) % 7
      surgery.set_top_k(model, 3)
      surgery.prune(model, surgery.usage(model, model.perplexity, model, ids), { num_experts = 3 })
      assert.same({ 3, 3 }, { model.config.num_experts, model.config.num_experts_per_tok })
      assert.equal("", (checkpoints.warnings(moe.hf.save, folder, model)))
      local loaded = moe.hf.load(folder)
      assert.same(model.config, loaded.config)
      assert.equal(model:perplexity(ids), loaded:perplexity(ids))
    end
  end)

  it("names what it cannot do, and then changes no layer", function()
    local stateful = { forward = function(_, ...) return moe.policy.topk {}(...) end }
    local model, x = nn.Sequential { new_layer(), new_layer(stateful) }, moe.randn { 5, 4 }
    local usage, first = surgery.usage(model, model, x), model[1]
    raises({ "'1'", "state" }, surgery.prune, model, usage, { num_experts = 4 })
    raises({ "'1'", "no preset" }, surgery.set_top_k, model, 3)
    assert.same({ 5, 2 }, select(2, first(x)).experts:shape())
    assert.equal(6, first.experts.num_experts)
    raises("measure it again", surgery.prune, first, usage, { num_experts = 4 })
    usage = surgery.usage(first, first, x)
    raises("routes each token to 2", surgery.prune, first, usage, { num_experts = 1 })
    raises("only 6 experts", surgery.merge, first, usage, { num_experts = 7 })
    raises("has not called the layer '1'", surgery.usage, model, first, x)
    raises("no moe.nn.MoE", surgery.set_top_k, nn.Linear(1, 1), 1)
  end)
end)

describe("perplexity", function()
  it("predicts each token once, in windows", function()
    local model, ids, total = moe.hf.load(checkpoints.folder("mixtral")), moe.arange(12) * 5 % 11, 0
    for _, window in ipairs { { 1, 4 }, { 5, 4 }, { 9, 3 } } do
      local logits = model(ids:narrow(1, unpack(window)):unsqueeze(1))
      total = total
        + moe.cross_entropy(logits[1], ids:narrow(1, window[1] + 1, window[2]), { reduction = "sum" }):item()
    end
    for _, batch_size in ipairs { 1, 5 } do
      assert.near(
        total / 11,
        math.log(model:train():perplexity(ids:totable(), { length = 4, batch_size = batch_size })),
        1e-5
      )
    end
    assert.is_true(model.training)
    raises("at least 2 ids", model.perplexity, model, { 1 })
  end)
end)
