-- A float32 training step of the Fashion-MNIST example's model, which is so small that launches set its time.
local checks = require "gpu.checks"
local moe = require "moe"
local timing = require "timing"

local kind = {
  RATE = "images/s",
  WAYS = {
    { name = "luamoe" },
    { name = "luamoe, graph", graph = true },
    { name = "luamoe, cublas", gemm = "cublas" },
    { name = "luamoe, cublas, graph", gemm = "cublas", graph = true },
  },
}

function kind.describe(sizes) return ("ViT-MoE in float32, %d images"):format(sizes.batch) end

function kind.rate(sizes, result) return ("%.0f"):format(1e3 * sizes.batch / result.step_ms) end

function kind.measure(sizes, way, stopwatch)
  local train, images, model = timing.vit_step(sizes.batch)
  train = way.graph and moe.graph(train) or train
  local function step() return train(images) end
  local result = checks.learns(step)
  result.parameters = model:num_parameters()
  return stopwatch:measure(step, result)
end

return kind
