-- Looking inside a model, and resetting its parts.
local moe = require "moe"
local support = require "spec.support"

local each, equal = support.on_each_device(it), support.equal

local function small_layer(policy)
  return moe.nn.MoE { d_model = 4, d_ff = 3, num_experts = 4, bias = true, policy = policy }
end

describe("a hook", function()
  each("sees a module's arguments and results, on userdata too, until it is removed", function()
    local layer, x, seen = small_layer(), moe.randn { 5, 4 }, {}
    local hook = layer.gate:register_forward_hook(function(...) seen[#seen + 1] = { ... } end)
    layer(x)
    hook:remove()
    hook:remove()
    layer(x)
    assert.same({ 1, true }, { #seen, seen[1][1] == layer.gate })
    equal(seen[1][2][1], x)
    equal(seen[1][3], layer.gate(x))
  end)

  it("may replace them, in order, and may remove itself", function()
    local layer, x = small_layer(), moe.randn { 5, 4 }
    local want, once = layer(-x), nil
    layer:register_forward_pre_hook(function(_, arguments) return -arguments[1] end)
    once = layer:register_forward_hook(function(_, _, y)
      once:remove()
      return y + 1
    end)
    layer:register_forward_hook(function(_, _, y) return 2 * y end)
    local y, plan = layer(x)
    equal(y, 2 * (want + 1))
    equal(layer(x), 2 * want)
    assert.equal(5, plan.num_tokens)
  end)
end)

local function train_once(layer, optimizer, x)
  optimizer:zero_grad()
  local y, plan = layer(x)
  y:square():sum():backward()
  optimizer:step()
  return plan
end

local function first_three(logits)
  local weights, experts = logits:narrow(2, 1, 3):softmax(-1):topk(2, -1)
  return moe.route.plan { experts = experts, weights = weights }
end

describe("an expert", function()
  each("has a gradient norm, which is 0 if it had no token", function()
    local modules = { moe.nn.Linear(4, 4), moe.nn.Linear(4, 4), moe.nn.Linear(4, 4), moe.nn.Linear(4, 4) }
    local stacked, own = small_layer(first_three), moe.nn.MoE { d_model = 4, experts = modules, policy = first_three }
    equal(stacked.experts:grad_norms(), { 0, 0, 0, 0 })
    for _, layer in ipairs { stacked, own } do
      layer(moe.randn { 20, 4 }):sum():backward()
      local norms, grads = layer.experts:grad_norms(), {}
      for i, parameter in ipairs(layer == own and modules[2]:parameters() or stacked.experts:parameters()) do
        grads[i] = (layer == own and parameter.grad or parameter.grad:at(1)):flatten()
      end
      assert.close(moe.cat(grads):norm(), norms:at(1))
      equal(norms:gt(0), { true, true, true, false })
    end
  end)

  each("can be reset with its optimizer's state, and the others stay", function()
    for _, dtype in ipairs { "float32", "bfloat16" } do
      local layer =
        moe.nn.MoE { d_model = 40, d_ff = 10, num_experts = 3, bias = true, gate_bias = true, dtype = dtype }
      local optimizer = moe.optim.AdamW(layer)
      train_once(layer, optimizer, moe.randn({ 20, 40 }, { dtype = dtype }))
      local before = {}
      for name, tensor in pairs(optimizer:state_dict().tensors) do
        before[name] = tensor:dim() > 0 and tensor:clone() or nil
      end
      local old = layer.experts.w_up:detach():clone()
      layer.experts:reset(1, optimizer)
      layer.gate:reset(1, optimizer)
      equal(layer.experts.w_up:eq(old):all { 2, 3 }, { true, false, true })
      assert.near(0.05, layer.experts.w_up:at(1):float():std():item(), 0.01)
      assert.near(0.1, layer.experts.w_down:at(1):float():std():item(), 0.02)
      equal(layer.experts:grad_norms():gt(0), { true, false, true })
      for name, tensor in pairs(before) do
        local parameter = layer:state_dict()[name:match("(.*)%.master$")]
        tensor:at(1):copy_(parameter and parameter:detach():at(1) or 0)
        assert.close(tensor, optimizer:state_dict().tensors[name], parameter and 0.005 or 0, name)
      end
      support.raises("there is no expert 3; the ids are 0 to 2", layer.experts.reset, layer.experts, 3)
    end
  end)
end)

describe("a layer's policy", function()
  each("can be replaced between steps, by one with state too", function()
    for _, replace in ipairs { moe.nn.MoE.set_policy, function(layer, policy) layer.policy = policy end } do
      local layer, x = small_layer(first_three), moe.randn { 20, 4 }
      local optimizer = moe.optim.SGD(layer)
      train_once(layer, optimizer, x)
      layer(x)
      replace(layer, moe.policy.deepseek_v3 { top_k = 3, n_group = 1, topk_group = 1 })
      assert.equal(60, train_once(layer, optimizer, x).counts:sum():item())
      assert.is_true(layer:state_dict()["policy.expert_bias"]:ne(0):any():item())
      layer(x)
      layer:set_policy(moe.policy.deepseek_v3 { top_k = 2, n_group = 1, topk_group = 1 })
      optimizer:step()
      equal(layer.policy.expert_bias, { 0, 0, 0, 0 })
      replace(layer, first_three)
      assert.equal(0, train_once(layer, optimizer, x).counts:at(3):item())
    end
  end)
end)

describe("printing", function()
  it("folds a model's repeats, and cuts a long list", function()
    local function block() return moe.nn.Sequential { moe.nn.Linear(2, 2) } end
    local model = moe.nn.Sequential { block(), block(), block(), moe.nn.ReLU(), block() }
    assert.equal("Sequential\n  0-2: Sequential\n    0: Linear(2 -> 2)\n  3: ReLU\n  4: like 0", tostring(model))
    local widening = {}
    for i = 1, 100 do
      widening[i] = moe.nn.Linear(i, 1)
    end
    assert.matches(
      "\n  13: Linear(14 -> 1)\n  ...\n  99: Linear(100 -> 1)",
      tostring(moe.nn.Sequential(widening)),
      1,
      true
    )
  end)

  it("abridges a tensor of any number of dimensions", function()
    for _, shape in ipairs { { 128, 3, 32, 32 }, { 5, 5, 5, 5, 5, 5 } } do
      local _, values = tostring(moe.ones(shape)):gsub("1%.0000", "")
      assert.is_true(values >= 64 and values <= 256)
    end
  end)
end)
