local Experts = require "moe.experts.stacked"
local Gate = require "moe.experts.gate"
local Linear = require "moe.nn.linear"
local MLP = require "moe.nn.mlp"
local Module = require "moe.nn.module"
local ModuleExperts = require "moe.experts.module_experts"
local PolicyStep = require "moe.routing.policy_step"
local activations = require "moe.nn.activations"
local check = require "moe.util.check"
local context = require "moe.routing.context"
local core = require "moe.core"
local dispatch = require "moe.experts.dispatch"
local forward_context = require "moe.autograd.forward_context"
local meshes = require "moe.distributed.mesh"
local parameter = require "moe.nn.parameter"
local plans = require "moe.routing.plan"
local policies = require "moe.routing.policy"
local propagate_errors = require "moe.distributed.propagate_errors"
local publish = require "moe.routing.publish"
local routed_module = require "moe.experts.routed_module"
local schemas = require "moe.util.schemas"
local shardings = require "moe.experts.parallel.sharding"
local shared_batch = require "moe.experts.parallel.shared_batch"
local topk = require "moe.routing.presets.topk"
local tree = require "moe.nn.tree"
local with_weighted_inputs = require "moe.experts.weighted_inputs"

---A mixture-of-experts layer: the gate gives logits, the policy makes a plan of them, and the experts follow it.
---@class moe.nn.MoE: moe.Module
---@field gate moe.Module A moe.Gate, unless a module or a function was given.
---@field policy any
---@field experts moe.Module
---@field shared_experts? moe.nn.MLP
---@field shared_expert_gate? moe.nn.Linear
---@field residual? moe.Module
---@field coefficient? moe.nn.Linear
---@field per_expert_scale? moe.Tensor [experts]
---@field apply_router_weight_on_input boolean
---@field recompute boolean
---@field name? string
---@field _mesh? moe.Mesh The one that it was built under.
---@field _shares_batch boolean Whether several ranks call it with the same batch.
---@field _policy_step moe.PolicyStep
---@field _router moe.Router
---@field _zero_experts? { first: integer, type: string }
---@field _row_sharding? moe.Sharding That of the GroupedLinear layers within experts of the user's own.
---@field _has_sharded_parts boolean Whether any part of such experts needs other ranks.
---@overload fun(x: moe.Tensor, options: table?): moe.Tensor, moe.Plan
local MoE = Module:extend("MoE")

---@class moe.MoEOptions
---@field d_ff? integer The width of an expert's hidden layer. Needed unless `experts` is given.
---@field num_experts? integer Needed unless `experts` is given.
---@field policy? moe.Policy By default `moe.policy.topk {}`.
---@field gated? boolean Whether the hidden layer is act(w_gate x) * (w_up x), rather than act(w_up x).
---@field bias? boolean For the experts.
---@field dropout? number Before each expert's w_down.
---@field output_dropout? number After it.
---@field experts? moe.Module|moe.Module[] Any module that takes `(x, plan)`, or a list with one for each expert.
---@field activation? moe.Activation
---@field gate? moe.Module|function In place of a moe.Gate: from [tokens, d_model] to [tokens, experts].
---@field num_zero_experts? integer Zero-computation experts, which the gate and the policy number after the others.
---@field zero_expert_type? "identity"|"zero" What those give: by default their input.
---@field num_shared_experts? integer Experts that every token passes through.
---@field shared_d_ff? integer By default `d_ff`.
---@field shared_expert_gate? boolean Scales the shared experts by a learnt sigmoid.
---@field use_residual? boolean Mixes in a dense MLP by a learnt softmax of two.
---@field residual? moe.Module In place of that MLP.
---@field per_expert_scale? boolean Multiplies the weights of each expert's routes by a learnt number.
---@field apply_router_weight_on_input? boolean Weights what an expert gets, and not what it gives.
---@field recompute? boolean Keeps only the experts' input for backward.
---@field name? string What its plans are called; by default its path in the model.
---@field [string] any

