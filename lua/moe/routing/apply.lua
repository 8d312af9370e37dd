-- Running a policy in a layer of the user's own. The layer is the module that is being called, and it keeps a router
-- for each line that applies a policy.
local PolicyStep = require "moe.routing.policy_step"
local callers = require "moe.nn.callers"
local check = require "moe.util.check"
local context = require "moe.routing.context"
local core = require "moe.core"
local forward_context = require "moe.autograd.forward_context"
local policies = require "moe.routing.policy"
local publish = require "moe.routing.publish"
local schemas = require "moe.util.schemas"
local tree = require "moe.nn.tree"

local apply = {}

local LAYER = { num_experts = { "count", required = true }, d_model = { "count" }, device = { "string" } }
schemas.register(LAYER, "moe.route.instantiate")

---Makes a policy's state, for a layer of your own to hold in a field and give to `route.apply`. It is then trained,
---updated and saved with that layer. A function has no state, and is returned as it is.
---@param policy moe.Policy
---@param layer { num_experts: integer, d_model: integer?, device: string? } The argument of the policy's `init`.
---@return moe.Policy
function apply.instantiate(policy, layer)
  local sizes = check.options("instantiate", LAYER, layer)
  sizes.device = core.device_name(sizes.device)
  local instance = policies.instantiate(policy, sizes)
  if instance ~= policy then instance._needs_layer = true end
  return instance
end

local STATE = { parameter = true, buffer = true, transient = true }

local function has_state(policy)
  return tree.is_module(policy) and (policy.update ~= nil or tree.members(policy, STATE)[1] ~= nil)
end

local function is_within(modules, policy)
  for _, module in ipairs(modules) do
    for _, member in module:named_modules() do
      if member == policy then return true end
    end
  end
  return false
end

local function first_with_parameters(modules)
  for _, module in ipairs(modules) do
    if module:parameters()[1] then return module end
  end
  return modules[1]
end

-- A class of the library's, so that graphs and recompute do not take a new entry for a change to the layer.
local Routers = {}
Routers.__index = Routers

function Routers:get(key, name, modules)
  if not self.by_key[key] then
    local trained = first_with_parameters(modules)
    self.by_key[key] = { layer = modules[1], name = name, trained = trained }
    self.by_key[key].step = PolicyStep(trained, {})
  end
  return self.by_key[key]
end

local function router_of(modules, key, name)
  local layer = modules[1]
  if not (layer._routers and layer._routers.layer == layer) then
    layer._routers = setmetatable({ layer = layer, by_key = {} }, Routers)
  end
  return layer._routers:get(key, name, modules)
end

-- A policy with state has one step, wherever it is applied, and so one update.
local function step_of(policy, router, modules, is_given)
  if not (tree.is_module(policy) and router.layer) then return router.step end
  if not (policy._policy_step and policy._policy_step:policy() == policy) then
    if policy._needs_layer and not is_given and has_state(policy) and not is_within(modules, policy) then
      local text = "apply: the policy %s is no part of %s, and would not be saved with it; keep it in a field"
      check.fail(text, policies.describe(policy), router.layer.class_name)
    end
    policy._policy_step = PolicyStep(router.trained, { policy = policy })
  end
  return policy._policy_step
end

local function locate(policy, o, num_experts, outer)
  local modules, line = callers.find()
  if outer then modules = { outer._router.layer, outer._router.trained } end
  if o.layer then modules = { o.layer } end
  local key = ("%s %d %p"):format(o.name or line, num_experts, outer and outer._router.layer and outer._router)
  local router = modules[1] and router_of(modules, key, o.name) or { name = o.name }
  local training = not modules[1] or modules[1].training
  if outer and not o.layer then training = outer.training end
  return { router = router, step = step_of(policy, router, modules, o.layer or outer), training = training }
end

-- A table, and a module that has no layer, may still be tried out. Training with them would lose their state.
local function check_state(policy, instance, router, logits)
  local is_kept = instance == policy and router.layer
  if is_kept or not (router.layer or logits.requires_grad) or not has_state(instance) then return end
  local name = policies.describe(instance)
  if instance ~= policy then
    local text = "apply: the policy %s starts afresh in each call, and is neither updated nor saved; "
    check.warn(text:format(name) .. "keep the result of route.instantiate in your layer")
  elseif policy.update then
    local text = ("apply: the policy %s gets no update outside a module's call; give `layer`"):format(name)
    if policy._needs_layer then check.fail("%s", text) end
    check.warn(text)
  end
end

local OPTIONS = check.merge(context.OPTIONS, { layer = { "any" }, name = { "string" }, track = { "boolean", true } })
schemas.register(OPTIONS, "moe.route.apply")

-- A policy that applies another to the same tokens passes on all that it was told of them.
local function inherit(o, outer, tokens)
  for _, name in ipairs(tokens == outer.tokens and { "input", "mask", "token_ids", "sequence_length" } or {}) do
    o[name] = o[name] or outer[name]
  end
  o.extra, o.step = o.extra or outer.extra, o.step or rawget(outer, "step")
end

---@class moe.ApplyOptions
---@field training? boolean By default that of the layer, and true if there is none.
---@field input? moe.Tensor
---@field mask? moe.Tensor
---@field token_ids? moe.Tensor
---@field sequence_length? integer
---@field extra? table Becomes `ctx.extra`.
---@field step? integer|moe.Tensor In place of the optimizer's count.
---@field layer? moe.Module By default the innermost module that is being called.
---@field name? string Follows the layer's in the plan's name.
---@field track? boolean With false the plan is not collected, recorded, replayed or reported, and adds to no update.

---Runs a policy on logits [tokens, experts], as `nn.MoE` does. The plan reaches `collect`, reports and recordings,
---unless another policy has asked for it. A policy with state must come from `route.instantiate` to keep it.
---@param policy moe.Policy
---@param logits moe.Tensor
---@param options? moe.ApplyOptions
---@return moe.Plan
function apply.apply(policy, logits, options)
  local o, outer = check.options("apply", OPTIONS, options), context.current
  if o.layer and not tree.is_module(o.layer) then
    check.fail("apply: layer must be a module, not %s", check.describe(o.layer))
  end
  local sizes = { num_experts = check.value("apply", "logits", "tensor", logits):size(-1), device = logits.device }
  local instance = policies.instantiate(policy, sizes)
  local function find() return locate(policy, o, sizes.num_experts, outer) end
  -- A recompute runs in the backward pass, where the layer's call is over.
  local found = (outer or not o.track) and find() or forward_context.cache_for_recompute(find)
  if o.training == nil then o.training = found.training end
  if outer then inherit(o, outer, #logits) end
  local ctx = context.new(logits, o, outer and outer.mesh)
  ctx._router, ctx._policy_step, ctx._untracked = found.router, found.step, not o.track or (outer and outer._untracked)
  if outer then ctx._metrics = outer._metrics end
  -- In a replay the inner policy makes the recorded choices too, so that its weights keep their gradient.
  if outer and o.track and ctx.tokens == outer.tokens then ctx._recorded = outer._recorded end
  if ctx.training and not ctx._untracked then check_state(policy, instance, found.router, logits) end
  if outer or not o.track then return policies.run(instance, logits, ctx) end
  return publish.plan(policies.run(instance, logits, ctx, true), found.router, ctx)
end

return apply
