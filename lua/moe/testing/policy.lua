-- The properties that the plans of every routing policy must have.
local MoE = require "moe.experts.layer"
local autograd = require "moe.autograd"
local check = require "moe.util.check"
local close = require "moe.testing.close"
local collect = require "moe.routing.collect"
local core = require "moe.core"
local create = require "moe.tensor.create"
local optim = require "moe.optim"
local recompute = require "moe.autograd.recompute"
local schemas = require "moe.util.schemas"

local function demand(holds, format, ...)
  if not holds then error(format:format(...), 0) end
end

local function demand_close(what, actual, expected)
  local difference = close.difference(actual, expected, { rtol = 1e-4, atol = 1e-5 })
  demand(not difference, "%s: %s", what, difference)
end

-- A case is a new layer and an input, which are the same each time.
local function start(case)
  core.seed(case.seed)
  local layer = MoE { d_model = case.d_model, d_ff = 4, num_experts = case.num_experts, policy = case.policy }
  local x = 2 * create.randn { case.tokens, case.d_model } + 1
  if case.tied then x = x:narrow(1, 1, 1):expand(case.tokens, -1):clone() end
  local mask = case.padded and create.arange(case.tokens):remainder(3):ne(1) or nil
  local extra = case.extra and case.extra(case.tokens)
  return layer:train(case.training), x, { mask = mask, token_ids = create.arange(case.tokens), extra = extra }
end

local function tokens_of(plan)
  return plan.tokens or create.arange(plan.num_tokens):unsqueeze(2):expand(plan.experts:shape())
end

local function sound_routes(case)
  local layer, x, call = start(case)
  local _, plan = layer(x, call)
  local tokens, slots, weights =
    tokens_of(plan):flatten():totable(), plan.slots:flatten():totable(), plan.weights:flatten():totable()
  local counts, real, seen = plan.counts:totable(), call.mask and call.mask:totable(), {}
  for route, expert in ipairs(plan.experts:flatten():totable()) do
    local token, slot = tokens[route], slots[route]
    if expert >= 0 then
      demand(not seen[token .. " at " .. expert], "token %d goes to expert %d twice", token, expert)
      demand(
        not seen[slot .. " of " .. expert] and slot < counts[expert + 1],
        "expert %d has a bad slot %d",
        expert,
        slot
      )
      demand(not real or real[token + 1], "token %d is padding, but has a route", token)
      demand(
        math.abs(weights[route]) < math.huge,
        "token %d has the weight %s for expert %d",
        token,
        weights[route],
        expert
      )
      seen[token .. " at " .. expert], seen[slot .. " of " .. expert] = true, true
    end
  end
  demand(plan.counts:le(plan.capacity):all():item(), "an expert keeps more routes than the capacity")
  demand(plan.loss:isfinite():item(), "the loss is %s", plan.loss:item())
end

local function finite_gradients(case)
  local layer, x, call = start(case)
  local y, plan = layer(x:requires_grad_(), call)
  local loss = y:sum() + plan.loss
  loss:backward()
  demand(not x.grad or x.grad:isfinite():all():item(), "the input's gradient is not finite")
  for name, parameter in layer:named_parameters() do
    demand(not parameter.grad or parameter.grad:isfinite():all():item(), "the gradient of %s is not finite", name)
  end
  optim.SGD(layer:parameters()):step()
end

local function outcome(layer, x, call)
  local y, plan = autograd.no_grad(layer, x, call)
  return core.cat { y:flatten(), plan.loss:view(1) }
end

local function repeatable(case)
  demand_close(
    "two runs from one seed differ, so it has randomness or state outside its context",
    outcome(start(case)),
    outcome(start(case))
  )
end

