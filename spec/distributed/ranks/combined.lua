-- Training runs whose features are drawn from a seed:  combined.lua PHASE FOLDER FIRST_SEED LAST_SEED
--   plain   the whole run, with none of the features that must change nothing
--   first   the run up to its checkpoint, with them; and a noisy run that must repeat bit for bit on this layout
--   second  the rest of the run, from that checkpoint. `lossy` is the same, but skips the optimizer's state.
local harness = dofile("spec/distributed/ranks/harness.lua")
local merge = require("moe.util.check").merge
local moe = require "moe"

local phase, folder = arg[1], arg[2]
local STEPS, WIDTH, EXPERTS, ROWS = 8, 8, 12, 40
local size = moe.parallel.init().size

local LAYOUTS = {
  { {} },
  { {}, { expert = 2 }, { tensor = 2 }, { expert = 2, mp = 2 }, { expert = 2, overlap = 2 } },
  { {}, { expert = 3 }, { tensor = 3 }, { expert = 3, overlap = 2 } },
  { { expert = 2 }, { expert = 4 }, { tensor = 2 }, { expert = 4, mp = 2 }, { tensor = 4 } },
}

local function pick(list) return list[math.random(#list)] end
local function coin() return math.random(2) == 1 end

-- Its choices depend on the tokens' ids and its state alone, so bfloat16's rounding cannot change a route.
local pricing = { name = "pricing" }

function pricing:init() self:register_buffer("prices", moe.zeros { EXPERTS }) end

function pricing:forward(logits, ctx)
  local experts = moe.route.choose(moe.randn({ ROWS, EXPERTS }, { seed = 1 })[ctx.token_ids] - self.prices, 2)
  ctx:accumulate("load", moe.route.counts(experts, EXPERTS))
  return moe.route.plan { experts = experts, weights = logits:gather(-1, experts):softmax(-1) }
end

function pricing:update(totals) self.prices:add_(0.125 * (totals.load - 2)) end

local Block = moe.nn.Module:extend("Block")

function Block:init(case, how)
  local deepseek = moe.policy.deepseek_v3 { top_k = 2, n_group = 2, topk_group = 2, bias_update_rate = 0.01 }
  self.norm, self.is_noisy = moe.nn.RMSNorm(WIDTH), how.is_noisy
  self.moe = moe.nn.MoE {
    d_model = WIDTH,
    d_ff = 12,
    num_experts = EXPERTS,
    activation = "silu",
    gated = case.gated,
    bias = true,
    policy = case.is_priced and pricing or deepseek,
    recompute = how.recomputes_experts,
    dropout = how.is_noisy and 0.2 or 0,
  }
  self:register_buffer("drift", moe.ones {})
end

function Block:forward(x, ids)
  if self.is_noisy then x = x * self.drift:add_(2 ^ -6):clone() end
  return x + self.moe(self.norm(x), { token_ids = ids })
end

local OPTIMIZERS = {
  { "AdamW", { lr = 0.02, eps = 1e-2 } },
  { "SGD", { lr = 0.1, momentum = 0.9, max_grad_norm = 1 } },
  { "Adagrad", { lr = 0.05, initial_accumulator_value = 0.01 } },
}

-- What defines the result.
local function draw_case(seed)
  math.randomseed(seed)
  local case = { seed = seed, dtype = seed % 2 == 0 and "bfloat16" or "float32", gated = coin(), frozen = {} }
  case.is_priced, case.optimizer, case.cut =
    case.dtype == "bfloat16" or coin(), pick(OPTIMIZERS), math.random(STEPS - 2)
  for step = 1, STEPS do
    case.frozen[step] = coin() and case.frozen[step - 1] or pick { "^$", "^blocks.0", "experts", "gate%.", "^mix" }
  end
  return case
end

-- What must not change it.
local function draw_features(seed)
  math.randomseed(seed)
  return {
    layout = pick(LAYOUTS[size]),
    recomputes_blocks = math.random(4) > 1,
    recomputes_experts = coin(),
    micro_batches = math.random(3),
    rebalance_every = math.random(3),
    freezes_before_load = coin(),
    shards_optimizer = coin(),
  }
end

local function build(case, how, seed)
  moe.seed(seed)
  local model = moe.nn.Module:extend("Model")()
  model.mix, model.blocks = moe.nn.Parameter({ WIDTH, WIDTH }, { normal = 0.4 }), { Block(case, how), Block(case, how) }
  model:to(case.dtype)
  local data = { moe.randn({ ROWS, WIDTH }, { seed = case.seed }), moe.arange(ROWS) }
  local loader = moe.data.Loader(data, { batch_size = 13, shuffle = true })
  return { model = model, optimizer = moe.optim[case.optimizer[1]](model, case.optimizer[2]), loader = loader }
end

local function freeze(run, pattern)
  for name, parameter in run.model:named_parameters() do
    parameter:requires_grad_(not name:find(pattern))
  end
end

local function micro_batches(count, x, ids)
  local batches = {}
  for i = 1, count do
    local before = math.floor((i - 1) * #x / count)
    local length = math.floor(i * #x / count) - before
    batches[i] = { x:narrow(1, before + 1, length), ids:narrow(1, before + 1, length) }
  end
  return batches
end

local function train(run, case, how, first, last)
  local function loss_of(batch)
    local h, mix = batch[1]:to(case.dtype), run.model.mix:tanh()
    for _, block in ipairs(run.model.blocks) do
      local function layer(x) return block(x:matmul(mix), batch[2]) end
      h = how.recomputes_blocks and moe.recompute(layer, h) or layer(h)
    end
    return moe.mse_loss(h, batch[1]:sin()), #h
  end
  for step = first, last do
    freeze(run, case.frozen[step])
    run.optimizer:accumulate(micro_batches(how.micro_batches, run.loader:next()), loss_of)
    run.optimizer:step()
    if how.rebalance_every and step % how.rebalance_every == 0 then
      moe.parallel.rebalance(run.model, run.optimizer, { tolerance = 0 })
    end
  end
  return run
end

local function resume(path, case, how)
  local run = build(case, how, 0)
  if how.freezes_before_load then freeze(run, case.frozen[case.cut]) end
  moe.load(path, phase == "lossy" and { model = run.model, loader = run.loader } or run)
  return train(run, case, how, case.cut + 1, STEPS)
end

local function run_case(seed)
  local case, how = draw_case(seed), draw_features(seed + (phase == "first" and 1e6 or 2e6))
  local function path(name) return ("%s/%d-%s"):format(folder, seed, name) end
  moe.parallel.init(merge(how.layout, { shard_optimizer = how.shards_optimizer, bucket_bytes = 2000 }))
  if phase == "plain" then
    how = { micro_batches = 1 }
    moe.save(path "start", build(case, how, seed))
    moe.save(path "plain", train(build(case, how, seed), case, how, 1, STEPS))
  elseif phase == "first" then
    moe.save(path "half", train(build(case, how, seed), case, how, 1, case.cut))
    how.is_noisy = true
    moe.save(path "noisy-half", train(build(case, how, seed), case, how, 1, case.cut))
    moe.save(path "noisy-resumed", resume(path "noisy-half", case, how))
    how.recomputes_blocks, how.recomputes_experts = false, false
    moe.save(path "noisy-plain", train(build(case, how, seed), case, how, 1, STEPS))
  else
    moe.save(path(phase), resume(path "half", case, how))
  end
end

for seed = tonumber(arg[3]), tonumber(arg[4]) do
  harness.test("seed " .. seed, run_case, seed)
end
harness.finish()
