-- Policies in layers of the user's own, and what a policy is told.
local moe = require "moe"
local support = require "spec.support"

local nn, route = moe.nn, moe.route
local close, equal, raises = support.close, support.equal, support.raises
local on_each_device, it_on_cuda = support.on_each_device(it), support.on_each_device(it, "^cuda")

local SIZES = { d_model = 4, num_experts = 4 }

-- It has the parts of nn.MoE in the same order, so one seed gives both the same weights.
local Own = nn.Module:extend("Own")

function Own:init(policy, after)
  self.gate, self.policy = moe.Gate(SIZES), route.instantiate(policy, SIZES)
  self.experts, self.after = moe.Experts { d_model = 4, d_ff = 4, num_experts = 4 }, after
end

function Own:forward(x)
  local plan = route.apply(self.policy, self.gate(x))
  return self.experts(x, self.after and self.after(plan) or plan), plan
end

local function built_in(policy) return nn.MoE { d_model = 4, d_ff = 4, num_experts = 4, policy = policy } end
local function call(fn, ...) return fn(...) end
local function balanced() return moe.policy.topk { aux_loss_coef = 1, z_loss_coef = 0.1 } end

local function biased()
  return moe.policy.deepseek_v3 {
    top_k = 2,
    n_group = 1,
    topk_group = 1,
    bias_update_rate = 0.05,
    aux_loss_coef = 0.1,
    aux_loss_scope = "step",
  }
end

local function start(build, policy)
  moe.seed(3)
  local model = build(policy)
  return { model = model, optimizer = moe.optim.AdamW(model, { lr = 0.02 }) }
end

-- Each step has two micro-batches.
local function stepper(run, wrap)
  return function(x)
    local loss = run.optimizer:accumulate(x:chunk(2), function(part)
      local plans, y = moe.collect(wrap or call, run.model, part)
      return moe.mse_loss(y, part) + plans.loss
    end)
    run.optimizer:step()
    return loss
  end
end

