-- Collections of embedding bags under each placement, beside whole plain bags:  collection.lua FOLDER
-- Each run goes on from the checkpoint that the last one left in FOLDER, whatever its number of ranks.
local collections = require "spec.support.collections"
local core = require "moe.core"
local harness = require "spec.distributed.ranks.harness"
local moe = require "moe"
local support = require "spec.support"

local Collection = moe.nn.EmbeddingBagCollection
local test, close, mesh = harness.test, support.close, moe.parallel.init()
local rank, size = mesh.rank, mesh.size

local PLANS = {
  whole = collections.all("whole"),
  ["on the last rank"] = collections.all(size - 1),
  rows = collections.all("rows"),
  columns = collections.all("columns"),
  mixed = { user = "columns", item = "rows", flag = 0, tag = "rows" },
}

local function optimizer_of(model, rule) return moe.optim[rule](model, { lr = 0.1, max_grad_norm = 0.5 }) end

local function check_weights(collection, separate)
  for name, bag in pairs(separate.embedding_bags) do
    local own = collection.embedding_bags[name].weight
    local placement = own:placement()
    close(
      own:detach():to("cpu"),
      bag.weight:detach():narrow(placement.dim, placement.first, placement.length):to("cpu")
    )
  end
end

-- Each rank has another number of examples, and one has none. Only some have weights.
local function batches_of(step)
  local batches, first = {}, 1
  for r = 0, size - 1 do
    local examples = (r + step) % size * 2 + (size == 1 and step % 3 * 2 or 0)
    batches[r + 1] = collections.batch(examples, 10 * step + r, step % 2 == 0 and r % 2 == 0)
    if r < rank then first = first + examples end
  end
  return batches, first
end

