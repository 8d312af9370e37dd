-- Both passes of causal bfloat16 attention with grouped heads, over a long sequence or a sliding window of it.
local checks = require "gpu.checks"
local moe = require "moe"

local CUDNN = { "cudnn_attention", "cudnn_attention_backward" }

local kind = {
  RATE = "TFLOP/s fwd / bwd",
  WAYS = {
    { name = "luamoe", paths = CUDNN },
    { name = "luamoe, nondeterministic", paths = CUDNN, needs = CUDNN[2], nondeterministic = true },
    { name = "luamoe, without cuDNN" },
  },
}

function kind.describe(sizes)
  local text = "%d x %d positions, %d heads of %d, %d for keys and values, %s"
  local reach = sizes.window and ("a window of %d"):format(sizes.window) or "causal"
  return text:format(sizes.batch, sizes.positions, sizes.heads, sizes.head_dim, sizes.kv_heads, reach)
end

-- Only the visible scores count. Forward makes two matmuls with them, and backward five.
function kind.rate(sizes, result)
  local reach = math.min(sizes.window or math.huge, sizes.positions)
  local scores = sizes.batch * sizes.heads * (sizes.positions * reach - reach * (reach - 1) / 2)
  local gigaflop = 4e-9 * scores * sizes.head_dim
  return ("%.0f / %.0f"):format(gigaflop / result.forward_ms, 2.5 * gigaflop / (result.step_ms - result.forward_ms))
end

-- The last group of heads of the last sequence, by dense float32 scores, one head at a time.
local function compare(result, sizes, inputs, grad, out, grads)
  local q, k, v = unpack(inputs)
  local function head(tensor, index) return tensor:detach()[sizes.batch][index] end
  local function leaf(tensor, index) return head(tensor, index):float():requires_grad_() end
  local positions = moe.arange(sizes.positions)
  local distances = positions:unsqueeze(2) - positions
  local hidden = distances:lt(0):logical_or(distances:ge(sizes.window or sizes.positions))
  local keys, values, compared = leaf(k, sizes.kv_heads), leaf(v, sizes.kv_heads), {}
  for index = sizes.heads - sizes.heads / sizes.kv_heads + 1, sizes.heads do
    local queries = leaf(q, index)
    local scores = (queries:matmul(keys:t()) / math.sqrt(sizes.head_dim)):masked_fill(hidden, -math.huge)
    local wanted = scores:softmax(2):matmul(values)
    wanted:backward(head(grad, index):float())
    compared[#compared + 1] = { "the output", head(out, index), wanted }
    compared[#compared + 1] = { "q.grad", head(grads[1], index), queries.grad }
  end
  compared[#compared + 1] = { "k.grad", head(grads[2], sizes.kv_heads), keys.grad }
  compared[#compared + 1] = { "v.grad", head(grads[3], sizes.kv_heads), values.grad }
  return checks.compare(result, compared)
end

function kind.measure(sizes, _, stopwatch)
  -- Stored as a model's projections leave them.
  local function heads(count)
    return moe.randn({ sizes.batch, sizes.positions, count, sizes.head_dim }, { dtype = "bfloat16" }):transpose(2, 3)
  end
  local inputs, grad, grads =
    { heads(sizes.heads), heads(sizes.kv_heads), heads(sizes.kv_heads) }, heads(sizes.heads), {}
  -- It takes the gradients as they come. A leaf would copy each to float32, which no model does here.
  local source = moe.autograd.Function {
    forward = function() return inputs[1]:detach(), inputs[2]:detach(), inputs[3]:detach() end,
    backward = function(_, ...) grads = { ... } end,
    always = true,
  }
  local function forward()
    local q, k, v = source()
    return moe.attention(q, k, v, { causal = true, sliding_window = sizes.window })
  end
  local function passes()
    local out = forward()
    out:backward(grad)
    return out
  end
  local result = stopwatch:measure(passes)
  result.forward_ms = stopwatch:best_ms(forward)
  local out = passes()
  return compare(result, sizes, inputs, grad, out, grads)
end

return kind
