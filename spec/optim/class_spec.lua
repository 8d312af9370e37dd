-- Optimizers that are written in Lua, and the weight average.
local classes = require "spec.support.optimizers"
local moe = require "moe"
local support = require "spec.support"

local nn, optim, close, equal, raises = moe.nn, moe.optim, support.close, support.equal, support.raises
local it_on_each_device, it_on_cuda = support.on_each_device(it), support.on_each_device(it, "^cuda")

local function start(class, dtype, options)
  moe.seed(2)
  local policy = moe.policy.deepseek_v3 { top_k = 2, n_group = 1, topk_group = 1 }
  local model = nn.MoE { d_model = 4, d_ff = 6, num_experts = 4, bias = true, policy = policy, dtype = dtype }
  options = options or {}
  options.lr, options.max_grad_norm, options.on_nonfinite = 0.02, 0.01, "skip"
  options.schedule = optim.schedule.linear { steps = 9 }
  return { model = model, optimizer = class(model, options), average = optim.WeightAverage(model, { decay = 0.5 }) }
end

local function stepper(run)
  return function(x, factor)
    run.optimizer:zero_grad()
    moe.backward(factor * moe.mse_loss(run.model(x), x))
    run.optimizer:step()
    run.average:update()
  end
end

-- The third step's gradient is not finite.
local function train(run, first, last, step_with)
  for step = first, last do
    local x = moe.randn({ 7, 4 }, { seed = step, dtype = run.model.experts.w_up.dtype });
    (step_with or stepper(run))(x, moe.tensor(step == 3 and 1 / 0 or 1))
  end
  return run
end

local function compare(got, want, tolerance)
  for name, tensor in pairs(want.model:state_dict()) do
    close(got.model:state_dict()[name], tensor, tolerance)
  end
  for name, tensor in pairs(want.average:state_dict().tensors) do
    close(got.average:state_dict().tensors[name], tensor, tolerance)
  end
end