local function train(step, first, last)
  local losses = {}
  for i = first, last do
    losses[#losses + 1] = step(moe.randn({ 12, 4 }, { seed = i }) + 1)
  end
  return moe.stack(losses)
end

local function warnings_of(fn)
  local check, found = require "moe.util.check", {}
  local warn = check.warn
  check.warn = function(message) found[#found + 1] = message end
  check.finally(function() check.warn = warn end, pcall(fn))
  return table.concat(found, "\n")
end

describe("a layer of one's own", function()
  local function assert_trains_as_built_in(policy, make_step)
    local own, usual = start(Own, policy), start(built_in, policy)
    close(train(make_step(own), 1, 4), train(stepper(usual), 1, 4))
    for name, tensor in pairs(usual.model:state_dict()) do
      close(own.model:state_dict()[name], tensor)
    end
    return own.model
  end

  local function wrapping()
    local policy = {}
    function policy:init(layer) self.inner = route.instantiate(biased(), layer) end
    function policy:forward(logits) return route.apply(self.inner, logits) end
    return policy
  end

  for name, wrap in pairs { ["as it is"] = call, ["under recompute"] = moe.recompute } do
    it("trains as nn.MoE does " .. name, function()
      local function make_step(run) return stepper(run, wrap) end
      assert.is_true(assert_trains_as_built_in(biased(), make_step).policy.expert_bias:ne(0):any():item())
      assert_trains_as_built_in(moe.policy.topk { aux_loss_coef = 1, aux_loss_scope = "step" }, make_step)
    end)

    it("counts and updates a policy within a policy once " .. name, function()
      local usual = start(built_in, biased())
      local wanted = train(stepper(usual), 1, 4)
      for _, build in ipairs { Own, built_in } do
        local run = start(build, wrapping())
        close(train(stepper(run, wrap), 1, 4), wanted)
        close(run.model.policy.inner.expert_bias, usual.model.policy.expert_bias)
        assert.equal(1, #moe.collect(wrap, run.model, moe.randn { 3, 4 }))
      end
    end)
  end

  it_on_cuda("trains as nn.MoE does under a graph", function()
    local calls = 0
    assert_trains_as_built_in(biased(), function(run)
      local step = stepper(run, moe.recompute)
      return moe.graph(function(x)
        calls = calls + 1
        return step(x)
      end)
    end)
    assert.equal(2, calls)
  end)

  it_on_cuda("refuses a graph that would lose its update", function()
    local run = start(Own, biased())
    local pass = moe.graph(function(x) run.model(x):sum():backward() end)
    pass(moe.randn { 5, 4 })
    run.optimizer:step()
    raises("must hold all its passes", pass, moe.randn { 5, 4 })
  end)

  it("resumes with its policy's state", function()
    local path, run = support.scratch_folder(finally) .. "/run", start(Own, biased())
    train(stepper(run), 1, 3)
    moe.save(path, run)
    local resumed = start(Own, biased())
    moe.load(path, resumed)
    equal(train(stepper(resumed), 4, 6), train(stepper(run), 4, 6))
    equal(resumed.model.policy.expert_bias, run.model.policy.expert_bias)
  end)

  it("changes nothing in evaluation", function()
    local run = start(Own, biased())
    run.model:eval()
    train(stepper(run), 1, 2)
    equal(run.model.policy.expert_bias, moe.zeros { 4 })
  end)

  it("gets its update from the optimizer that trains a part of it", function()
    local layer = nn.Module:extend("Adapter")()
    layer.frozen, layer.router, layer.policy = nn.Linear(4, 4), moe.Gate(SIZES), route.instantiate(biased(), SIZES)
    function layer:forward(x) return route.apply(self.policy, self.router(self.frozen(x))) end
    local optimizer = moe.optim.SGD(layer.router)
    layer(moe.randn { 9, 4 }).weights:square():sum():backward()
    optimizer:step()
    assert.is_true(layer.policy.expert_bias:ne(0):any():item())
  end)

  it("gives collect one plan for each call, whatever is made of it", function()
    local function thinned(plan) return route.renormalize(plan:drop(plan.weights:lt(0.4))) end
    local model, x = nn.Sequential(Own(balanced(), thinned), built_in(balanced())), moe.randn { 6, 4 }
    local y, first = model[1](x)
    local _, second = model[2](y)
    local plans = moe.collect(model, x)
    assert.same({ 2, "0", "1" }, { #plans, plans[1].name, plans[2].name })
    close(plans.loss, first.loss + second.loss)
  end)

  it("counts the loss of a plan that two layers follow once", function()
    local first, x = Own(balanced()), moe.randn { 6, 4 }
    local second = built_in(function(_, ctx) return ctx.extra.plan end)
    for _, wrap in ipairs { call, moe.recompute } do
      local plans = moe.collect(function()
        local y, plan = first(x)
        return wrap(function() return (second(y, { extra = { plan = plan } })) end)
      end)
      assert.same({ "Own", "MoE" }, { plans[1].name, plans[2].name })
      close(plans.loss, select(2, first(x)).loss)
    end
  end)

  it("adds to a model's routing loss", function()
    local sizes = { img_size = 8, patch_size = 4, in_chans = 1, num_classes = 2, num_experts = 4, depth = 2 }
    sizes.d_model, sizes.num_heads, sizes.d_kv, sizes.d_ff, sizes.capacity_factor = 4, 1, 4, 4, 1
    local model, own, made = moe.models.ViTMoE(sizes), Own(balanced()), nil
    function own:forward(x)
      local y
      y, made = Own.forward(self, x:flatten(1, 2))
      return y:view(x:shape())
    end
    model.blocks[2].moe = own
    local _, _, loss = moe.collect(model, moe.randn { 2, 1, 8, 8 })
    close(loss, made.loss)
    assert.equal("blocks.1.moe", made.name)
  end)

  it("leaves out a plan that is not tracked", function()
    local run = start(Own, biased())
    function run.model:forward(x) return route.apply(self.policy, self.gate(x), { track = false }) end
    local plans, plan = moe.collect(run.model, moe.randn { 9, 4 })
    plan.loss:backward()
    run.optimizer:step()
    assert.equal(0, #plans)
    equal(run.model.policy.expert_bias, moe.zeros { 4 })
  end)

  it("is recorded and replayed, with what it drops afterwards", function()
    local function first_choices(plan) return plan:drop(moe.arange(2):eq(1):expand(plan.num_tokens, 2)) end
    local layer, x = Own(balanced(), first_choices), moe.randn { 8, 4 }
    local recording, y = route.record(layer, x)
    close(route.replay(recording, layer, x), y)
    close(route.replay(recording, moe.recompute, layer, x), y)
    local _, plan = route.replay(recording, layer, -x)
    equal(plan.experts, recording[1].experts)
  end)

  it("keeps its gate's gradient in a replay, through a policy within a policy", function()
    local x = moe.randn { 8, 4 }
    local function gradient(policy)
      local layer = start(Own, policy).model
      route.replay((route.record(layer, -x)), layer, x):sum():backward()
      return layer.gate.weight.grad
    end
    close(gradient(function(logits) return route.apply(balanced(), logits) end), gradient(balanced()))
  end)

  it("adds to its policy's totals after the policy has run", function()
    local seen
    local policy = { forward = function(_, logits) return route.apply(balanced(), logits) end }
    function policy.update(_, totals, step) seen = { totals.tokens:item(), step:item() } end
    local run = start(function()
      return Own(policy, function(plan) plan:accumulate("tokens", plan.counts:sum()) end)
    end)
    train(stepper(run, moe.recompute), 1, 2)
    assert.same({ 24, 2 }, seen)
    local _, plan = run.model(moe.randn { 2, 4 })
    run.optimizer:step()
    raises("is over", plan.accumulate, plan, "tokens", moe.ones { 1 })
    raises("no update", plan.accumulate, select(2, Own(balanced())(moe.ones { 1, 4 })), "tokens", moe.ones { 1 })
  end)

  it("never loses a policy's state in silence", function()
    local x, outside = moe.randn { 5, 4 }, route.instantiate(biased(), SIZES)
    local layer = Own(balanced())
    raises("give `layer`", route.apply, outside, layer.gate(x))
    function layer:forward() return route.apply(outside, self.gate(x)) end
    raises("no part of Own", layer)
    function layer:forward() return route.apply(biased(), self.gate(x)) end
    assert.matches("starts afresh in each call", warnings_of(layer))
    assert.equal("", warnings_of(function() route.apply(biased(), x) end))
    local bare = nn.Module:extend("Bare")()
    bare.policy = route.instantiate(biased(), SIZES)
    function bare:forward() return route.apply(self.policy, x) end
    raises("Bare has no parameter", bare)
  end)

  it("may be named in a script", function()
    local gate, policy = moe.Gate(SIZES), route.instantiate(biased(), SIZES)
    route.apply(policy, gate(moe.randn { 9, 4 }), { layer = gate }).loss:backward()
    moe.optim.SGD(gate):step()
    assert.is_true(policy.expert_bias:ne(0):any():item())
  end)

  it("is not taken for the caller once its call has failed", function()
    raises("", Own(balanced()), moe.ones { 2, 3 })
    assert.is_nil(route.apply(balanced(), moe.ones { 2, 4 }).name)
  end)
end)

describe("a policy is told", function()
  local function annealed(logits, ctx)
    ctx:log("step", ctx.step)
    local weights, experts = route.softmax_topk(logits * (1 + ctx.step), 2)
    return route.plan { experts = experts, weights = weights }
  end

  local function step_counter(run)
    return function(x)
      local y, plan = moe.recompute(run.model, x)
      run.optimizer:zero_grad()
      y:sum():backward()
      run.optimizer:step()
      return plan.metrics.step
    end
  end

  for name, build in pairs { ["its own layer"] = Own, ["nn.MoE"] = built_in } do
    on_each_device("the step in " .. name .. ", under a graph and after a resume", function()
      local path, run = support.scratch_folder(finally) .. "/run", start(build, annealed)
      equal(train(moe.graph(step_counter(run)), 1, 4), { 0, 1, 2, 3 })
      moe.save(path, run)
      local resumed = start(build, annealed)
      moe.load(path, resumed)
      equal(train(step_counter(resumed), 1, 2), { 4, 5 })
    end)
  end

  it("the step that it is given, and no other outside a layer", function()
    equal(route.apply(annealed, moe.ones { 2, 4 }, { step = 7 }).metrics.step, 7)
    raises("there is no layer", route.apply, annealed, moe.ones { 2, 4 })
    raises("step must be", route.apply, annealed, moe.ones { 2, 4 }, { step = 0.5 })
  end)

  it("what the policy that applies it was told", function()
    local told
    local function inner(logits, ctx)
      told = { ctx.training, ctx.mask:totable(), ctx.extra.task }
      ctx:log("inner", 2)
      return route.apply(balanced(), logits)
    end
    local layer = built_in(function(logits) return route.apply(inner, logits) end):eval()
    local _, plan = layer(moe.ones { 2, 4 }, { mask = moe.tensor { true, false }, extra = { task = "a" } })
    assert.same({ false, { true, false }, "a" }, told)
    assert.same({ 2, 2 }, { plan.counts:sum():item(), plan.metrics.inner:item() })
  end)

  it("extra inputs by check_policy", function()
    local function by_task(logits, ctx)
      return route.plan { experts = ctx.extra.task:unsqueeze(2), weights = logits:softmax(2):narrow(2, 1, 1) }
    end
    local function extra(tokens) return { task = moe.arange(tokens) % 8 } end
    assert.is_true(moe.testing.check_policy(by_task, { extra = extra, tokens = { 0, 5 } }))
  end)

  it("when it logs more than one number", function()
    raises("one element", route.apply, function(logits, ctx) ctx:log("all", logits) end, moe.ones { 2, 4 })
  end)
end)

describe("a gate", function()
  on_each_device("may be a function", function()
    local usual, x = built_in(), moe.randn { 6, 4 }
    local function gate(input, extra) return extra.sign * usual.gate(input) end
    local layer = nn.MoE { d_model = 4, experts = usual.experts, gate = gate }
    close(layer(x, { extra = { sign = 1 } }), (usual(x)))
    raises("num_zero_experts", nn.MoE { d_model = 4, experts = usual.experts, gate = nn.Linear(4, 5) }, x)
  end)

  for name, policy in pairs {
    topk = moe.policy.topk {},
    top2 = moe.policy.top2 { min_capacity = 1 },
    expert_choice = moe.policy.expert_choice {},
  } do
    on_each_device("may be wider than the experts under " .. name, function()
      local real, x = { nn.Linear(4, 4), nn.Linear(4, 4) }, moe.randn { 3, 4, 4 }
      for kind, factor in pairs { identity = 1, zero = 0 } do
        local function free(rows) return factor * rows end
        local full = nn.MoE { d_model = 4, experts = { real[1], real[2], free, free }, policy = policy }
        local options = { d_model = 4, experts = real, gate = full.gate, policy = policy }
        options.num_zero_experts, options.zero_expert_type = 2, kind
        local y, plan = nn.MoE(options)(x)
        close(y, (full(x)))
        equal(plan:for_experts(2).counts, plan.counts:narrow(1, 1, 2))
        equal(plan:for_experts(1, 3).demand, plan.demand:narrow(1, 4, 1))
        raises("no expert 4", plan.for_experts, plan, 2, 3)
      end
    end)
  end

  it("that is wider has the right gradients, and takes no tokens or only padding", function()
    local layer = nn.MoE { d_model = 4, d_ff = 4, num_experts = 2, num_zero_experts = 2, activation = "gelu" }
    moe.testing.gradcheck(layer, moe.randn({ 5, 4 }):requires_grad_())
    assert.same({ 0, 4 }, layer(moe.ones { 0, 4 }):shape())
    local padded = layer:to("bfloat16")(moe.full({ 2, 4 }, 0 / 0):to("bfloat16"), { mask = moe.zeros({ 2 }):bool() })
    assert.equal("bfloat16", padded.dtype)
    equal(padded, moe.zeros { 2, 4 })
  end)
end)

describe("a plan", function()
  local function random_request(seed)
    moe.seed(seed)
    local tokens, flat = seed % 7 * 2, seed % 3 == 0
    local shape = flat and { 2 * tokens } or { tokens, 2 }
    local request = { experts = moe.randint(4, shape) - 1, weights = moe.rand(shape), num_experts = 3 }
    request.num_tokens, request.tokens = tokens, flat and moe.randint(math.max(1, tokens), shape) or nil
    request.order = seed % 3 == 1 and "choice" or "token"
    request.priority = seed % 4 > 0 and moe.randint(3, seed % 4 == 1 and { tokens } or shape):float() or nil
    return request
  end

  on_each_device("keeps at each expert what that expert's capacity alone would", function(device)
    for seed = 1, support.is_emulated(device) and 6 or 48 do
      local request, limits = random_request(seed), moe.randint(5, { 3 })
      request.capacity, request.max_routes = limits, math.max(1, limits:sum():item())
      local plan = route.plan(request)
      request.max_routes = nil
      for id = 0, 2 do
        request.capacity = limits:at(id):item()
        local alone = route.plan(request)
        equal(plan.slots:where(plan.experts:eq(id), -1), alone.slots:where(alone.experts:eq(id), -1))
        equal(plan.demand, alone.demand)
      end
    end
  end)

  it("counts the routes that its capacities drop in the gate's load", function()
    local layer = built_in(function(logits)
      local weights, experts = route.softmax_topk(logits, 2)
      return route.plan { experts = experts, weights = weights, capacity = moe.arange(4) }
    end)
    local _, plan = layer(moe.randn { 40, 4 })
    assert.same({ 80, 3 }, { layer.gate.load:sum():item(), plan.capacity:item() })
    equal(plan.counts, { 0, 1, 2, 3 })
  end)

  it("refuses capacities that do not fit", function()
    local request = random_request(1)
    for text, capacity in pairs { ["each of 3"] = moe.arange(2), integers = moe.ones { 3 }, ["at least 0"] = { 1 } } do
      request.capacity = capacity
      raises(text, route.plan, request)
    end
  end)

  on_each_device("gives each row's token and expert, and its weights by expert", function(device)
    for seed = 1, support.is_emulated(device) and 3 or 21 do
      local request = random_request(seed)
      request.capacity = 3
      local plan = route.plan(request)
      local tokens = route.dispatch(moe.arange(plan.num_tokens):float():unsqueeze(2), plan)
      equal(plan.row_tokens, tokens:flatten())
      equal(
        plan.row_experts,
        moe.grouped_linear(moe.ones_like(tokens), moe.arange(3):float():view(3, 1, 1), plan):flatten()
      )
      close(plan.dense_weights, plan.combine_weights:sum(3))
    end
  end)
end)

describe("the loss of a layer of one's own", function()
  it("gives a warning if it is trained both through collect and by itself", function()
    local script = [[local moe = require "moe"
      local gate = moe.Gate { d_model = 2, num_experts = 4 }
      local function route() return moe.route.apply(moe.policy.topk { aux_loss_coef = 1 }, gate(moe.randn { 5, 2 })) end
      for _, share in ipairs { false, true } do
        local plans, plan = moe.collect(route)
        moe.backward(plans.loss + (share and plan.loss or plan.loss:detach()))
        io.stderr:write("stepped\n")
      end]]
    local output = support.shell("luajit -e " .. support.quote(script))
    assert.matches("^stepped\nluamoe: warning: [^\n]* trained twice[^\n]*\nstepped\n$", output)
  end)
end)
