-- Both passes of a dropless bfloat16 layer of SwiGLU experts, with its float32 router.
local checks = require "gpu.checks"
local moe = require "moe"
local timing = require "timing"

local BFLOAT16, SAMPLED_TOKENS = { dtype = "bfloat16" }, 64

local kind = {
  RATE = "TFLOP/s fwd / bwd",
  WAYS = {
    { name = "luamoe", paths = { "wgmma_experts", "cutlass_experts" } },
    { name = "luamoe, wgmma", gemm = "wgmma", paths = { "wgmma_experts" }, needs = "wgmma_experts" },
    {
      name = "luamoe, cutlass",
      gemm = "cutlass",
      paths = { "cutlass_experts", "cutlass_weight_gradients" },
      needs = "cutlass_experts",
    },
    { name = "luamoe, grouped", gemm = "grouped" },
    { name = "luamoe, cublas", gemm = "cublas" },
    { name = "dense cuBLAS", dense = true },
  },
}

function kind.describe(sizes)
  local text = "%d tokens of %d, to %d of %d experts of %d"
  return text:format(sizes.tokens, sizes.d_model, sizes.top_k, sizes.experts, sizes.d_ff)
end

function kind.tflops(sizes, result)
  local gigaflop = 6e-9 * sizes.tokens * sizes.top_k * sizes.d_ff * sizes.d_model
  return gigaflop / result.forward_ms, 2 * gigaflop / (result.step_ms - result.forward_ms)
end

function kind.rate(sizes, result) return ("%.0f / %.0f"):format(kind.tflops(sizes, result)) end

local function float32_leaf(tensor) return tensor:detach():float():clone():requires_grad_() end

-- One expert's part of the output by dense matmuls, given the experts that each token chose.
local function plain_expert(x, router, chosen, id, weights)
  local share = (x:matmul(router:t()):gather(2, chosen):softmax(2) * chosen:eq(id):float()):sum(2, true)
  local hidden = x:matmul(weights.w_gate:t()):silu() * x:matmul(weights.w_up:t())
  return hidden:matmul(weights.w_down:t()) * share
end

local function weights_of(layer, id)
  local weights = {}
  for _, name in ipairs { "w_gate", "w_up", "w_down" } do
    weights[name] = layer.experts[name]:detach()[id + 1]:float()
  end
  return weights
end

-- The outputs and gradients of tokens from all over the batch, and those of one expert's weights.
local function compare(result, layer, x, grad, y, chosen)
  local router = layer.gate.weight:detach()
  local count = math.min(#x, SAMPLED_TOKENS)
  local tokens = (moe.arange(count) * ((#x - 1) / math.max(1, count - 1))):long()
  local function sample(tensor) return tensor:detach():index_select(1, tokens) end
  local few, wanted = float32_leaf(sample(x)), 0
  for id = 0, #router - 1 do
    local part = plain_expert(few, router, sample(chosen), id, weights_of(layer, id))
    part:backward(sample(grad):float())
    wanted = wanted + part:detach()
  end
  local compared = { { "y", sample(y), wanted }, { "x.grad", sample(x.grad), few.grad } }

  local busy = chosen[#chosen][1]:item()
  local weights = weights_of(layer, busy)
  for _, weight in pairs(weights) do
    weight:requires_grad_()
  end
  plain_expert(x:detach():float(), router, chosen, busy, weights):backward(grad:float())
  for name, weight in pairs(weights) do
    compared[#compared + 1] = { name .. ".grad", layer.experts[name].grad[busy + 1], weight.grad }
  end
  return checks.compare(result, compared)
end

local function measure_layer(sizes, stopwatch)
  local layer, shape = timing.layer(sizes, BFLOAT16), { sizes.tokens, sizes.d_model }
  local x, grad = moe.randn(shape, BFLOAT16):requires_grad_(), moe.randn(shape, BFLOAT16)
  local function passes()
    layer:zero_grad()
    x.grad = nil
    local y, plan = layer(x)
    y:backward(grad)
    return y, plan
  end
  local result = stopwatch:measure(passes)
  result.forward_ms = stopwatch:best_ms(function() layer(x) end)
  local y, plan = passes()
  return compare(result, layer, x, grad, y, plan.experts)
end

-- The six matmuls of a layer with one expert, on rows that are already in place: a bound for every other way.
local function measure_dense(sizes, stopwatch)
  local rows, d_model, d_ff = sizes.tokens * sizes.top_k, sizes.d_model, sizes.d_ff
  local function matrix(height, width) return moe.randn({ height, width }, BFLOAT16) end
  local x, hidden, grad_up = matrix(rows, d_model), matrix(rows, d_ff), matrix(rows, 2 * d_ff)
  local up, down = matrix(2 * d_ff, d_model), matrix(d_model, d_ff)
  local function best_ms(operands)
    return stopwatch:best_ms(function()
      for _, pair in ipairs(operands) do
        pair[1]:matmul(pair[2]):free()
      end
    end)
  end
  local forward_ms = best_ms { { x, up:t() }, { hidden, down:t() } }
  local backward_ms = best_ms { { x, down }, { grad_up, up }, { x:t(), hidden }, { grad_up:t(), x } }
  local last_row = { "the last row", x:matmul(up:t())[rows], (up:float() * x[rows]:float()):sum(2) }
  return checks.compare({ forward_ms = forward_ms, step_ms = forward_ms + backward_ms }, { last_row })
end

function kind.measure(sizes, way, stopwatch) return (way.dense and measure_dense or measure_layer)(sizes, stopwatch) end

return kind
