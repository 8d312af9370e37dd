-- Training under each layout, against one process that holds the whole model and goes through every rank's batch.
--   layouts.lua [quick]
local assert = require "luassert"
local harness = require "spec.distributed.ranks.harness"
local merge = require("moe.util.check").merge
local moe = require "moe"
local support = require "spec.support"

local nn, size, quick = moe.nn, moe.parallel.init().size, arg[1] == "quick"
local WIDTH, EXPERTS, STEPS, LR, MAX_NORM = 6, 12, 3, 0.3, 0.5

local Net = nn.Module:extend("Net")

function Net:init(variant, extra)
  local options = merge({ d_model = WIDTH, d_ff = 7, num_experts = EXPERTS }, variant.layer(), extra)
  self.before, self.layer, self.whole_recompute = nn.Linear(WIDTH, WIDTH), nn.MoE(options), variant.whole_recompute
end

-- The layer runs twice, so that its gradients come in two parts.
function Net:forward(x)
  local function block(input)
    local y, plan = self.layer(input, { token_ids = moe.arange(#input) })
    return input + y, plan.loss
  end
  local run = self.whole_recompute and function(input) return moe.recompute(block, input) end or block
  local hidden, first_loss = run(self.before(x))
  local y, second_loss = run(hidden)
  return y, first_loss + second_loss
end

local function modules()
  local list = {}
  for id = 1, EXPERTS do
    list[id] = id % 5 == 0 and nn.Linear(WIDTH, WIDTH) or nn.MLP { d_model = WIDTH, d_ff = 2 + id % 3 }
  end
  return list
end

local function all_to_the_first(logits, ctx)
  local experts = moe.zeros({ ctx.tokens, 1 }, { dtype = "int64" })
  return moe.route.plan { experts = experts, weights = logits:softmax(-1):gather(-1, experts) }
end

local function preset(name, options)
  return function() return { policy = moe.policy[name](options), bias = true, activation = "gelu" } end
end

-- `per_rank` marks a routing that depends on which tokens are routed together.
local VARIANTS = {
  topk = {
    layer = function()
      return { policy = moe.policy.topk { top_k = 3, aux_loss_coef = 0 }, gated = true, activation = "silu" }
    end,
  },
  swiglu = {
    layer = function()
      return { policy = moe.policy.naive(), activation = "swiglu", gated = true, bias = true, num_shared_experts = 1 }
    end,
  },
  idle_ranks = { layer = function() return { policy = all_to_the_first, bias = true } end },
  modules = { layer = function() return { policy = moe.policy.naive(), experts = modules() } end },
  block_recompute = { layer = preset("naive"), whole_recompute = true },
  hash = { layer = preset("hash") },
  drops = {
    layer = preset("top2", { capacity_factor = 0.5, min_capacity = 1, aux_loss_coef = 0.1, z_loss_coef = 0.01 }),
    per_rank = true,
  },
  dynamic_padding = { layer = preset("top2", { no_drop = true, dynamic_padding = true, dynamic_capacity = 1 }) },
  expert_choice = { layer = preset("expert_choice"), per_rank = true },
  top_p = { layer = preset("top_p"), per_rank = true },
  deepseek_v3 = { layer = preset("deepseek_v3", { top_k = 2, n_group = 3, topk_group = 2, bias_update_rate = 0.05 }) },
}

-- Uneven batches, of which one is empty in the second step.
local function batches_of(step, count)
  local list = {}
  for i = 1, count do
    local rows = step == 2 and i == count and count > 1 and 0 or 2 + (5 * i + 3 * step) % 7
    list[i] = moe.randn { rows, WIDTH }
  end
  return list
end

local function loss_of(model, x)
  local y, routing_loss = model(x)
  return (y:sin():sum() / math.max(1, #x)) + routing_loss, y
end

-- With the batch cut as `mp` cuts it, if the routing depends on that. The mean of the parts' losses is the loss.
local function whole_loss(reference, x, parts)
  if parts == 1 then return loss_of(reference, x) end
  local outputs, routing_loss, taken = {}, 0, 0
  for i = 1, parts do
    local rows = math.floor(#x / parts) + (i <= #x % parts and 1 or 0)
    local y, loss = reference(x:narrow(1, taken + 1, rows))
    outputs[i], routing_loss, taken = y, routing_loss + loss / parts, taken + rows
  end
  local y = moe.cat(outputs)
  return y:sin():sum() / math.max(1, #x) + routing_loss, y
end

-- Dynamic padding follows the batches of one expert group.
local PER_GROUP = { needs = true, calls = true, dynamic_capacity = true }

local function compare(model, reference, field)
  local whole = reference:state_dict()
  for name, own in pairs(model:state_dict()) do
    local got, want = own, whole[name]
    if field then
      got, want = own[field], want[field]
    end
    assert.equal(want == nil, got == nil, name)
    if got and not PER_GROUP[name:match("[^.]*$")] then
      local ok, message = pcall(support.close, got, own:placement() and harness.part_of(want, own) or want, 2e-4, 0.05)
      assert(ok, ("%s %s: %s"):format(name, field or "", message))
    end
  end
end

local function build(layout, variant, extra)
  local mesh = moe.parallel.init(layout)
  moe.seed(7)
  return Net(variant, extra), mesh
end

-- Every rank works out the whole step for the reference, so that their mean is that step too.
local function trains_as_one_rank(layout, variant, recompute, accumulates)
  local reference = build({}, variant)
  local model, mesh = build(layout, variant, { recompute = recompute })
  local settings = { lr = LR, momentum = 0.5, max_grad_norm = MAX_NORM }
  local optimizer, plain = moe.optim.SGD(model, settings), moe.optim.SGD(reference, settings)
  for step = 1, STEPS do
    local batches, tokens, want_loss, want_y, want_x = batches_of(step, mesh.batch_count), 0, 0, nil, nil
    for _, x in ipairs(batches) do
      tokens = tokens + #x
    end
    plain:zero_grad()
    for i, x in ipairs(batches) do
      local input, weight = x:detach():requires_grad_(), accumulates and #x / tokens or 1 / #batches
      local loss, y = whole_loss(reference, input, variant.per_rank and mesh.mp.size or 1);
      (loss * weight):backward()
      want_loss = want_loss + weight * loss:item()
      if i == mesh.batch_rank + 1 then
        want_y, want_x = y, input.grad * #batches
      end
    end

    local input = batches[mesh.batch_rank + 1]:detach():requires_grad_()
    local function forward(x)
      local loss, y = loss_of(model, x)
      support.close(y, want_y, 2e-4)
      return loss, #x
    end
    if accumulates then
      support.close(optimizer:accumulate({ input }, forward), want_loss, 2e-4)
    else
      optimizer:zero_grad()
      forward(input):backward()
    end
    if #input > 0 then support.close(input.grad, want_x, 5e-4) end
    support.close(optimizer:step(), plain:step(), 2e-4)
    compare(model, reference, "grad")
    compare(model, reference)
  end
end

local layouts =
  { { expert = size }, { expert = size, exchange = "padded" }, { tensor = size }, { expert = size, mp = size }, {} }
if size == 4 then
  for _, layout in ipairs {
    { expert = 2 },
    { tensor = 2, mp = 2 },
    { expert = 2, mp = 4, exchange = "padded" },
    { mp = 2 },
    { expert = 2, tensor = 2 },
    { expert = 2, tensor = 2, mp = 2, exchange = "padded" },
  } do
    layouts[#layouts + 1] = layout
  end
end

-- Each variant meets each layout once, and the plainest meets it with every combination of the three switches.
for i, layout in ipairs(layouts) do
  for j, name in ipairs(harness.sorted_keys(VARIANTS)) do
    local first, last = (3 * i + 5 * j) % 8, (3 * i + 5 * j) % 8
    if name == "topk" and not quick then
      first, last = 0, 7
    end
    for switches = first, quick and (i + j) % 3 ~= 0 and -1 or last do
      local overlaps, recomputes, accumulates = switches % 2 == 1, switches % 4 >= 2, switches >= 4
      local chosen = merge(layout, { overlap = overlaps and ((i + j + switches) % 4 < 2 or 3), bucket_bytes = 200 })
      local title = ("%s in layout %d with switches %d"):format(name, i, switches)
      harness.test(title, trains_as_one_rank, chosen, VARIANTS[name], recomputes, accumulates)
    end
  end
end

harness.finish()
