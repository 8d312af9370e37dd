-- Each collective against what every rank can work out alone, since all know all the inputs.
local assert = require "luassert"
local harness = require "spec.distributed.ranks.harness"
local moe = require "moe"
local support = require "spec.support"

local test, equal, raises = harness.test, support.equal, support.raises
local mesh = moe.parallel.init()
local world = mesh.world

local function map(group, fn)
  local list = {}
  for rank = 0, group.size - 1 do
    list[rank + 1] = fn(rank)
  end
  return list
end

local function sum(list)
  local total = 0
  for _, value in ipairs(list) do
    total = total + value
  end
  return total
end

-- Uneven, and 0 for some.
local function rows_between(from, to) return (2 * from + to + 1) % 3 end

-- Each case gives a rank's number of rows and options, and its result from all the inputs.
local function cases_for(group)
  local size = group.size
  local function three_each() return 3 * size end
  local ragged = map(group, function(rank) return rows_between(rank, 0) end)
  local function sends(rank)
    return map(group, function(to) return rows_between(rank, to) end)
  end
  local function parts_for(rank, inputs, sizes)
    return map(group, function(from) return inputs[from + 1]:split(sizes(from))[rank + 1] end)
  end
  local function threes()
    return map(group, function() return 3 end)
  end
  local function reduced(how)
    return function(inputs) return (moe.stack(inputs)[how](moe.stack(inputs), 1)) end
  end
  return {
    { "all_reduce", rows = three_each, want = sum },
    {
      "all_reduce",
      { op = "mean" },
      floats_only = true,
      rows = three_each,
      want = function(all) return sum(all) / size end,
    },
    { "all_reduce", { op = "max" }, constant = true, rows = three_each, want = reduced("max") },
    { "all_reduce", { op = "min" }, constant = true, rows = three_each, want = reduced("min") },
    { "all_reduce", rows = function() return 0 end, want = sum },
    { "broadcast", { root = size - 1 }, rows = three_each, want = function(inputs) return inputs[size] end },
    { "all_gather", rows = three_each, want = function(inputs) return moe.cat(inputs) end },
    { "all_gather", { dim = 2 }, rows = three_each, want = function(inputs) return moe.cat(inputs, 2) end },
    {
      "all_gather",
      { ragged = true },
      rows = function(rank) return ragged[rank + 1] end,
      want = function(all) return moe.cat(all) end,
    },
    {
      "reduce_scatter",
      rows = three_each,
      want = function(inputs, rank) return sum(parts_for(rank, inputs, threes)) end,
    },
    {
      "reduce_scatter",
      { sizes = ragged },
      rows = function() return sum(ragged) end,
      want = function(inputs, rank) return sum(inputs):split(ragged)[rank + 1] end,
    },
    {
      "all_to_all",
      rows = three_each,
      want = function(inputs, rank) return moe.cat(parts_for(rank, inputs, threes)) end,
    },
    {
      "all_to_all",
      { send_sizes = sends(group.rank) },
      rows = function(rank) return sum(sends(rank)) end,
      want = function(inputs, rank) return moe.cat(parts_for(rank, inputs, sends)) end,
    },
  }
end

-- Small whole numbers, whose sums are exact in every type.
local function numbers(shape, limit) return moe.randint(limit or 8, shape):float() end

local function check_case(group, case, dtype, async)
  local differentiates = dtype:find("float") and not case.constant
  local inputs = map(
    group,
    function(rank) return numbers({ case.rows(rank), 2 }, dtype == "bool" and 2):requires_grad_() end
  )
  local options = { async = async }
  for key, value in pairs(case[2] or {}) do
    options[key] = value
  end
  -- Only one rank asks for a gradient, and the others must still pass theirs on.
  local asks = differentiates and group.rank == group.size - 1
  local own = inputs[group.rank + 1]:detach():to(dtype):requires_grad_(asks or false)
  local got = group[case[1]](group, own, options)
  got = async and got:wait() or got
  local wants = map(group, function(rank) return case.want(inputs, rank) end)
  assert.equal(dtype, got.dtype)
  support.close(got, wants[group.rank + 1]:detach():to(dtype), case.floats_only and 1e-2 or 0)
  assert.equal(differentiates or false, got.requires_grad)
  if not differentiates then return end
  local grads = map(group, function(rank) return numbers(wants[rank + 1]:shape()) end)
  sum(map(group, function(rank) return (wants[rank + 1] * grads[rank + 1]):sum() end)):backward()
  got:backward(grads[group.rank + 1]:to(dtype))
  if asks then support.close(own.grad, inputs[group.size].grad, case.floats_only and 1e-2 or 0) end
end

