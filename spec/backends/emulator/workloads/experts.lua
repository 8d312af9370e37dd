-- What omit_barrier.lua runs for the files of experts/.
local moe = require "moe"

local function both_passes(tokens, options)
  options.num_experts, options.bias, options.activation = 2, true, "silu"
  local experts, chosen = moe.Experts(options), moe.randint(2, { tokens, 1 })
  local plan = moe.route.plan { experts = chosen, weights = moe.rand { tokens, 1 }, num_experts = 2 }
  local x = moe.randn({ tokens, options.d_model }, { dtype = options.dtype, requires_grad = true })
  local y = experts(x, plan)
  y:backward(moe.randn(y:shape(), { dtype = options.dtype }))
  return y:detach(), x.grad:to(x.dtype), experts.b_up.grad:to(x.dtype)
end

local BY_FILE = {
  gemv = function() return both_passes(3, { d_model = 16, d_ff = 8 }) end,
  -- Deep enough to go round the ring of stages, and with more tiles than the device has blocks.
  wgmma = function() return both_passes(40, { d_model = 328, d_ff = 264, dtype = "bfloat16" }) end,
}

return { BY_FILE[arg[1]:match("(%a+)%.cuh?$")] or function() return both_passes(40, { d_model = 72, d_ff = 40 }) end }
