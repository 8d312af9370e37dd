-- What must hold for every policy, and what sets each one apart.
local moe = require "moe"
local support = require "spec.support"

local close, equal, raises = support.close, support.equal, support.raises
local each = support.on_each_device(it)
local presets, route = moe.policy, moe.route

local EXPERTS = 8

-- Each preset with as much noise, dropping and state as it has.
local SETTINGS = {
  topk = { { top_k = 3 }, { drop_tokens = true, min_capacity = 0 }, { drop_tokens = true, drop_policy = "position" } },
  top1 = {
    { use_rts = true, noisy_gate_policy = "RSample", min_capacity = 0 },
    { use_sinkhorn = true, no_drop = true },
  },
  top2 = { { min_capacity = 1 }, { no_drop = true, dynamic_padding = true, dynamic_capacity = 3 } },
  colossal_top1 = { { noisy_gate_policy = "Jitter", select_policy = "random", min_capacity = 0 } },
  colossal_top2 = { { noisy_gate_policy = "Gaussian", drop_tks = false } },
  colossal_topk = { { top_k = 4, capacity_factor = 0.5, aux_loss_scope = "sequence" } },
  colossal_vit_top2 = { { capacity_factor = 0.7 } },
  naive = { { top_k = EXPERTS, aux_loss_coef = 1 } },
  gshard = { { capacity_factor = 0.8, aux_loss_scope = "step" } },
  switch = { {} },
  grouped_topk = {
    { top_k = 3, aux_loss_coef = 1 },
    { scoring_func = "softmax", n_group = 4, topk_group = 2, group_score = "max", use_expert_bias = false },
  },
  deepseek_v3 = { { top_k = 3, n_group = 4, topk_group = 2, aux_loss_coef = 1 } },
  expert_choice = { {} },
  top_p = { { top_p = 0.6, aux_loss_coef = 1, norm_topk_prob = true } },
  hash = { { top_k = 3 } },
}

local function layer_with(policy)
  return moe.nn.MoE { d_model = 4, d_ff = 3, num_experts = EXPERTS, bias = true, policy = policy }
end

