-- Llama 4's experts, which get a token times its routing weight, and whose results are added as they are.
local core = require "moe.core"
local plans = require "moe.routing.plan"

---@param run fun(x: moe.Tensor, plan: moe.Plan): moe.Tensor Calls the experts.
---@param x moe.Tensor [tokens, d_model]
---@param plan moe.Plan
---@return moe.Tensor
return function(run, x, plan)
  local rows, alone = plans.route_by_route(x, plan)
  local weighted = (alone.weights * core.where(alone.kept, rows, 0)):to(x.dtype) -- Padding may hold NaN.
  local y = run(weighted, alone:with_weights(core.ones({ #rows, 1 }, "float32", x.device, 1)))
  if not plan.tokens then return y:view(#x, plan.experts:size(2), y:size(2)):sum(2) end
  return core.zeros({ #x, y:size(2) }, "float32", x.device, 0):index_add(1, plan.tokens, y:float()):to(y.dtype)
end
