-- What omit_barrier.lua runs for the files of attention/.
local moe = require "moe"

local function both_passes()
  local x = moe.randn({ 1, 1, 40, 72 }):requires_grad_()
  local y = moe.attention(x, x, x)
  y:backward(moe.randn(y:shape()))
  return y:detach(), x.grad
end

return { both_passes }
