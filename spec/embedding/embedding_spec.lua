-- Cached embedding bags and their examples. The rule under test is that the cache changes speed, and never a result.
local moe = require "moe"
local ranks = require "spec.support.ranks"
local support = require "spec.support"

local it_if = support.it_if(it, pending)
local Cached, Plain = moe.nn.CachedEmbeddingBag, moe.nn.EmbeddingBag
local each = support.on_each_device(it)

local function ids(list, device) return moe.tensor(list, { dtype = "int64", device = device }) end
local function bags(list) return ids { list } end
local function counting(rows, width) return (moe.arange(rows * width) + 1):float():view(rows, width) end

local function trainable(class, weight, options)
  options.freeze, options.sparse = false, true
  return class.from_pretrained(weight, options)
end

local function train(bag, optimizer, ...)
  optimizer:zero_grad()
  bag(...):square():sum():backward()
  return optimizer:step()
end

describe("an embedding bag", function()
  for name, class in pairs { plain = Plain, cached = Cached } do
    each("that is " .. name .. " gives zeros for an empty bag, and refuses bad offsets", function()
      local bag, indices = trainable(class, counting(3, 2), {}), ids { 0, 1, 2 }
      local means = bag(indices, ids { 0, 0, 2, 2, 3 })
      support.equal(means, { { 0, 0 }, { 2, 3 }, { 0, 0 }, { 5, 6 }, { 0, 0 } })
      means:sum():backward()
      support.equal(select(2, bag.weight:grad_rows()), { { 0.5, 0.5 }, { 0.5, 0.5 }, { 1, 1 } })
      for offset, offsets in pairs { [1] = { 0, 2, 1 }, [4] = { 0, 4 }, [2] = { 2, 3 }, [-1] = { 0, -1 } } do
        local message = ("offset %d is out of place: offsets start at 0, never fall"):format(offset)
        support.raises(message, bag, indices, ids(offsets))
        support.raises(message, bag, indices, ids(offsets, "cpu"))
      end
      support.raises(
        "offset 2",
        trainable(class, counting(3, 2), { include_last_offset = true }),
        indices,
        ids { 0, 2 }
      )
      support.equal(bag(indices, ids { 0 }), { { 3, 4 } })
    end)
  end

  each("changes nothing for a bad call", function()
    for _, bag in ipairs {
      Cached(9, 2, { mode = "sum", max_norm = 1e-3 }),
      Plain(9, 2, { mode = "sum", max_norm = 1e-3 }),
    } do
      local before = bag.weight:detach():clone()
      support.raises("embedding id 9 is out of range; allowed are 0 to 8", bag, bags { 1, 9 })
      support.raises("embedding id -1", bag, ids({ { 1, -1 } }, "cpu"))
      support.raises("offset 3", bag, ids { 1, 2 }, ids { 0, 3 })
      support.raises("need offsets", bag, ids { 1 })
      support.raises("take no offsets", bag, bags { 1 }, ids { 0 })
      support.raises("offsets are empty", bag, ids { 1 }, ids {})
      support.raises("1 or 2 dimensions", bag, ids { { { 1 } } })
      support.raises("must be int64", bag, moe.ones { 1, 1 })
      support.raises("per_sample_weights must have shape [1, 1]", bag, bags { 1 }, nil, moe.ones { 1 })
      support.equal(bag.weight, before)
      assert.equal(0, bag.stats and bag:stats().calls + bag:stats().loaded.rows or 0)
    end
    support.raises("need mode 'sum'", Cached(9, 2), bags { 1 }, nil, moe.ones { 1, 1 })
  end)

  it("refuses bad options", function()
    for message, options in pairs {
      ["cache_ratio must be above 0"] = { cache_ratio = 0 },
      ["cache_ratio must be from 0 to 1"] = { cache_ratio = 1.5 },
      ["not both"] = { cache_ratio = 0.5, cache_rows = 2 },
      ["at most num_embeddings"] = { cache_rows = 10 },
      ["warmup_ratio must be from 0 to 1"] = { warmup_ratio = 1.1 },
      ["padding_idx must be from -9 to 8"] = { padding_idx = 9 },
      ["no scale_grad_by_freq"] = { mode = "max", scale_grad_by_freq = true },
      ["norm_type must be"] = { norm_type = 0 },
      ["must have 9 counts, not 2"] = { ids_freq_mapping = { 1, 2 } },
      ["must not be negative"] = { ids_freq_mapping = moe.arange(9) - 1 },
      ["must have shape [9, 2]"] = { _weight = moe.ones { 2, 9 } },
      ["cannot be pinned"] = { path = ".", pin_weight = true },
      ["did you mean 'evict_strategy'"] = { evict_stratgy = "lfu" },
    } do
      support.raises(message, Cached, 9, 2, options)
    end
    support.raises("1 to 2147483646 rows", Cached, 2 ^ 31, 1)
  end)
end)

