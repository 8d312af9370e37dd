-- Collections of embedding bags, which must give what a separate plain bag for each table gives.
local collections = require "spec.support.collections"
local moe = require "moe"
local ranks = require "spec.support.ranks"
local support = require "spec.support"

local Collection, Jagged = moe.nn.EmbeddingBagCollection, moe.nn.KeyedJaggedTensor
local close, raises, each = support.close, support.raises, support.on_each_device(it)

local function ids(list) return moe.tensor(list, { dtype = "int64", device = "cpu" }) end
local function counting(rows, width) return (moe.arange(rows * width) + 1):float():view(rows, width) end

local function config(name, rows, width, more)
  return require("moe.util.check").merge({ name = name, num_embeddings = rows, embedding_dim = width }, more or {})
end

local function small(options)
  options = options or {}
  options.tables = {
    config("a", 3, 2, { weight = counting(3, 2) }),
    config("b", 4, 1, { weight = counting(4, 1), mode = options.mode }),
  }
  options.mode = nil
  return Collection(options)
end

local function check_weights(collection, other, tolerance)
  for name, bag in pairs(other.embedding_bags) do
    close(collection.embedding_bags[name].weight:detach():to("cpu"), bag.weight:detach():to("cpu"), tolerance)
  end
end

describe("a collection", function()
  each("takes features by name or in one list", function()
    local collection, want = small { mode = "mean", cache_ratio = 0.5 }, { { 6, 8, 2.5 }, { 0, 0, 2 } }
    local values, keys = ids { 0, 3, 1, 0, 2, 1 }, { "b", "a", "other" }
    close(collection(Jagged { keys = keys, values = values, lengths = ids { { 2, 1 }, { 2, 0 }, { 0, 1 } } }), want)
    close(collection(Jagged { keys = keys, values = values, offsets = ids { 0, 2, 3, 5, 5, 5, 6 } }), want)
    local a = { values = ids { 0, 2 }, offsets = ids { 0, 2, 2 } }
    close(collection { a = a, b = ids { { 0, 3 }, { 1, 1 } } }, want)
    local bags = collection { a = { values = ids { 0, 2 }, weights = moe.tensor { 2, -1 } }, b = ids { 3, 0 } }
    close(collection:split(bags).a, { { 2, 4 }, { -5, -6 } })
    close(collection:split(bags).b, { { 4 }, { 1 } })
    assert.same({ 0, 3 }, collection({ a = ids {}, b = ids {} }):shape())
  end)

  it("names a feature that two tables share after each", function()
    local collection = collections.new()
    local names = require("moe.util.check").sorted_keys(collection:split(moe.zeros { 1, collection.output_dim }))
    assert.same({ "flag", "friend", "item", "tag@tag", "tag@topic", "user" }, names)
  end)

  -- With a cache of a row or two, every micro-batch evicts the rows of the one before.
  each("trains as separate bags do, with a rule for each table and through any cache", function()
    local function optimizer_of(model)
      local bags = model.embedding_bags
      bags.flag:requires_grad_(false)
      return moe.optim.AdamW({
        { params = bags.tag, rule = "Adagrad", initial_accumulator_value = 0.5 },
        { params = bags.topic, rule = "SGD", momentum = 0.9, lr = 0.1 },
        { params = bags.item, rule = "RowWiseAdagrad", lr = 0.2 },
        bags.user,
      }, { lr = 0.05 })
    end
    local function train(model)
      local optimizer = optimizer_of(model)
      for step = 1, 3 do
        local batches = { collections.batch(3, step, true), step > 1 and collections.batch(1, 10 + step) or nil }
        optimizer:accumulate(batches, function(batch) return model(batch):sin():sum() end)
        optimizer:step()
      end
      return model
    end
    local separate = train(collections.separate())
    for _, options in ipairs { {}, { cache_bytes = 1 }, { cache_ratio = 0.5, pin_weight = true, buffer_size = 2 } } do
      check_weights(train(collections.new(options)), separate)
    end
  end)

  each("updates the right rows when a later call has evicted some of them", function()
    local function train(options)
      options.tables =
        { config("a", 4, 2, { weight = counting(4, 2) }), config("b", 4, 2, { weight = counting(4, 2) }) }
      local collection = Collection(options)
      local optimizer = moe.optim.SGD(collection, { lr = 1 })
      collection({ a = ids { 0 }, b = ids { 1 } }):square():sum():backward()
      moe.no_grad(collection, { a = ids { 2 }, b = ids { 3 } })
      assert.same({ 1 }, collection.embedding_bags.b.weight:grad_rows():totable())
      optimizer:step()
      return collection
    end
    check_weights(train { cache_ratio = 0.25 }, train {}, 0)
  end)

  each("in bfloat16 is the same with a cache as without", function()
    local function train(options)
      local collection = collections.new(options)
      local optimizer = moe.optim.AdamW(collection, { lr = 0.01 })
      for step = 1, 2 do
        optimizer:zero_grad()
        local bags = collection(collections.batch(2, step))
        assert.equal("bfloat16", bags.dtype)
        bags:float():sin():sum():backward()
        optimizer:step()
      end
      return collection
    end
    check_weights(train { dtype = "bfloat16", cache_ratio = 0.1 }, train { dtype = "bfloat16" }, 0)
  end)

  each("notices a change to one table, and keeps the others' changed rows", function()
    local collection = Collection { tables = { config("a", 2, 1), config("b", 2, 1) }, cache_ratio = 1 }
    local bags, batch = collection.embedding_bags, { a = ids { 1 }, b = ids { 0 } }
    collection:load_state_dict {
      ["embedding_bags.a.weight"] = counting(2, 1),
      ["embedding_bags.b.weight"] = counting(2, 1),
    }
    collection(batch):sum():backward()
    moe.optim.SGD(collection, { lr = 0.5 }):step()
    bags.a.weight:detach():fill_(7)
    close(collection(batch), { { 7, 0.5 } })
    raises("only that can look it up", moe.embedding_bag, ids { { 0 } }, bags.b.weight)
  end)

  it("moves its cache and its gradients to another device", function()
    local collection, separate = collections.new { cache_ratio = 0.3, device = "cpu" }, collections.separate()
    for _, model in ipairs { collection, separate } do
      model(collections.batch(3, 1)):sin():sum():backward()
      moe.optim.SGD(model:to(support.devices[#support.devices]), { lr = 0.1 }):step()
    end
    check_weights(collection, separate)
    assert.equal("bfloat16", collection:to("bfloat16")(collections.batch(1, 1)).dtype)
    assert.equal("float32", collection.embedding_bags.user.weight.dtype)
  end)
end)

describe("a collection's cache", function()
  local function two_tables(options, more)
    options.tables = { config("busy", 100, 4, more), config("idle", 100, 4, more) }
    return Collection(options)
  end

  it("goes to the table that needs it, in one look-up", function()
    local collection = two_tables { cache_bytes = 20 * 4 * 4 }
    for step = 0, 18 * 2 - 1 do
      if step == 18 then collection:reset_stats() end
      collection { busy = ids { step % 18 }, idle = ids { 0 } }
    end
    local stats = collection:stats()
    assert.same({ 18, 36, 0, 19 }, { stats.calls, stats.lookups, stats.misses, stats.cached_rows })
    collection:flush()
    assert.equal(0, collection:stats().cached_rows)
    assert.is_nil(small():stats())
  end)

  it("keeps to its budget over tables of several widths, with a state for each", function()
    local tables = {}
    for i = 1, 26 do
      tables[i] = config("t" .. i, 1000, i % 2 == 0 and 8 or 64)
    end
    local budget = 200000
    local before, features = support.memory_at_rest(), {}
    local collection = Collection { tables = tables, cache_bytes = budget }
    local optimizer = moe.optim.Adagrad(collection)
    for _, table in ipairs(tables) do
      features[table.name] = ids { 1 }
    end
    collection(features):sum():backward()
    optimizer:step()
    local directory = 26 * 1000 * 4
    local rows = support.memory_at_rest() - before - directory
    assert(rows > 2 * 0.9 * budget and rows < 2 * 1.25 * budget, rows .. " bytes for the rows and their state")
  end)

  it("starts with the commonest ids of all the tables", function()
    local options = { cache_ratio = 0.02, evict_strategy = "dataset", warmup_ratio = 1 }
    local collection = two_tables(options, { ids_freq_mapping = moe.arange(100) })
    collection { busy = ids { 98, 99 }, idle = ids { 99, 0 } }
    assert.same({ 3, 1 }, { collection:stats().hits, collection:stats().misses })
  end)

  it("may be over files in a folder, and leaves none there", function()
    local folder = support.scratch_folder(finally)
    local collection = collections.new { cache_ratio = 0.1, path = folder }
    close(collection(collections.batch(2, 1)), collections.separate()(collections.batch(2, 1)))
    assert.matches(folder .. "/.moe-table-", support.read_file("/proc/self/maps"), 1, true)
    assert.equal("", (support.shell("ls -A " .. folder)))
  end)
end)

describe("a collection's plan", function()
  local tables = { config("wide", 4e6, 64), config("long", 9e6, 8), config("middle", 1e5, 32) }
  for i = 1, 6 do
    tables[3 + i] = config("small" .. i, 100, 32)
  end

  it("splits the large tables, spreads the others, and prints", function()
    local plan, held = Collection.make_plan({ tables = tables }, 4), { [0] = 0, 0, 0, 0 }
    assert.same({ "columns", "rows" }, { plan.wide, plan.long })
    for i = 3, #tables do
      held[plan[tables[i].name]] = held[plan[tables[i].name]] + 1
    end
    assert.same({ [0] = 2, 2, 2, 1 }, held)
    assert.matches("\nwide +4000000 +64 +1024.0  by columns\n", tostring(plan))
    assert.matches("\nmiddle +100000 +32 +12.8  whole, on rank 0\n", tostring(plan))
    assert.matches("\nMB on each rank: 340.8, 328.0, 328.0, 328.0$", tostring(plan))
  end)

  it("can be overridden, and given back", function()
    local plan = Collection.make_plan({ tables = tables, plan = { wide = 2, long = "whole", small1 = "rows" } }, 4)
    assert.same({ 2, 0, "rows" }, { plan.wide, plan.long, plan.small1 })
    assert.equal(tostring(plan), tostring(Collection.make_plan({ tables = tables, plan = plan }, 4)))
  end)
end)

describe("a collection refuses", function()
  it("bad options, by name", function()
    local a = config("a", 3, 2)
    for text, options in pairs {
      ["tables must be a list"] = { tables = { a = a } },
      ["two tables 'a'"] = { tables = { a, a } },
      ["table 'a.b': a name starts"] = { tables = { config("a.b", 1, 1) } },
      ["table 'b': mode must be one of 'sum', 'mean'"] = { tables = { config("b", 1, 1, { mode = "max" }) } },
      ["table 'b': weight must be floats of shape [1, 1]"] = {
        tables = { config("b", 1, 1, { weight = counting(2, 1) }) },
      },
      ["the plan has 'b', which is no table"] = { tables = { a }, plan = { b = "rows" } },
      ["or a rank from 0 to 0, not 1"] = { tables = { a }, plan = { a = 1 } },
      ["pin_weight needs cache_ratio or cache_bytes"] = { tables = { a }, pin_weight = true },
      ["not both"] = { tables = { a }, cache_ratio = 0.5, cache_bytes = 8 },
      ["warmup_ratio needs an ids_freq_mapping"] = { tables = { a }, cache_ratio = 0.5, warmup_ratio = 0.5 },
      ["path must be a folder"] = { tables = { a }, cache_ratio = 0.5, path = "README.md" },
    } do
      raises(text, Collection, options)
    end
  end)

  it("bad features, by name, and changes nothing", function()
    local collection, one = small { mode = "mean", cache_ratio = 0.5 }, ids { 0 }
    for text, b in pairs {
      ["feature 'b' has id 4, but its table has ids 0 to 3"] = ids { 4 },
      ["feature 'b' has id -1"] = ids { -1 },
      ["feature 'b' has 2 examples, but 'a' has 1"] = ids { 0, 1 },
      ["feature 'b': the ids must be integers"] = moe.ones { 1 },
      ["feature 'b': the lengths add up to 2, but there are 1 values"] = { values = one, lengths = ids { 2 } },
      ["feature 'b': the offsets must run from 0"] = { values = one, offsets = one },
      ["feature 'b' has weights, which need mode 'sum'"] = { values = one, weights = moe.ones { 1 } },
    } do
      raises(text, collection, { a = one, b = b })
    end
    raises("feature 'b' is missing", collection, { a = one })
    local falling = Jagged { keys = { "a", "b" }, values = ids { 0, 0 }, lengths = ids { 1, 1, 1, -1 } }
    raises("feature 'b' has a bag from offset 2 to 3, and there are 2 ids", collection, falling)
    raises("3 bags are not the same number", Jagged, { keys = { "a", "b" }, values = one, lengths = ids { 1, 0, 0 } })
    assert.equal(0, collection:stats().lookups)
  end)
end)

-- A bundle has no MPI.
local on_ranks = require("lfs").attributes("BUNDLE") and pending or it

describe("a collection on several ranks", function()
  on_ranks("trains as on one under each placement, and is saved for any", function()
    local folder = support.scratch_folder(finally)
    for _, count in ipairs { 1, 3, 2, 4 } do
      ranks.pass(count, "collection", folder)
    end
    if #support.devices > 1 then
      ranks.pass(2, "collection", folder, { device = support.devices[#support.devices], env = "CUDA_EMU_ORDER=1" })
    end
    local saved = moe.load(folder .. "/checkpoint", { tables = collections.separate() }, { random = false })
    assert.is_true(saved.steps >= 20)
  end)
end)