describe("an optimizer in Lua", function()
  it_on_each_device("clips, schedules, skips and updates policies as a fused one does", function()
    local own = train(start(classes.Adam), 1, 5)
    compare(own, train(start(optim.AdamW, nil, { weight_decay = 0 }), 1, 5), 1e-5)
    assert.same({ 4, 1 }, { own.optimizer:step_counts() })
    assert.is_true(select(2, next(own.model.policy:state_dict())):ne(0):any():item())
  end)

  it_on_each_device("keeps in a master copy the steps that bfloat16 would lose", function()
    local weight = nn.Parameter({ 1 }, { constant = 1, dtype = "bfloat16" })
    local optimizer = classes.Adam(weight, { lr = 2 ^ -11 })
    for _ = 1, 16 do
      weight.grad = moe.ones { 1 }
      optimizer:step()
    end
    equal(weight, { 1 - 2 ^ -7 })
  end)

  it("counts only the steps in which a parameter had a gradient", function()
    local early, late = nn.Parameter { 1 }, nn.Parameter { 1 }
    local optimizer = classes.Adam({ early, late }, { lr = 1 })
    for step = 1, 3 do
      early.grad, late.grad = moe.ones { 1 }, step == 3 and moe.ones { 1 } or nil
      optimizer:step()
    end
    close(moe.cat { early, late }, { -3, -1 }, 1e-4)
  end)

  for name, class in pairs(classes) do
    it(name .. " resumes bit for bit", function()
      local folder = support.scratch_folder(finally) .. "/run"
      for _, dtype in ipairs { "float32", "bfloat16" } do
        local run, resumed = train(start(class, dtype), 1, 2), start(class, dtype)
        moe.save(folder, run)
        moe.load(folder, resumed)
        compare(train(resumed, 3, 5), train(run, 3, 5), 0)
      end
    end)

    it_on_cuda(name .. " is captured with its average", function()
      local run, calls = start(class, "bfloat16"), 0
      local graph = moe.graph(function(x, factor)
        calls = calls + 1
        stepper(run)(x, factor)
      end)
      compare(train(run, 1, 5, graph), train(start(class, "bfloat16"), 1, 5), 0)
      assert.equal(2, calls)
    end)
  end

  it("forgets the state of an expert that is reset", function()
    local run = train(start(classes.Factored), 1, 2)
    run.model.experts:reset(1, run.optimizer)
    local columns = run.optimizer:state_dict().tensors["experts.w_up.columns"]
    close(columns[2], { 0.1, 0.1, 0.1, 0.1 }, 0)
    assert.is_true(columns:gt(0.1):any():item())
  end)

  it("names its mistakes", function()
    local weight = nn.Parameter { 2 }
    local function step_with(fields, options)
      local class = optim.Optimizer:extend("Own")
      for name, value in pairs(fields) do
        class[name] = value
      end
      weight.grad = moe.ones { 2 }
      class(weight, options):step()
    end
    raises("Own: update must be a function", step_with, {})
    raises("write state = { momentum = 0 }", step_with, { update = print, state = { "momentum" } })
    raises("did you mean 'beta'", step_with, { update = print, defaults = { beta = 0.9 } }, { betas = 0.5 })
    raises("in place", step_with, { update = function(_, w, g) return w - g end })
    raises("state.extra would not be kept", step_with, { update = function(_, _, g, state) state.extra = g end })
    raises(
      { "the update of 0 has failed", "typo" },
      step_with,
      { update = function(_, w) error("typo " .. #w:add_(1)) end }
    )
    equal(weight, { 0, 0 })
    local embedding = nn.Embedding(3, 2, { sparse = true })
    embedding(moe.arange(2)):sum():backward()
    raises("sparse gradient", function() classes.Adam(embedding):step() end)
    raises("adjust_lr_fn must be one of", optim.Muon, embedding, { adjust_lr_fn = "other" })
  end)
end)

describe("Muon", function()
  it("leaves tables, vectors and groups with a rule to AdamW", function()
    local parts =
      { table = nn.Embedding(5, 4, { sparse = true }), experts = nn.GroupedLinear(2, 4, 4, { bias = true }) }
    parts.head = { params = nn.Linear(4, 5, { bias = false }), rule = "AdamW" }
    local optimizer = optim.Muon(parts, { lr = 0.02, adamw = { betas = { 0.8, 0.9 } } })
    local names = require("moe.util.check").sorted_keys(optimizer:state_dict().tensors)
    local listed = table.concat(names, " "):gsub("%S+_sq ?", "")
    assert.equal(
      "experts.bias.exp_avg experts.weight.momentum_buffer head.weight.exp_avg skipped steps table.weight.exp_avg ",
      listed
    )
    assert.same({ lr = 0.02, weight_decay = 0.1, betas = { 0.8, 0.9 }, eps = 1e-8 }, optimizer.param_groups[3])
  end)

  it("moves each expert by a nearly orthogonal matrix, however small its gradient", function()
    local experts = nn.GroupedLinear(2, 16, 4)
    local before = experts.weight:detach():clone()
    experts.weight.grad = moe.randn({ 2, 4, 16 }, { seed = 1 }) * moe.tensor({ 1, 1e-4 }):view(2, 1, 1)
    optim.Muon(experts, { lr = 1, weight_decay = 0 }):step()
    local change = experts.weight:detach() - before
    close(change:matmul(change:t()), moe.eye(4):expand(2, 4, 4), 0.4)
  end)
end)

describe("a weight average", function()
  it_on_each_device("is exponential or even, and lends its values", function()
    for want, options in pairs { [5.25] = { decay = 0.5 }, [13 / 3] = {} } do
      local weight = nn.Parameter({ 1 }, { dtype = "bfloat16" })
      local average = optim.WeightAverage(weight, options)
      for _, value in ipairs { 1, 4, 8 } do
        weight:detach():fill_(value)
        average:update()
      end
      close(average:with(moe.clone, weight), { want }, 2 ^ -8)
      raises("in fn", average.with, average, error, "in fn")
      equal(weight, { 8 })
      average:apply()
      close(weight, { want }, 2 ^ -8)
    end
  end)
end)