local OPTIONS = check.merge(Experts.OPTIONS, {
  d_ff = { "count" },
  num_experts = { "count" },
  policy = { "any" },
  experts = { "any" },
  gate = { "callable" },
  gate_bias = { "boolean", false },
  num_zero_experts = { "natural", 0 },
  zero_expert_type = { { "identity", "zero" } },
  num_shared_experts = { "natural", 0 },
  shared_d_ff = { "count" },
  shared_expert_gate = { "boolean", false },
  use_residual = { "boolean" },
  residual = { "callable" },
  per_expert_scale = { "boolean", false },
  apply_router_weight_on_input = { "boolean", false },
  recompute = { "boolean", false },
  name = { "string" },
})
schemas.register(OPTIONS, "moe.nn.MoE")

-- The layer's options that describe its experts, or without `num_experts` a dense one.
local function expert_options(o, d_ff, num_experts)
  local options = {}
  for name in pairs(Experts.OPTIONS) do
    if num_experts or not shardings.OPTIONS[name] then options[name] = o[name] end
  end
  options.d_ff, options.num_experts = d_ff or check.fail("MoE: option 'd_ff' is required"), num_experts
  return options
end

local function count_experts(o)
  local given = o.experts
  local count = getmetatable(given) == "moe.Experts" and given.num_experts or type(given) == "table" and #given or nil
  if routed_module.is_one(given) then
    count = routed_module.count_experts(given)
  elseif given and not (count and count > 0) then
    check.fail(
      "MoE: experts must be a module that takes (x, plan), or a list of modules, not %s",
      check.describe(given)
    )
  end
  if count and (o.num_experts or count) ~= count then
    check.fail("MoE: num_experts is %d, but there are %d experts", o.num_experts, count)
  end
  return count or o.num_experts or check.fail("MoE: option 'num_experts' is required")
end

local function is_list(experts) return type(experts) == "table" and not routed_module.is_one(experts) end

local function check_agreement(o, given)
  for _, name in ipairs { "activation", "gated", "bias", "dropout", "output_dropout" } do
    local used = not o.experts or o.num_shared_experts > 0 or (o.use_residual and not o.residual)
    if given[name] ~= nil and not used then check.fail("MoE: %s cannot go with experts of your own", name) end
  end
  for name in pairs(is_list(o.experts) and {} or o.experts and shardings.OPTIONS or {}) do
    if given[name] ~= nil then
      check.fail("MoE: give %s to the moe.Experts or GroupedLinear layers themselves", name)
    end
  end
  if o.gate and type(o.gate) ~= "function" and not tree.is_module(o.gate) then
    check.fail("MoE: the gate must be a module or a function")
  end
  if o.zero_expert_type and o.num_zero_experts == 0 then check.fail("MoE: zero_expert_type needs num_zero_experts") end
  if o.gate and o.gate_bias then check.fail("MoE: gate_bias cannot go with a gate of your own") end
  if o.residual and o.use_residual == false then check.fail("MoE: `residual` cannot go with use_residual = false") end
  if o.num_shared_experts == 0 and (o.shared_d_ff or o.shared_expert_gate) then
    check.fail("MoE: shared_d_ff and shared_expert_gate need num_shared_experts")
  end
end

-- A policy with state has one step, even if `route.apply` is given it too.
local function use_policy(self, policy, sizes)
  self.policy = policies.instantiate(policy, sizes)
  self._policy_in_use = self.policy
  if tree.is_module(self.policy) then self.policy._policy_step = self._policy_step end
end

function MoE:init(options)
  local o = check.options("MoE", OPTIONS, options)
  check_agreement(o, options)
  activations.complete("MoE", o, options)
  local count = count_experts(o)
  local sizes = { d_model = o.d_model, num_experts = count + o.num_zero_experts, device = core.device_name(o.device) }
  self.name, self.recompute, self._mesh = o.name, o.recompute, meshes.if_any()
  self._shares_batch = self._mesh ~= nil and self._mesh.shared_batch.size > 1
  self._sizes, self._policy_step, self._router = sizes, PolicyStep(self), { layer = self, trained = self }
  self._zero_experts = o.num_zero_experts > 0 and { first = count, type = o.zero_expert_type or "identity" } or nil
  self.gate = o.gate or Gate.new(check.merge(sizes, { bias = o.gate_bias }))
  if tree.is_module(self.gate) then self.gate:to("float32").keeps_float32 = true end
  use_policy(self, o.policy or topk(), sizes)
  self.experts = is_list(o.experts) and ModuleExperts(o.experts, o)
    or o.experts
    or Experts.new(expert_options(o, o.d_ff, o.num_experts))
  self._row_sharding = routed_module.is_one(o.experts) and routed_module.share_placement(o.experts) or nil
  self._has_sharded_parts = routed_module.is_one(o.experts) and routed_module.is_collective(o.experts)
  if o.num_shared_experts > 0 then
    local each = expert_options(o, o.shared_d_ff or o.d_ff)
    each.d_ff = each.d_ff * o.num_shared_experts
    self.shared_experts = MLP(each)
    self.shared_expert_gate = o.shared_expert_gate
        and Linear(o.d_model, 1, { bias = false, dtype = o.dtype, device = o.device })
      or nil
  end
  if o.residual or o.use_residual then
    self.residual = o.residual or MLP(expert_options(o, o.d_ff))
    self.coefficient = Linear(o.d_model, 2, { dtype = o.dtype, device = o.device })
  end
  self.per_expert_scale = o.per_expert_scale and parameter.placed(o, { sizes.num_experts }, { constant = 1 }) or nil
  self.apply_router_weight_on_input = o.apply_router_weight_on_input
