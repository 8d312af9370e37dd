-- The run that the samples in this folder were saved from, on one rank and on two. Its values come from formulas, so
-- a test can tell what a sample holds without the reader's help.
local assert = require "luassert"
local harness = require "spec.distributed.ranks.harness"
local moe = require "moe"
local support = require "spec.support"

local sample = {}

local nn, optim = moe.nn, moe.optim
local ROWS, WIDTH, STEPS = 6, 4, 3

local VALUES = { 0.1 + 0.2, 2 ^ 53 - 1, -math.huge, false, '\0\255é"\n', {}, { [1] = "a", ["1"] = "b", [2.5] = true } }

local function new_bag(options)
  options.cache_rows = 2
  return (moe.parallel.mesh().size > 1 and nn.ParallelCachedEmbeddingBag or nn.CachedEmbeddingBag)(ROWS, WIDTH, options)
end

-- Every kind of object that has a state, with an optimizer of each rule.
function sample.new()
  moe.parallel.init { expert = moe.parallel.init().size }
  local model = nn.Module()
  model.bag = new_bag {}
  local policy = moe.policy.deepseek_v3 { top_k = 2, n_group = 1, topk_group = 1 }
  model.layer = nn.MoE { d_model = WIDTH, d_ff = 2, num_experts = 4, policy = policy }
  model.head = nn.Linear(WIDTH, 2):to("bfloat16")
  model:register_buffer("seen", moe.zeros({ 2 }, { dtype = "int32" }))
  local schedule = optim.schedule.cosine { steps = 10 }
  return {
    model = model,
    adamw = optim.AdamW(model.layer, { schedule = schedule }),
    sgd = optim.SGD(model.head, { momentum = 0.5 }),
    adagrad = optim.Adagrad(model.layer.gate),
    rowwise = optim.RowWiseAdagrad(model.bag),
    schedule = schedule,
    loader = moe.data.Loader({ moe.arange(10) }, { batch_size = 4, shuffle = true, shard = false }),
    clicks = moe.data.ClickLog("spec/formats/clicks.tsv", { batch_size = 1, buckets = 10 }),
  }
end

-- Numbers that bfloat16 holds exactly. A master copy is a little off its parameter, as it is in training.
local function formula(name, tensor)
  local stem, masters = name:gsub("%.master$", "")
  local shape, count, start = tensor:placement() and tensor:placement().whole or tensor:shape(), 1, 0
  for _, size in ipairs(shape) do
    count = count * size
  end
  for i = 1, #stem do
    start = (start * 31 + stem:byte(i)) % 97
  end
  local whole = (((moe.arange(count) + start) % 97 + 1):float() / 8 + masters * 2 ^ -14):view(shape)
  return tensor:placement() and harness.part_of(whole, tensor) or whole
end

local function each_float(run, visit)
  local function within(prefix, tensors)
    for _, name in ipairs(harness.sorted_keys(tensors)) do
      if tensors[name].dtype:find("float") then visit(tensors[name], formula(prefix .. name, tensors[name])) end
    end
  end
  within("", run.model:state_dict())
  for _, name in ipairs { "adamw", "adagrad", "rowwise" } do
    within(name, run[name]:state_dict().tensors)
  end
  within("head.", run.sgd:state_dict().tensors)
end

local function rank() return moe.parallel.mesh().rank end

local function table_in(folder, reuse)
  local options = { path = folder .. "/table", dtype = "bfloat16", reuse = reuse }
  return new_bag(options)
end

-- All tokens go to experts 0 and 1, so on two ranks the balancer parts those.
local function train(run)
  local model = run.model
  model.layer.policy.expert_bias:copy_(moe.tensor { 9, 9, 0, 0 })
  for step = 1, STEPS do
    model:zero_grad()
    model.head(model.layer(model.bag(run.loader:next():view(-1, 1) % ROWS)):to("bfloat16")):sum():backward()
    for _, name in ipairs { "adamw", "sgd", "rowwise" } do
      run[name]:step()
    end
    if step == 2 then moe.parallel.rebalance(model, run.adamw) end
  end
end

function sample.save(folder)
  moe.seed(7)
  local run = sample.new()
  train(run)
  each_float(run, function(tensor, values) tensor:detach():copy_(values) end)
  run.model.seen:fill_(10 + rank())
  run.clicks:next()
  run.sgd.lr, run.values, run.rank, run.mask = 0.25, VALUES, rank(), { ["é"] = moe.tensor { true, false } }
  moe.seed(2 ^ 40 + 1)
  moe.rand { 1 }
  moe.dropout(moe.ones { 1 }, 0.5)
  moe.dropout(moe.ones { 1 }, 0.5)
  moe.save(folder .. "/checkpoint", run)
  local bag = table_in(folder)
  bag.weight:detach():copy_(formula("table", bag.weight))
  bag:flush()
end

local function next_draws()
  return moe.cat { nn.Parameter({ 4 }, { normal = 1 }):detach(), moe.rand { 4 }, moe.dropout(moe.ones { 32 }, 0.5) }
end

-- Loads a checkpoint that `savers` ranks have written, on however many there are now.
function sample.check(folder, savers)
  moe.seed(2 ^ 40 + 1)
  moe.parallel.init()
  moe.rand { 1 }
  moe.dropout(moe.ones { 1 }, 0.5)
  moe.dropout(moe.ones { 1 }, 0.5)
  local draws = next_draws()
  moe.seed(1)
  local run, same_ranks = sample.new(), moe.parallel.mesh().size == savers
  local values, own, floats = moe.load(folder .. "/checkpoint", run), same_ranks and rank() or 0, 0
  support.equal(next_draws(), draws)
  each_float(run, function(tensor, want)
    support.equal(tensor, want)
    floats = floats + 1
  end)
  assert.equal(19, floats)
  assert.same({ VALUES, own }, { values.values, values.rank })
  support.equal(values.mask["é"], { true, false })
  support.equal(run.model.seen, { 10 + own, 10 + own })
  assert.same({ STEPS, 0 }, { run.adamw:step_counts() })
  assert.same({ 0, 0 }, { run.adagrad:step_counts() })
  local adamw = run.adamw:state_dict()
  assert.same({ STEPS, STEPS }, { adamw.calls, adamw.calls_with_grad["gate.weight"] })
  assert.same({ 0.25, STEPS }, { run.sgd.lr, run.schedule.position })
  assert.same({ 1, 0 }, { run.loader.epochs_done, run.loader.position })
  support.equal(run.loader:next(), { 0, 4, 1, 9 })
  support.equal(run.clicks:next(), { 1 })
  if same_ranks and savers == 2 then
    assert.same(rank() == 0 and { 2, 1 } or { 0, 3 }, run.model.layer.experts.w_up:placement().ids)
    support.equal(moe.parallel.sum(run.model.layer.experts._sharding.load), { 2, 2, 0, 0 })
  end
end

-- Opening a table's file is for writing too, so `folder` is a copy.
function sample.check_table(folder)
  local bag = table_in(folder, true)
  support.equal(bag.weight, formula("table", bag.weight))
end

return sample
