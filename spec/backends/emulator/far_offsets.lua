-- Runs kernels on elements that lie more than 2^31 past the start of their tensors, and compares each with the same
-- work on small tensors. It touches little of the memory, so the emulator manages it with CUDA_EMU_POISON=0.
-- far_experts.c does the same for the experts' activations and gradients.
package.path = "./?/init.lua;" .. package.path
local core = require "moe.core"
local moe = require "moe"
local support = require "spec.support"

moe.set_default_device("cuda")
local BFLOAT16 = { dtype = "bfloat16" }

local function ids(values) return moe.tensor(values, { dtype = "int64" }) end

local function strided_views()
  local small, whole = moe.randn({ 3, 16 }, BFLOAT16), moe.empty({ 3, 2 ^ 30 }, BFLOAT16)
  local far = whole:narrow(2, 1, 16):copy_(small)
  support.equal(far + 1, small + 1)
  support.equal(far:matmul(far:t()), small:matmul(small:t()))
  support.equal(whole:view(3 * 2 ^ 26, 16):index_select(1, ids { 2 ^ 27 }), small:narrow(1, 3, 1))

  local function attend(x)
    x = x:detach():unsqueeze(1):unsqueeze(1):requires_grad_()
    local y = moe.attention(x, x, x)
    y:backward(x:detach())
    return moe.cat { y:detach():float(), x.grad }
  end
  support.equal(attend(far), attend(small))
end

local function sparse_update()
  local rows = moe.empty { 2 ^ 28 + 1, 8 }
  rows[-1]:fill_(3)
  local weight = core.Parameter(rows)
  moe.embedding(ids { 2 ^ 28 }, weight, { sparse = true }):sum():backward()
  moe.optim.SGD({ weight }, { lr = 1 }):step()
  support.equal(rows[-1], moe.full({ 8 }, 2))
end

local function last_expert()
  local WIDTH = 512
  local weights, x = 0.05 * moe.randn({ WIDTH, WIDTH }, BFLOAT16), moe.randn({ 2, WIDTH }, BFLOAT16)
  local function both_passes(count)
    local stack, input = moe.empty({ count, WIDTH, WIDTH }, BFLOAT16), x:detach():requires_grad_()
    stack[-1]:copy_(weights)
    local experts =
      core.new_experts { w_up = stack, w_down = stack, activation = "silu", dropout = 0, output_dropout = 0 }
    local plan = moe.route.plan { experts = ids { { count - 1 }, { count - 1 } }, weights = moe.ones { 2, 1 } }
    local y = core.experts(experts, input, plan, true)
    y:backward(x)
    return moe.cat { y:detach():float(), input.grad }
  end
  support.equal(both_passes(2 ^ 31 / WIDTH ^ 2 + 1), both_passes(1))
end

for _, check in ipairs { strided_views, sparse_update, last_expert } do
  check()
  support.memory_at_rest()
  moe.empty_cache()
end