end

---Replaces the policy between two steps; assigning to `layer.policy` does the same at the next call. One with state
---starts afresh. Parameters of its own need a new optimizer.
---@param policy moe.Policy
function MoE:set_policy(policy)
  local weight = self:parameters()[1]
  use_policy(self, policy, check.merge(self._sizes, { device = weight and weight.device }))
  self._policy_step:close()
  forward_context.enter(self, true)
  if tree.is_module(self.policy) and self.policy:train(self.training):parameters()[1] then
    check.warn("the new policy has parameters, which an optimizer that was made before it does not train")
  end
end

-- The number of experts may differ, so a policy with state must be replaced too.
function MoE:_set_experts(gate, experts)
  self.gate, self.experts = gate, experts
  self._sizes = check.merge(self._sizes, { num_experts = experts.num_experts })
  self._policy_step:close()
end

local function shared_output(self, x)
  local shared = self.shared_experts(x)
  return self.shared_expert_gate and self.shared_expert_gate(x):sigmoid() * shared or shared
end

-- `shared` is what the shared experts have given, if they have run already.
local function add_dense_branches(self, x, y, shared)
  if self.shared_experts then y = y + (shared or shared_output(self, x)) end
  if not self.residual then return y end
  local mix = self.coefficient(x):softmax(-1):split(1, -1)
  return mix[1] * y + mix[2] * self.residual(x)
end

