local arguments = require "moe.util.arguments"
local check = require "moe.util.check"
local core = require "moe.core"
local forward_context = require "moe.autograd.forward_context"
local meshes = require "moe.distributed.mesh"

---What a policy is told.
---@class moe.Context
---@field training boolean
---@field recomputing boolean Whether this call repeats an earlier one, and so must change no state.
---@field tokens integer
---@field num_experts integer
---@field sequence_length integer The size of the input's last dimension but one.
---@field device string
---@field input? moe.Tensor [tokens, d_model]
---@field mask? moe.Tensor bool [tokens], false for padding.
---@field token_ids? moe.Tensor [tokens]
---@field extra table What the caller has passed as `extra`, or an empty table.
---@field step moe.Tensor int64 scalar: the steps that the layer's optimizer has applied, or 0 if it has none.
---@field mesh? moe.Mesh Among several ranks it is nil before `moe.parallel.init`.
---@field _totals table<string, moe.Tensor> This rank's sums: the layer's if `_in_step`, else the call's own.
---@field _metrics table<string, moe.Tensor>
---@field _router moe.Router
---@field _policy_step? moe.PolicyStep
---@field _untracked? boolean
---@field _replicas? moe.Group
---@field _in_step? boolean
---@field _recorded? moe.RecordedRoutes The routes to follow, under route.replay.
---@field _choice? moe.Tensor What route.choose has made of them.
---@field _unchecked? { logits: moe.Tensor, policy: string } Logits that are yet to be tested for NaN and infinity.
local Context = {}

-- Few policies ask for the step, so it is looked up when read.
function Context.__index(ctx, key)
  if key ~= "step" then return Context[key] end
  if not ctx._policy_step then check.fail("ctx.step: there is no layer; give route.apply `layer` or `step`") end
  ctx.step = ctx._policy_step:count(ctx.device)
  return ctx.step
end

local context = {}

---The context of the policy that is running, from which moe.route takes the sizes and the mask.
---@type moe.Context?
context.current = nil

local function replacement(kind)
  return forward_context.current and forward_context.current.noise and forward_context.current.noise[kind]
end

local function draw(ctx, kind, shape)
  return replacement(kind) and replacement(kind)(shape) or core[kind](shape, "float32", ctx.device, "local")
end

---Uniform in [0, 1).
---@param shape integer[]
---@return moe.Tensor
function Context:rand(shape) return draw(self, "rand", shape) end

---@param shape integer[]
---@return moe.Tensor
function Context:randn(shape) return draw(self, "randn", shape) end

---Standard Gumbel noise. The largest of logits plus this is a sample from their softmax.
---@param shape integer[]
---@return moe.Tensor
function Context:gumbel(shape)
  if replacement("gumbel") then return replacement("gumbel")(shape) end
  return self:rand(shape):maximum(2 ^ -25):log():neg():log():neg()
end

---Adds to a total over the micro-batches and ranks of a step, which the policy's `update` gets. Evaluation and
---recompute add nothing to it.
---@param name string
---@param tensor moe.Tensor
function Context:accumulate(name, tensor) context.add_to_total(self._totals, name, tensor) end

---Puts a number in `plan.metrics`. A report shows its mean over the training calls and the ranks.
---@param name string
---@param value moe.Tensor|number One element.
function Context:log(name, value)
  check.value("log", "the name", "string", name)
  if type(value) == "number" then value = core.full({}, "float32", self.device, value) end
  if check.value("log", "the value", "tensor", value):numel() ~= 1 then
    check.fail("log: %s must have one element, not shape %s", name, check.shape_text(value:shape()))
  end
  if self._metrics[name] then check.fail("log: %s has already been logged in this call", check.describe(name)) end
  self._metrics[name] = value:detach():float():reshape({}):clone()
end

---What has been accumulated so far in this step, on all ranks, which must all ask. In evaluation it is what this call
---has accumulated, and under recompute what it was the first time.
---@param name string
---@return moe.Tensor
function Context:total(name)
  return forward_context.cache_for_recompute(function()
    local own = self._totals[name] or check.fail("total: nothing has been accumulated as %s", check.describe(name))
    return self._in_step and context.over_ranks(own, name, self._replicas) or own
  end)
