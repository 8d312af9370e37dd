-- Running a policy, and the state that it may keep in each layer.
local Module = require "moe.nn.module"
local check = require "moe.util.check"
local context = require "moe.routing.context"
local core = require "moe.core"
local plans = require "moe.routing.plan"
local replay = require "moe.routing.replay"
local tree = require "moe.nn.tree"

---A function of the logits and a context, or a table with `forward` and perhaps `init`, `update` and `name`.
---@alias moe.Policy (fun(logits: moe.Tensor, ctx: moe.Context): moe.Plan)|table

local policies = {}

-- A policy may be a bare function, which has no fields to keep these in.
---@type table<any, { name: string, settings: table? }>
local labels = setmetatable({}, { __mode = "k" })

---Gives a policy the name that errors call it by.
---@generic T
---@param name string
---@param policy T
---@return T
function policies.named(name, policy)
  local label = { name = check.value("named", "the name", "string", name) }
  labels[check.value("named", "the policy", "any", policy)] = check.merge(labels[policy] or {}, label)
  return policy
end

local function given_name(policy)
  return labels[policy] and labels[policy].name or type(policy) == "table" and policy.name
end

local function name_of(policy)
  local name = given_name(policy)
  if name then return name end
  local source = debug.getinfo(type(policy) == "table" and policy.forward or policy, "S")
  return ("at %s:%d"):format(source.short_src:match("[^/]*$"), source.linedefined)
end

---Notes which preset has made a policy, and from what options.
---@param policy moe.Policy
---@param preset string
---@param options table
---@return moe.Policy
function policies.from_preset(policy, preset, options)
  labels[policy] = { name = preset, settings = check.merge(options, { preset = preset }) }
  return policy
end

---@param policy any A function or a module.
---@return string name
---@return table? settings Those of a preset, with its name as `preset`.
function policies.describe(policy)
  return name_of(policy),
    labels[policy] and labels[policy].settings or tree.is_module(policy) and policy._preset_settings or nil
end

---A function serves as it is. A table becomes a module of the layer's, which is the `self` of the table's functions.
---@param policy moe.Policy
---@param layer { num_experts: integer, d_model: integer?, device: string } The argument of `init`.
---@return any
function policies.instantiate(policy, layer)
  if type(policy) == "function" or tree.is_module(policy) then return policy end
  if type(policy) ~= "table" or type(policy.forward) ~= "function" then
    check.fail("a policy must be a function, or a table with `forward`, not %s", check.describe(policy))
  end
  local class = Module:extend(given_name(policy) or "Policy")
  for key, value in pairs(policy) do
    if tree.is_module(value) or (check.is_tensor(value) and value.requires_grad) then
      check.fail("the policy's field %s would be neither trained nor saved; make it in `init`", check.describe(key))
    end
    class[key] = value
  end
  class.name, class.keeps_float32 = name_of(policy), true
  local instance = class(layer)
  instance._preset_settings = labels[policy] and labels[policy].settings
  return instance
end

local function check_logits(logits)
  local name = context.take_check(logits)
  if name then core.check_logits(logits, name) end
end

-- A GPU reports bad logits only later in any case, so there the test waits: route.softmax_topk may do it for free.
local function checked_call(policy, logits, ctx, has_entry)
  logits = context.without_padding(logits:float(), 0)
  ctx._unchecked = { logits = logits, policy = name_of(policy) }
  if not ctx.device:find("^cuda") then check_logits(logits) end
  local plan = policy(logits, ctx)
  check_logits(logits)
  if not plans.is_plan(plan) then check.fail("expected moe.route.plan{...}, but got %s", check.describe(plan)) end
  if plan.num_tokens ~= ctx.tokens or plan.num_experts ~= ctx.num_experts then
    local text = "the plan is for %d tokens and %d experts, but there are %d and %d"
    check.fail(text, plan.num_tokens, plan.num_experts, ctx.tokens, ctx.num_experts)
  end
  -- A policy may hand back another layer's plan, which must stay that layer's.
  if plans.metadata(plan).router then plan = plan:with_weights(plan.weights) end
  return has_entry and replay.enforce(plan, ctx) or plan
end

---@param policy any A function or a module.
---@param logits moe.Tensor
---@param ctx moe.Context
---@param has_entry? boolean Whether the plan is a layer's, and so has an entry in a recording.
---@return moe.Plan
function policies.run(policy, logits, ctx, has_entry)
  local outer, step = context.current, not ctx._untracked and ctx._policy_step
  if step then step:enter(ctx, policy) end
  if has_entry then ctx._recorded = replay.next_routes(ctx) end
  context.current = ctx
  local ok, result = pcall(checked_call, policy, logits, ctx, has_entry)
  context.current = outer
  if not ok then
    error(type(result) == "string" and ("%s (in the policy %s)"):format(result, name_of(policy)) or result, 0)
  end
  if step and ctx._in_step then step:open() end
  if has_entry then plans.metadata(result).add_to_total = step and step:adder(ctx) or nil end
  return result
end

return policies
