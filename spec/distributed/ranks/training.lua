-- Faults that other systems have had on several ranks, each with the right value. It needs 2 or 4 ranks.
local assert = require "luassert"
local harness = require "spec.distributed.ranks.harness"
local moe = require "moe"
local support = require "spec.support"

local nn, parallel = moe.nn, moe.parallel
local test, close, equal, raises = harness.test, support.close, support.equal, support.raises

test("training needs init", function()
  local model = nn.Linear(2, 2)
  model(moe.ones { 1, 2 }):sum():backward()
  local optimizer = moe.optim.SGD(model)
  raises("call moe.parallel.init", optimizer.step, optimizer)
end)

local world = parallel.init().world
local rank, size = world.rank, world.size

local function ids(list) return moe.tensor(list, { dtype = "int64" }) end

local function layer_under(layout, options)
  local mesh, all = parallel.init(layout), { d_model = 4, d_ff = 6, num_experts = 8, policy = moe.policy.naive() }
  for key, value in pairs(options or {}) do
    all[key] = value
  end
  moe.seed(3)
  return nn.MoE(all), mesh
end

local function same_everywhere(tensor) equal(world:broadcast(tensor:detach()), tensor) end

test("a layout that does not fit is refused", function()
  raises(("expert = 3 does not divide %d ranks"):format(size), parallel.init, { expert = 3 })
  raises(("times tensor = 2 does not divide %d ranks"):format(size), parallel.init, { expert = size, tensor = 2 })
  raises("rank 0 has mp = 1, but rank 1 has 2", parallel.init, { mp = rank == 1 and 2 or 1 })
  raises("7 experts cannot be shared equally between 2 ranks", layer_under, { expert = 2 }, { num_experts = 7 })
  raises("d_ff = 1 cannot be split between 2 ranks", layer_under, { tensor = 2 }, { d_ff = 1 })
end)

test("a mesh gives the ranks along any of its axes", function()
  local mesh, first = parallel.init { expert = 2, shared_batch = 2 }, rank - rank % 2
  assert.same({ data = size / 2, expert = 2, tensor = 1 }, mesh.shape)
  assert.same({ first, first + 1 }, mesh:group("tensor", "expert").ranks)
  assert.same(size == 2 and { rank } or { rank % 2, rank % 2 + 2 }, mesh:group("data").ranks)
  assert.same(world.ranks, mesh:group("data", "expert").ranks)
  assert(mesh:group("expert") == mesh.expert and mesh:group() == mesh.self and mesh.mp == mesh.shared_batch)
  assert.same({ first, first + 1 }, mesh.mp.ranks)
  raises("an axis", mesh.group, mesh, "pipeline")
  raises("mp is another name for shared_batch", parallel.init, { mp = 2, shared_batch = 1 })
end)

test("unequal replicas are refused", function()
  parallel.init()
  moe.seed(rank == size - 1 and 2 or 1)
  local optimizer = moe.optim.SGD(nn.Linear(3, 3))
  raises(("weight differs between ranks 0 and %d"):format(size - 1), optimizer.step, optimizer)
end)

test("ranks under mp must hold the same batch", function()
  local layer = layer_under { mp = size }
  raises("must hold the same batch", function()
    layer(moe.ones { 4, 4 } * rank)
    world:barrier()
  end)
end)

-- Trains under a layout, and beside it a whole layer on all the ranks' rows. `rows` has each rank's count, by step.
local function trains_as_one_rank(options, rows)
  local whole, layer = layer_under({}, options), layer_under({ expert = 2 }, options)
  local plain, optimizer = moe.optim.SGD(whole, { lr = 0.1 }), moe.optim.SGD(layer, { lr = 0.1 })
  for _, counts in ipairs(rows) do
    local lengths = { counts[1], counts[2], unpack({ 0, 0 }, 1, size - 2) }
    local all = (moe.rand { counts[1] + counts[2], 4 } + 0.5):requires_grad_()
    local own = all:detach():split(lengths)[rank + 1]:clone():requires_grad_()
    local want = whole(all)
    local want_loss = (10 * want):sin():mean()
    plain:zero_grad()
    want_loss:backward()
    local loss = optimizer:accumulate({ own }, function(x)
      local y = layer(x)
      close(y, want:split(lengths)[rank + 1], 1e-5, 0.01)
      return (10 * y):sin():mean(), #x
    end)
    close(loss, want_loss)
    if #own > 0 then close(own.grad / size, all.grad:split(lengths)[rank + 1], 1e-4, 0.01) end
    plain:step()
    optimizer:step()
    for name, part in layer:named_parameters() do
      local reference = whole:state_dict()[name]
      close(part.grad, harness.part_of(reference.grad, part), 1e-4, 0.01)
      close(part, harness.part_of(reference, part), 1e-4, 0.01)
    end
  end
