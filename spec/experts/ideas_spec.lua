-- The gallery in examples/ideas.
local ideas = require "spec.support.ideas"
local moe = require "moe"
local support = require "spec.support"

local close, it_on_cuda = support.close, support.on_each_device(it, "^cuda")

local function losses_of(step, count)
  local losses = {}
  for i = 1, count do
    losses[i] = step(ideas.batch(i))
  end
  return moe.stack(losses)
end

it("the gallery has ten ideas", function() assert.equal(10, #ideas.names) end)

for _, name in ipairs(ideas.names) do
  describe("the idea " .. name, function()
    it("names its paper, and takes at most 30 lines and no loop", function()
      local source, lines = support.read_file(ideas.path(name)), 0
      assert.matches("arXiv:%d+%.%d+", source)
      for line in source:gsub("%-%-[^\n]*", ""):gmatch("%S[^\n]*") do
        lines = lines + 1
        assert.is_nil(line:find("%f[%w]do%f[%W]") or line:find("^repeat"), line)
      end
      assert(lines <= 30, lines .. " lines")
    end)

    it("lowers a loss", function()
      local run, unseen = ideas.start(name), moe.cat { ideas.batch(999), ideas.batch(1000) }
      local function loss() return moe.mse_loss(moe.no_grad(run.model:eval(), unseen), unseen:tanh()):item() end
      local before = loss()
      run.model:train()
      losses_of(ideas.stepper(run), 120)
      assert(loss() < 0.85 * before, ("from %g to %g"):format(before, loss()))
    end)

    -- A few steps give the policies' buffers values. In training, SparseMixer's gradient is by design not its slope.
    it("passes gradcheck", function()
      local run = ideas.start(name)
      losses_of(ideas.stepper(run), 3)
      if name == "remoe" then run.model.policy.strength:fill_(0.1) end
      run.model:train(name ~= "sparse_mixer")
      local function outputs(x)
        local plans, y = moe.collect(run.model, x)
        return y, plans.loss
      end
      moe.testing.gradcheck(outputs, ideas.batch(9):requires_grad_(), { parameters = run.model, samples = 12 })
    end)

    it("trains alike under recompute", function()
      local function recomputed(model, x) return (moe.recompute(model, x)) end
      close(losses_of(ideas.stepper(ideas.start(name), recomputed), 4), losses_of(ideas.stepper(ideas.start(name)), 4))
    end)

    it_on_cuda("trains alike under a graph", function()
      local step, calls = ideas.stepper(ideas.start(name)), 0
      local captured = moe.graph(function(x)
        calls = calls + 1
        return step(x)
      end)
      local losses = losses_of(captured, 3)
      assert.equal(2, calls)
      close(losses, support.on("cpu", function() return losses_of(ideas.stepper(ideas.start(name)), 3) end), 1e-4)
    end)
  end)
end

describe("what sets an idea apart:", function()
  local function plan_of(model, x) return moe.collect(model, x)[1] end

  it("ReMoE settles near two experts for each token", function()
    local run = ideas.start("remoe")
    losses_of(ideas.stepper(run), 200)
    close(plan_of(run.model, moe.randn { 100, 6, 8 }).metrics["experts per token"], 2, 0.1)
  end)

  it("token rounding gives whole tiles, each within half a tile of top-k", function()
    local model, x = ideas.start("token_rounding").model, moe.randn { 9, 7, 8 }
    local rounded, plain = plan_of(model, x).counts, plan_of(model:eval(), x).counts
    support.equal(rounded % 8, moe.zeros { 4 })
    assert.is_true((rounded - plain):abs():le(4):all():item())
  end)

  it("SparseMixer gives a third of the weight and the whole gradient", function()
    local policy, logits = ideas.start("sparse_mixer").model.policy, moe.tensor({ { 1, 0.95, -1, 0 } }):requires_grad_()
    local draws = { rand = moe.zeros, gumbel = function() return moe.tensor { { 0, 1, 9, 9 } } end }
    local plan, p = moe.route.with_draws(draws, moe.route.apply, policy, logits), 1 / (1 + math.exp(0.05))
    plan.weights:sum():backward()
    close(plan.weights, { { p / 3 } })
    close(logits.grad, { { -p * (1 - p), p * (1 - p), 0, 0 } })
  end)

  it("a default vector moves towards its expert's mean output", function()
    local run, x = ideas.start("default_vectors"), ideas.batch(1)
    local model, tokens = run.model, x:flatten(1, 2)
    local own = tokens[plan_of(model:eval(), x).experts:eq(1):any(2)]
    local outputs = moe.linear(moe.linear(own, model.up.weight:at(1)):gelu(), model.down.weight:at(1))
    model:train()
    ideas.stepper(run)(x)
    close(model.policy.defaults:at(1), 0.1 * outputs:mean(1))
  end)

  it("Mixture-of-Depths leaves half of each sequence alone", function()
    local y = ideas.start("mixture_of_depths").model(ideas.batch(1))
    support.equal(y:eq(0):all(3):sum(2), { 3, 3, 3, 3 })
  end)
end)
