-- Layers of the routed blocks with their experts on several ranks, against the same layers whole on every rank.
local assert = require "luassert"
local harness = require "spec.distributed.ranks.harness"
local moe = require "moe"
local support = require "spec.support"

local nn, parallel, route, close = moe.nn, moe.parallel, moe.route, support.close
local world, folder = parallel.init().world, arg[1]
local EXPERTS = 8

-- Its norm after combine, and its bias, would be wrong if each rank's share were run through the whole module.
local Own = nn.Module:extend("Own")

function Own:init(mode)
  self.up = nn.GroupedLinear(EXPERTS, 4, 6, { bias = true, parallel = mode })
  self.whole = nn.Parameter({ EXPERTS, 6, 6 }, { normal = 0.4 })
  self.down, self.out = nn.GroupedLinear(EXPERTS, 6, 3, { parallel = mode }), nn.Linear(3, 4)
end

function Own:forward(x, plan)
  local hidden = moe.grouped_linear(self.up(route.dispatch(x, plan), plan):tanh(), self.whole, plan)
  assert.equal(plan.num_rows, #hidden)
  return self.out(moe.rms_norm(route.combine(self.down(hidden, plan), plan), nil, 0.1))
end

-- The same experts under a policy that is run by hand, without nn.MoE.
local Alone = nn.Module:extend("Alone")

function Alone:init(mode)
  self.gate, self.experts = moe.Gate { d_model = 4, num_experts = EXPERTS }, Own(mode)
end

function Alone:forward(x) return self.experts(x, route.apply(moe.policy.topk {}, self.gate(x))) end

local function with_activation(mode)
  local function activation(gate, up) return gate:tanh() * up end
  local options = { d_model = 4, d_ff = 6, num_experts = EXPERTS, gated = true, bias = true, parallel = mode }
  options.activation = activation
  return nn.MoE(options)
end

local MODELS = {
  layer = function(mode) return nn.MoE { d_model = 4, experts = Own(mode) } end,
  recomputed = function(mode) return nn.MoE { d_model = 4, experts = Own(mode), recompute = true } end,
  flat = function(mode) return nn.MoE { d_model = 4, experts = Own(mode), policy = moe.policy.expert_choice {} } end,
  alone = Alone,
  activation = with_activation,
}

local function start(build, mode)
  moe.seed(7)
  local model = build(mode)
  model.gate.weight:detach():narrow(1, 1, EXPERTS / 2):add_(0.4) -- The first rank's experts get most of the tokens.
  return { model = model, optimizer = moe.optim.AdamW(model, { lr = 0.02, max_grad_norm = 1 }) }
end

-- The last rank has no tokens in the second step.
local function train(run, first, last)
  local losses = {}
  for step = first, last do
    local tokens = step == 2 and world.rank == world.size - 1 and 0 or 9 + world.rank
    local x = moe.randn({ tokens, 4 }, { seed = 10 * step + world.rank }) + 0.7
    losses[#losses + 1] = run.optimizer:accumulate({ x }, function() return moe.mse_loss(run.model(x), x), #x end)
    run.optimizer:step()
  end
  return moe.stack(losses)
end

for _, name in ipairs(harness.sorted_keys(MODELS)) do
  harness.test(name .. " trains, is rebalanced and resumes under another layout", function()
    parallel.init { expert = 2 }
    local whole, sharded = start(MODELS[name], "none"), start(MODELS[name], "expert")
    assert.equal(whole.model:num_parameters(), sharded.model:num_parameters())
    close(train(sharded, 1, 3), train(whole, 1, 3), 1e-4)

    local moved = 0
    for _, report in ipairs(parallel.rebalance(sharded.model, sharded.optimizer, { tolerance = 0 })) do
      moved = moved + report.moved
    end
    assert(moved > 0 or name == "flat", "no expert has moved")
    close(train(sharded, 4, 5), train(whole, 4, 5), 1e-4)

    moe.save(folder .. "/" .. name, sharded)
    local wanted = train(whole, 6, 7)
    for _, mode in ipairs { "expert", "none" } do
      local resumed = start(MODELS[name], mode)
      moe.load(folder .. "/" .. name, resumed)
      close(train(resumed, 6, 7), wanted, 1e-4)
    end
  end)
end

harness.test("an activation in Lua works under tensor parallelism", function()
  parallel.init { tensor = 2 }
  close(train(start(with_activation, "tensor"), 1, 3), train(start(with_activation, "none"), 1, 3), 1e-4)
end)

harness.finish()