end

test("a rank that receives no tokens trains along", function()
  local function all_to_the_first(logits, ctx)
    local experts = moe.zeros({ ctx.tokens, 1 }, { dtype = "int64" })
    return moe.route.plan { experts = experts, weights = logits:softmax(-1):gather(-1, experts) }
  end
  trains_as_one_rank({ num_experts = 4, policy = all_to_the_first }, { { 4, 4 }, { 4, 4 }, { 4, 4 } })
end)

test("uneven and empty batches weigh by their tokens, and finish under a capacity", function()
  local rows = { { 5, 3 }, { 8, 0 } }
  trains_as_one_rank({ policy = moe.policy.topk { aux_loss_coef = 0 } }, rows)
  for _, exchange in ipairs { "ragged", "padded" } do
    local policy = moe.policy.topk { drop_tokens = true, capacity_factor = 1, min_capacity = 0 }
    local layer = layer_under({ expert = 2, exchange = exchange }, { policy = policy })
    local optimizer = moe.optim.SGD(layer)
    for _, counts in ipairs(rows) do
      optimizer:accumulate({ moe.randn { counts[rank + 1] or 0, 4 } }, function(x) return layer(x):mean(), #x end)
      assert.is_true(optimizer:step():item() > 0)
    end
    same_everywhere(layer.gate.weight)
  end
end)

test("weights that are not renormalised give the router and the input one rank's gradients", function()
  local policy = moe.policy.topk { top_k = 2, norm_topk_prob = false, aux_loss_coef = 0 }
  trains_as_one_rank({ policy = policy }, { { 4, 4 } })
end)

test("an expert's gradient is that of the mean loss", function()
  local mesh = parallel.init { expert = 2 }
  local experts = moe.Experts { d_model = 1, d_ff = 1, num_experts = 2, activation = "identity" }
  moe.no_grad(function() return experts.w_up:fill_(1), experts.w_down:fill_(1) end)
  local inputs, optimizer = moe.arange(4):narrow(1, rank * 4 / size + 1, 4 / size):unsqueeze(2), moe.optim.SGD(experts)
  local function backward()
    local plan = moe.route.plan { experts = inputs % 2, weights = moe.ones(inputs:shape()), num_experts = 2 }
    experts(inputs:float() + 1, plan):mean():backward()
  end
  local want = mesh.expert.rank == 0 and 1 or 1.5
  backward()
  optimizer:reduce_gradients()
  optimizer:reduce_gradients()
  equal(experts.w_up.grad:flatten(), { want })
  backward()
  optimizer:reduce_gradients()
  equal(experts.w_up.grad:flatten(), { 2 * want })
end)

test("the norm counts each parameter once", function()
  for _, clips_itself in ipairs { false, true } do
    local layer, mesh = layer_under({ expert = 2 }, { d_model = 1, d_ff = 1, num_experts = 2 })
    local optimizer = moe.optim.SGD(layer, { lr = 1, max_grad_norm = not clips_itself and 1 or nil })
    local gate, expert, own =
      layer.gate.weight:detach():clone(), layer.experts.w_up:detach():clone(), mesh.expert.rank == 0 and 4 or 12
    layer.gate.weight.grad = moe.tensor { { 3 }, { 0 } }
    layer.experts.w_up.grad = moe.full({ 1, 1, 1 }, 2 * own)
    if clips_itself then close(moe.optim.clip_grad_norm_(layer, 1), 13) end
    close(optimizer:step(), clips_itself and 1 or 13)
    close(gate - layer.gate.weight, { { 3 / 13 }, { 0 } })
    close((expert - layer.experts.w_up):flatten(), { own / 13 })
    same_everywhere(layer.gate.weight)
  end
end)

test("the gradients of the router and the input agree with finite differences", function()
  local layer = layer_under(
    { expert = 2 },
    { activation = "gelu", policy = moe.policy.topk { top_k = 2, norm_topk_prob = false, aux_loss_coef = 0 } }
  )
  local x = moe.randn({ 5, 4 }, { requires_grad = true })
  local function loss() return (layer(x) * 100):sin():sum() end
  loss():backward()
  for _, leaf in ipairs { x, layer.gate.weight } do
    local direction, losses = moe.randn(leaf:shape()) * 1e-3, {}
    for i, steps in ipairs { 1, -2, 1 } do
      losses[i] = moe.no_grad(function() return leaf:add_(steps * direction) and loss() end)
    end
    close((losses[1] - losses[2]) / 2, (leaf.grad * direction):sum(), 2e-2, 1e-3)
  end
end)

test("initial values do not depend on the layout", function()
  local options = { activation = "swiglu", bias = true, d_ff = 5, num_experts = 4 }
  local whole = layer_under({}, options):state_dict()
  for _, layout in ipairs { { expert = 2 }, { expert = size }, { tensor = size } } do
    for name, part in pairs(layer_under(layout, options):state_dict()) do
      equal(part, harness.part_of(whole[name], part))
    end
  end
  local firsts = whole["experts.w_up"]:detach():flatten(2):narrow(2, 1, 1)
  assert.equal(4, firsts:eq(firsts:transpose(1, 2)):sum():item())
  same_everywhere(whole["gate.weight"])
end)

test("noise differs between ranks that hold different data", function()
  local mesh = parallel.init { mp = 2 }
  same_everywhere(moe.rand { 8 })
  local noise = moe.dropout(moe.ones { 1, 64 }, 0.5)
  for other, row in ipairs(world:all_gather(noise):split(1)) do
    assert.equal(math.floor((other - 1) / 2) == mesh.batch_rank, row:equal(noise))
  end
  local draws
  local layer = layer_under({ mp = 2 }, {
    policy = function(logits, ctx)
      for _ = 0, rank do
        draws = ctx:rand { 1, 8 }
      end
      return moe.route.apply(moe.policy.naive(), logits)
    end,
  })
  layer(moe.ones { 4, 4 })
  assert.equal(8, world:all_gather(draws):eq(draws):sum():item())
  noise = moe.dropout(moe.ones { 64 }, 0.5)
  equal(mesh.mp:broadcast(noise), noise)
end)

test("tensor-parallel experts drop whole outputs, and again under recompute", function()
  local grads = {}
  for i, recompute in ipairs { false, true } do
    local options =
      { dropout = 0.1, output_dropout = 0.5, activation = "gelu", bias = true, recompute = recompute, overlap = 2 }
    options.policy = moe.policy.switch { capacity_factor = 100 }
    local layer = layer_under({ tensor = size }, options)
    local y = layer(moe.randn { 200, 4 })
    close(y:eq(0):float():mean(), 0.5, 0.06)
    y:sum():backward()
    grads[i] = layer.experts.w_up.grad
  end
  equal(grads[1], grads[2])
end)

test("a token goes once to a rank", function()
  local layer = layer_under({ expert = size }, { d_model = 256, policy = moe.policy.topk { top_k = 8 } })
  local x = moe.randn { 10, 256 }
  layer(x)
  local before = parallel.traffic().bytes_sent
  layer(x)
  assert.equal((size - 1) * (8 * (1 + 8 / size) + 10 * (2 * 256 + 2 * 8) * 4), parallel.traffic().bytes_sent - before)
end)

test("dynamic padding has one capacity in a group", function()
  local layer, mesh = layer_under(
    { expert = 2 },
    { policy = moe.policy.top1 { no_drop = true, dynamic_padding = true, dynamic_capacity = 3 } }
  )
  local _, plan = layer(moe.ones { 2 + 5 * rank, 4 })
  assert.equal(2 + 5 * mesh.expert.ranks[2], plan.capacity:item())
end)

test("a balance loss may count the choices of all ranks", function()
  local layer = layer_under({ expert = 2 }, {
    num_experts = 2,
    policy = function(logits)
      local probs, experts = moe.tensor { { 0.75, 0.25 } }, ids { { rank == 0 and 0 or 1 } }
      return moe.route.plan {
        experts = experts,
        weights = logits:narrow(2, 1, 1),
        aux_loss = moe.route.balance_loss(probs, experts, "step"),
      }
    end,
  })
  close(select(2, layer(moe.ones { 1, 4 })).loss, 2 * (0.75 + 0.25 * (size - 1)) / size)
end)

test("logits that are not finite stop every rank, and change no weight", function()
  for _, layout in ipairs { { expert = 2 }, { tensor = size }, {} } do
    local layer = layer_under(layout)
    local optimizer, poison = moe.optim.AdamW(layer), nil
    local gate = layer.gate
    layer.policy = function(logits) return moe.route.apply(moe.policy.naive(), poison and logits + poison or logits) end
    local function step()
      optimizer:zero_grad()
      layer(moe.ones { 3, 4 }):sum():backward()
      optimizer:step():item()
    end
    step()
    for _, case in ipairs { { 8, 0 / 0 }, { 1, 0 / 0 }, { 1, math.huge } } do
      local before = { gate.weight:detach():clone(), layer.experts.w_up:detach():clone() }
      poison = rank == 1 and moe.zeros { 3, 8 } or nil
      if poison then poison[2]:narrow(1, 1, case[1]):fill_(case[2]) end
      raises("not finite", step)
      pcall(moe.synchronize)
      equal(gate.weight, before[1])
      equal(layer.experts.w_up, before[2])
    end
    poison = nil
    step()
    assert.equal(2, (optimizer:step_counts()))
    same_everywhere(gate.weight)
  end
end)

test("sparse gradients, unused parameters and unequal numbers of micro-batches", function()
  for _, accumulates in ipairs { false, true } do
    parallel.init()
    local embedding, some, none = nn.Embedding(8, 2, { sparse = true }), nn.Linear(1, 1), nn.Linear(1, 1)
    local optimizer, batches = moe.optim.SGD { embedding, some, none }, {}
    for i = 1, accumulates and rank or math.min(1, rank) do
      batches[i] = ids { rank, 7 }
    end
    local function loss(batch) return embedding(batch):sum() + (rank == 1 and some.bias:sum() or 0) end
    if accumulates then
      optimizer:accumulate(batches, loss)
    elseif rank > 0 then
      loss(batches[1]):backward()
    end
    optimizer:reduce_gradients()
    local want, total = moe.zeros { 8, 2 }, accumulates and size * (size - 1) / 2 or size
    for other = 1, size - 1 do
      want:at(other):add_((accumulates and other or 1) / total)
      want:at(7):add_((accumulates and other or 1) / total)
    end
    assert.truthy(embedding.weight:grad_rows())
    close(embedding.weight.grad, want)
    close(some.bias.grad, { 1 / total })
    assert.same({}, { none.bias.grad, some.weight.grad })
  end
end)

test("buckets leave while backward is still running", function()
  parallel.init { bucket_bytes = 64 }
  local first, second, started, sent_early = nn.Linear(4, 4), nn.Linear(4, 4), nil, nil
  local probe = moe.autograd.Function {
    forward = function(_, x) return x end,
    backward = function(_, grad)
      sent_early = parallel.traffic().bytes_sent - started
      return grad
    end,
  }
  local sent = {}
  for i, optimized in ipairs { { second, first }, { first, second } } do
    local optimizer = moe.optim.SGD(optimized)
    optimizer:reduce_gradients()
    started = parallel.traffic().bytes_sent
    optimizer:accumulate({ moe.ones { 1, 4 } }, function(x) return second(probe(first(x))):sum() end)
    sent[i] = sent_early
  end
  assert.equal(2 * (16 + 4) * 4 * (size - 1) / size, sent[2] - sent[1])
end)

test("the loader shares out each batch", function()
  local mesh = parallel.init { mp = size / 2 }
  local loader = moe.data.Loader({ moe.arange(6) }, { batch_size = 5, shuffle = true })
  local whole = moe.data.Loader({ moe.arange(6) }, { batch_size = 5, shuffle = true, shard = false })
  for _, lengths in ipairs { { 3, 2 }, { 1, 0 } } do
    equal(loader:next(), whole:next():split(lengths)[mesh.batch_rank + 1])
    assert.equal(lengths[1] + lengths[2], loader.batch_rows)
  end
end)

test("the vision models hold whole experts or slices", function()
  local function build(name, layout, experts, d_ff)
    parallel.init(layout)
    moe.seed(5)
    local sizes =
      { img_size = 4, patch_size = 2, in_chans = 1, num_classes = 3, depth = 2, d_model = 4, num_heads = 1, d_kv = 4 }
    sizes.num_experts, sizes.d_ff, sizes.capacity_factor, sizes.drop_rate = experts, d_ff, 1, 0
    local model = moe.models[name](sizes)
    moe.no_grad(function() model.head.weight:copy_(moe.randn { 3, 4 }) end)
    return model, model.blocks[2].moe.experts.w_up:shape()
  end
  for _, name in ipairs { "ViTMoE", "WideNet" } do
    for _, case in ipairs { { 4, { 2, 6, 4 } }, { 3, { 3, 3, 4 } } } do
      local experts, held = unpack(case)
      local images, whole = moe.randn { 2, 1, 4, 4 } * (rank + 1), build(name, {}, experts, 6):eval()
      local model, shape = build(name, { expert = 2 }, experts, 6)
      assert.same(held, shape)
      close(model:eval()(images), (whole(images)))
    end
    raises("neither num_experts = 3 nor d_ff = 5", build, name, { expert = 2 }, 3, 5)
  end
end)

test("rebalancing changes no result", function()
  for _, dtype in ipairs { "float32", "bfloat16" } do
    local runs, lopsided = {}, moe.tensor { 2, 1.5, 1, 0, 0, 0, 0, 0 }
    for i = 1, 2 do
      local policy = function(logits)
        return moe.route.apply(moe.policy.switch { capacity_factor = 100 }, logits + lopsided)
      end
      local layer = layer_under({ expert = 2 }, { policy = policy, bias = true, dtype = dtype })
      local optimizer = moe.optim.AdamW(layer, { lr = 0.01 })
      for step = 1, 6 do
        optimizer:accumulate(
          { (moe.randn { 32, 4 } * 3):to(dtype) },
          function(x) return layer(x):float():sin():mean() end
        )
        -- Once with gradients waiting, and once without the optimizer, which must then catch up.
        if i == 2 and step % 2 == 0 then
          local report = parallel.rebalance(layer, step ~= 4 and optimizer or nil)[1]
          assert.is_true(step == 6 or (report.moved > 0 and report.imbalance_after < report.imbalance_before))
        end
        if step == 2 then lopsided = lopsided:index_select(1, ids { 7, 6, 5, 4, 3, 2, 1, 0 }) * 2 end
        optimizer:step()
      end
      runs[i], lopsided =
        { layer = layer:state_dict(), optimizer = optimizer:state_dict().tensors },
        moe.tensor { 2, 1.5, 1, 0, 0, 0, 0, 0 }
    end
    for _, object in ipairs { "layer", "optimizer" } do
      for _, name in ipairs(harness.sorted_keys(runs[1][object])) do
        local moved, want = runs[2][object][name], runs[1][object][name]
        if name:find("experts") then want = harness.part_of(parallel.mesh().expert:all_gather(want:detach()), moved) end
        close(moved, want, 1e-4, 1e-3)
      end
    end
  end
end)

test("a copy of the state outlasts a rebalancing", function()
  local function copy_of(value)
    local copy = type(value) == "table" and {} or moe.is_tensor(value) and value:detach():clone() or value
    for key, inner in pairs(type(value) == "table" and value or {}) do
      copy[key] = copy_of(inner)
    end
    return copy
  end
  local favoured = moe.zeros { 8 }
  local function policy(logits) return moe.route.apply(moe.policy.naive(), logits + favoured) end
  local other, layer =
    layer_under({ expert = 2 }, { policy = policy }), layer_under({ expert = 2 }, { policy = policy })
  local optimizer, x = moe.optim.AdamW(layer, { lr = 0.1 }), moe.randn { 16, 4 }
  local function step_and_output()
    optimizer:accumulate({ x }, function() return layer(x):sum() end)
    optimizer:step()
    return (layer(x))
  end
  step_and_output()
  for _ = 1, 2 do
    local weights, moments = copy_of(layer:state_dict()), copy_of(optimizer:state_dict())
    local want = step_and_output()
    local order = layer.experts._sharding.order
    favoured[order[1] + 1]:fill_(100)
    favoured[order[2] + 1]:fill_(100)
    layer(moe.randn { 9999, 4 })
    favoured:zero_()
    assert.is_true(parallel.rebalance(layer, optimizer)[1].moved > 0)
    other:load_state_dict(layer:state_dict())
    close(other(x), want)
    local moved_weights = copy_of(layer:state_dict())
    layer:load_state_dict(weights)
    optimizer:load_state_dict(moments)
    close(step_and_output(), want, 1e-4)
    layer:load_state_dict(moved_weights)
    close(layer(x), want)
  end
end)

test("a layer inside an expert stays on that expert's rank", function()
  local function nested(inner)
    parallel.init { expert = 2 }
    local experts = {}
    for i = 1, 2 do
      experts[i] = nn.MoE { d_model = 4, d_ff = 4, num_experts = 2, parallel = inner }
    end
    return nn.MoE { d_model = 4, experts = experts }
  end
  raises("expert 0 runs on one rank, but holds a layer that needs several", nested)
  assert.same({ 3, 4 }, nested("none")(moe.ones { 3, 4 }):shape())
  local layers = { layer_under { expert = 2 }, (nn.MoE { d_model = 4, d_ff = 6, num_experts = 8 }) }
  raises({ "MoE layer 1", "MoE layer 2" }, layers[rank % 2 + 1], moe.ones { 3, 4 })
end)

test("ranks may use different parameters around their collectives", function()
  local layer = layer_under { expert = 2, bucket_bytes = 8 }
  local first, heads = nn.Linear(4, 4), { nn.Linear(4, 1), nn.Linear(4, 1) }
  local optimizer = moe.optim.SGD { first, layer, heads }
  optimizer:accumulate(
    { moe.ones { 1, 4 } },
    function(x) return heads[rank % 2 + 1](world:all_gather((layer(first(x))))):mean() end
  )
  close(heads[1].bias.grad, { 0.5 })
  close(heads[2].bias.grad, { 0.5 })
end)

test("accumulate gives another optimizer's parameters the same mean, and an empty step no gradients", function()
  local layer, other = layer_under { expert = 2 }, nn.Parameter { 1 }
  local optimizer, second = moe.optim.SGD(layer), moe.optim.SGD { other }
  other.grad = moe.tensor { 100 }
  optimizer:accumulate(
    { 1, 2 },
    function(i) return layer(moe.ones { 1, 4 }):sum() + other:sum() * i, i * (rank + 1) end
  )
  second:reduce_gradients()
  close(other.grad, { 100 + 5 / 3 })
  optimizer:accumulate({ 1, 2 }, function() return layer(moe.ones { 0, 4 }):mean(), 0 end)
  assert.same({}, { layer.gate.weight.grad, layer.experts.w_up.grad })
end)

test("a bad label on one rank stops the step on all, wherever it comes out", function()
  local layer = layer_under { expert = 2 }
  local optimizer = moe.optim.SGD(layer)
  local function step(label)
    optimizer:accumulate({ 1 }, function() return moe.cross_entropy(layer(moe.ones { 1, 4 }), ids { label }) end):item()
    optimizer:step():item()
  end
  step(0)
  raises("label 9 is out of range", step, rank == 1 and 9 or 0)
  step(0)
  assert.equal(2, (optimizer:step_counts()))
end)

harness.finish()
