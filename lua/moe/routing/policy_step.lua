-- The totals that a layer's policy accumulates between two steps of the optimizer, and its `update` at the second.
local autograd = require "moe.autograd"
local capture = require "moe.cuda_graph.capture"
local check = require "moe.util.check"
local context = require "moe.routing.context"
local core = require "moe.core"
local forward_context = require "moe.autograd.forward_context"
local holders = require "moe.optim.holders"
local policies = require "moe.routing.policy"
local step_hooks = require "moe.optim.step_hooks"
local tree = require "moe.nn.tree"

---@class moe.PolicyStep
---@field package _layer moe.Module Its optimizer ends the step.
---@field package _owner { policy: any } Has the policy to update: an MoE layer, or else a table for it alone.
---@field package _last_run any The policy, for messages.
---@field package _totals table<string, moe.Tensor> This rank's sums.
---@field package _is_open? boolean Whether the layer has trained since the last step.
---@field package _hook? moe.StepHook
local PolicyStep = {}
PolicyStep.__index = PolicyStep

-- The copy of a layer has not trained yet.
function PolicyStep.__fields_to_copy(step) return { _layer = step._layer, _owner = step._owner, _totals = {} } end

local function has_update(policy) return type(policy) == "table" and policy.update ~= nil end

---The policy that gets the update.
---@return any
function PolicyStep:policy() return self._owner.policy end

---Ends the step without an update. The next call in training starts from new totals.
function PolicyStep:close()
  if self._hook then step_hooks.remove(self._hook) end
  self._is_open, self._hook = nil, nil
end

-- A replay neither opens a step nor closes it, so where that matters a graph must hold the whole step.
local function keep_whole(self, running)
  if not running:is_first(self) then return end
  local function is_pending()
    if not self._is_open then return false end
    return has_update(self:policy()) or next(self._totals) ~= nil
  end
  local function refuse()
    check.fail(
      "graph: the policy %s keeps totals over a step, so the graph must hold all its passes and optimizer:step()",
      (policies.describe(self._last_run))
    )
  end
  if is_pending() then refuse() end
  running:depend_on(is_pending)
  running:depend_on_fields(self._owner, "policy")
  running:on_end(function(succeeded)
    local was_pending = is_pending()
    if was_pending then self:close() end
    if was_pending and succeeded then refuse() end
  end)
end

---Gives the step's totals to a call of the policy, unless it is in evaluation or under recompute.
---@param ctx moe.Context
---@param policy any
function PolicyStep:enter(ctx, policy)
  self._last_run = policy
  if capture.current and ctx.training then keep_whole(self, capture.current) end
  ctx._in_step, ctx._replicas = ctx.training and not ctx.recomputing, self._layer._replicas
  if not ctx._in_step then return end
  if not self._is_open then self._totals = {} end
  ctx._totals = self._totals
end

---What `plan:accumulate` calls, for the plan of this call of the policy.
---@param ctx moe.Context
---@return fun(name: string, tensor: moe.Tensor)
function PolicyStep:adder(ctx)
  local totals = ctx._in_step and ctx._totals
  return function(name, tensor)
    if not has_update(self:policy()) then check.fail("accumulate: the plan's policy has no update in this layer") end
    if totals and not (self._is_open and totals == self._totals) then
      check.fail("accumulate: the step in which the plan was made is over")
    end
    -- A plan from before a recomputed block is the same in both of its runs.
    context.add_to_total(not forward_context.is_recomputing() and totals or {}, name, tensor)
  end
end

---The steps that the layer's optimizer has applied. The count stays on the device, so a graph's replay reads it anew.
---@param device string
---@return moe.Tensor
function PolicyStep:count(device)
  if capture.current then capture.current:depend_on_fields(holders, "count") end
  local _, steps = holders.newest(self._layer:parameters())
  return steps and steps:to(device):clone() or core.zeros({}, "int64", device, 0)
end

-- Only the device knows yet whether the step was skipped, so the policy's buffers are put back there.
local function update(self, scale)
  local policy, totals, before = self:policy(), self._totals, {}
  for _, buffer in ipairs(tree.members(policy, { buffer = true, transient = true })) do
    before[buffer.value] = buffer.value:clone()
  end
  for _, name in ipairs(check.sorted_keys(totals)) do
    totals[name] = context.over_ranks(totals[name], name, self._layer._replicas)
  end
  policy:update(totals, self:count(scale.device))
  for buffer, old in pairs(before) do
    buffer:copy_(core.where(scale:lt(0), old, buffer))
  end
end

local function finish(self, scale)
  if capture.current then keep_whole(self, capture.current) end
  self:close()
  if scale and has_update(self:policy()) then autograd.no_grad(update, self, scale) end
end

-- A layer steps with the optimizer that holds its gate, or its other parameters if it has no gate with any.
local function leading_parameter(layer)
  local gate = tree.is_module(layer.gate) and layer.gate
  local parameter = gate and (gate.weight or gate:parameters()[1])
  if check.is_tensor(parameter) then return parameter end
  local parameters = layer:parameters()
  return holders.newest(parameters) or parameters[1]
end

---Notes that the layer has trained, so that the optimizer's next step ends this one.
function PolicyStep:open()
  local updates = has_update(self:policy())
  if not (updates or next(self._totals)) then return end
  local parameter = leading_parameter(self._layer)
  if updates and not parameter then
    local text = "the policy %s would get no update, since %s has no parameter for an optimizer to hold"
    check.fail(text, policies.describe(self:policy()), self._layer.class_name)
  end
  if self._hook and self._hook.parameter == parameter then return end
  self:close()
  self._hook = parameter and step_hooks.add(parameter, function(scale) finish(self, scale) end) or nil
  self._is_open = parameter ~= nil
end

---@param layer moe.Module
---@param owner? { policy: any } By default the layer.
---@return moe.PolicyStep
return function(layer, owner)
  local self = { _layer = layer, _owner = owner or layer, _totals = {} }
  return setmetatable(self, PolicyStep)
end