end

arguments.limit(Context)

---@param totals table<string, moe.Tensor>
---@param name string
---@param tensor moe.Tensor
function context.add_to_total(totals, name, tensor)
  check.value("accumulate", "the name", "string", name)
  check.value("accumulate", "the value", "tensor", tensor)
  local wide = tensor:detach():to(tensor:is_floating_point() and "float32" or "int64")
  totals[name] = totals[name] and totals[name] + wide or wide:clone()
end

---@param total moe.Tensor
---@param name string
---@param replicas? moe.Group The ranks that have the layer, if not all do.
---@return moe.Tensor
function context.over_ranks(total, name, replicas)
  if core.job().size == 1 then return total end
  local group = replicas or meshes.required("a policy's total").world
  return group.size > 1 and group:all_reduce(total, { purpose = "a policy's total " .. name }) or total
end

local function per_token(name, tensor, tokens)
  if tensor and tensor:numel() ~= tokens then
    local shape = check.shape_text(tensor:shape())
    check.fail("%s must have one element for each of %d tokens, not shape %s", name, tokens, shape)
  end
  return tensor and tensor:flatten()
end

---@type moe.Schema
context.OPTIONS = {
  training = { "boolean" },
  extra = { "table" },
  step = { "any" },
  input = { "tensor" },
  mask = { "tensor" },
  token_ids = { "tensor" },
  sequence_length = { "natural" },
}

local function given_step(step, device)
  if not check.is_tensor(step) then
    return core.full({}, "int64", device, check.value("apply", "step", "natural", step))
  end
  if step:numel() ~= 1 or step:is_floating_point() then check.fail("apply: step must be one integer") end
  return step:long():reshape {}
end

---@param logits moe.Tensor
---@param options table Those of `context.OPTIONS`, checked already.
---@param mesh? moe.Mesh By default the present one.
---@return moe.Context
function context.new(logits, options, mesh)
  local ctx, shape = {}, check.value("apply", "logits", "tensor", logits):shape()
  for name in pairs(context.OPTIONS) do
    ctx[name] = options[name]
  end
  if #shape ~= 2 then check.fail("the logits must be [tokens, experts], not %s", check.shape_text(shape)) end
  ctx.tokens, ctx.num_experts, ctx.device, ctx.recomputing =
    shape[1], shape[2], logits.device, forward_context.is_recomputing()
  ctx.sequence_length = math.max(1, ctx.sequence_length or ctx.tokens)
  if ctx.tokens % ctx.sequence_length ~= 0 then
    check.fail("apply: %d tokens make no whole sequences of %d", ctx.tokens, ctx.sequence_length)
  end
  if ctx.mask and ctx.mask:is_floating_point() then check.fail("mask must be bool, and false for padding") end
  ctx.mask = per_token("mask", ctx.mask and ctx.mask:bool(), ctx.tokens)
  ctx.token_ids = per_token("token_ids", ctx.token_ids, ctx.tokens)
  ctx.extra, ctx.step = ctx.extra or {}, ctx.step ~= nil and given_step(ctx.step, ctx.device) or nil
  ctx._totals, ctx._metrics, ctx.mesh = {}, {}, mesh or meshes.if_any()
  return setmetatable(ctx, Context)
end

---If these are the running policy's logits and have not been tested yet, the caller must test them.
---@param logits moe.Tensor
---@return string? policy The name for the error.
function context.take_check(logits)
  local ctx = context.current
  local due = ctx and ctx._unchecked
  if not (ctx and due and due.logits == logits) then return nil end
  ctx._unchecked = nil
  return due.policy
end

---`values` [tokens, ...] with `filler` in the rows of the current policy's padding.
---@param values moe.Tensor
---@param filler number
---@return moe.Tensor
function context.without_padding(values, filler)
  local mask = context.current and context.current.mask
  if not mask then return values end
  if #values ~= #mask then
    check.fail("under a mask, expected one row for each token, not shape %s", check.shape_text(values:shape()))
  end
  for _ = 2, values:dim() do
    mask = mask:unsqueeze(-1)
  end
  return core.where(mask, values, filler)
end

return context
