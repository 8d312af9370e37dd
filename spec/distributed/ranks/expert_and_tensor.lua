-- Experts that are cut both ways over 4 ranks, against the same ones whole on every rank.
--   expert_and_tensor.lua FOLDER [quick]
local assert = require "luassert"
local classes = require "spec.support.optimizers"
local harness = require "spec.distributed.ranks.harness"
local merge = require("moe.util.check").merge
local moe = require "moe"
local support = require "spec.support"

local nn, parallel, close, test = moe.nn, moe.parallel, support.close, harness.test
local mesh, folder = parallel.init(harness.SHARDED.both), arg[1]

-- The hidden units do not divide, and come in two blocks.
local function new_layer(mode, more)
  local options = { d_model = 4, d_ff = 5, num_experts = 8, activation = "swiglu", bias = true, parallel = mode }
  return nn.MoE(merge(options, more or {}))
end

local function start(class, mode, build)
  moe.seed(7)
  local model = (build or new_layer)(mode)
  model.gate.weight:detach():narrow(1, 1, 4):add_(0.4) -- The first experts get most of the tokens.
  return { model = model, optimizer = class(model, { lr = 0.02, max_grad_norm = 0.1 }) }
end

-- The last rank has no tokens in the second step.
local function batch(step)
  return moe.randn({ step == 2 and mesh.rank == 3 and 0 or 5 + mesh.rank, 4 }, { seed = 10 * step + mesh.rank }) + 0.7
end

local function train(run, step)
  local loss = run.optimizer:accumulate({ batch(step) }, function(x) return moe.mse_loss(run.model(x), x), #x end)
  run.optimizer:step()
  return loss
end

local function same_weights(model, whole)
  for name, parameter in model:named_parameters() do
    close(parameter, harness.part_of(whole:state_dict()[name], parameter), 1e-3, 0.05)
  end
end

local function train_both(run, whole, first, last)
  for step = first, last do
    close(train(run, step), train(whole, step), 1e-4)
  end
  same_weights(run.model, whole.model)
end

local function rebalance(run) assert(parallel.rebalance(run.model, run.optimizer, { tolerance = 0 })[1].moved > 0) end

if arg[2] == "quick" then
  test("training", function() train_both(start(moe.optim.AdamW), start(moe.optim.AdamW, "none"), 1, 2) end)
  test("one wait forward, and none backward", function()
    local layer = new_layer()
    assert.same({ 1, 0 }, harness.waits(function() return (layer(batch(1))) end))
  end)
  return harness.finish()
end

test("overlap changes no result", function()
  for _, overlap in ipairs { true, 3 } do
    local function build(mode) return new_layer(mode, { overlap = overlap, num_shared_experts = 1 }) end
    train_both(start(moe.optim.SGD, nil, build), start(moe.optim.SGD, "none", build), 1, 2)
  end
end)

test("a rank holds a slice of some experts, with one rank's initial values", function()
  local sharded, whole = start(moe.optim.SGD).model.experts, start(moe.optim.SGD, "none").model.experts
  assert.same({ 4, 2 * (3 - mesh.tensor.rank), 4 }, sharded.w_up:shape())
  assert.same({ first = 4 * mesh.expert.rank + 1, length = 4 }, sharded.w_down:placement().rows)
  assert.matches("expert parallel over 2 ranks, tensor parallel over 2 ranks", tostring(sharded))
  for name, part in sharded:named_parameters() do
    support.equal(part, harness.part_of(whole[name], part))
  end
  assert.same({ 2, 10, 4 }, new_layer("expert").experts.w_up:shape())
  assert.same({ 8, 4, mesh.rank == 0 and 2 or 1 }, new_layer("tensor").experts.w_down:shape())
  support.raises("3 experts cannot be shared equally between 2", nn.MoE, { d_model = 4, d_ff = 4, num_experts = 3 })
  local slice = { dim = 2, first = 1, length = 1, rows = { first = 2, length = 2 } }
  support.raises("rows do not lie within", nn.Parameter, { 2, 2 }, { slice = slice })
end)

local OPTIMIZERS = { AdamW = moe.optim.AdamW, Factored = classes.Factored, rowwise = moe.optim.RowWiseAdagrad }

for _, name in ipairs(harness.sorted_keys(OPTIMIZERS)) do
  test(name .. " trains, is rebalanced and resumes under other layouts", function()
    local class, path = OPTIMIZERS[name], folder .. "/" .. name
    local run, whole = start(class), start(class, "none")
    train_both(run, whole, 1, 2)
    rebalance(run)
    train_both(run, whole, 3, 3)
    for step, mode in ipairs { false, "expert", false, "tensor" } do
      moe.save(path, run)
      run = start(class, mode or nil)
      moe.load(path, run)
      train_both(run, whole, 3 + step, 3 + step)
    end
  end)
end

test("experts are measured, reset, cloned and pruned as whole ones are", function()
  local run, whole = start(moe.optim.AdamW), start(moe.optim.AdamW, "none")
  train_both(run, whole, 1, 1)
  rebalance(run)
  close(run.model.experts:grad_norms(), whole.model.experts:grad_norms(), 1e-4)
  for _, each in ipairs { run, whole } do
    moe.seed(3)
    each.model.experts:reset(2, each.optimizer)
  end
  train_both(run, whole, 2, 2)
  for _, count in ipairs { 6, 5 } do
    local models = { run.model:clone(), whole.model:clone() }
    for _, model in ipairs(models) do
      moe.surgery.prune(model, moe.surgery.usage(model, model, batch(3)), { num_experts = count })
    end
    assert.equal(count == 6 and 3 or 5, #models[1].experts.w_up)
    close(models[1](batch(4)), (models[2](batch(4))), 1e-4)
  end
end)

test("grouped layers are sharded by experts, and replicated over the slices", function()
  local Own, route = nn.Module:extend("Own"), moe.route
  function Own:init(mode) self.linear = nn.GroupedLinear(8, 4, 4, { bias = true, parallel = mode }) end
  function Own:forward(x, plan) return route.combine(self.linear(route.dispatch(x, plan), plan):tanh(), plan) end
  local function build(mode) return nn.MoE { d_model = 4, experts = Own(mode) } end
  local run, whole = start(moe.optim.AdamW, nil, build), start(moe.optim.AdamW, "none", build)
  assert.equal(4, #run.model.experts.linear.weight)
  train_both(run, whole, 1, 2)
  rebalance(run)
  moe.save(folder .. "/grouped", run)
  run = start(moe.optim.AdamW, "expert", build)
  moe.load(folder .. "/grouped", run)
  train_both(run, whole, 3, 3)
end)

test("the slices of an expert drop the same outputs", function()
  local policy = moe.policy.switch { capacity_factor = 100 }
  local layer = nn.MoE { d_model = 4, d_ff = 5, num_experts = 4, output_dropout = 0.5, bias = true, policy = policy }
  close(layer(moe.randn { 200, 4 }):eq(0):float():mean(), 0.5, 0.06)
end)

harness.finish()
