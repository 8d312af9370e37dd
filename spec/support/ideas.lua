-- A small task for the layers of examples/ideas, which is the same on one rank and on several.
local files = require "moe.formats.files"
local moe = require "moe"

local ideas = { names = {} }

for _, file in ipairs(files.list("examples/ideas")) do
  ideas.names[#ideas.names + 1] = file:match("^(.*)%.lua$")
end
table.sort(ideas.names)

function ideas.path(name) return ("examples/ideas/%s.lua"):format(name) end

function ideas.start(name)
  moe.seed(2)
  local model = dofile(ideas.path(name))(8, 8, 4)
  return { model = model, optimizer = moe.optim.AdamW(model, { lr = 0.02 }) }
end

function ideas.batch(seed)
  return moe.randn({ 4, 6, 8 }, { seed = seed }) + moe.randn({ 4, 1, 8 }, { seed = 500 + seed })
end

-- A function that makes one step of its micro-batches. `around(fn, x, i)` calls the model on the ith of them.
function ideas.stepper(run, around)
  around = around or function(model, x) return model(x) end
  return function(...)
    local i = 0
    local loss = run.optimizer:accumulate({ ... }, function(x)
      i = i + 1
      local plans, y = moe.collect(around, run.model, x, i)
      return moe.mse_loss(y, x:tanh()) + plans.loss
    end)
    run.optimizer:step()
    return loss
  end
end

-- Four steps over two micro-batches, of which `own` lists those of this rank. Each has noise that no rank's number
-- changes. Returns the losses, and the outputs in evaluation.
function ideas.outcome(name, own)
  local run, losses = ideas.start(name), {}
  for step = 1, 4 do
    local function with_noise(model, x, i)
      local function rand(shape) return moe.rand(shape, { seed = 100 * step + 10 * own[i] + shape[2] }) end
      return moe.route.with_draws({ rand = rand }, model, x)
    end
    local batches = {}
    for i, part in ipairs(own) do
      batches[i] = ideas.batch(2 * step + part)
    end
    losses[step] = ideas.stepper(run, with_noise)(unpack(batches))
  end
  return moe.cat { moe.stack(losses), moe.no_grad(run.model:eval(), ideas.batch(0)):flatten() }, run.model
end

return ideas