local function check_per_token(x, call)
  local leading = check.shape_text { unpack(x:shape(), 1, x:dim() - 1) }
  for _, name in ipairs { "mask", "token_ids" } do
    local shape = call[name] and check.shape_text(call[name]:shape())
    if shape and shape ~= leading and shape ~= check.shape_text { #call.input } then
      check.fail("MoE: %s must have one element for each token, so shape %s, not %s", name, leading, shape)
    end
  end
end

local function router_rows(x, given)
  local shape, wanted = check.shape_text(given:shape()), check.shape_text(x:shape())
  if shape ~= wanted then check.fail("MoE: router_input must have the input's shape %s, not %s", wanted, shape) end
  return (given:dim() > 1 and given or given:unsqueeze(1)):flatten(1, -2)
end

-- Padding may hold anything, NaN too, so the gate sees zeros there.
local function logits_of(self, call)
  local input = call.router_input or call.input
  if call.mask then input = core.where(call.mask:bool():reshape(#input, 1), input, 0) end
  if getmetatable(self.gate) == "moe.Gate" then return self.gate(input) end
  local logits = self.gate(input:float(), type(self.gate) == "function" and call.extra or nil)
  local width = check.value("MoE", "the gate's result", "tensor", logits):dim() == 2 and logits:size(2)
  if width and width ~= self._sizes.num_experts then
    local text = "MoE: the gate gives logits for %d experts, but there are %d, with num_zero_experts"
    check.fail(text, width, self._sizes.num_experts)
  end
  return logits
end

local function run_experts(self, x, plan, meanwhile)
  local experts = self.experts
  local options = (self.recompute or meanwhile) and { recompute = self.recompute, _meanwhile = meanwhile } or nil
  if experts.run_held then return experts(x, plan, options) end
  return routed_module.forward(experts, x, plan, self._row_sharding, self.recompute)
end

-- The routes to zero-computation experts are neither dispatched nor sent to another rank.
local function run_with_zero_experts(self, x, plan, meanwhile)
  local first = self._zero_experts.first
  local y = run_experts(self, x, plan:for_experts(first), meanwhile)
  if self._zero_experts.type == "zero" then return y end
  if y:size(-1) ~= x:size(-1) then
    check.fail("MoE: identity experts give width %d, but the others give %d", x:size(-1), y:size(-1))
  end
  local copies = plan.experts:ge(first)
  local weights = plans.token_sums(plan, core.where(copies, plan.weights, 0))
  -- Padding may hold NaN, which a weight of 0 would let through.
  local tokens = core.where(plans.token_sums(plan, copies:float()):gt(0), x:reshape(plan.num_tokens, x:size(-1)), 0)
  return y + (weights * tokens):to(y.dtype):view(y:shape())
end

-- All that the layer does between its plan and its dense branches. An exchange may call `meanwhile`.
function MoE:_run_routed(x, plan, meanwhile)
  local run = self._zero_experts and run_with_zero_experts or run_experts
  if self.per_expert_scale then
    plan = plan:with_weights(plan.weights * self.per_expert_scale:float()[plan.experts:maximum(0)])
  end
  if not self.apply_router_weight_on_input then return run(self, x, plan, meanwhile) end
  local tokens = x:reshape(plan.num_tokens, x:size(-1))
  local function run_rows(rows, alone) return run(self, rows, alone, meanwhile) end
  return with_weighted_inputs(run_rows, tokens, plan):view(x:shape())
end

local function route_and_run(self, x, call)
  local logits = logits_of(self, call)
  local ctx = context.new(logits, call, self._mesh)
  ctx._router, ctx._policy_step = self._router, self._policy_step
  local plan = publish.plan(policies.run(self.policy, logits, ctx, true), self._router, ctx)
  local counts = self.training and type(self.gate) ~= "function" and self.gate.count
  if counts and not forward_context.is_recomputing() then self.gate:count(plan) end
  local sharding, shared = self.shared_experts and dispatch.sharding_of(self.experts), nil
  local function run_shared() shared = shared_output(self, x) end
  local y = self:_run_routed(x, plan, sharding and sharding.overlap and run_shared or nil)
  return add_dense_branches(self, x, y, shared), plan
end

local function run_share(self, x, call)
  if not self._batch_checked then shared_batch.check_same(self._mesh.shared_batch, x) end
  self._batch_checked = true
  local y, plan = shared_batch.run(self._mesh, call, function(share) return route_and_run(self, share.input, share) end)
  local shape = x:shape()
  shape[#shape] = y:size(-1)
  return y:view(shape), plan
end

local CALL = { mask = { "tensor" }, token_ids = { "tensor" }, router_input = { "tensor" }, extra = { "table" } }
schemas.register(CALL, "nn.MoE:forward")

local function forward(self, x, options)
  if self.policy ~= self._policy_in_use then self:set_policy(self.policy) end
  local call = check.options("MoE", CALL, options)
  local sequences = check.value("MoE", "the input", "tensor", x):dim() > 1 and x or x:unsqueeze(1)
  call.input, call.sequence_length, call.training = sequences:flatten(1, -2), sequences:size(-2), self.training
  check_per_token(x, call)
  call.router_input = call.router_input and router_rows(x, call.router_input)
  return (self._shares_batch and run_share or route_and_run)(self, x, call)
end

local HAS_PEERS = core.job().size > 1

---A token with no route gets zeros from the experts; a skip connection is the caller's to add.
---@param x moe.Tensor [..., d_model]
---@param options? { mask: moe.Tensor?, token_ids: moe.Tensor?, router_input: moe.Tensor?, extra: table? }
---The first two have an element for each token, and the mask is false for padding. The gate reads `router_input` in
---place of `x`. `extra` goes to the policy, and to a gate that is a function.
---@return moe.Tensor y
---@return moe.Plan plan
function MoE:forward(x, options)
  local others_wait = HAS_PEERS
    and (self.training or self._shares_batch or self._has_sharded_parts or dispatch.is_collective(self.experts))
  if others_wait then return propagate_errors(forward, self, x, options) end
  return forward(self, x, options)
end

return MoE --[[@as fun(options: moe.MoEOptions): moe.nn.MoE]]
