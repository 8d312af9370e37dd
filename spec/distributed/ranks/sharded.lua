-- The sharded optimizer, against one rank's results. Of the pairs of a rule and a layout it takes one in EVERY:
--   sharded.lua FOLDER EVERY
local assert = require "luassert"
local harness = require "spec.distributed.ranks.harness"
local merge = require("moe.util.check").merge
local moe = require "moe"
local sharded = require "spec.support.sharded"
local support = require "spec.support"

local parallel, test, close, raises = moe.parallel, harness.test, support.close, support.raises
local world, folder, every = parallel.init().world, arg[1], tonumber(arg[2])
local start, train, train_alike, same_weights = sharded.start, sharded.train, sharded.train_alike, sharded.same_weights

local function layout(axes) return merge(axes or {}, { shard_optimizer = true }) end

local LAYOUTS = { layout() }
if world.size > 1 then table.insert(LAYOUTS, layout { expert = world.size % 4 == 0 and 2 or world.size }) end
if world.size % 2 == 0 then table.insert(LAYOUTS, layout { tensor = 2, mp = world.size / 2 }) end
if world.size % 4 == 0 then table.insert(LAYOUTS, layout { expert = 2, tensor = 2 }) end
local WITH_EXPERTS = LAYOUTS[math.min(2, #LAYOUTS)]

-- For what is the same on every device, and shows most where sharded experts have replicas.
local test_on_four = (world.size >= 4 or support.thorough) and test or function() end

-- Each run goes on from its checkpoint under the next layout, and then without shards.
for i, first in ipairs(LAYOUTS) do
  for j, rule in ipairs(harness.sorted_keys(sharded.RULES)) do
    local function goes_on()
      local options, path = { recomputes = (i + j) % 3 == 0 }, folder .. "/checkpoint"
      local reference, run = start(nil, rule), start(first, rule, options)
      train_alike(run, reference, 1, 2)
      for _, report in ipairs(parallel.rebalance(run.model, run.optimizer, { tolerance = 0 })) do
        assert(report.moved > 0)
      end
      for step, next_layout in ipairs { first, LAYOUTS[i % #LAYOUTS + 1], { expert = math.min(world.size, 4) } } do
        if step > 1 then
          moe.save(path, run.objects)
          run = start(next_layout, rule, options)
          moe.load(path, run.objects)
        end
        train_alike(run, reference, 2 + step, 2 + step)
      end
      moe.save(path, reference.objects)
      run = start(first, rule, options)
      moe.load(path, run.objects)
      train_alike(run, reference, 6, 6)
      run.average:with(reference.average.with, reference.average, same_weights, run, reference)
      same_weights(run, reference)
    end
    if (7 * i + j + world.size + 1) % every == 0 then test(("%s in layout %d"):format(rule, i), goes_on) end
  end
end

-- With pieces this small, shards begin and end inside them, and pieces inside a slice's rows.
test_on_four("a checkpoint of tensors that take many pieces", function()
  local slices, cut = require "moe.formats.slices", LAYOUTS[math.min(3, #LAYOUTS)]
  local reference, run, usual = start(nil, "SGD"), start(cut, "SGD"), slices.PIECE_ELEMENTS
  train_alike(run, reference, 1, 1)
  slices.PIECE_ELEMENTS = 75
  moe.save(folder .. "/pieces", { model = run.model, optimizer = run.optimizer })
  run = start(merge(cut, { bucket_bytes = 1e6 }), "SGD")
  moe.load(folder .. "/pieces", { model = run.model, optimizer = run.optimizer })
  slices.PIECE_ELEMENTS = usual
  train_alike(run, reference, 2, 2)
end)

test("experts that are modules", function()
  local reference, run = start(nil, "Muon", { modules = true }), start(WITH_EXPERTS, "Muon", { modules = true })
  train_alike(run, reference, 1, 2)
  moe.save(folder .. "/modules", run.objects)
  run = start(layout(), "Muon", { modules = true })
  moe.load(folder .. "/modules", run.objects)
  train_alike(run, reference, 3, 3)
end)

-- Both runs take the same batches, and differ only in the shards.
local function twins(rule, options, axes)
  local plain = start(merge(axes or WITH_EXPERTS, { shard_optimizer = false }), rule, options)
  return start(axes or WITH_EXPERTS, rule, options), plain
end

local function same_values(run, twin, field, tolerance)
  for i, parameter in ipairs(run.model:parameters()) do
    local other = twin.model:parameters()[i]
    local got, want = parameter, other
    if field then
      got, want = parameter[field], other[field]
    end
    assert.equal(want == nil, got == nil)
    if got then close(got, want, tolerance or run.tolerance) end
  end
end

local function backward(run, step) run.model(sharded.batches(run, step)[1]):backward() end

test("master weights keep what bfloat16 loses, through a checkpoint and a change by hand", function()
  local function new(axes)
    parallel.init(axes)
    local model = moe.nn.Linear(9, 7, { dtype = "bfloat16" })
    model.weight:detach():fill_(1)
    return { model = model, optimizer = moe.optim.SGD(model.weight, { lr = 2 ^ -10 }) }
  end
  local function descend(run, steps)
    for _ = 1, steps do
      run.optimizer:accumulate({ 1 }, function() return run.model.weight:sum() end)
      run.optimizer:step()
    end
  end
  local run = new(layout())
  descend(run, 1)
  moe.save(folder .. "/master", run)
  run = new(layout { bucket_bytes = 8 })
  moe.load(folder .. "/master", run)
  run.model.weight:detach()[6]:fill_(0.5)
  descend(run, 2)
  local want = moe.full({ 7, 9 }, 1 - 2 ^ -8)
  want[6]:fill_(0.5 - 2 ^ -9)
  support.equal(run.model.weight:float(), want)
end)

test("gradients can be read, clipped, added to and assigned", function()
  local run, twin = twins("SGD")
  for _, each in ipairs { run, twin } do
    each.optimizer:accumulate(sharded.batches(each, 1), each.model)
  end
  if world.size > 1 then raises("optimizer:reduce_gradients()", function() return run.model.mix.weight.grad end) end
  close(run.model.layer.experts:grad_norms(), twin.model.layer.experts:grad_norms())
  local norms = {}
  for i, each in ipairs { run, twin } do
    moe.autograd.grad(each.model(sharded.batches(each, 3)[1]), each.model.mix.weight)
    backward(each, 2)
    norms[i] = moe.optim.clip_grad_norm_(each.model, 0.1)
    each.optimizer:step()
    each.optimizer:reduce_gradients()
  end
  close(norms[1], norms[2])
  same_values(run, twin, "grad")
  for _, each in ipairs { run, twin } do
    each.model.mix.weight.grad:mul_(2)
    each.model.mix.bias.grad = moe.ones { 6 }
    each.optimizer:step()
  end
  same_values(run, twin)
end)

test("a second optimizer takes gradients that were sharded for the first", function()
  local run, twin = twins("AdamW")
  for _, each in ipairs { run, twin } do
    each.optimizer:accumulate(sharded.batches(each, 1), each.model)
    moe.optim.SGD({ each.model.mix, each.model.words }, { lr = 0.5 }):step()
  end
  same_values(run, twin)
end)

test_on_four("parameters are frozen and thawed, and an expert is reset", function()
  for _, rule in ipairs { "AdamW", "Factored" } do
    local run, twin = twins(rule)
    for _, each in ipairs { run, twin } do
      moe.seed(3)
      for step, frozen in ipairs { "experts", "^mix", "^$" } do
        for name, parameter in each.model:named_parameters() do
          parameter:requires_grad_(name ~= "gain" and not name:find(frozen))
        end
        train(each, step, step)
        if step == 2 then each.model.layer.experts:reset(1, each.optimizer) end
      end
    end
    same_values(run, twin)
  end
end)

test("a table gets sparse and dense gradients at once, and only its rows that were used travel", function()
  local run, twin = twins("AdamW")
  for _, each in ipairs { run, twin } do
    each.optimizer:accumulate(sharded.batches(each, 1), function(ids)
      local loss, count = each.model(ids)
      return world.rank == 0 and loss + each.model.words.weight:square():mean() or loss, count
    end)
    each.optimizer:step()
  end
  same_values(run, twin)

  parallel.init(layout())
  local words = moe.nn.Embedding(5000, 8, { sparse = true })
  local optimizer, sent = moe.optim.AdamW(words), 0
  for _ = 1, 2 do
    sent = parallel.traffic().bytes_sent
    optimizer:accumulate(
      { moe.tensor({ 3, 4000 + world.rank }, { dtype = "int64" }) },
      function(ids) return words(ids):sum() end
    )
    optimizer:step()
  end
  assert.is_true(parallel.traffic().bytes_sent - sent < 2000)
  support.equal(words.weight, world:broadcast(words.weight:detach()))
end)

local function copy_of(value)
  if moe.is_tensor(value) then return value:clone() end
  local copy = type(value) == "table" and {} or value
  for key, inner in pairs(type(value) == "table" and value or {}) do
    copy[key] = copy_of(inner)
  end
  return copy
end

test_on_four("a copy of the state goes back, from shards or from the whole", function()
  local run, twin = twins("Muon")
  train(twin, 1, 1)
  train(run, 1, 1)
  local own, whole, weights =
    copy_of(run.optimizer:state_dict()), twin.optimizer:state_dict(), copy_of(run.model:state_dict())
  whole = copy_of(whole)
  train(twin, 2, 2)
  for _, state in ipairs { own, whole } do
    train(run, 3, 3)
    parallel.rebalance(run.model, run.optimizer, { tolerance = 0 })
    run.model:load_state_dict(weights)
    run.optimizer:load_state_dict(state)
    train(run, 2, 2)
    same_values(run, twin)
  end
  if world.size > 1 then
    raises("shards of another rank or layout", twin.optimizer.load_state_dict, twin.optimizer, own)
  end
end)

test("a step that fails or is skipped leaves the replicas equal", function()
  parallel.init(layout())
  local Failing = moe.optim.Optimizer:extend("Failing")
  function Failing.update(_, weight)
    assert(#weight ~= 3, "an unlucky size")
    weight:add_(1)
  end
  local model = { moe.nn.Linear(4, 4), moe.nn.Linear(4, 3) }
  local before, optimizer = model[1].weight:detach():clone(), Failing(model, { on_nonfinite = "skip" })
  optimizer:accumulate({ moe.ones { 4 } }, function(x) return model[2](model[1](x)):sum() end)
  raises("an unlucky size", optimizer.step, optimizer)
  support.equal(model[1].weight, before + 1)

  optimizer = moe.optim.AdamW(model, { on_nonfinite = "skip" })
  optimizer:accumulate({ moe.ones { 4 } }, function(x) return model[1](x):sum() + model[2].bias:sum() / world.rank end)
  optimizer:step()
  assert.same({ 0, 1 }, { optimizer:step_counts() })
  support.equal(model[1].weight, before + 1)
end)

test_on_four("a rank that runs out of memory at any point of a step stops all, which can then go on", function()
  local failures, run, twin = 0, twins("AdamW", nil, layout())
  train(run, 1, 1)
  train(twin, 1, 2)
  moe.save(folder .. "/memory", run.objects)
  local function step(room)
    run.optimizer:zero_grad()
    backward(run, 2)
    moe.set_memory_limit(world.rank == 0 and support.memory_at_rest() + room or nil)
    run.optimizer:step()
    world:barrier()
  end
  for room = 0, math.huge, 1024 do
    local ok, message = pcall(parallel.propagate_errors, step, room)
    moe.set_memory_limit()
    if ok then break end
    assert.matches("out of memory", message)
    failures = failures + 1
  end
  assert.is_true(failures > 0)
  moe.load(folder .. "/memory", run.objects)
  train(run, 2, 2)
  same_values(run, twin)
end)

test("both passes may be a graph", function()
  for _, axes in ipairs { layout(), {} } do
    local run, twin = twins("SGD", nil, axes)
    local function passes(x)
      run.optimizer:zero_grad()
      run.model.mix(x):sin():sum():backward()
    end
    local graph = moe.graph(passes)
    for step = 1, 4 do
      local x = moe.randn({ 3, 6 }, { seed = 10 * step + world.rank })
      graph(x)
      run.optimizer:step()
      twin.optimizer:zero_grad()
      twin.model.mix(x):sin():sum():backward()
      twin.optimizer:step()
    end
    same_values(run, twin)
  end
end)

-- Each rank's gradient is a bfloat16 number or close to one, and their sum is none.
test("gradients travel as bfloat16, and are added in float32", function()
  for _, is_sharded in ipairs { true, false } do
    local sent = {}
    for _, dtype in ipairs { "float32", "bfloat16" } do
      parallel.init { shard_optimizer = is_sharded, reduce_dtype = dtype }
      local weight = moe.nn.Parameter(moe.zeros { 4001 })
      local optimizer, own = moe.optim.SGD(weight, { lr = world.size }), world.rank == 0 and 1 + 2 ^ -12 or 2 ^ -9
      optimizer:reduce_gradients()
      sent[dtype] = parallel.traffic().bytes_sent
      optimizer:accumulate({ 1 }, function() return weight:sum() * own end)
      sent[dtype] = parallel.traffic().bytes_sent - sent[dtype]
      optimizer:step()
      local is_rounded = dtype == "bfloat16" and world.size > 1
      local sum = moe.full({ 4001 }, (is_rounded and 1 or 1 + 2 ^ -12) + (world.size - 1) * 2 ^ -9)
      close(weight, -(is_rounded and not is_sharded and sum:to(dtype):float() or sum), 1e-6)
    end
    assert.near(sent.float32 / 2, sent.bfloat16, 200)
  end
end)

test("buckets leave during the last backward pass, and all but the last few have given their memory back", function()
  parallel.init(layout { bucket_bytes = 4096 })
  local weights, before, during = {}, {}, {}
  for i = 1, 20 do
    weights[i] = moe.nn.Parameter({ 32, 32 }, { normal = 0.2 })
  end
  local function note(into)
    into.sent, into.used = parallel.traffic().bytes_sent, support.memory_at_rest()
  end
  local optimizer = moe.optim.SGD(weights)
  optimizer:accumulate({ moe.ones({ 1, 32 }):requires_grad_() }, function(x)
    x = x:clone()
    x:register_hook(function() note(during) end)
    for _, weight in ipairs(weights) do
      x = x:matmul(weight)
    end
    note(before)
    return x:sum()
  end)
  local gradient_bytes = 20 * 4096
  assert.is_true(during.sent - before.sent >= gradient_bytes * (world.size - 1) / world.size)
  assert.is_true(during.used - before.used < gradient_bytes / world.size + 5 * 4096)
end)

test("float32 AdamW keeps the weights, and a share of the gradients and the moments", function()
  parallel.init(layout())
  local before = support.memory_at_rest()
  local model = moe.nn.MoE { d_model = 61, d_ff = 67, num_experts = 5, bias = true }
  local optimizer, count = moe.optim.AdamW(model), 0
  optimizer:accumulate({ moe.randn { 3, 61 } }, function(x) return model(x):sum() end)
  optimizer:step()
  for _, parameter in ipairs(model:parameters()) do
    count = count + parameter:numel()
  end
  assert.near(4 + 12 / world.size, (support.memory_at_rest() - before) / count, 0.5)
  assert.equal(1, (optimizer:step_counts()))
end)

harness.finish()