describe("a cached table", function()
  each("starts as a uniform parameter does, with a padding row of zeros", function()
    local bag = Cached { num_embeddings = 20, embedding_dim = 3, padding_idx = -2 }
    moe.seed(1)
    local want = moe.nn.Parameter({ 20, 3 }, { uniform = 1 / 20, device = "cpu" }):detach()
    want:at(18):zero_()
    support.equal(bag.weight, want)
    assert.same({ "userdata", 1, 4 }, { type(bag), bag.cache_rows, bag:element_size() })
  end)

  each("keeps state with its row when a prefetch evicts rows that await their update", function()
    local folder, runs = support.scratch_folder(finally), {}
    local values = counting(8, 2)
    for _, bag in ipairs { trainable(Cached, values, { cache_rows = 4 }), trainable(Plain, values, {}) } do
      local optimizer = moe.optim.Adagrad(bag, { lr = 0.5 })
      bag(bags { 1, 2, 3 }):square():sum():backward()
      local ahead = bag.prepare_ids and bag:prepare_ids(bags { 4, 5, 6 }) or bags { 4, 5, 6 }
      optimizer:step()
      for _, batch in ipairs { ahead, bags { 1, 4 }, bags { 0, 1, 2, 3, 4, 5 } } do
        train(bag, optimizer, batch)
      end
      runs[#runs + 1] = folder .. "/" .. #runs
      moe.save(runs[#runs], { bag = bag, optimizer = optimizer })
    end
    for _, name in ipairs { "/bag.safetensors", "/optimizer.safetensors" } do
      local got = moe.safetensors.load(runs[1] .. name)
      for key, want in pairs((moe.safetensors.load(runs[2] .. name))) do
        support.equal(got[key], want)
      end
    end
  end)

  each("is current whenever it is read, and notices changes", function()
    local bag = trainable(Cached, counting(4, 1), { cache_rows = 4, mode = "sum" })
    local view, optimizer = bag.weight:detach():narrow(1, 2, 2), moe.optim.SGD(bag, { lr = 0.25 })
    train(bag, optimizer, bags { 1 })
    support.equal(view, { { 1 }, { 3 } })
    train(bag, optimizer, bags { 1 })
    view:at(1):fill_(7)
    support.equal(bag(ids { { 1 }, { 2 } }), { { 0.5 }, { 7 } })
    train(bag, optimizer, bags { 0 })
    bag:load_state_dict { weight = 10 * counting(4, 1) }
    support.equal(bag(ids { { 0 }, { 1 } }), { { 10 }, { 20 } })
    train(bag, optimizer, bags { 1 })
    bag, optimizer = nil, nil -- luacheck: ignore 311
    support.memory_at_rest()
    support.equal(view, { { 10 }, { 30 } })
  end)

  each("never has a gradient of its own size", function()
    local bag = Cached(2 ^ 18, 16, { cache_rows = 8 })
    local optimizer = moe.optim.AdamW(bag, { max_grad_norm = 1 })
    local before = support.memory_at_rest()
    moe.reset_peak_memory()
    optimizer:accumulate({ bags { 1, 2 }, bags { 2, 3 } }, function(batch) return bag(batch):sum() end)
    optimizer:step()
    assert.is_true(moe.memory().peak - before < 2 ^ 17)
    support.raises("grad_rows", function() return bag.weight.grad end)
    optimizer:zero_grad()
    bag.weight:sum():backward()
    support.raises("only from its bag", optimizer.step, optimizer)
  end)

  each("follows its model to another device or type", function(device)
    local bag = trainable(Cached, counting(4, 1), { cache_rows = 2, device = "cpu", pin_weight = true })
    train(bag, moe.optim.SGD(bag, { lr = 0.25 }), bags { 1 })
    local result = moe.nn.Sequential({ bag }):to(device, "bfloat16")(ids { { 1 }, { 3 } })
    assert.same({ moe.default_device(), "bfloat16", "float32" }, { result.device, result.dtype, bag.weight.dtype })
    support.equal(result:float(), { { 1 }, { 4 } })
    support.raises("cached table", bag.weight.to_, bag.weight, "bfloat16")
  end)

  each("stays whole when the device runs out of memory", function()
    local bag = trainable(Cached, counting(600, 2), { cache_rows = 2, mode = "sum" })
    local optimizer, batch = moe.optim.SGD(bag, { lr = 0.5 }), moe.arange(600):view(-1, 1)
    train(bag, optimizer, bags { 1 })
    finally(function() moe.set_memory_limit(nil, batch.device) end)
    local room, ok, result = 0, false, nil
    while not ok do
      moe.set_memory_limit(support.memory_at_rest() + room)
      ok, result = pcall(bag, batch)
      assert(ok or result:find("out of memory"), result)
      room = room + 2048
    end
    moe.set_memory_limit(nil)
    local want = counting(600, 2)
    want:at(1):zero_()
    assert.is_true(room > 2048)
    support.equal(result, want)
    support.equal(bag.weight, want)
  end)

  each("counts a recomputed call once", function()
    local bag = Cached(9, 2)
    moe.recompute(bag, bags { 1, 2 }):sum():backward()
    assert.same({ 1, 2 }, { bag:stats().calls, #bag.weight:grad_rows() })
  end)
end)

describe("a cache", function()
  local function misses_of(bag, calls)
    local misses = {}
    for i, call in ipairs(calls) do
      bag(bags(call))
      misses[i] = bag:stats().last.misses
    end
    return misses
  end

  each("evicts the least used, then the longest unused, then the highest id", function()
    local bag = Cached(9, 1, { cache_rows = 3, evict_strategy = "lfu", warmup_ratio = 0 })
    assert.same({ 3, 1, 0, 1, 0, 1 }, misses_of(bag, { { 5, 5, 1, 2 }, { 3 }, { 1 }, { 4 }, { 1, 5 }, { 3 } }))
  end)

  each("warms up with the most frequent ids, and evicts the rarest", function()
    local bag = Cached(5, 1, { cache_rows = 3, warmup_ratio = 0.5, ids_freq_mapping = { 1, 5, 0, 9, 5 } })
    assert.same({ 0, 1, 1, 0, 1 }, misses_of(bag, { { 3, 1 }, { 0 }, { 4 }, { 1, 3, 4 }, { 0 } }))
  end)

  each("writes back only what has changed, in pieces of buffer_size", function()
    local bag = trainable(Cached, counting(12, 2), { cache_rows = 4, warmup_ratio = 0, buffer_size = 3, max_norm = 16 })
    assert.equal("hit rate 0.0% of 0 look-ups, loaded 0.0 MB in 0.000 s (0 MB/s)", tostring(bag:stats()):match("^.-%)"))
    train(bag, moe.optim.SGD(bag), bags { 0, 0 })
    bag(bags { 0, 1, 2, 11 })
    bag(bags { 3, 4, 4, 5, 6 })
    local stats = bag:stats()
    assert.same({ hits = 0, misses = 4, write_backs = 2 }, stats.last)
    assert.same({ 3, 11, 10, 1, 8 }, { stats.calls, stats.lookups, stats.missed_lookups, stats.hits, stats.misses })
    assert.same(
      { 8, 16, 64, 4 },
      { stats.loaded.rows, stats.loaded.elements, stats.loaded.bytes, stats.loaded.transfers }
    )
    bag:flush()
    assert.same({ 0, 4 }, { bag:stats().cached_rows, bag:stats().stored.rows })
  end)

  each("shrinks again after a call that is too large for it", function()
    local bag = Cached(9, 1, { cache_rows = 2 })
    bag(bags { 1, 2, 3, 4, 5 })
    bag(bags { 5 })
    assert.same({ 2, 0 }, { bag:stats().cached_rows, bag:stats().last.misses })
  end)

  each("loads a row once when each batch is prepared a step ahead", function()
    local bag = Cached(99, 1, { cache_rows = 5, warmup_ratio = 0, evict_strategy = "lfu" })
    local optimizer = moe.optim.SGD(bag)
    bag(bags { 96, 96, 97, 97, 98, 98 })
    bag:set_cache_op(false)
    local ahead = bag:prepare_ids(bags { 0, 1 })
    for step = 1, 5 do
      local batch = ahead
      ahead = bag:prepare_ids(bags { 2 * step, 2 * step + 1 })
      train(bag, optimizer, batch)
    end
    assert.same({ 7, 15 }, { bag:stats().calls, bag:stats().loaded.rows })
  end)

  it("keeps its metadata in under 8 bytes for each row of the table", function()
    local bag = Cached(10000, 1, { cache_ratio = 0.1, ids_freq_mapping = moe.arange(10000) })
    assert.equal(4 * 10000 + 32 * 1000, bag:stats().bookkeeping_bytes)
  end)

  -- The emulator runs a queue only as far as it must, so a fault that is still unseen shows what has not run.
  it_if(
    support.emulator and support.devices[#support.devices] == "cuda",
    "loads rows without waiting for the work before it #cuda",
    function()
      support.on("cuda", function()
        local bag = trainable(Cached, counting(9, 2), { cache_rows = 2 })
        local optimizer, nothing = moe.optim.SGD(bag), moe.zeros { 0 }
        train(bag, optimizer, ids({ { 1, 2 } }, "cpu"))
        moe.zeros({ 1 }):index_select(1, ids { 5 })
        local result = bag(ids({ { 3, 4 } }, "cpu"))
        nothing:totable()
        assert.equal(2, bag:stats().last.write_backs)
        support.raises("index_select index 5", moe.synchronize)
        support.equal(result, { { 8, 9 } })
      end)
    end
  )
end)

describe("an optimizer", function()
  each("has a row-wise Adagrad, which is element-wise for what is no matrix", function()
    local bag, bias = trainable(Cached, counting(3, 2), { mode = "sum" }), moe.nn.Parameter { 2 }
    local optimizer = moe.optim.RowWiseAdagrad(
      { bag, bias },
      { lr = 0.5, initial_accumulator_value = 11, max_grad_norm = 10 }
    )
    local loss = (bag(bags { 1 }) * moe.tensor { 12, 16 }):sum() + 0 * bias:sum()
    loss:backward()
    support.close(optimizer:step(), 20)
    local state = optimizer:state_dict().tensors
    support.close(state["0.weight.sum"], { { 11 }, { 11 + 50 }, { 11 } })
    support.close(bag.weight, { { 1, 2 }, { 3 - 3 / 61 ^ 0.5, 4 - 4 / 61 ^ 0.5 }, { 5, 6 } })
    support.close(state["1.sum"], { 11, 11 })
  end)

  each("leaves the moments of rows that were not used, as lazy Adam does", function()
    local bag = trainable(Cached, counting(3, 1), {})
    local optimizer = moe.optim.AdamW(bag, { lr = 0.5, betas = { 0.5, 0.5 }, weight_decay = 0 })
    train(bag, optimizer, bags { 0 })
    train(bag, optimizer, bags { 1 })
    support.close(optimizer:state_dict().tensors["weight.exp_avg"], { { 1 }, { 2 }, { 0 } })
    support.close(bag.weight, { { 0.5 }, { 2 - 0.5 * (2 / 0.75) / (8 / 0.75) ^ 0.5 }, { 3 } })
  end)

  each("skips a table's update, and its state's, with the rest of a step", function()
    local bag = trainable(Cached, counting(3, 2), {})
    local optimizer = moe.optim.RowWiseAdagrad(bag, { on_nonfinite = "skip" })
    bag(bags { 1 }):mul(math.huge):sum():backward()
    optimizer:step()
    support.equal(bag.weight, counting(3, 2))
    support.equal(optimizer:state_dict().tensors["weight.sum"], moe.zeros { 3, 1 })
  end)

  each("clips a table and an MoE layer by one norm, each with its own rule", function()
    local results = {}
    for i, class in ipairs { Cached, Plain } do
      moe.seed(2)
      local bag, layer =
        trainable(class, moe.randn { 30, 4 }, {}), moe.nn.MoE { d_model = 4, d_ff = 4, num_experts = 2 }
      local optimizer = moe.optim.AdamW({ { params = bag, rule = "SGD", lr = 1 }, layer }, { max_grad_norm = 0.01 })
      local before, model = bag.weight:detach():clone(), moe.nn.Sequential { bag, layer }
      local norm = train(model, optimizer, moe.randint(30, { 6, 3 }))
      local rows = select(2, bag.weight:grad_rows())
      assert.is_true(rows:norm():item() < norm:item())
      support.close((bag.weight:detach() - before):norm(), 0.01 * rows:norm():item() / norm:item(), 1e-3, 0)
      results[i] = moe.cat { bag.weight:detach():flatten():to(norm.device), layer.gate.weight:detach():flatten() }
    end
    support.close(results[1], results[2], 1e-6)
  end)
end)

describe("a table in a file", function()
  local function names_in(folder) return (support.shell("ls -A " .. support.quote(folder))) end

  each("trains as one in memory does, and can be opened again", function()
    local folder, tables = support.scratch_folder(finally), {}
    for i, path in ipairs { false, folder, folder .. "/table" } do
      local bag = trainable(Cached, counting(9, 2), { path = path or nil })
      local optimizer = moe.optim.AdamW(bag)
      train(bag, optimizer, bags { 1, 8 })
      bag:flush()
      tables[i] = bag.weight:detach():clone()
      support.equal(tables[i], tables[1])
      if i == 3 then support.raises("another table is using", Cached, 9, 2, { path = path, reuse = true }) end
    end
    assert.equal("table\n", names_in(folder))
    support.memory_at_rest()
    support.raises("the file exists", Cached, 9, 2, { path = folder .. "/table" })
    support.raises(
      "holds F32 [9, 2], but this table is F32 [9, 3]",
      Cached,
      9,
      3,
      { path = folder .. "/table", reuse = true }
    )
    support.equal(Cached(9, 2, { path = folder .. "/table", reuse = true }).weight, tables[1])
    support.write_file(folder .. "/split.1-of-2", "")
    support.raises("was written by 2 ranks", Cached, 9, 2, { path = folder .. "/split", reuse = true })
  end)

  it("is refused at once if the disk has no room", function()
    local folder = support.scratch_folder(finally)
    local options = { path = folder .. "/table", cache_rows = 1 }
    support.raises({ folder, "No space left on device" }, Cached, 2 ^ 23, 2 ^ 24, options)
    support.raises("No such file", Cached, 9, 2, { path = folder .. "/missing/table" })
    assert.equal("", names_in(folder))
  end)

  it("keeps its values and its last checkpoint when there is no room for more", function()
    local folder = support.scratch_folder(finally)
    local script = [[local moe = require "moe"
      local bag = moe.nn.CachedEmbeddingBag(2 ^ 14, 2, { dtype = "bfloat16", path = ".", device = "cpu" })
      local optimizer, before = moe.optim.SGD(bag, { lr = 1 }), bag.weight:detach():clone()
      moe.save("checkpoint", { bag = bag })
      bag(moe.arange(4):view(1, 4)):sum():backward()
      print(select(2, pcall(optimizer.step, optimizer)), bag.weight:equal(before))
      moe.load("checkpoint", { bag = bag })]]
    -- The table has 64 KiB, and its master copy would have 128.
    local output, status =
      support.shell(("cd %s && prlimit --fsize=100000 luajit -e %s"):format(folder, support.quote(script)))
    assert(status == 0, output)
    assert.matches("File too large\ttrue\n$", output)
  end)
end)

-- A bundle has no MPI.
local on_ranks = require("lfs").attributes("BUNDLE") and pending or it

describe("a table on several ranks", function()
  on_ranks("trains as on one, and is saved for any number", function()
    local folder = support.scratch_folder(finally)
    for _, count in ipairs { 2, 4, 3 } do
      local device = count == 2 and support.devices[#support.devices] or "cpu"
      ranks.pass(count, "embedding", folder, { device = device, env = "CUDA_EMU_ORDER=1" })
    end
    local bag = Plain(11, 7)
    assert.equal(6, moe.load(folder .. "/checkpoint", { bag = bag }, { random = false }).steps)
    assert.truthy(io.open(folder .. "/table.2-of-3"))
  end)
end)

describe("the example", function()
  local function run(status, arguments)
    local output, got = support.shell("MOE_DEVICE=cpu luajit examples/" .. arguments)
    assert(got == status, output)
    return output
  end

  it("classify_text learns a file, to the same accuracy with any cache", function()
    local path, lines = support.scratch_folder(finally) .. "/texts.csv", { "label,text" }
    for i = 1, 150 do
      lines[i + 1] = ('%d,"text %d is, of %s"'):format(i % 3, i, ({ "apples", "pears", "plums" })[i % 3 + 1])
    end
    support.write_file(path, table.concat(lines, "\n"))
    local command = "classify_text.lua --rows 5000 --data " .. path
    local cached, plain = run(0, command), run(0, command .. " --cache-ratio 0")
    assert.matches("cache: hit rate [%d.]+%% of %d+ look%-ups, loaded [%d.]+ MB", cached)
    assert.matches("accuracy 100.00%%; the majority class, '%d', gives [123]%d%.", cached)
    assert.equal(plain:match("loss [%d.]+"), cached:match("loss [%d.]+") or "no loss")
    support.write_file(path, "label,text\na,b\nc,d,e\n")
    assert.matches("texts.csv:3: the line has 3 fields", run(1, command))
  end)

  it("recommend learns a synthetic log, and says that it is one", function()
    local folder = support.scratch_folder(finally)
    local output = run(0, "recommend.lua --rows 20000 --synthetic-lines 6000 --batch-size 64 --table-in " .. folder)
    assert.matches("this log is synthetic.*cache: hit rate", output)
    assert.is_true(tonumber(output:match("AUC ([%d.]+) on %d+ synthetic lines")) > 0.6)
    support.write_file(folder .. "/log", "\n1\t2\n")
    assert.matches("log:2: a click has 40 fields", run(1, "recommend.lua --rows 9 --data " .. folder .. "/log"))
  end)
end)
