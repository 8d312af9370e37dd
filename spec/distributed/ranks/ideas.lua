-- The layers of examples/ideas on two ranks, against what one rank has saved in arg[1], and the parts they use.
local assert = require "luassert"
local harness = require "spec.distributed.ranks.harness"
local ideas = require "spec.support.ideas"
local moe = require "moe"
local support = require "spec.support"

local route, on_one_rank = moe.route, moe.safetensors.load(arg[1])
local world = moe.parallel.init({ expert = 2 }).world

for _, name in ipairs(ideas.names) do
  harness.test(name, function()
    local outcome, model = ideas.outcome(name, { world.rank + 1 })
    support.close(outcome, on_one_rank[name], 2e-4)
    -- The one expert of Mixture-of-Depths is a dense block, which every rank holds.
    assert.equal(name ~= "mixture_of_depths", tostring(model):find("expert parallel over 2") ~= nil)
  end)
end

harness.test("the rows that reach a rank know their experts", function()
  local Scaled = moe.nn.Module:extend("Scaled")
  function Scaled:init(mode) self.linear = moe.nn.GroupedLinear(4, 3, 3, { parallel = mode }) end
  function Scaled:forward(x, plan)
    return route.combine(self.linear(route.dispatch(x, plan), plan) * plan.row_experts:unsqueeze(2), plan)
  end
  local function outputs(mode)
    moe.seed(1)
    local layer = moe.nn.MoE { d_model = 3, experts = Scaled(mode), num_zero_experts = 1 }
    return (layer(moe.randn({ 9, 3 }, { seed = world.rank })))
  end
  support.close(outputs("expert"), outputs("none"))
end)

harness.test("a report has the mean of a policy's metric over the ranks", function()
  local Own = moe.nn.Module:extend("Own")
  function Own.forward(_, x)
    return route.apply(function(logits, ctx)
      ctx:log("rank", world.rank)
      return route.plan { experts = route.choose(logits, 1), weights = logits:narrow(2, 1, 1) }
    end, x)
  end
  local model, folder = Own(), arg[1] .. ".report"
  local report = moe.Report(folder, { model = model })
  model(moe.eye(2):narrow(1, 1, 1 + world.rank))
  report:log(1)
  if world.rank > 0 then return end
  local record = require("moe.formats.json").decode(support.read_file(folder .. "/metrics.jsonl"))
  assert.same({ 0.5, { 0.666667, 0.333333 } }, { record["rank/Own"], record.routing.Own.load })
end)

harness.test("an error in evaluation reaches all ranks, if sharded experts lie within a module", function()
  local model, x = ideas.start("latent_moe").model:eval(), ideas.batch(1)
  support.raises("latent", function() model(x, { mask = world.rank == 0 and "latent" or nil }) end)
end)

harness.test("ranks that share a batch share its extra inputs", function()
  local function by_task(logits, ctx)
    return route.plan { experts = ctx.extra.task:unsqueeze(2), weights = logits:narrow(2, 1, 1) }
  end
  local function outputs(layout, task)
    moe.parallel.init(layout)
    moe.seed(1)
    local layer = moe.nn.MoE { d_model = 3, d_ff = 4, num_experts = 4, policy = by_task }
    return (layer(moe.randn({ 6, 3 }, { seed = 1 }), { extra = { task = task } }))
  end
  local shared, task = { expert = 2, shared_batch = 2 }, moe.arange(6) % 4
  support.close(outputs(shared, task), outputs({ expert = 1 }, task))
  support.raises("extra.task must have a row for each of 6", outputs, shared, moe.arange(4))
end)

harness.finish()
