-- moe.graph: whatever is captured must end as the same calls would have, bit for bit, and the rest must be refused.
local emulator = require "spec.support.emulator"
local lfs = require "lfs"
local moe = require "moe"
local ranks = require "spec.support.ranks"
local support = require "spec.support"

local it_on_each_device = support.on_each_device(it)

local it_on_cuda = support.on_each_device(it, "^cuda")

local POLICIES = dofile("examples/policies.lua")

local function as_is(fn) return fn end

local function assert_same(want, got, path)
  if moe.is_tensor(want) then
    assert(pcall(support.equal, got, want), path .. " differs")
  elseif type(want) == "table" then
    for key in pairs(got) do
      assert(want[key] ~= nil, ("%s.%s is extra"):format(path, key))
    end
    for key, value in pairs(want) do
      assert_same(value, got[key], path .. "." .. key)
    end
  else
    assert.equal(want, got, path)
  end
end

-- `story(wrap)` returns all that it wants compared, with its function wrapped or not. Returns how often that ran.
local function same_as_uncaptured(story, options)
  local calls = 0
  local function counted_graph(fn)
    return moe.graph(function(...)
      calls = calls + 1
      return fn(...)
    end, options)
  end
  local endings = {}
  for i, wrap in ipairs { as_is, counted_graph } do
    moe.seed(3)
    endings[i] = { story(wrap) }
    table.insert(endings[i], { moe.rand { 2 }, moe.dropout(moe.ones { 9 }, 0.5) })
  end
  assert_same(endings[1], endings[2], "the ending")
  return calls
end

local function new_layer(options)
  local all = { d_model = 8, d_ff = 8, num_experts = 4, activation = "silu", dropout = 0.2 }
  for name, value in pairs(options or {}) do
    all[name] = value
  end
  return moe.nn.MoE(all)
end

local function new_optimizer(model)
  local schedule = moe.optim.schedule.cosine { warmup = 2, steps = 12 }
  return moe.optim.AdamW(model, { lr = 0.05, schedule = schedule, max_grad_norm = 1 })
end

local function loss_of(layer, x)
  local y, plan = layer(x)
  return moe.mse_loss(y:float(), x:float()) + plan.loss
end

local function training_step(layer, optimizer)
  return function(x)
    local loss = loss_of(layer, x)
    optimizer:zero_grad()
    loss:backward()
    return loss, optimizer:step()
  end
end

local function batch(tokens, dtype) return moe.randn({ tokens or 6, 8 }, { dtype = dtype }) end

local function state_of(layer, optimizer)
  return { layer:state_dict(), optimizer:state_dict(), layer.gate.load, layer.gate.weight.grad or false }
end

-- Trains for some steps. between(step, layer, optimizer) runs before each, and may return its input.
local function training(steps, options, between)
  return function(wrap)
    local layer = new_layer(options)
    local optimizer = new_optimizer(layer)
    local step, results = wrap(training_step(layer, optimizer)), {}
    for i = 1, steps do
      results[i] = { step(between and between(i, layer, optimizer) or batch(6, options.dtype)) }
    end
    return results, state_of(layer, optimizer)
  end
end

