-- What the specs of quantized and cached weights share.
local core = require "moe.core"
local moe = require "moe"

local quantized = { ENCODINGS = { "int8", "int4", "mxfp4", "fp8", "fp8_32" } }

-- Random FP8 or FP4 blocks as a checkpoint stores them: the arguments of core.dequantize, less the last.
local function random_blocks(encoding, rows, columns)
  local bits, width = encoding == "mxfp4" and 4 or 8, encoding == "fp8" and 128 or 32
  local cpu = { device = "cpu" }
  local bytes = moe.randint(256, { rows * columns * bits / 8 }, cpu)
  if bits == 8 then bytes = moe.where((bytes % 128):eq(127), 0, bytes) end -- NaN
  local shape = { rows, math.ceil(columns / width) }
  local scales = bits == 4 and 2 ^ (moe.randint(3, shape, cpu):float() - 7) or (0.5 + moe.rand(shape, cpu)) / 1024
  return (core.encode(bytes:to("uint8"))), bits, rows, columns, 1, width, 0, scales
end

-- Gives a weight rows in any encoding, and returns their values as other code than the kernels reads them.
function quantized.encode(weight, encoding)
  local shape = weight:shape()
  if encoding:find("^int") then
    local rows = core.quantize_rows(weight, encoding)
    core.set_stored_rows(weight, encoding, rows)
    return core.dequantize_rows(rows:to("reference"), encoding, shape[#shape], "float32"):to("cpu")
  end
  local blocks = { random_blocks(encoding, weight:numel() / shape[#shape], shape[#shape]) }
  blocks[9] = "float32"
  local values = core.dequantize(unpack(blocks)):view(shape)
  blocks[9], shape[#shape] = encoding, -1
  core.set_stored_rows(weight, encoding, core.repack_rows(unpack(blocks)):view(shape))
  return values
end

-- A plan for `tokens`, in which the last expert is idle.
function quantized.plan(tokens, experts, k)
  local logits = moe.randn({ tokens, experts - 1 }, { device = "cpu", seed = 5 }):to(moe.default_device())
  local weights, chosen = logits:softmax(2):topk(k)
  weights = weights:detach():requires_grad_()
  return moe.route.plan { experts = chosen, weights = weights, num_experts = experts }, weights
end

-- The output of `fn(x)`, and the gradients of `x` and of the module's parameters that train.
function quantized.both_passes(module, shape, dtype, fn)
  local function random(sizes, seed)
    return moe.randn(sizes, { device = "cpu", seed = seed }):to("bfloat16"):to(moe.default_device(), dtype)
  end
  local x = random(shape, 1):requires_grad_()
  module:zero_grad()
  local y, other = fn(x)
  y:backward(random(y:shape(), 2))
  local results = { y:detach(), x.grad, other and other.grad }
  for name, parameter in module:named_parameters() do
    if parameter:dim() < 3 and not name:find("weight$") then results[#results + 1] = parameter.grad end
  end
  return results
end

return quantized
