-- luamoe's side of the benchmark:  ours.lua REQUEST. It mirrors peer.py, step for step.
package.path = (arg[0]:match("^(.*)/") or ".") .. "/?.lua;" .. package.path

local embedding = require "embedding"
local json = require "dkjson"
local moe = require "moe"
local timing = require "timing"

---@type bench.Request
local request = json.decode(arg[1])

---The mean time of a step in the fastest pass over all the inputs, after one pass to warm up.
---@param step fun(input: moe.Tensor)
---@param inputs moe.Tensor[]
---@return number milliseconds
local function best_ms(step, inputs)
  local function pass()
    local start = moe.clock()
    for _, input in ipairs(inputs) do
      step(input)
    end
    moe.synchronize()
    return moe.clock() - start
  end
  pass()
  local best, total, passes = math.huge, 0, 0
  while passes < 3 or total < request.seconds do
    local seconds = pass()
    best, total, passes = math.min(best, seconds), total + seconds, passes + 1
  end
  return best * 1e3 / #inputs
end

---@param sizes bench.Layer
---@return bench.Result
local function measure_layer(sizes)
  local layer, inputs = timing.layer(sizes, { dtype = sizes.dtype }), {}
  for i = 1, sizes.inputs do
    inputs[i] = moe.randn({ sizes.tokens, sizes.d_model }, { dtype = sizes.dtype, requires_grad = sizes.backward })
  end

  local function step(x)
    layer:zero_grad()
    if sizes.backward then
      layer(x):sum():backward()
    else
      moe.no_grad(layer, x)
    end
  end
  return { ms = { luamoe = best_ms(step, inputs) }, parameters = layer:num_parameters() }
end

---@return bench.Result
local function measure_vit()
  local step, images, model = timing.vit_step(128)
  return { ms = { luamoe = best_ms(step, { images }) }, parameters = model:num_parameters() }
end

---@param sizes bench.Table
---@return bench.Result
local function measure_table(sizes)
  local bag, step = embedding.new(sizes)
  local batches = {}
  for i = 1, sizes.inputs do
    batches[i] = embedding.batch(sizes)
  end
  return { ms = { luamoe = best_ms(step, batches) }, parameters = bag:num_parameters() }
end

moe.set_default_device(request.device)
moe.seed(0)
local results = {}
for _, workload in ipairs(request.workloads) do
  results[workload.name] = workload.layer and measure_layer(workload.layer)
    or workload.table and measure_table(workload.table)
    or measure_vit()
end
print(json.encode { name = "luamoe", results = results })
