local create = require "moe.tensor.create"
local functional = require "moe.tensor.functional"

local PERIOD, WINDOW, MARGIN = 19, 5, 20

---Pads a dropless policy's capacity to an estimate that seldom changes: every 19th training call it becomes 20 more
---than the mean of the last five needs. The need is the largest in the expert group, which so has one capacity.
---@param policy fun(logits: moe.Tensor, ctx: moe.Context): moe.Plan
---@param first_estimate integer
---@return moe.Policy
return function(policy, first_estimate)
  local padding = {}

  function padding:init(layer)
    local integers = { dtype = "int64", device = layer.device }
    self:register_buffer("dynamic_capacity", create.full({}, first_estimate, integers))
    self:register_buffer("needs", create.zeros({ WINDOW }, integers))
    self:register_buffer("calls", create.zeros({}, integers))
  end

  function padding:forward(logits, ctx)
    local plan = policy(logits, ctx)
    local need = plan.demand:max(1, true)
    if ctx.mesh then need = ctx.mesh.expert:all_reduce(need, { op = "max", purpose = "dynamic padding" }) end
    plan = plan:padded_to(need:maximum(self.dynamic_capacity))
    if ctx.training and not ctx.recomputing then
      self.needs:copy_(functional.cat { self.needs:narrow(1, 2, WINDOW - 1), need })
      local estimate = MARGIN + (self.needs:sum() + WINDOW - 1):floor_divide(WINDOW)
      self.dynamic_capacity:copy_(estimate:where((self.calls:add_(1) % PERIOD):eq(0), self.dynamic_capacity))
    end
    return plan
  end

  return padding
end