-- Every rank holds the separate bags and all the examples, so their gradient is already that of the mean loss.
local function backward_of_both(collection, separate, step)
  local own, batches, first = batches_of(step)[rank + 1], batches_of(step)
  local got, want = collection(own), separate(collections.joined(batches))
  close(got, want:narrow(1, first, #got))
  local loss, mean_loss = got:sin():sum(), want:sin():sum() / size
  close(mesh.world:all_reduce(loss:detach(), { op = "mean" }), mean_loss)
  loss:backward()
  mean_loss:backward()
  if own.friend.weights then close(own.friend.weights.grad, batches[rank + 1].friend.weights.grad * size) end
end

for i, name in ipairs(harness.sorted_keys(PLANS)) do
  for _, cache_ratio in ipairs { 0.2, false } do
    local rule = (cache_ratio and name ~= "whole" or i % 2 == 1) and "RowWiseAdagrad" or "AdamW"
    test(("tables placed %s train as on one rank, with %s and cache %s"):format(name, rule, cache_ratio), function()
      local collection = collections.new { plan = PLANS[name], cache_ratio = cache_ratio or nil }
      local separate = collections.separate()
      local optimizer, separate_optimizer = optimizer_of(collection, rule), optimizer_of(separate, rule)
      for step = 1, 3 do
        optimizer:zero_grad()
        separate_optimizer:zero_grad()
        backward_of_both(collection, separate, step)
        if step == 3 then backward_of_both(collection, separate, 4) end
        close(optimizer:step(), separate_optimizer:step())
      end
      check_weights(collection, separate)
    end)
  end
end

test("new tables, and what is made after them, are the same under any plan", function()
  local tables = collections.tables()
  for _, config in ipairs(tables) do
    config.weight = nil
  end
  for _, name in ipairs(harness.sorted_keys(PLANS)) do
    moe.seed(1)
    local collection, after = Collection { tables = tables, plan = PLANS[name], cache_ratio = 0.5 }, moe.nn.Linear(2, 2)
    moe.seed(1)
    local whole = {}
    for _, config in ipairs(tables) do
      local shape = { config.num_embeddings, config.embedding_dim }
      whole[config.name] = { weight = moe.nn.Parameter(shape, { uniform = math.sqrt(1 / shape[1]) }) }
      if config.padding_idx then whole[config.name].weight:detach():at(config.padding_idx):zero_() end
    end
    check_weights(collection, { embedding_bags = whole })
    support.equal(after.weight, moe.nn.Linear(2, 2).weight)
  end
end)

test("a step of 26 cached tables makes as many collectives as one of 3", function()
  local function collectives(count)
    local tables, plan, features = {}, {}, {}
    for i = 1, count do
      local name = "t" .. i
      tables[i] = { name = name, num_embeddings = 10 + i, embedding_dim = 4 + i % 2, mode = "mean", max_norm = 0.1 }
      plan[name], features[name] = ({ "whole", "rows", "columns" })[i % 3 + 1], moe.randint(10, { 1 + rank, 2 })
    end
    local collection, made = Collection { tables = tables, plan = plan, cache_ratio = 0.3 }, nil
    local optimizer = optimizer_of(collection, "RowWiseAdagrad")
    for _ = 1, 2 do
      local before = core.traffic().collectives
      optimizer:zero_grad()
      collection(features):sum():backward()
      optimizer:step()
      made = core.traffic().collectives - before
    end
    return made
  end
  -- Sizes, ids, weights, norms and bags; the bags' gradient; the gradient's norm and its rows' squares.
  local few, many = collectives(3), collectives(26)
  assert(few == many and many == (size > 1 and 8 or 0), ("%d and %d"):format(few, many))
end)

test("a mistake is an error on every rank, and changes nothing", function()
  local collection, batch = collections.new { plan = PLANS.mixed, cache_ratio = 0.5 }, collections.batch(2, 1)
  local on_last = rank == size - 1 and 1 or 0
  batch.item = moe.tensor({ 0, 11 * on_last }, { dtype = "int64" })
  support.raises("feature 'item' has id 11, but its table has ids 0 to 10", collection, batch)
  assert(collection:stats().lookups == 0)
  if size > 1 then
    local plan = { user = on_last == 1 and "rows" or "columns" }
    support.raises("rank 0 has table 'user' (23 x 7", collections.new, { plan = plan })
    local narrow = { tables = { { name = "a", num_embeddings = 5, embedding_dim = 1 } }, plan = { a = "columns" } }
    support.raises("table 'a' has 1 columns, but each of the", Collection, narrow)
  end
  assert(#collection(collections.batch(2, 1)) == 2)
end)

test("a checkpoint goes on under any plan and this number of ranks", function()
  local path, separate = arg[1] .. "/checkpoint", collections.separate()
  local function optimizers_of(model) return { optimizer_of(model, "RowWiseAdagrad"), optimizer_of(model, "AdamW") } end
  local separate_optimizers, done = optimizers_of(separate), 0
  local function step_on(model, optimizers, step, scale)
    model:zero_grad()
    model(collections.batch(4, step)):sin():sum():mul(scale):backward()
    optimizers[step % 2 + 1]:step()
  end
  for i, name in ipairs(harness.sorted_keys(PLANS)) do
    local collection = collections.new { plan = PLANS[name], cache_ratio = (i + size) % 2 == 0 and 0.3 or nil }
    local optimizers = optimizers_of(collection)
    local run = { tables = collection, rowwise = optimizers[1], adam = optimizers[2] }
    local saved = moe.load(path, run, { missing_ok = true }).steps or 0
    for step = done + 1, saved + 1 do
      step_on(separate, separate_optimizers, step, 1)
    end
    done = saved + 1
    step_on(collection, optimizers, done, 1)
    check_weights(collection, separate)
    run.steps = done
    moe.save(path, run)
  end
end)

test("a collection trains beside dense layers under a sharded optimizer", function()
  local function train(shard_optimizer)
    moe.parallel.init { shard_optimizer = shard_optimizer }
    moe.seed(1)
    local collection = collections.new { plan = PLANS.mixed, cache_ratio = 0.3 }
    local model = moe.nn.Sequential { collection, moe.nn.Linear(collection.output_dim, 3) }
    local optimizer = optimizer_of(model, "AdamW")
    for step = 1, 2 do
      local batch = batches_of(step)[rank + 1]
      optimizer:accumulate(
        { batch },
        function() return model(batch):sin():sum() / math.max(1, #batch.user.lengths), #batch.user.lengths end
      )
      optimizer:step()
    end
    return model:state_dict()
  end
  local sharded, replicated = train(true), train(false)
  for name, tensor in pairs(replicated) do
    close(sharded[name], tensor)
  end
end)

harness.finish()
