-- Fails the allocations of two training steps, one in each trial:  out_of_memory.lua SOURCE STRIDE
-- SOURCE is "runtime" (malloc and its kin, on which every tensor and every kernel's scratch also depend), "lua" (its
-- heap) or "device" (a memory limit). A STRIDE of 1 leaves none out.
local failing = require "spec.stress.failing"
local moe = require "moe"
local nn = moe.nn

jit.off() -- The compiler's own allocations come when it pleases.
local source, stride = arg[1], tonumber(arg[2])
local STEPS, WIDTH, FOR_GOOD = 2, 4, 2 ^ 31

local halve = moe.autograd.Function {
  forward = function(_, x) return x / 2 end,
  backward = function(_, grad) return grad / 2 end,
}

local Model = nn.Module:extend("Model")

function Model:init()
  self.bag = nn.CachedEmbeddingBag(24, WIDTH, { cache_rows = 4, mode = "sum" })
  self.norm, self.attention = nn.LayerNorm(WIDTH), nn.SelfAttention { d_model = WIDTH, num_heads = 1 }
  local policy = moe.policy.topk { drop_tokens = true, capacity_factor = 1 }
  self.layer = nn.MoE { d_model = WIDTH, d_ff = 4, num_experts = 3, gated = true, dropout = 0.25, policy = policy }
  self.head = nn.Linear(WIDTH, 3, { dtype = "bfloat16" })
end

function Model:forward(ids, labels)
  local x = self.bag(ids):view(1, -1, WIDTH)
  local y, plan = self.layer(x + moe.recompute(self.attention, self.norm(x)))
  return moe.cross_entropy(self.head(halve(y)[1]:to("bfloat16")), labels) + plan.loss
end

local batches = {}
for step = 1, STEPS do
  batches[step] = { moe.randint(24, { 3, 2 }), moe.randint(3, { 3 }) }
end

local function new_run()
  moe.seed(0)
  local model = Model()
  local groups =
    { { params = model.bag, rule = "RowWiseAdagrad" }, model.norm, model.attention, model.layer, model.head }
  local schedule = moe.optim.schedule.linear { steps = 4 }
  return { model = model, optimizer = moe.optim.AdamW(groups, { lr = 0.1, max_grad_norm = 1, schedule = schedule }) }
end

-- Takes the steps that the optimizer has not counted.
local function train(run)
  for step = run.optimizer:step_counts() + 1, STEPS do
    moe.seed(step)
    run.optimizer:accumulate({ batches[step] }, function(batch) return run.model(unpack(batch)) end)
    run.optimizer:step()
  end
end

local function weights_of(run)
  local parts = {}
  for i, parameter in ipairs(run.model:parameters()) do
    parts[i] = parameter:detach():to("cpu"):float():flatten()
  end
  return table.concat(moe.cat(parts):totable(), " ")
end

local function held()
  for _ = 1, 4 do
    collectgarbage()
  end
  moe.empty_cache()
  moe.empty_cache("cpu")
  return ("%d blocks, %d bytes on the device"):format(failing.blocks(), moe.memory().used)
end

-- Each returns whether the failure was reached, and then what pcall does.
local attempts = {}

-- Odd trials fail one allocation, and even ones all from there on, the error's clean-up included.
function attempts.runtime(place, trial, fn)
  local seen, ok, message = failing.run("runtime", place, trial % 2 == 0 and FOR_GOOD or place, fn)
  return seen >= place, ok, message
end

function attempts.lua(place, _, fn)
  local seen, ok, message = failing.run("lua", place, place, fn)
  return seen >= place, ok, message
end

-- The pool's blocks are multiples of 256 bytes here.
function attempts.device(place, _, fn)
  held()
  moe.set_memory_limit(moe.memory().used + 256 * (place - 1))
  local ok, message = pcall(fn)
  moe.set_memory_limit(nil)
  return not ok, ok, message
end

local function unbroken()
  local run = new_run()
  train(run)
  return weights_of(run)
end

local expected, errors, inexact = unbroken(), 0, 0

local function try(place, trial)
  local run = new_run()
  local reached, ok, message = attempts[source](place, trial, function() train(run) end)
  local function check(holds, text) assert(holds, ("at allocation %d, %s; after: %s"):format(place, text, message)) end
  check(ok or message:find("memory"), "the error does not name the cause")
  check(moe.is_grad_enabled(), "gradients are left off")
  local went_on, cause = pcall(train, run)
  check(went_on, ("training cannot go on: %s"):format(cause))
  local exact = weights_of(run) == expected
  -- Lua's heap can fail between an update and the schedule's hearing of it.
  check(exact or source == "lua", "the weights are not those of an unbroken run")
  errors, inexact = errors + (ok and 0 or 1), inexact + (exact and 0 or 1)
  return reached
end

local at_rest, trial = held(), 0
repeat
  trial = trial + 1
  local place = (trial - 1) * stride + 1
  local reached = try(place, trial)
  local now = (trial % 32 == 0 or not reached) and held() or at_rest
  assert(now == at_rest, ("by allocation %d, %s have become %s"):format(place, at_rest, now))
until not reached
assert(unbroken() == expected)
print(("%d trials, %d errors, %d inexact"):format(trial - 1, errors, inexact))