for _, group in ipairs { world, world:split(mesh.rank % 2, "alternate") } do
  for i, case in ipairs(cases_for(group)) do
    for j, dtype in ipairs { "float32", "bfloat16", "int64", "int32", "uint8", "bool" } do
      if dtype:find("float") or not case.floats_only then
        test(
          ("%s %d of %s in %s"):format(case[1], i, dtype, tostring(group)),
          check_case,
          group,
          case,
          dtype,
          (i + j) % 2 == 0
        )
      end
    end
  end
end

test("a part of a group knows its members", function()
  local odd = world:split(mesh.rank % 2)
  assert.same(
    { math.floor(mesh.rank / 2), mesh.rank % 2, mesh.rank },
    { odd.rank, odd.ranks[1], odd.ranks[odd.rank + 1] }
  )
  assert.equal(("Group(world: rank %d of %d)"):format(mesh.rank, mesh.size), tostring(world))
  if arg[1] then assert.equal(arg[1], world:transport()) end
end)

test("handles may be waited for in any order, twice, or never", function()
  local handles = {}
  for i = 1, 20 do
    handles[i] = world:all_reduce(moe.full({ 1000 }, i), { async = true })
  end
  handles[20] = nil
  collectgarbage()
  world:barrier { async = true }:wait()
  for i = 19, 1, -2 do
    equal(handles[i]:wait(), moe.full({ 1000 }, i * mesh.size))
    equal(handles[i]:wait(), moe.full({ 1000 }, i * mesh.size))
  end
end)

test("metrics", function()
  local triangle = mesh.size * (mesh.size - 1) / 2
  assert.equal(triangle + mesh.size * 2 ^ 40, moe.parallel.sum(mesh.rank + 2 ^ 40))
  equal(moe.parallel.sum(moe.tensor { mesh.rank }), { triangle })
  if mesh.size == 1 then return end
  support.close(moe.parallel.mean(moe.tensor(mesh.rank == 0 and 0 / 0 or 5), mesh.rank), 5)
  assert.equal(5, moe.parallel.mean(mesh.rank == 0 and 0 / 0 or 5, mesh.rank))
end)

local function goes_on() equal(world:all_reduce(moe.ones { 1 }), { mesh.size }) end

test("bad arguments", function()
  local x = moe.ones { 2 * mesh.size, 2 }
  raises("the group has ranks 0 to", world.broadcast, world, x, { root = mesh.size })
  raises("but the group has", world.all_to_all, world, x, { send_sizes = { 1, 1, 1, 1, 1, 1, 1 } })
  raises("the sizes add up to", world.reduce_scatter, world, x, { sizes = map(world, function() return 1 end) })
  raises("cannot have size -1", world.all_gather, world, x, { sizes = map(world, function() return -1 end) })
  raises("did you mean 'async'", world.all_reduce, world, x, { asynch = true })
  raises("a scalar has no parts", world.all_to_all, world, moe.tensor(1))
  goes_on()
end)

if mesh.size > 1 then
  local is_last = mesh.rank == mesh.size - 1

  test("ranks that call different things all get an error, and can go on", function()
    local x = moe.ones { 2 * mesh.size }
    raises(
      { "all_reduce of float32", "all_gather of float32", "group 'world'" },
      is_last and world.all_gather or world.all_reduce,
      world,
      x
    )
    raises({ "[3]", "[4]", "instead" }, world.all_reduce, world, moe.ones { is_last and 3 or 4 })
    raises({ "int64", "float32" }, world.broadcast, world, is_last and x:long() or x)
    local twos, wrong = map(world, function() return 2 end), map(world, function(rank) return rank == 0 and 1 or 2 end)
    raises(
      "disagree about the sizes",
      world.all_to_all,
      world,
      x,
      { send_sizes = twos, receive_sizes = is_last and wrong or twos }
    )
    goes_on()
  end)

  test("an error on one rank reaches the others, through any group", function()
    local pair = world:split(math.floor(mesh.rank / 2))
    for _ = 1, 3 do
      raises(
        is_last and "out of luck" or { ("rank %d has failed"):format(mesh.size - 1), "out of luck" },
        moe.parallel.together,
        function()
          local early = world:all_reduce(moe.ones { 1 }, { async = true })
          if is_last then error("out of luck") end
          equal(early:wait(), { mesh.size })
          pair:barrier()
          world:barrier()
        end
      )
    end
    goes_on()
  end)

  test("a tensor that is changed while it is sent", function()
    local x = moe.ones { 4 }
    local handle = world:all_reduce(x, { async = true })
    world:barrier()
    x:zero_()
    raises("changed in place while it was being sent", handle.wait, handle)
    goes_on()
  end)
end

harness.finish()
