-- Each call to the file system in a save or a load fails in turn, on each rank in turn:  faults.lua FOLDER [quick]
-- What rank 0 does alone is the same on one rank, so `quick` leaves the variants of that out.
local assert = require "luassert"
local core = require "moe.core"
local faults = require "spec.support.faults"
local harness = require "spec.distributed.ranks.harness"
local moe = require "moe"
local support = require "spec.support"

local world = moe.parallel.init().world
moe.parallel.init { expert = world.size }
local folder, rank, quick = arg[1], world.rank, arg[2] == "quick"
local path = folder .. "/checkpoint"

local function on_any_rank(flag) return moe.parallel.sum(flag and 1 or 0) > 0 end

local function quickly(fn, ...) return select(2, assert(select(2, faults.during(faults.none, fn, ...)))) end

-- Has `try(run)` call `run(fn, ...)` with each call failing in turn, alone or with all that follow it. The second is
-- also what a killed process leaves. Returns how many faults there were.
local function each_fault(try, also_fails)
  local count = 0
  for victim = 0, world.size - 1 do
    for _, lasts in ipairs(quick and { false } or { false, true }) do
      for number = 1, math.huge do
        local struck
        local function fails(made, name, subject)
          if also_fails == name then return true end
          if rank == victim and made == number then struck = name .. " " .. subject end
          return struck and (lasts or made == number)
        end
        try(function(fn, ...)
          local _, ok, message = faults.during(fails, fn, ...)
          assert.equal(on_any_rank(ok), ok, "the ranks disagree")
          if not ok then assert.matches(faults.CAUSE, message) end
          return ok, struck or "", lasts
        end)
        if not on_any_rank(struck) then break end
        count = count + 1
      end
    end
  end
  return count
end

local experts = moe.Experts { d_model = 2, d_ff = 2, num_experts = 2 }

local function save(step)
  experts.w_up:detach():fill_(step)
  moe.save(path, { experts = experts, step = step })
end

local function saved_step()
  local step = moe.load(path, { experts = experts }, { missing_ok = true }).step
  if step then support.equal(experts.w_up, moe.full(experts.w_up:shape(), step)) end
  return step
end

local function saves_survive(also_fails, is_first)
  local count = each_fault(function(run)
    quickly(save, 1)
    assert.same({ "checkpoint" }, core.list_folder(folder))
    world:barrier()
    if is_first and rank == 0 then assert(os.rename(path, folder .. "/.checkpoint.draft")) end
    local ok, struck, lasts = run(save, 2)
    local step, old = saved_step(), not is_first and 1 or nil
    -- When the last sync fails and nothing works after it, the new one cannot be taken back.
    if ok or (lasts and step == 2) then
      assert.equal(2, step, struck)
      assert(ok or on_any_rank(struck == "sync_path " .. folder), struck)
    else
      assert.equal(old, step, struck)
    end
    local name = struck:match("^%S*")
    local matters = name == "write" or name == "sync_path" or name == "rename" or struck:find("^close .*%.draft/")
    assert(not (ok and matters), struck .. " has failed unnoticed")
  end, also_fails)
  assert.is_true(count > 40)
end

harness.test("a save keeps the old checkpoint", saves_survive)
if not quick then
  harness.test("so it does where two folders cannot be swapped", saves_survive, "exchange_paths")
  harness.test("a first save leaves nothing or all", saves_survive, nil, true)
end

local function new_run(seed, favoured)
  moe.seed(seed)
  local policy = moe.policy.deepseek_v3 { top_k = 2, n_group = 1, topk_group = 1 }
  local model = moe.nn.MoE { d_model = 2, d_ff = 2, num_experts = 4, policy = policy, dtype = "bfloat16" }
  local optimizer = moe.optim.SGD(model, { lr = 0.01 * seed, momentum = 0.5 })
  model.policy.expert_bias:copy_(moe.tensor(favoured))
  for step = 1, seed + 1 do
    optimizer:accumulate({ moe.randn({ 4, 2 }, { dtype = "bfloat16" }) }, function(x) return model(x):sum() end)
    optimizer:step()
    if step == 1 then moe.parallel.rebalance(model, optimizer) end
  end
  return { model = model, optimizer = optimizer, bare = moe.randn { 3 } }
end

local function plain(value)
  if moe.is_tensor(value) then return { value:totable(), (value:placement() or {}).ids } end
  if type(value) ~= "table" then return value end
  local copy = {}
  for key, inner in pairs(value) do
    copy[key] = plain(inner)
  end
  return copy
end

local function snapshot(run)
  local sharding = run.model.experts._sharding
  return plain {
    run.model:state_dict(),
    run.optimizer:state_dict(),
    run.bare,
    core.random_state(),
    sharding and sharding.load,
  }
end

harness.test("a load that cannot read changes nothing", function()
  quickly(moe.save, path, new_run(1, { 9, 9, 0, 0 }))
  local target, failures = new_run(2, { 0, 0, 9, 9 }), 0
  local before = snapshot(target)
  quickly(moe.save, folder .. "/before", target)
  each_fault(function(run)
    if run(moe.load, path, target) then
      assert.are_not.same(before, snapshot(target))
      moe.load(folder .. "/before", target)
      before = snapshot(target)
    else
      failures = failures + 1
      assert.same(before, snapshot(target))
    end
  end)
  assert.is_true(failures > 40)
end)

harness.test("nor does one that the last object refuses, on one rank", function()
  local function last(fails)
    return {
      state_dict = function() return { fails = fails, padding = (" "):rep(9999) } end,
      load_state_dict = function(_, state) assert(not state.fails, "this state will not do") end,
    }
  end
  for victim = 0, world.size - 1 do
    local source, target = new_run(1, { 9, 9, 0, 0 }), new_run(2, { 0, 0, 9, 9 })
    source.last, target.last = last(rank == victim), last(false)
    quickly(moe.save, path, source)
    local before = snapshot(target)
    local _, message = pcall(moe.load, path, target)
    assert.matches("this state will not do$", message)
    assert.not_matches("partly", message)
    assert.same(before, snapshot(target))
  end
end)

harness.test("a flipped bit in any rank's file stops all ranks", function()
  local run = new_run(1, { 9, 9, 0, 0 })
  quickly(moe.save, path, run)
  local names = core.list_folder(path)
  table.sort(names)
  for _, name in ipairs(names) do
    local good = support.read_file(path .. "/" .. name)
    for _, content in ipairs { good:sub(1, -2) .. string.char(bit.bxor(good:byte(-1), 1)), good } do
      world:barrier()
      if rank == 0 then support.write_file(path .. "/" .. name, content) end
      if content ~= good then support.raises({ name, "damaged" }, moe.load, path, run) end
    end
  end
end)

harness.finish()