local function state_of(layer)
  local parts = {}
  for _, name in ipairs(check.sorted_keys(layer:state_dict())) do
    parts[#parts + 1] = layer:state_dict()[name]:detach():float():flatten()
  end
  return core.cat(parts)
end

local function quiet_evaluation(case)
  if case.training then return end
  local layer, x, call = start(case)
  local state, streams = state_of(layer), table.concat(core.random_state(), " ")
  local first = outcome(layer, x, call)
  optim.SGD(layer:parameters()):step()
  demand(streams == table.concat(core.random_state(), " "), "it draws random numbers; ask ctx.training first")
  demand_close("it changes its state", state_of(layer), state)
  demand_close("a second call gives another result", outcome(layer, x, call), first)
end

-- The gate hides padding from the logits, but a policy can also reach it through ctx.input.
local function blind_to_padding(case)
  if not case.padded then return end
  local want, layer, x, call = outcome(start(case)), start(case)
  demand_close(
    "what the padding holds changes the result",
    outcome(layer, x:where(call.mask:unsqueeze(2), 99), call),
    want
  )
end

local function state_after_step(case, wrap)
  local layer, x, call = start(case)
  local plans, y = collect(wrap, function(input) return (layer(input, call)) end, x)
  local loss = y:square():sum() + plans.loss
  loss:backward()
  optim.SGD(layer:parameters(), { lr = 0.1 }):step()
  return state_of(layer)
end

local function same_under_recompute(case)
  if not case.training or case.tokens == 0 then return end
  local plain = state_after_step(case, function(fn, x) return fn(x) end)
  demand_close(
    "a step under moe.recompute ends elsewhere; see ctx.recomputing",
    state_after_step(case, recompute),
    plain
  )
end

local PROPERTIES =
  { sound_routes, finite_gradients, repeatable, quiet_evaluation, blind_to_padding, same_under_recompute }

local function cases_of(o)
  local cases, largest = {}, math.max(unpack(o.tokens))
  for _, training in ipairs { true, false } do
    for _, tokens in ipairs(o.tokens) do
      cases[#cases + 1] =
        { training = training, tokens = check.value("check_policy", "each count of tokens", "natural", tokens) }
    end
    cases[#cases + 1] = { training = training, tokens = largest, padded = true }
    cases[#cases + 1] = largest > 0 and { training = training, tokens = largest, tied = true } or nil
  end
  return cases
end

local function check_case(case)
  for _, property in ipairs(PROPERTIES) do
    local holds, problem = pcall(autograd.enable_grad, function()
      property(case)
      core.synchronize()
    end)
    if not holds then
      local input = ("%d %stokens%s"):format(
        case.tokens,
        case.tied and "equal " or "",
        case.padded and " and padding" or ""
      )
      check.fail(
        "check_policy: in %s with %s, %s",
        case.training and "training" or "evaluation",
        input,
        tostring(problem)
      )
    end
  end
end

---@class moe.CheckPolicyOptions
---@field tokens? integer[] The sizes of batch to try.
---@field extra? fun(tokens: integer): table Makes `ctx.extra` for a batch.

local OPTIONS = {
  num_experts = { "count", 8 },
  d_model = { "count", 8 },
  tokens = { "table", { 0, 1, 7, 40 } },
  seed = { "natural", 1 },
  extra = { "callable" },
}
schemas.register(OPTIONS, "moe.testing.check_policy")

---Runs a policy in a small layer, in training and evaluation, with empty, padded and tied batches. It raises an error
---that names the case unless: no token goes to an expert twice; weights, losses and gradients are finite; a seed fixes
---the result; evaluation draws and changes nothing; padding changes nothing; and recompute gives the same step.
---@param policy moe.Policy
---@param options? moe.CheckPolicyOptions
---@return true
return function(policy, options)
  local o, streams = check.options("check_policy", OPTIONS, options), core.random_state()
  check.value("check_policy", "the policy", "any", policy)
  if #o.tokens == 0 then check.fail("check_policy: tokens is an empty list") end
  return (
    check.finally(
      function() core.set_random_state(streams) end,
      pcall(function()
        for _, case in ipairs(cases_of(o)) do
          check_case(check.merge(o, case, { policy = policy }))
        end
        return true
      end)
    )
  )
end
