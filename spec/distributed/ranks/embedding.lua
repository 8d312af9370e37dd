-- Tables whose columns are split over the ranks, beside a whole plain one:  embedding.lua FOLDER
-- Each run goes on from the checkpoint that the last one left in FOLDER, whatever its number of ranks.
local harness = require "spec.distributed.ranks.harness"
local moe = require "moe"
local support = require "spec.support"

local Parallel, Cached, Plain = moe.nn.ParallelCachedEmbeddingBag, moe.nn.CachedEmbeddingBag, moe.nn.EmbeddingBag
local ROWS, WIDTH = 11, 7
local test, close, mesh = harness.test, support.close, moe.parallel.init()
local world, rank, size = mesh.world, mesh.rank, mesh.size

local function whole(columns) return world:all_gather(columns:detach(), { dim = 2, ragged = true }) end
local function own_share(x, dim) return x:narrow(dim, require("moe.distributed.mesh").part(x:size(dim), size, rank)) end

local function bag_of(class, values, options)
  local all = { freeze = false, sparse = true, mode = "sum", max_norm = 2, padding_idx = 0 }
  for name, value in pairs(options or {}) do
    all[name] = value
  end
  return class.from_pretrained(values, all)
end

local function optimizer_of(bag, rule) return moe.optim[rule](bag, { lr = 0.1, max_grad_norm = 0.5 }) end

-- Every rank holds the plain table and all the losses, so its gradient is already that of their mean.
local function step_both(optimizer, loss, plain_optimizer, mean_loss)
  optimizer:zero_grad()
  plain_optimizer:zero_grad()
  loss:backward()
  mean_loss:backward()
  close(optimizer:step(), plain_optimizer:step())
end

test("a new table is the same as on one rank", function()
  local bag = Parallel(ROWS, WIDTH, { padding_idx = 3 })
  moe.seed(1)
  support.equal(whole(bag.weight), Cached(ROWS, WIDTH, { padding_idx = 3 }).weight)
end)

for _, rule in ipairs { "RowWiseAdagrad", "AdamW" } do
  test("a shared batch trains as on one rank, with " .. rule, function()
    local values = moe.randn { ROWS, WIDTH }
    local bag, plain = bag_of(Parallel, values, { cache_rows = 1 + rank }), bag_of(Plain, values)
    local optimizer, plain_optimizer = optimizer_of(bag, rule), optimizer_of(plain, rule)
    for bags = 1, 5, 2 do
      local indices, weights = moe.randint(ROWS, { bags, 3 }), moe.randn({ bags, 3 }, { requires_grad = true })
      local plain_weights = weights:detach():clone():requires_grad_()
      local got, want = bag(indices, nil, weights), plain(indices, nil, plain_weights)
      close(got, own_share(want, 1))
      step_both(optimizer, got:sin():sum(), plain_optimizer, want:sin():sum() / size)
      close(weights.grad, plain_weights.grad)
    end
    close(whole(bag.weight), plain.weight)
  end)
end

test("a hook may give the bags any shape", function()
  local values, indices = moe.randn { ROWS, WIDTH }, moe.randint(ROWS, { 6, 2 })
  local function hook(bags) return bags:view(2, 3, -1):permute { 3, 1, 2 } end
  local got = bag_of(Parallel, values)(indices, nil, { shape_hook = hook, scatter_dim = -1, gather_dim = 1 })
  close(got, own_share(hook(bag_of(Plain, values)(indices)), 3))
end)

-- Rank r has r bags, so one has none.
local function batches_by_rank()
  local batches = {}
  for r = 0, size - 1 do
    local offsets = moe.arange(r + 1):square()
    batches[r] = { moe.randint(ROWS, { r * r }), offsets, moe.randn({ r * r }, { requires_grad = true }) }
  end
  return batches
end

for _, kind in ipairs { "gathered", "replicated" } do
  test("batches of the ranks' own train a table that is " .. kind, function()
    local values, options = moe.randn { ROWS, WIDTH }, { include_last_offset = true, max_norm = 1e9 }
    local plain = bag_of(Plain, values, options)
    options.gather_inputs = kind == "gathered" or nil
    local bag = bag_of(kind == "gathered" and Parallel or Cached, values, options)
    local optimizer, plain_optimizer = optimizer_of(bag, "RowWiseAdagrad"), optimizer_of(plain, "RowWiseAdagrad")
    for _ = 1, 2 do
      local batches, mean_loss = batches_by_rank(), 0
      local indices, offsets, weights = unpack(batches[rank])
      local own_weights = weights:detach():clone():requires_grad_()
      local got = bag(bag:prepare_ids(indices), offsets, own_weights)
      for r = 0, size - 1 do
        local want = plain(unpack(batches[r]))
        if r == rank then close(got, want) end
        mean_loss = mean_loss + want:sin():sum() / size
      end
      step_both(optimizer, got:sin():sum(), plain_optimizer, mean_loss)
      close(own_weights.grad, weights.grad * size)
    end
    close(kind == "gathered" and whole(bag.weight) or bag.weight, plain.weight)
  end)
end

test("a mistake is an error on every rank, and changes nothing", function()
  local bag, gathering = Parallel(ROWS, WIDTH), Parallel(ROWS, WIDTH, { gather_inputs = true })
  local same, zero = moe.randint(ROWS, { 4 }), moe.zeros({ 1 }, { dtype = "int64" })
  local on_last = rank == size - 1 and 1 or 0
  support.raises("ranks 0 and " .. size - 1 .. " passed different indices", bag, same + on_last, zero)
  support.raises("passed different offsets", bag, same, moe.cat { zero, zero + on_last })
  support.raises("embedding id 11", bag, same * 0 + ROWS, zero)
  support.raises("scatter_dim must be from 1 to 2", bag, same, zero, { scatter_dim = 0 })
  support.raises("offset 1 is out of place", gathering, same, zero + on_last)
  support.raises("embedding id 11", gathering, same * 0 + ROWS * on_last, zero)
  support.raises("ranks needs a column", Parallel, ROWS, size - 1)
  assert(bag:stats().calls + gathering:stats().calls == 0)
  assert(#gathering(same, zero) == 1)
end)

test("a checkpoint goes on under this number of ranks and another cache", function()
  local path, values = arg[1] .. "/checkpoint", moe.randn { ROWS, WIDTH }
  local bag, plain = bag_of(Parallel, values, { cache_rows = size, path = arg[1] .. "/table" }), bag_of(Plain, values)
  local run = { bag = bag, rowwise = optimizer_of(bag, "RowWiseAdagrad"), adam = optimizer_of(bag, "AdamW") }
  local plain_optimizers = { rowwise = optimizer_of(plain, "RowWiseAdagrad"), adam = optimizer_of(plain, "AdamW") }
  local done = io.open(path .. "/_index.safetensors") and moe.load(path, run).steps or 0
  for step = 1, done + 2 do
    local indices, name = moe.randint(ROWS, { 4, 2 }, { seed = step }), step % 2 == 0 and "adam" or "rowwise"
    plain:zero_grad()
    plain(indices):sin():sum():backward()
    plain_optimizers[name]:step()
    if step > done then
      bag:zero_grad()
      bag(indices):sin():sum():mul(size):backward()
      run[name]:step()
    end
  end
  close(whole(bag.weight), plain.weight)
  run.steps = done + 2
  moe.save(path, run)
end)

harness.finish()
