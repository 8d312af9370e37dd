-- Optimizers in Lua, as a user would write them.
local moe = require "moe"

local Optimizer = moe.optim.Optimizer

local Adam = Optimizer:extend("Adam")
Adam.defaults, Adam.state, Adam.elementwise = { lr = 1e-3, betas = { 0.9, 0.999 } }, { mean = 0, square = 0 }, true

function Adam.update(_, weight, grad, state, o)
  state.mean = state.mean:lerp(grad, 1 - o.betas[1])
  state.square:lerp_(grad * grad, 1 - o.betas[2])
  local mean, square = state.mean / (1 - o.betas[1] ^ state.step), state.square / (1 - o.betas[2] ^ state.step)
  weight:sub_(o.lr * mean / (square:sqrt() + 1e-8))
end

-- Its norms and its sums over columns would go wrong on a slice, and on several experts at once.
local Factored = Optimizer:extend("Factored")
Factored.state = { momentum = 0, columns = function(shape) return moe.full({ shape[#shape] }, 0.1) end }

function Factored.update(_, weight, grad, state, o)
  state.columns:add_(grad:square():reshape(-1, #state.columns):sum(1))
  local direction = state.momentum:lerp_(grad / state.columns:sqrt(), 0.5)
  weight:sub_(o.lr * weight:norm() * direction / (direction:norm() + 1e-3))
end

return { Adam = Adam, Factored = Factored, Muon = moe.optim.Muon }