describe("a graph", function()
  it_on_each_device(
    "trains as its function does, and on a GPU stops calling it",
    function(device) assert.equal(device:find("^cuda") and 2 or 5, same_as_uncaptured(training(5, {}))) end
  )

  local Scaled = moe.nn.Module:extend("Scaled")
  function Scaled:init()
    self.settings, self.shift = { factors = { 2 } }, moe.zeros { 8 }
  end
  function Scaled:forward(x)
    self.last = x * self.settings.factors[1] + self.shift
    return self.last
  end

  for name, change in pairs {
    ["a number"] = function(model) model[1].rate = 0 end,
    ["a swapped submodule"] = function(model) model[2] = moe.nn.Tanh() end,
    ["an added submodule"] = function(model) model[5] = moe.nn.Tanh() end,
    ["a removed submodule"] = function(model) model[4] = nil end,
    ["a nested table"] = function(model) model[3].settings.factors[1] = 3 end,
    ["a tensor"] = function(model) model[3].shift = moe.ones { 8 } end,
    ["a method"] = function(model)
      model[2].forward = function(_, x) return -x end
    end,
    ["a method of its class"] = function(model)
      getmetatable(model[3]).forward = function(_, x) return -x end
    end,
    ["an option in a policy's closure"] = function(_, options) options.k = 2 end,
  } do
    it_on_cuda("is captured again after a module's change of " .. name, function()
      local calls = same_as_uncaptured(function(wrap)
        local options, results = { k = 1 }, {}
        local function policy(logits)
          local weights, experts = logits:topk(options.k)
          return moe.route.plan { experts = experts, weights = weights }
        end
        local model = moe.nn.Sequential {
          moe.nn.Dropout(0.5),
          moe.nn.ReLU(),
          Scaled:extend("Own")(),
          new_layer { policy = policy },
        }
        local fn = wrap(function(x) return model:forward(x):detach() end)
        for i = 1, 6 do
          if i == 4 then change(model, options) end
          results[i] = moe.no_grad(fn, batch())
        end
        return results
      end)
      assert.equal(4, calls)
    end)
  end

  it_on_cuda("never replays a module that counts its calls in a field", function()
    local Warmup = moe.nn.Module:extend("Warmup")
    function Warmup:forward(x)
      self.calls = (self.calls or 0) + 1
      return x * self.calls
    end
    same_as_uncaptured(function(wrap)
      local fn, x = wrap(Warmup()), moe.ones { 2 }
      return fn(x), fn(x), fn(x), fn(x), fn(x)
    end)
  end)

  it("names a bad argument", function()
    support.raises("the first argument", moe.graph, 3)
    support.raises("warmup", moe.graph, print, { warmup = 0 })
  end)

  it_on_cuda(
    "waits for as many calls as it is told",
    function() assert.equal(4, same_as_uncaptured(training(5, {}), { warmup = 3 })) end
  )

  -- Their kernels meet the sanitizers in the other specs.
  for name, options in pairs(support.sanitized and {} or POLICIES) do
    if name ~= "hash" then
      it_on_cuda(
        "holds the policy " .. name,
        function()
          assert.equal(2, same_as_uncaptured(training(3, { num_experts = 8, policy = moe.policy[name](options) })))
        end
      )
    end
  end

  it_on_cuda("holds cuBLAS experts and recompute, in bfloat16", function(device)
    moe.set_expert_gemm("cublas")
    finally(function() moe.set_expert_gemm("auto", device) end)
    assert.equal(2, same_as_uncaptured(training(4, { dtype = "bfloat16", recompute = true })))
  end)

  it_on_cuda("leaves the checkpoint that the calls would have, and goes on from one that is loaded", function()
    local folder, saved = support.scratch_folder(finally), {}
    local function save_and_load(step, layer, optimizer)
      local path = ("%s/%d"):format(folder, #saved)
      if step == 4 then moe.save(path, { model = layer, optimizer = optimizer }) end
      if step == 6 then
        moe.load(path, { model = layer, optimizer = optimizer })
        saved[#saved + 1] = path
      end
    end
    assert.equal(2, same_as_uncaptured(training(7, { dtype = "bfloat16" }, save_and_load)))
    assert.same(
      { "", 0 },
      { support.shell(("diff -r %s %s"):format(support.quote(saved[1]), support.quote(saved[2]))) }
    )
  end)

  it_on_cuda("follows a new rate, seed or weight without another capture", function()
    local function meddle(step, layer, optimizer)
      if step == 3 then optimizer.lr = 0.2 end
      if step == 4 then moe.seed(9) end
      if step == 5 then moe.no_grad(function() layer.experts.w_up:fill_(0.25) end) end
    end
    assert.equal(2, same_as_uncaptured(training(6, { dtype = "bfloat16" }, meddle)))
  end)

  local CHANGES = {
    ["another shape"] = function() return batch(3) end,
    ["another mode"] = function(layer) layer:eval() end,
    ["another weight decay"] = function(_, optimizer) optimizer.param_groups[1].weight_decay = 0.5 end,
    ["a frozen parameter"] = function(layer) layer.experts.w_up:requires_grad_(false) end,
  }
  for name, change in pairs(CHANGES) do
    it_on_cuda("is captured again for " .. name, function()
      local story = training(6, {}, function(step, ...) return step > 3 and change(...) or nil end)
      assert.equal(4, same_as_uncaptured(story))
    end)
  end

  it_on_cuda("keeps its memory from the work between replays, and frees it at last", function()
    local kept, before = {}, support.memory_at_rest()
    local function work(_, layer)
      support.memory_at_rest()
      moe.empty_cache()
      for _ = 1, 40 do
        kept[#kept + 1] = moe.ones { 48 }
      end
      loss_of(layer, batch()):backward()
    end
    same_as_uncaptured(training(4, {}, work))
    support.equal(moe.cat(kept), moe.ones { 48 * #kept })
    kept = {}
    assert.is_true(support.memory_at_rest() <= before + 512) -- The random streams may have got their counters.
  end)

  it_on_cuda("holds several steps, each with its own rate", function()
    local calls = same_as_uncaptured(function(wrap)
      local layer = new_layer()
      local optimizer = new_optimizer(layer)
      local step = training_step(layer, optimizer)
      local steps = wrap(function(batches) return { step(batches[1]), (step(batches.second)) } end)
      for _ = 1, 3 do
        steps { batch(), second = batch() }
      end
      return state_of(layer, optimizer)
    end)
    assert.equal(2, calls)
  end)

  it_on_cuda("may hold the passes alone, or the optimizer alone", function()
    local calls = same_as_uncaptured(function(wrap)
      local layer = new_layer()
      local optimizer = new_optimizer(layer)
      local passes, step = wrap(function(x) loss_of(layer, x):backward() end), wrap(function() optimizer:step() end)
      for _ = 1, 4 do
        optimizer:zero_grad()
        passes(batch())
        passes(batch())
        step()
      end
      return state_of(layer, optimizer)
    end)
    assert.equal(6, calls)
  end)

  it_on_cuda("holds micro-batches, attention and a sparse gradient", function()
    local calls = same_as_uncaptured(function(wrap)
      local model = { moe.nn.Embedding(9, 8, { sparse = true }), new_layer() }
      local optimizer = moe.optim.SGD(model, { lr = 0.1 })
      local step = wrap(function(...)
        local loss = optimizer:accumulate({ ... }, function(ids)
          local x = model[1](ids):view { 1, 1, 4, 8 }
          return loss_of(model[2], moe.attention(x, x, x, { dropout = 0.3 })), 4
        end)
        return loss, optimizer:step()
      end)
      for _ = 1, 3 do
        step(moe.randint(9, { 4 }), moe.randint(9, { 4 }))
      end
      return model[1]:state_dict(), model[2]:state_dict()
    end)
    assert.equal(2, calls)
  end)

  it_on_cuda("changes an argument in place, and knows plain arguments by value", function()
    local add = moe.graph(function(x, amount) return x:add_(amount):sum(), nil, amount end)
    for _, amount in ipairs { 1, 1, 1, 2, 2, 2, 1 } do
      local x = moe.ones { 2 }
      local sum, nothing, same = add(x, amount)
      assert.same({ 2 + 2 * amount, 1 + amount, amount }, { sum:item(), x[1]:item(), nothing or same })
    end
  end)

  it_on_cuda("invalidates a saved tensor that it changes", function()
    local weight = moe.ones { 2 }
    local double = moe.graph(function() weight:mul_(2) end)
    double()
    double()
    local loss = (moe.ones({ 2 }, { requires_grad = true }) * weight):sum()
    double()
    support.raises("changed in place", loss.backward, loss)
  end)

  it_on_cuda("is captured again once a tensor that it reads has been moved", function()
    local linear = moe.nn.Linear(2, 1, { bias = false })
    local total = moe.graph(function() return linear.weight:detach():float():sum() end)
    for _, dtype in ipairs { "float32", "bfloat16" } do
      for value = 1, 3 do
        moe.no_grad(function() linear:to(dtype).weight:fill_(value) end)
        assert.equal(2 * value, total():item())
      end
      collectgarbage()
    end
  end)

  it_on_cuda("reports a fault, and skips that step", function()
    local layer = new_layer()
    local optimizer = new_optimizer(layer)
    local step = moe.graph(training_step(layer, optimizer))
    step(batch())
    step(batch())
    moe.synchronize()
    support.raises({ "logits are not finite", "topk" }, step, batch() / 0)
    step(batch())
    assert.same({ 3, 1 }, { optimizer:step_counts() })
  end)

  it_on_cuda("gives way to moe.collect, and to an enclosing graph", function()
    local layer = new_layer { dropout = 0 }
    local inner = moe.graph(function(x) return (layer(x)) end)
    local outer, x = moe.graph(function(input) return 2 * inner(input) end), batch()
    for _ = 1, 3 do
      support.equal(outer(x), 2 * layer(x))
      assert.equal(1, #moe.collect(inner, x))
    end
  end)

  it_on_cuda("gives up, with a warning, on a setting that never rests", function()
    local warn, warnings = require("moe.util.check").warn, {}
    require("moe.util.check").warn = function(message) warnings[message] = true end
    finally(function() require("moe.util.check").warn = warn end)
    local scaled = moe.graph(function(x, factor) return x * factor end)
    for factor = 1, 40 do
      assert.equal(factor, scaled(moe.ones {}, factor):item())
    end
    assert.matches("runs uncaptured", (next(warnings)))
  end)
end)

describe("a capture refuses", function()
  local REFUSED = {
    ["a wait for the device"] = function(x) x:sum():item() end,
    ["a copy from the host"] = function() moe.tensor { 1, 2 } end,
    ["work on cpu"] = function() moe.ones({ 1 }, { device = "cpu" }) end,
    ["a new seed"] = function() moe.seed(1) end,
    ["a parameter's first use"] = function(x) moe.nn.Linear(8, 1)(x) end,
    ["setting the learning rate"] = function(_, optimizer) optimizer.lr = 1 end,
    ["an optimizer's first step"] = function(_, _, layer) moe.optim.AdamW(layer):step() end,
    ["a cached look-up"] = function(_, _, _, bag) bag(moe.zeros({ 1, 2 }, { dtype = "int64" })) end,
    ["allocating a KVCache"] = function(x) moe.models.KVCache():reserve(1, 1, x.device) end,
    ["its own error"] = function() error("its own error") end,
  }

  -- The refused call must leave no trace, and the next one be captured.
  for text, misstep in pairs(REFUSED) do
    it_on_cuda(text, function()
      local bag = moe.nn.CachedEmbeddingBag { num_embeddings = 8, embedding_dim = 4, cache_ratio = 0.5 }
      local calls = same_as_uncaptured(function(wrap)
        local policy, missteps = moe.policy.deepseek_v3(POLICIES.deepseek_v3), false
        local layer = new_layer { dtype = "bfloat16", policy = policy, num_experts = 8 }
        local optimizer = new_optimizer(layer)
        local plain = training_step(layer, optimizer)
        local step, x =
          wrap(function(input)
            plain(input)
            if missteps then
              loss_of(layer, input)
              misstep(input:float(), optimizer, layer, bag)
            end
          end), batch(6, "bfloat16")
        step(x)
        if wrap ~= as_is then
          missteps = true
          support.raises(text, step, x)
          missteps = false
        end
        step(x)
        step(x)
        return state_of(layer, optimizer)
      end)
      assert.equal(3, calls)
    end)
  end

  local function second_call_raises(text, fn)
    local graph = moe.graph(fn)
    graph(batch())
    support.raises(text, graph, batch())
  end

  it_on_cuda("a tensor that is replaced and not changed", function()
    local total = moe.zeros {}
    second_call_raises("total:add_(x)", function(x) total = total + x:sum() end)
  end)

  it_on_cuda("a plan as a result", function() second_call_raises("return its tensors", new_layer()) end)

  it_on_cuda("a loader", function()
    local loader = moe.data.Loader({ moe.ones({ 8, 2 }, { device = "cpu" }) }, { batch_size = 2 })
    second_call_raises("cannot be captured", function() return loader:next() end)
  end)

  it_on_cuda("half of the step of a policy that keeps totals", function()
    local layer = new_layer { policy = moe.policy.topk { aux_loss_coef = 1, aux_loss_scope = "step" } }
    local passes = moe.graph(function(x) loss_of(layer, x):backward() end)
    passes(batch())
    support.raises("must hold all its passes", passes, batch())
    moe.optim.SGD(layer):step()
    support.raises("must hold all its passes", passes, batch())
  end)

  it_on_cuda("experts that are still being timed", function(device)
    moe.set_expert_gemm("timed")
    finally(function() moe.set_expert_gemm("auto", device) end)
    local layer = new_layer { d_ff = 56 }
    second_call_raises("give the graph that warmup", function(x) return (layer(x)) end)
  end)
end)

-- A bundle has no MPI.
if emulator and not lfs.attributes("BUNDLE") then
  it("a capture refuses a collective on every rank, and the next one works #cuda", function()
    local script = support.scratch_folder(finally) .. "/collective.lua"
    support.write_file(
      script,
      [[local moe = require "moe"
      local world = moe.parallel.init().world
      local sum = moe.graph(function(x) return world:all_reduce(x) end)
      sum(moe.ones {})
      local _, message = pcall(sum, moe.ones {})
      assert(message:find("a collective between ranks cannot be captured"), message)
      assert(world:all_reduce(moe.ones {}):item() == 2)]]
    )
    local output, status = ranks.start(2, support.quote(script), { device = "cuda" })
    assert(status == 0, output)
  end)
end

if emulator then
  it("a replay is one launch and one for its input, and neither waits nor allocates #cuda", function()
    local step, x = support.on("cuda", function()
      local layer = new_layer()
      local plain = training_step(layer, moe.optim.AdamW(layer))
      return moe.graph(function(input) plain(input) end), batch()
    end)
    for _ = 1, 3 do
      support.on("cuda", step, x)
    end
    support.memory_at_rest()
    assert.equal(2, emulator.count("launches", step, x))
    assert.equal(0, emulator.count("host_syncs", step, x))
    assert.equal(0, emulator.count("allocations", step, x))
  end)
end