local function call(layer, x, mask) return layer(x, { token_ids = moe.arange(#x), mask = mask }) end

-- The routes as a list of { token, expert, slot, weight }.
local function routes_of(plan)
  local tokens = plan.tokens or moe.arange(plan.num_tokens):unsqueeze(2):expand(plan.experts:shape())
  local columns = {}
  for i, column in ipairs { tokens, plan.experts, plan.slots, plan.weights } do
    columns[i] = column:detach():float():flatten()
  end
  return moe.stack(columns, 2):totable()
end

local function check_plan(layer, x, y, plan, mask)
  local counts, capacity, seen = plan.counts:totable(), plan.capacity:item(), {}
  local shares, kept = moe.zeros({ #x, EXPERTS }, { device = "cpu" }), 0
  for _, entry in ipairs(routes_of(plan)) do
    local token, expert, slot, weight = unpack(entry)
    if expert < 0 then
      assert.same({ -1, -1, 0 }, { expert, slot, weight })
    else
      assert.is_true(slot >= 0 and slot < counts[expert + 1] and counts[expert + 1] <= capacity)
      assert.is_true(mask == nil or mask[token + 1])
      for _, use in ipairs { ("slot %d of %d"):format(slot, expert), ("token %d at %d"):format(token, expert) } do
        assert(not seen[use], use .. " is used twice")
        seen[use] = true
      end
      shares[{ token + 1, expert + 1 }], kept = weight, kept + 1
    end
  end
  assert.equal(plan.counts:sum():item(), kept)
  assert.is_true(plan.loss:isfinite():item())

  -- Every expert on every token, weighted by the kept routes alone.
  local e = layer.experts
  local outputs = (x:matmul(e.w_up:t()) + e.b_up:unsqueeze(2)):relu():matmul(e.w_down:t()) + e.b_down:unsqueeze(2)
  close(y, (outputs * shares:to(x.device):t():unsqueeze(3)):sum(1))
end

local function snapshot(layer)
  local values = { load = layer.gate.load:totable() }
  for name, tensor in pairs(layer:state_dict()) do
    values[name] = tensor:totable()
  end
  return values
end

describe("every preset", function()
  it("is listed here", function()
    for name in pairs(presets) do
      assert.truthy(SETTINGS[name], name)
    end
  end)

  local names = require("moe.util.check").sorted_keys(SETTINGS)

  for _, name in ipairs(names) do
    each(name .. " makes sound plans, with and without padding", function()
      for _, options in ipairs(SETTINGS[name]) do
        for round, tokens in ipairs { 0, 1, 7, 40, 33 } do
          local layer, x = layer_with(presets[name](options)):train(round ~= 3), 2 * moe.randn { tokens, 4 } + 1
          local mask = round == 5 and moe.rand({ tokens }):lt(0.7) or nil
          local y, plan = call(layer, x, mask)
          check_plan(layer, x, y, plan, mask and mask:totable())
          moe.backward(y:sum() + plan.loss)
          assert.is_true(moe.optim.SGD(layer):step():isfinite():item())
        end
      end
    end)

    each(name .. " draws nothing and changes nothing in evaluation", function()
      for _, options in ipairs(SETTINGS[name]) do
        local layer, x = layer_with(presets[name](options)):eval(), moe.randn { 20, 4 }
        local before = snapshot(layer)
        moe.seed(2)
        call(layer, x)
        moe.optim.SGD(layer):step()
        local next_draw = moe.dropout(x, 0.5)
        moe.seed(2)
        equal(moe.dropout(x, 0.5), next_draw)
        assert.same(before, snapshot(layer))
      end
    end)

    each(name .. " is repeated exactly by recompute and by replay", function()
      local function run(wrap)
        moe.seed(3)
        local layer, x = layer_with(presets[name](SETTINGS[name][#SETTINGS[name]])), moe.randn { 20, 4 }
        local plans, y = moe.collect(function() return wrap(call, layer, x) + wrap(call, layer, -x) end)
        moe.backward(y:square():sum() + plans.loss)
        moe.optim.SGD(layer, { lr = 0.1 }):step()
        return layer, x
      end
      local layer, x = run(function(fn, ...) return fn(...) end)
      local again = run(moe.recompute)
      equal(again.gate.load, layer.gate.load)
      for key, tensor in pairs(layer:state_dict()) do
        close(again:state_dict()[key], tensor)
      end
      local recording, _, plan = route.record(call, layer, x)
      local _, replayed = route.replay(recording, layer, moe.randn { 20, 4 }, { token_ids = moe.arange(20):flip(1) })
      equal(replayed.experts, plan.experts)
      assert.same(plan:stats(), replayed:stats())
    end)

    if name ~= "hash" then
      each(name .. " breaks ties towards the lower id", function()
        local plan = route.apply(presets[name](SETTINGS[name][1]), moe.zeros { 8, EXPERTS }, { training = false })
        local chosen = name == "expert_choice" and plan.tokens:view(EXPERTS, -1) or plan.chosen
        equal(chosen, moe.arange(chosen:size(2)):expand(chosen:shape()):where(chosen:ge(0), -1))
      end)
    end

    each(name .. " is named when the logits are not finite, and no weight changes", function()
      local layer = layer_with(presets[name](SETTINGS[name][1]))
      local optimizer, before = moe.optim.AdamW(layer), layer.experts.w_up:detach():clone()
      for _, bad in ipairs { 0 / 0, math.huge } do
        local x = moe.randn { 6, 4 }
        x[{ 2, 3 }] = bad
        raises({ "logits are not finite", name }, function()
          local y, plan = call(layer, x)
          moe.backward(y:sum() + plan.loss)
          optimizer:step()
        end)
        equal(layer.experts.w_up, before)
      end
      optimizer:zero_grad()
      assert.equal(0, optimizer:step():item())
    end)
  end
end)

describe("noise", function()
  local TOKENS = 20000

  -- What a policy added to logits (0, 0), as the log of the ratio of the two experts' weights.
  local function spread(policy, logits)
    local plan = route.apply(policy, moe.tensor({ logits }):expand(TOKENS, 2))
    local first = plan.weights:select(2, 1)
    return ((first / (1 - first)):log() * (1 - 2 * plan.experts:select(2, 1))):std():item()
  end

  it("has the stated size", function()
    moe.seed(1)
    local roomy = 2
    assert.near(
      2 ^ 0.5 / 4,
      spread(presets.colossal_top1 { noisy_gate_policy = "Gaussian", capacity_factor = roomy }, { 0, 0 }),
      0.01
    )
    assert.near(2 ^ 0.5 / 4, spread(presets.colossal_vit_top2(), { 0, 0 }), 0.01)
    assert.near(
      100 * 0.02 / 6 ^ 0.5,
      spread(presets.colossal_top1 { noisy_gate_policy = "Jitter", capacity_factor = roomy }, { 100, 100 }),
      0.02
    )
    assert.near(0.2 / 6 ^ 0.5, spread(presets.switch { capacity_factor = roomy }, { 0, 0 }), 0.002)
  end)

  it("makes RSample a sample from the softmax, and leaves the weights clean", function()
    moe.seed(1)
    local probs = moe.tensor { 0.6, 0.3, 0.1 }
    local plan =
      route.apply(presets.top1 { noisy_gate_policy = "RSample", no_drop = true }, probs:log():expand(TOKENS, 3))
    close(plan.counts / TOKENS, probs, 0.01)
    close(plan.weights, probs[plan.experts])
  end)

  it("gives each token the same chance under random selection, and gshard's second choice twice its weight", function()
    moe.seed(1)
    local logits = moe.tensor({ 0.8, 0.2 }):log():expand(TOKENS, 2)
    local kept = route.apply(presets.top1 { use_rts = true }, logits).kept
    close(kept:view(4, -1):mean(2), { 0.5, 0.5, 0.5, 0.5 }, 0.02)
    close(route.apply(presets.gshard(), logits).kept:mean(1), { 1, 0.4 }, 0.01)
  end)
end)

describe("a preset", function()
  each("keeps two of eight tokens that want one expert, or all with room to spare", function()
    local layer, x = moe.nn.MoE { d_model = 4, d_ff = 4, num_experts = 4, bias = true }, moe.rand { 8, 4 }
    moe.no_grad(moe.copy_, layer.gate.weight, moe.tensor { { 1 }, { 0 }, { 0 }, { 0 } })
    layer.policy = presets.topk { top_k = 1 }
    local dropless = layer(x)
    for _, drop_policy in ipairs { "probs", "position" } do
      local options = { top_k = 1, drop_tokens = true, drop_policy = drop_policy, min_capacity = 0 }
      layer.policy = presets.topk(options)
      local y, plan = layer(x)
      assert.same({ 2, 0.75 }, { plan.kept:sum():item(), plan:stats().dropped })
      close(y, dropless * plan.kept)
      options.capacity_factor = 8
      layer.policy = presets.topk(options)
      close(layer(x), dropless)
    end
  end)

  each("top1 pads to an estimate that it renews every 19th call", function()
    local layer = layer_with(presets.top1 { no_drop = true, dynamic_padding = true, dynamic_capacity = 10 })
    local function capacity(tokens) return select(2, layer(moe.ones { tokens, 4 })).capacity:item() end
    for tokens = 1, 19 do
      assert.equal(math.max(10, tokens), capacity(tokens))
    end
    assert.equal(20 + 17, capacity(1))
  end)

  each("top1 with Sinkhorn evens out what a plain choice would not, padding or no", function()
    local logits = moe.randn { 200, 4 } + moe.tensor { 3, 0, 0, 0 }
    local policy = presets.top1 { use_sinkhorn = true, no_drop = true }
    local plan = route.apply(policy, logits)
    assert.is_true(plan:stats().imbalance < 0.3)
    assert.is_true(route.apply(policy, logits, { training = false }):stats().imbalance > 2)
    local padded = route.apply(policy, moe.cat { logits, logits + 9 }, { mask = moe.arange(400):lt(200) })
    equal(padded.experts:narrow(1, 1, 200), plan.experts)
  end)

  each("deepseek_v3 raises an idle expert's bias from 0.5 to 0.6 in a hundred steps of a bfloat16 model", function()
    local layer = layer_with(presets.deepseek_v3 { top_k = 2, n_group = 1, topk_group = 1 }):to("bfloat16")
    layer.policy.expert_bias:copy_(moe.tensor { 9, 9, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5 })
    local optimizer, x = moe.optim.SGD(layer), moe.ones({ 1, 4 }, { dtype = "bfloat16" })
    for _ = 1, 100 do
      layer(x)
      optimizer:step()
    end
    close(layer.policy.expert_bias:at(2), 0.6)
  end)

  each("reports one token's NaNs, one NaN and one infinity, and its ids stay distinct and in range", function()
    for _, poison in ipairs { { { 2 }, 0 / 0 }, { { 2, 5 }, 0 / 0 }, { { 2, 5 }, math.huge } } do
      local logits = moe.randn { 3, EXPERTS }
      logits[poison[1]] = poison[2]
      raises("logits are not finite", route.apply, presets.topk(), logits)
      equal(route.choose(logits, 2):one_hot(EXPERTS):any(2):sum(2), { 2, 2, 2 })
    end
  end)

  each("expert_choice gives each expert its best tokens", function()
    local plan =
      route.apply(presets.expert_choice { capacity_factor = 1 }, moe.tensor { { 1, 0 }, { 3, 0 }, { 2, 0 }, { 0, 0 } })
    equal(moe.stack { plan.experts, plan.tokens }, { { 0, 0, 1, 1 }, { 1, 2, 3, 0 } })
    close(plan.weights, moe.tensor({ 3, 2, 0, -1 }):sigmoid())
  end)

  each("top_p takes experts until their mass reaches p", function()
    local logits = moe.tensor({ { 0.1, 0.8, 0.1 }, { 0.3, 0.25, 0.45 }, { 0.34, 0.33, 0.33 } }):log()
    equal(route.apply(presets.top_p { top_p = 0.7 }, logits).experts, { { 1, -1, -1 }, { 2, 0, -1 }, { 0, 1, 2 } })
    equal(route.apply(presets.top_p { top_p = 0 }, logits).counts, { 1, 1, 1 })
  end)

  each("hash goes by the id alone, evenly", function()
    local function experts(ids) return route.apply(presets.hash(), moe.randn { #ids, 5 }, { token_ids = ids }) end
    local ids = moe.arange(1000)
    equal(experts(ids:flip(1)).experts:flip(1), experts(ids).experts)
    assert.is_true(experts(5 * ids):stats().imbalance < 0.05)
    raises({ "token_ids", "policy hash" }, route.apply, presets.hash(), moe.ones { 1, 2 })
  end)

  it("refuses options that are unknown, contradictory or too large", function()
    local logits = moe.ones { 2, 4 }
    raises("top2: unknown option 'use_rts'", presets.top2, { use_rts = true })
    raises("switch: top_k must be 1, not 2", presets.switch, { top_k = 2 })
    raises("top1: dynamic_padding needs no_drop", presets.top1, { dynamic_padding = true })
    raises("colossal_top2: select_policy 'random' needs top_k = 1", presets.colossal_top2, { select_policy = "random" })
    raises({ "ids 0 to 3 once", "top1" }, route.apply, presets.top1 { reshape_index_select = { 0, 1, 1, 2 } }, logits)
    raises({ "cannot choose 5 of only 4", "policy naive" }, route.apply, presets.naive { top_k = 5 }, logits)
    raises("deepseek_v3: 4 experts must form n_group = 8", route.apply, presets.deepseek_v3(), logits)
  end)
end)

describe("a user's policy", function()
  each("is named with the cause when its plan is bad or it raises", function()
    local function one(logits, changes)
      local options = { experts = logits:argmax(2, true), weights = logits:narrow(2, 1, 1) }
      for key, value in pairs(changes) do
        options[key] = value
      end
      return route.plan(options)
    end
    for cause, policy in pairs {
      ["expert id 99 is out of range"] = function(l)
        return one(l, { experts = moe.full({ 3, 1 }, 99, { dtype = "int64" }) })
      end,
      ["experts must have shape [3, k]"] = function(l) return one(l, { experts = l:argmax(2) }) end,
      ["capacity must be an integer of at least 0, not -1"] = function(l) return one(l, { capacity = -1 }) end,
      ["for 3 tokens and 9 experts"] = function(l) return one(l, { num_experts = 9 }) end,
      ["but got nil"] = function() end,
      ["no luck"] = function() error("no luck") end,
    } do
      moe.synchronize()
      raises({ cause, "policy mine" }, layer_with(route.named("mine", policy)), moe.randn { 3, 4 })
    end
  end)
end)

describe("a balance loss", function()
  local function trained(scope, parts)
    moe.seed(1)
    local layer, x = layer_with(presets.topk { aux_loss_coef = 1, aux_loss_scope = scope }), moe.randn { 4, 8, 4 }
    local loss = moe.optim
      .SGD(layer)
      :accumulate(x:chunk(parts), function(batch) return select(2, layer(batch)).loss, 8 * #batch end)
    return loss, layer.gate.weight.grad
  end

  each("per sequence does not depend on the micro-batches", function()
    local loss, grad = trained("sequence", 1)
    for _, parts in ipairs { 2, 4 } do
      local split_loss, split_grad = trained("sequence", parts)
      close(split_loss, loss)
      close(split_grad, grad, 1e-5, 0.1)
    end
    close(trained("batch", 4), loss)
    assert.is_true(trained("batch", 1):item() < loss:item() - 0.01)
  end)

  each("per step counts the step's earlier calls, and starts afresh after it", function()
    local layer = moe.nn.MoE {
      d_model = 2,
      d_ff = 2,
      num_experts = 2,
      policy = presets.topk { top_k = 1, aux_loss_coef = 1, aux_loss_scope = "step" },
    }
    moe.no_grad(moe.copy_, layer.gate.weight, moe.eye(2))
    local function loss(probs) return select(2, layer(moe.tensor({ probs }):log())).loss end
    close(loss { 0.75, 0.25 }, 1.5)
    close(loss { 0.25, 0.75 }, 1)
    moe.optim.SGD(layer):step()
    close(loss { 0.25, 0.75 }, 1.5)
  end)
end)

describe("a replay", function()
  each("takes the recorded routes, with weights that still train the gate", function()
    local layer, x = layer_with(presets.top2()), moe.randn { 12, 4 }
    local recording, y = route.record(layer, x)
    close(route.replay(recording, layer, x), y)
    moe.no_grad(moe.mul_, layer.gate.weight, -1)
    local replayed, plan = route.replay(recording, moe.recompute, layer, x)
    equal(plan.experts, recording[1].experts)
    replayed:square():sum():backward()
    assert.is_true(layer.gate.weight.grad:ne(0):any():item())
    raises("of 12 tokens", route.replay, recording, layer, x:narrow(1, 1, 3))
    raises("only 1 layer calls", route.replay, recording, function() return layer((layer(x))) end)
    raises("only 0 were made", route.replay, recording, function() end)
  end)
end)
