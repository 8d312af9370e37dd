local moe = require "moe"
local support = require "spec.support"

local close, equal, raises = support.close, support.equal, support.raises
local each = support.on_each_device(it)
local optim = moe.optim

local function parameter(values, dtype) return moe.nn.Parameter(moe.tensor(values, { dtype = dtype })) end

describe("an optimizer", function()
  -- PyTorch's results for three steps on sum(w^3) from w = (1, -2).
  for _, case in ipairs {
    { "SGD", "weight decay", { lr = 0.01, weight_decay = 0.5 }, { 0.9015050, -2.3714383 } },
    { "SGD", "Nesterov momentum", { lr = 0.01, momentum = 0.9, nesterov = true }, { 0.7815876, -3.2039905 } },
    { "AdamW", "its defaults", { lr = 0.1 }, { 0.7015197, -2.2941982 } },
    { "AdamW", "other betas", { lr = 0.1, betas = { 0.5, 0.6 }, weight_decay = 0.3 }, { 0.6294838, -2.1169242 } },
    {
      "Adagrad",
      "an accumulator",
      { lr = 0.1, weight_decay = 0.2, initial_accumulator_value = 4 },
      { 0.8114868, -2.2340852 },
    },
  } do
    each(case[1] .. " follows PyTorch with " .. case[2], function()
      local w = parameter { 1, -2 }
      local optimizer = optim[case[1]](w, case[3])
      for _ = 1, 3 do
        optimizer:zero_grad()
        moe.sum(w ^ 3):backward()
        optimizer:step()
      end
      close(w, case[4], 1e-6)
    end)
  end

  each("corrects AdamW's bias from each parameter's own first step, also after a load", function()
    local early, late = parameter { 0 }, parameter { 0 }
    local first, second = optim.AdamW({ early, late }, { lr = 1 }), optim.AdamW { early, late }
    early.grad = moe.ones { 1 }
    for _ = 1, 20 do
      first:step()
    end
    second:load_state_dict(first:state_dict())
    late.grad = moe.ones { 1 }
    second:step()
    close(late, { -1 })
    second.param_groups[1].betas[1] = 0.5
    assert.equal(0.9, optim.AdamW(late).param_groups[1].betas[1])
  end)

  each("clips by the joint norm, and returns it", function()
    local a, b = parameter { 0, 0 }, parameter { 0 }
    local optimizer = optim.SGD({ a, { params = b, lr = 2 } }, { lr = 1, max_grad_norm = 1 })
    a.grad, b.grad = moe.tensor { 3, 4 }, moe.tensor { 12 }
    close(optimizer:step(), 13)
    close(moe.cat { a, b }, { -3 / 13, -4 / 13, -24 / 13 })
    close(optim.clip_grad_norm_({ a, b }, 6.5), 13)
    close(a.grad, { 1.5, 2 })
  end)

  each("skips and reports a step whose gradient is not finite", function()
    local w = parameter { 1, 2 }
    local strict, tolerant = optim.AdamW(w), optim.AdamW(w, { on_nonfinite = "skip" })
    w.grad = moe.tensor { 1, 0 / 0 }
    raises("skipped that step", strict.step, strict)
    tolerant:step()
    equal(w, { 1, 2 })
    w.grad = moe.ones { 2 }
    strict:step()
    close(w, { 0.99899, 1.99898 })
    assert.same({ 1, 1, 0, 1 }, { strict:step_counts(), select(2, strict:step_counts()), tolerant:step_counts() })
  end)

  each("adds small steps up in a float32 master, which follows outside changes", function()
    local w = parameter({ 1, 1 }, "bfloat16")
    local optimizer = optim.SGD(w, { lr = 2 ^ -11 })
    w.grad = -moe.ones { 2 }
    for step = 1, 16 do
      optimizer:step()
      if step == 8 then w:detach()[2] = 8 end
    end
    equal(w, { 1 + 2 ^ -7, 8 })
  end)

  each("touches only the listed rows of a sparse table, as the dense one would", function()
    local function trained(sparse)
      moe.seed(1)
      local table = moe.nn.Embedding(6, 3, { sparse = sparse })
      local optimizer = optim.Adagrad(table, { lr = 0.5, max_grad_norm = 1 })
      table(moe.tensor({ 4, 1, 4, 4 }, { dtype = "int64" })):square():sum():backward()
      return optimizer:step(), table.weight
    end
    local norm, weight = trained(true)
    local dense_norm, dense_weight = trained(false)
    close(norm, dense_norm)
    close(weight, dense_weight)
  end)

  each("leaves frozen parameters without a gradient or state", function()
    local model = moe.nn.Sequential { moe.nn.Linear(2, 2):requires_grad_(false), moe.nn.Linear(2, 1) }
    local optimizer, before = optim.AdamW(model), model[1].weight:clone()
    model(moe.ones { 2 }):backward()
    optimizer:step()
    equal(model[1].weight, before)
    assert.is_nil(optimizer:state_dict().tensors["0.weight.exp_avg"])
    assert.truthy(optimizer:state_dict().tensors["1.weight.exp_avg"])
  end)

  each("accumulates the token-weighted mean of uneven micro-batches", function()
    local layer, x = moe.nn.MoE { d_model = 4, d_ff = 6, num_experts = 4 }, moe.randn { 8, 4 }
    local function loss_of(batch) return moe.mse_loss(layer(batch), batch), #batch end
    local whole = loss_of(x)
    whole:backward()
    local want = layer.experts.w_up.grad:clone()
    close(optim.SGD(layer):accumulate(x:split { 5, 0, 3 }, loss_of), whole)
    close(layer.experts.w_up.grad, want, 1e-5, 0.01)
  end)

  each("follows its schedule and its lr", function()
    local w = parameter { 0 }
    local optimizer, moves = optim.SGD(w, { lr = 1, schedule = optim.schedule.linear { warmup = 2, steps = 6 } }), {}
    w.grad = -moe.ones { 1 }
    for step = 1, 7 do
      if step == 6 then optimizer.lr = 10 end
      optimizer:step()
      moves[step] = w:item()
      w:detach():zero_()
    end
    assert.same({ 0.5, 1, 1, 0.75, 0.5, 2.5, 0 }, moves)
    assert.near(0.55, optim.schedule.cosine { steps = 100, min_factor = 0.1 }(51), 1e-12)
    assert.equal(0.5, optim.schedule.inverse_sqrt { warmup = 4 }(16))
  end)

  it("refuses what it cannot train", function()
    local w = parameter { 1 }
    raises("there are no parameters", optim.SGD, {})
    raises("must be a leaf", optim.SGD, { w * 2 })
    raises("two groups", optim.SGD, { w, { params = { w } } })
    raises("betas[2] must be at least 0 and below 1", optim.AdamW, w, { betas = { 0.9, 1 } })
    local optimizer = optim.SGD(w)
    w:to_("reference").grad = moe.ones({ 1 }, { device = "reference" })
    raises("move a model before", optimizer.step, optimizer)
  end)
end)
