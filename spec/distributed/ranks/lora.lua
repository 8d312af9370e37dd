-- Adapters on experts that lie on several ranks:  lora.lua expert|tensor|both FOLDER
local checkpoints = require "spec.support.checkpoints"
local harness = require "spec.distributed.ranks.harness"
local lora = require "spec.support.lora"
local moe = require "moe"
local placement = require "moe.experts.parallel.placement"
local support = require "spec.support"

local mode, folder = arg[1], arg[2]
local ids = moe.arange(24):view(4, 6) * 7 % 23

local function load() return moe.hf.load(checkpoints.folder("mixtral")) end
local function logits(model) return (moe.no_grad(model, ids)) end

local function move_experts(model, order)
  if model.layers[2].mlp.experts._sharding and mode ~= "tensor" then
    placement.change(model.layers[2].mlp.experts._sharding, order)
  end
  return model
end

local function start()
  moe.seed(1)
  local experts = { ["layers.0.mlp"] = { 0, 1, 2, 3 }, ["layers.1.mlp"] = { 1, 2 } }
  local model = moe.lora.apply(load(), { rank = 2, alpha = 8, experts = experts, train_router = true })
  return model, moe.optim.SGD(model, { lr = 0.2, momentum = 0.9 })
end

local world = moe.parallel.init().world
local own_ids = ids:chunk(world.size)[world.rank + 1]
local unsharded, its_optimizer = start()
lora.train(unsharded, its_optimizer, own_ids, 4)
local want = logits(unsharded)

moe.parallel.init(harness.SHARDED[mode])
local model, optimizer = start()

harness.test("training gives what it gives without sharding, though the experts move", function()
  assert(
    world.size * model.layers[1].mlp.experts.lora_up.B:numel() == unsharded.layers[1].mlp.experts.lora_up.B:numel()
  )
  lora.train(model, optimizer, own_ids, 2)
  move_experts(model, { 2, 0, 3, 1 })
  moe.save(folder .. "/checkpoint", { model = moe.lora.trainable(model), optimizer = optimizer })
  lora.train(model, optimizer, own_ids, 2)
  support.close(logits(model), want, 1e-4)
  assert(lora.differ(logits(load()), want))
end)

harness.test("a checkpoint resumes bit for bit", function()
  local resumed, new_optimizer = start()
  moe.load(folder .. "/checkpoint", { model = moe.lora.trainable(resumed), optimizer = new_optimizer })
  lora.train(resumed, new_optimizer, own_ids, 2)
  support.equal(logits(resumed), logits(model))
end)

harness.test("the adapter loads under another placement, and merges", function()
  moe.lora.save(folder .. "/adapter", model)
  local loaded = moe.lora.load(folder .. "/adapter", move_experts(load(), { 3, 1, 0, 2 }))
  support.close(logits(loaded), want, 1e-4)
  support.close(logits(moe.lora.merge(loaded)), want, 1e-4)
end)

harness.finish()
