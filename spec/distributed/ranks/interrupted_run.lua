-- A small run with all that must be resumed. It goes on from its checkpoint, if there is one:
--   interrupted_run.lua FOLDER                          to its end
--   interrupted_run.lua FOLDER kill RANK STEP SHARE     until SIGKILL, that far into the step and its save
--   interrupted_run.lua FOLDER signal RANK STEP NAME    until it stops for a signal to one rank in that step
-- With `sharded` before the folder, the experts have two replicas, and the optimizer is sharded.
local ffi = require "ffi"
local moe = require "moe"

local STEPS, SAVE_EVERY, SIGNALS = 12, 2, { SIGINT = 2, SIGKILL = 9, SIGUSR1 = 10, SIGTERM = 15 }

local is_sharded = arg[1] == "sharded" and table.remove(arg, 1) ~= nil
local folder, fate, victim, fatal_step = arg[1], arg[2], tonumber(arg[3]), tonumber(arg[4])
local mesh =
  moe.parallel.init { expert = moe.parallel.init().size / (is_sharded and 2 or 1), shard_optimizer = is_sharded }
local is_victim = mesh.rank == victim

ffi.cdef [[
  struct signal_event { void *value; int number, how; char rest[48]; };
  int timer_create(int clock, struct signal_event *event, void **timer);
  int timer_settime(void *timer, int flags, const long interval_and_delay[4], void *old);
  int raise(int signal); int pause(void);
]]

-- The kernel's timer strikes wherever the process is, and however busy the machine.
local function kill_after(seconds)
  local timer, event = ffi.new("void *[1]"), ffi.new("struct signal_event", { number = SIGNALS.SIGKILL })
  assert(ffi.C.timer_create(1, event, timer) == 0)
  assert(ffi.C.timer_settime(timer[0], 0, ffi.new("long[4]", 0, 0, seconds, 1 + seconds % 1 * 999999998), nil) == 0)
end

local function note(phase)
  local file = is_victim and assert(io.open(folder .. ".phases", "a"))
  if file then assert(file:write(phase, "\n") and file:close()) end
end

moe.seed(1)
local bag = moe.nn.ParallelCachedEmbeddingBag(40, 4, { cache_rows = 6, evict_strategy = "lfu", gather_inputs = true })
local function layer(policy, dtype)
  return moe.nn.MoE { d_model = 4, d_ff = 6, num_experts = 4, dropout = 0.2, policy = policy, dtype = dtype }
end
local model = moe.nn.Module()
model.bag, model.noisy = bag, layer(moe.policy.colossal_vit_top2 { capacity_factor = 1 })
model.biased = layer(moe.policy.deepseek_v3 { top_k = 2, n_group = 1, topk_group = 1 }, "bfloat16")
local optimizer = moe.optim.AdamW(
  { { params = bag, rule = "RowWiseAdagrad", lr = 0.1 }, model.noisy, model.biased },
  { lr = 0.01, max_grad_norm = 1, schedule = moe.optim.schedule.cosine { warmup = 2, steps = STEPS } }
)
local loader = moe.data.Loader({ moe.randint(40, { 22, 3 }) }, { batch_size = 8, shuffle = true })

local function loss_of(ids)
  local x = moe.dropout(bag(ids) + moe.randn { 4 }, 0.1)
  local y, plan = model.noisy(x)
  return moe.mse_loss(model.biased((x + y):to("bfloat16")):float(), x:detach()) + plan.loss, #ids
end

local run = { model = model, optimizer = optimizer, loader = loader }
local done, durations = moe.load(folder .. "/checkpoint", run, { missing_ok = true }).step or 0, {}
moe.parallel.print("from step " .. done)
for step = done + 1, STEPS do
  local started, saves = moe.clock(), step % SAVE_EVERY == 0
  if is_victim and step == fatal_step and fate == "kill" then kill_after(arg[5] * (durations[saves] or 0.005)) end
  local loss = optimizer:accumulate({ loader:next() }, loss_of)
  if is_victim and step == fatal_step and fate == "signal" then ffi.C.raise(SIGNALS[arg[5]]) end
  optimizer:step()
  if step % 3 == 0 then moe.parallel.rebalance(model, optimizer, { tolerance = 0 }) end
  local signal = moe.stop_requested()
  if saves or signal then
    run.step, run.loss = step, loss:item()
    note("saving")
    moe.save(folder .. "/checkpoint", run)
    note("training")
  end
  if signal then return io.stdout:write(("stopped by %s at step %d\n"):format(signal, step)) end
  durations[saves] = moe.clock() - started
end
if is_victim and fate == "kill" then ffi.C.pause() end
