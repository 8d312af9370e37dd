-- Optimizers in Lua, weight averages, clones, surgery and hand-written loops on several ranks.
local assert = require "luassert"
local classes = require "spec.support.optimizers"
local harness = require "spec.distributed.ranks.harness"
local moe = require "moe"
local support = require "spec.support"

local nn, parallel, close = moe.nn, moe.parallel, support.close
local world, folder = parallel.init().world, arg[1]

local function new_layer(mode)
  moe.seed(7)
  local model = nn.MoE { d_model = 4, d_ff = 6, num_experts = 8, activation = "swiglu", bias = true, parallel = mode }
  model.gate.weight:detach():narrow(1, 1, 4):add_(0.4) -- The first rank's experts get most of the tokens.
  return model
end

local function start(class, mode)
  local model = new_layer(mode)
  local optimizer = class(model, { lr = 0.02, max_grad_norm = 0.1 })
  return { model = model, optimizer = optimizer, average = moe.optim.WeightAverage(model, { decay = 0.6 }) }
end

local function loss_of(model, step)
  local x = moe.randn({ 16, 4 }, { seed = 10 * step + world.rank }) + 0.7
  return moe.mse_loss(model(x), x)
end

-- The losses of the model and of its average.
local function train(run, first, last)
  local losses = {}
  for step = first, last do
    table.insert(losses, run.optimizer:accumulate({ step }, function() return loss_of(run.model, step) end))
    run.optimizer:step()
    run.average:update()
    table.insert(losses, run.average:with(moe.no_grad, loss_of, run.model, 0))
  end
  return moe.stack(losses)
end

for _, name in ipairs(harness.sorted_keys(classes)) do
  harness.test(name .. " trains, is rebalanced and resumes under other layouts", function()
    parallel.init { expert = 2 }
    -- Muon rounds its gradients to bfloat16, which magnifies the last bits of their sums.
    local class, tolerance = classes[name], name == "Muon" and 3e-4 or 2e-5
    local whole, sharded = start(class, "none"), start(class, "expert")
    close(train(sharded, 1, 3), train(whole, 1, 3), tolerance)
    assert(parallel.rebalance(sharded.model, sharded.optimizer, { tolerance = 0 })[1].moved > 0)
    close(train(sharded, 4, 5), train(whole, 4, 5), tolerance)

    local path = folder .. "/" .. name
    moe.save(path, sharded)
    for step, mode in ipairs { "tensor", "none", "expert" } do
      local resumed = start(class, mode)
      moe.load(path, resumed)
      close(train(resumed, 4 + 2 * step, 5 + 2 * step), train(whole, 4 + 2 * step, 5 + 2 * step), tolerance)
      moe.save(path, resumed)
    end
  end)
end

harness.test("a clone is sharded and rebalanced on its own", function()
  parallel.init { expert = 2 }
  local model = new_layer("expert")
  local want, copy = loss_of(model, 1), model:clone()
  assert(parallel.rebalance(copy, nil, { tolerance = 0 })[1].moved > 0)
  for _, layer in ipairs { model, copy, copy:clone() } do
    close(loss_of(layer, 1), want)
  end
end)

harness.test("rebalanced experts are pruned and merged as whole ones are", function()
  parallel.init { expert = 2 }
  for extra, shrink in ipairs { moe.surgery.merge, moe.surgery.prune } do
    local losses = {}
    for i, mode in ipairs { "expert", "none" } do
      local model = new_layer(mode)
      local usage = moe.surgery.usage(model, loss_of, model, 1)
      parallel.rebalance(model, nil, { tolerance = 0 })
      shrink(model, usage, { num_experts = 4 + extra })
      losses[i] = loss_of(model, 2)
    end
    close(losses[1], losses[2])
  end
end)

local function descend(model, grad_of)
  for _, parameter in ipairs(model:parameters()) do
    parameter:detach():sub_(0.1 * grad_of(parameter))
  end
end

local function own_grad(parameter) return parameter.grad end

harness.test("a hand-written loop is right or an error", function()
  parallel.init { expert = 2 }
  local stepped = new_layer("expert")
  loss_of(stepped, 1):backward()
  moe.optim.SGD(stepped, { lr = 0.1 }):step()
  local want = loss_of(stepped, 2)

  local model = new_layer("expert")
  local weight = model.gate.weight
  local own = moe.autograd.grad(loss_of(model, 1), weight)[1]
  support.raises("drift apart", moe.sub_, weight:detach(), own:sign())
  loss_of(model, 1):backward()
  support.raises("moe.parallel.reduce_gradients", descend, model, own_grad)
  parallel.reduce_gradients(model)
  descend(model, own_grad)
  close(loss_of(model, 2), want)

  local function averaged(parameter) return world:all_reduce(parameter.grad) / world.size end
  local function averaged_in_place(parameter)
    parameter.grad:copy_(averaged(parameter))
    return parameter.grad
  end
  for _, grad_of in ipairs { averaged, averaged_in_place } do
    local whole = new_layer("none")
    loss_of(whole, 1):backward()
    descend(whole, grad_of)
    close(loss_of(whole, 2), want)
  end
end)

harness.test("a gradient that is assigned keeps the scale of the one before it", function()
  parallel.init { expert = 2 }
  local function trained(edit)
    local model = new_layer("expert")
    local optimizer = moe.optim.SGD(model, { lr = 0.5 })
    for step = 1, 2 do
      edit(model, optimizer, loss_of(model, step))
      optimizer:step()
      optimizer:zero_grad()
    end
    return loss_of(model, 3)
  end
  local function assign(model, grads)
    for i, parameter in ipairs(model:parameters()) do
      local grad = grads and grads[i] or parameter.grad:clone()
      parameter.grad = nil
      parameter.grad = grad
    end
  end
  local want = trained(function(_, _, loss) loss:backward() end)
  local function after_reducing(model, optimizer, loss)
    loss:backward()
    optimizer:reduce_gradients()
    assign(model)
  end
  close(trained(after_reducing), want)
  close(trained(function(model, _, loss) assign(model, moe.autograd.grad(loss, model:parameters())) end), want)
end)

harness.finish()
