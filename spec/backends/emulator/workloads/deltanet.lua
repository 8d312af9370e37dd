-- What omit_barrier.lua runs for the files of deltanet/.
local moe = require "moe"

local function inputs(positions)
  local k, v = moe.randn { 1, positions, 1, 20 }, moe.randn { 1, positions, 2, 20 }
  return k, v, -0.1 * moe.rand { 1, positions, 2 }, moe.rand { 1, positions, 2 }
end

local function decoding()
  local k, v, g, beta = inputs(2)
  return moe.gated_delta_rule(k, k, v, g, beta, { normalize = true })
end

local function both_passes()
  local k, v, g, beta = inputs(66)
  local out = moe.gated_delta_rule(k:requires_grad_(), k, v, g:requires_grad_(), beta, { normalize = true })
  out:backward(moe.randn(out:shape()))
  return out:detach(), k.grad, g.grad
end

return { decoding, both_passes }
