-- A module of the user's own that takes (x, plan), as the experts of an MoE layer.
local GroupedLinear = require "moe.experts.grouped_linear"
local check = require "moe.util.check"
local dispatch = require "moe.experts.dispatch"
local forward_context = require "moe.autograd.forward_context"
local plans = require "moe.routing.plan"
local recompute = require "moe.autograd.recompute"
local tree = require "moe.nn.tree"

local routed_module = {}

---A module with numbered entries, such as a Sequential, is a list of experts instead.
---@param experts any
---@return boolean
function routed_module.is_one(experts) return type(experts) == "table" and tree.is_module(experts) and #experts == 0 end

-- The modules within it that get its plan. An MoE layer inside makes plans of its own.
local function parts_of(module)
  local parts, skipped = {}, nil
  for name, part in module:named_modules() do
    if not (skipped and name:sub(1, #skipped) == skipped) then
      skipped = part._router and name .. "." or nil
      parts[#parts + 1] = not skipped and part or nil
    end
  end
  return parts
end

---The `num_experts` of the module, or of the first part of it that has one.
---@param module moe.Module
---@return integer?
function routed_module.count_experts(module)
  for _, part in ipairs(parts_of(module)) do
    if part.num_experts then return part.num_experts end
  end
end

---Whether any part of the module is sharded, so that all ranks must call it together.
---@param module moe.Module
---@return boolean
function routed_module.is_collective(module)
  for _, part in module:named_modules() do
    if dispatch.is_collective(part) then return true end
  end
  return false
end

---Gives the module's GroupedLinear layers one placement, so that rows stay on one rank from dispatch to combine.
---@param module moe.Module
---@return moe.Sharding?
function routed_module.share_placement(module)
  local shared
  for _, part in ipairs(parts_of(module)) do
    local sharding = getmetatable(part) == GroupedLinear and dispatch.sharding_of(part)
    shared = shared or sharding or nil
    if sharding and shared and sharding ~= shared then
      if #sharding.modules > 1 or table.concat(sharding.order, " ") ~= table.concat(shared.order, " ") then
        check.fail("MoE: the experts' GroupedLinear layers differ in their number of experts or in their placement")
      end
      part:set_sharding(shared)
    end
  end
  return shared
end

local function run_with_weights(module, x, routes, weights) return module(x, routes:with_weights(weights)) end

---Calls the module on the tokens as a matrix, and gives its result the leading shape of `x`.
---@param module moe.Module
---@param x moe.Tensor
---@param plan moe.Plan
---@param sharding? moe.Sharding
---@param recomputes boolean
---@return moe.Tensor
function routed_module.forward(module, x, plan, sharding, recomputes)
  if sharding then
    if module.training then sharding:add_load(plan) end
    plan = plans.sharded(plan, sharding)
    -- A recompute so finds the first call's exchange, and need not wait for the device.
    local metadata = plans.metadata(plan)
    metadata.routes = forward_context.cache_for_recompute(function() return metadata.routes end)
  end
  local tokens, shape = x:reshape(plan.num_tokens, x:size(-1)), x:shape()
  local y
  if recomputes then
    y = recompute(run_with_weights, module, tokens, plans.detached(plan), plan.weights)
  else
    y = module(tokens, plan)
  end
  if not (check.is_tensor(y) and y:dim() == 2 and #y == #tokens) then
    local got = check.is_tensor(y) and "shape " .. check.shape_text(y:shape()) or check.describe(y)
    check.fail("MoE: the experts must return [%d tokens, width], as route.combine does, not %s", #tokens, got)
  end
  shape[#shape] = y:size(2)
  return y:reshape(shape)
end

return routed_module
