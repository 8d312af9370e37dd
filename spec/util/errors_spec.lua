local moe = require "moe"
local support = require "spec.support"

local raises = support.raises
local each = support.on_each_device(it)

local function ids(values) return moe.tensor(values, { dtype = "int64" }) end

describe("an error", function()
  each("for a bad id names the operation, the id and the range, and the next call works", function()
    local rows = moe.ones({ 10, 10 }, { requires_grad = true })
    local takers = {
      cross_entropy = function(list) return moe.cross_entropy(rows:narrow(1, 1, 2), list) end,
      embedding = function(list) return moe.embedding(list, rows) end,
      index_select = function(list) return rows:index_select(1, list) end,
      gather = function(list) return rows:gather(1, list:unsqueeze(1)) end,
      scatter = function(list) return rows[1]:scatter(1, list, 0) end,
      one_hot = function(list) return list:one_hot(10) * rows[1] end,
    }
    for name, take in pairs(takers) do
      for _, bad in ipairs { -1, 10 } do
        raises({ name, bad .. " is out of range", "0 to 9" }, function() take(ids { 3, bad }):sum():backward() end)
        assert.is_true(take(ids { 0, 9 }):isfinite():all():item())
      end
      raises("must be int64, int32 or uint8, not float32", take, moe.tensor { 0, 1 })
    end
  end)

  each("on the device stops the optimizer from changing anything", function()
    local table = moe.nn.Embedding(10, 2)
    local optimizer, before = moe.optim.SGD(table, { lr = 1 }), table.weight:detach():clone()
    raises("embedding id 10", function()
      table(ids { 1, 10 }):sum():backward()
      optimizer:step()
    end)
    support.equal(table.weight, before)
  end)

  each("for the wrong device names both", function(device)
    local here, there = moe.ones { 2, 2 }, moe.ones({ 2, 2 }, { device = "reference" })
    for _, fn in ipairs { moe.add, moe.matmul, moe.linear, moe.add_, function(...) return moe.cat { ... } end } do
      raises({ "different devices", device, "reference" }, fn, here, there)
    end
    raises("different devices", moe.cross_entropy, here, ids({ 0, 1 }):to("reference"))
    raises("different devices", moe.embedding, ids({ 0, 1 }):to("reference"), here)
    raises("unknown device 'gpu'", here.to, here, "gpu")
    raises("there is no device cpu:1", moe.zeros, { 1 }, { device = "cpu:1" })
  end)

  it("for a wrong shape or type gives both sides", function()
    local a = moe.ones { 2, 3 }
    raises("add: shapes [2, 3] and [2] do not broadcast", moe.add, a, moe.ones { 2 })
    raises("matmul: cannot multiply shapes [2, 3] and [2, 3]", a.matmul, a, a)
    raises("cannot multiply float32 by bfloat16", a.matmul, a, a:t():to("bfloat16"))
    raises("cannot arrange a tensor of shape [2, 3] as [4, -1]", a.reshape, a, 4, -1)
    raises("k is 4; allowed are 0 to 3", a.topk, a, 4)
    raises("dimension 3 is out of range", a.softmax, a, 3)
    raises("expected an integer, got 1.5", a.narrow, a, 1, 1.5, 1)
    raises({ "'float32'", "got 'float16'" }, a.to, a, "float16")
    raises("ragged", moe.tensor, { { 1, 2 }, { 3 } })
    raises("the input has shape [2, 3], but the target [3]", moe.mse_loss, a, a[1])
    raises("use :lt()", function() return a < a end)
    raises({ "[2, 3]", "last dimension of 4" }, moe.nn.MoE { d_model = 4, d_ff = 4, num_experts = 2 }, a)
  end)

  it("for an option names it, and suggests the nearest", function()
    raises("unknown option 'dytpe'; did you mean 'dtype'?", moe.zeros, { 1 }, { dytpe = "int32" })
    raises("did you mean 'num_experts'?", moe.nn.MoE, { d_model = 4, d_ff = 4, num_expert = 2 })
    raises("option 'd_ff' is required", moe.nn.MoE, { d_model = 4, num_experts = 2 })
    raises(
      "activation must be one of 'relu'",
      moe.nn.MoE,
      { d_model = 4, d_ff = 4, num_experts = 2, activation = "elu" }
    )
    raises("capacity_factor must be a number above 0, not 0", moe.policy.topk, { capacity_factor = 0 })
    raises("the options are", moe.optim.SGD, moe.nn.Linear(1, 1), { colour = 1 })
  end)

  it("for a missing or wrong number names it", function()
    raises("arange: a bound or step must be a finite number", moe.arange, nil, 3)
    raises("cumprod: dim must be an integer, not nil", moe.ones({ 3 }).cumprod, moe.ones { 3 })
    raises("the step must be a number, not a moe.Tensor", moe.optim.schedule.constant(), moe.ones {})
    assert.equal(0.5, moe.optim.schedule.linear { steps = 9, min_factor = 0.5 }(math.huge))
  end)

  it("for a setting that would be ignored says so", function()
    local a = moe.ones { 2, 3 }
    raises("a dimension or a list of them", a.sum, a, { dim = 2 })
    raises("no more arguments", a.add_, a, a, { alpha = 2 })
    raises("no more arguments, got 'tanh'", a.gelu, a, "tanh")
    raises("takes no arguments", moe.nn.GELU, "tanh")
    raises("has no step", function() return a[{ {}, { 1, 3, 2 } }] end)
    raises("expected an integer, got nil", function() return a[{ nil, 2 }] end)
    raises("dropout cannot go with experts", moe.nn.MoE, { d_model = 3, experts = { moe.nn.ReLU() }, dropout = 0.5 })
    local policy = { forward = print, temperature = moe.nn.Parameter { 1 } }
    raises("make it in `init`", moe.nn.MoE, { d_model = 3, d_ff = 1, num_experts = 2, policy = policy })
  end)

  it("is placed at the user's line", function()
    local layer, line = moe.nn.Linear(2, 2), debug.getinfo(1, "l").currentline
    raises(("errors_spec.lua:%d: linear:"):format(line + 1), function() return (layer(moe.ones { 3 })) end)
  end)
end)
