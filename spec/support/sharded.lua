-- A small model with every kind of parameter, and runs of it that must not depend on the layout.
local assert = require "luassert"
local classes = require "spec.support.optimizers"
local harness = require "spec.distributed.ranks.harness"
local merge = require("moe.util.check").merge
local moe = require "moe"
local support = require "spec.support"

local nn, sharded = moe.nn, {}
local WIDTH, WORDS = 6, 11

local Net = nn.Module:extend("Net")

-- No size divides by 4, and d_ff by nothing.
function Net:init(o)
  self.words, self.mix = nn.Embedding(WORDS, WIDTH, { sparse = o.sparse }), nn.Linear(WIDTH, WIDTH)
  self.gain, self.unused, self.recomputes = nn.Parameter(moe.tensor(1.5)), nn.Linear(5, 7), o.recomputes
  local layer = { d_model = WIDTH, d_ff = 7, num_experts = 12, activation = "swiglu", bias = true }
  layer.policy = moe.policy.topk { top_k = 3, aux_loss_coef = 0 }
  if o.modules then
    layer = { d_model = WIDTH, policy = layer.policy, experts = {} }
    for id = 1, 12 do
      layer.experts[id] = nn.MLP { d_model = WIDTH, d_ff = 2 + id % 3 }
    end
  end
  self.layer = nn.MoE(layer)
  self.layer.gate.weight:detach():narrow(1, 1, 3):add_(0.4) -- The first rank's experts get most of the tokens.
end

-- The block runs twice, so that its gradients come in two parts.
function Net:forward(ids)
  local function block(x) return x + self.layer(self.mix(x) + 0.7) end
  local x = self.words(ids)
  for _ = 1, 2 do
    x = self.recomputes and moe.recompute(block, x) or block(x)
  end
  return (self.gain * x):float():sin():sum() / math.max(1, #ids), #ids
end

-- Muon rounds its gradients to bfloat16, which magnifies the last bits of their sums. For an expert with few tokens
-- each Newton-Schulz step triples that.
sharded.RULES = {
  AdamW = { moe.optim.AdamW, { lr = 0.02, eps = 1e-2 }, sparse = true },
  SGD = { moe.optim.SGD, { lr = 0.1, momentum = 0.5, weight_decay = 0.1 } },
  RowWiseAdagrad = { moe.optim.RowWiseAdagrad, { lr = 0.05, initial_accumulator_value = 0.01 }, sparse = true },
  Muon = { classes.Muon, { lr = 0.02, ns_steps = 2, adamw = { eps = 1e-2 } }, sparse = true, tolerance = 5e-4 },
  Factored = { classes.Factored, { lr = 0.02 }, no_scalars = true },
  Adam = { classes.Adam, { lr = 0.002 }, tolerance = 2e-4 },
}

---`layout` is nil for the reference, in which every rank holds the whole model and goes through all the batches.
function sharded.start(layout, rule_name, o)
  local mesh, rule = moe.parallel.init(layout and merge({ bucket_bytes = 900 }, layout)), sharded.RULES[rule_name]
  moe.seed(7)
  local model = Net(merge({ sparse = rule.sparse }, o))
  model:to(o and o.dtype or "float32")
  model.gain:requires_grad_(not rule.no_scalars)
  local optimizer = rule[1](model, merge(rule[2], { max_grad_norm = 0.5 }))
  local objects = { model = model, optimizer = optimizer, average = moe.optim.WeightAverage(model, { decay = 0.6 }) }
  return merge(objects, { objects = objects, mesh = layout and mesh, tolerance = rule.tolerance or 5e-5 })
end

---A run's micro-batches of a step. The ranks' shares are uneven, and in every other step the last one is empty.
function sharded.batches(run, step)
  local mesh, halves = run.mesh or { batch_count = 1, batch_rank = 0 }, {}
  local parts = mesh.batch_count - (step % 2 == 0 and mesh.batch_count > 1 and 1 or 0)
  for half = 1, 2 do
    local ids = (moe.rand({ 9 + half }, { seed = 2 * step + half }) * (WORDS - 3)):long() + step % 3
    local function bound(rank) return math.ceil(#ids * math.min(1, rank / parts) ^ 2) end
    local first, after = bound(mesh.batch_rank), bound(mesh.batch_rank + 1)
    halves[half] = ids:narrow(1, after > first and first + 1 or 1, after - first)
  end
  return halves
end

---Returns each step's loss and norm.
function sharded.train(run, first, last)
  local figures = {}
  for step = first, last do
    table.insert(figures, run.optimizer:accumulate(sharded.batches(run, step), run.model))
    table.insert(figures, run.optimizer:step())
    run.average:update()
  end
  return moe.stack(figures)
end

---Raises unless a run's weights, or another field of its parameters, are its part of the reference's.
function sharded.same_weights(run, reference, field)
  local whole = reference.model:state_dict()
  for name, own in run.model:named_parameters() do
    local got, want = own, whole[name]
    if field then
      got, want = got[field], want[field]
    end
    assert.equal(want == nil, got == nil, name)
    if got then
      want = want:dim() > 0 and harness.part_of(want, own) or want
      local ok, message = pcall(support.close, got, want, run.tolerance)
      assert(ok, ("%s: %s"):format(name, message))
    end
  end
end

---Trains both, and compares their losses, norms and weights.
function sharded.train_alike(run, reference, first, last)
  support.close(sharded.train(run, first, last), sharded.train(reference, first, last), run.tolerance)
  sharded.same_weights(run, reference)
end

return sharded
