-- A rank's memory and traffic in training, worked out from a model's shapes. docs/sharding.md has the formulas.
local attributes = require "moe.tensor.attributes"
local check = require "moe.util.check"
local dtypes = require "moe.tensor.dtypes"
local meshes = require "moe.distributed.mesh"
local parameter = require "moe.nn.parameter"
local schemas = require "moe.util.schemas"
local tree = require "moe.nn.tree"

local OWNER = "parallel.estimate"

local OPTIONS = {
  ranks = { "count", 1 },
  expert = { "count", 1 },
  tensor = { "count", 1 },
  shard_optimizer = { "boolean", false },
  reduce_dtype = { { "float32", "bfloat16" }, "float32" },
  moments = { "natural", 2 },
  tokens = { "natural", 0 },
  top_k = { "count" },
  recompute = { "boolean", false },
}
schemas.register(OPTIONS, "moe.parallel.estimate")

local FLOAT32 = 4

local function bytes_of(dtype) return dtypes.traits[dtype].size end

-- Its parameters are placeholders, and the layers that it shards must not count among those of the running mesh.
local function without_weights(build)
  local mesh = meshes.if_any() or { layers_spread = 0 }
  local count = mesh.layers_spread
  local function restore() mesh.layers_spread = count end
  local model = check.finally(restore, pcall(parameter.with_shapes_only, build))
  if not tree.is_module(model) then
    check.fail("%s: the function must return a module, not %s", OWNER, check.describe(model))
  end
  return model
end

local function is_stacked(module) return getmetatable(module) == "moe.Experts" end

local function check_divides(count, o)
  if count % o.expert ~= 0 then check.fail("%s: expert = %d does not divide %d experts", OWNER, o.expert, count) end
end

-- Calls `visit` with each parameter, the number like it in the whole model, and into how many parts the layout cuts it.
local function each_parameter(model, o, visit)
  local seen = {}
  for _, member in ipairs(tree.members(model, { buffer = true, transient = true })) do
    seen[member.value] = true
  end
  local function walk(value, owner, copies, parts)
    if seen[value] then return end
    seen[value] = true
    if check.is_tensor(value) then
      if not attributes.get(value).is_stack then return visit(value, copies, parts) end
      check_divides(#value, o)
      return visit(value, copies, o.expert * (is_stacked(owner) and value ~= owner.b_down and o.tensor or 1))
    end
    local is_module = tree.is_module(value)
    if not (is_module or type(value) == "table" and not getmetatable(value)) then return end
    -- Of a list of modules as experts, a running rank has built only its own.
    if is_module and value._held then
      check_divides(value.num_experts, o)
      copies, parts = value.num_experts / #value._held, o.expert
    end
    local body = type(value) == "userdata" and debug.getfenv(value) or value
    for _, key in ipairs(tree.keys(body)) do
      walk(body[key], value, copies, parts)
    end
  end
  walk(model, nil, 1, 1)
end

-- The chance that at least one of a token's experts is on a given rank, if all are chosen equally often.
local function chance_of_rank(experts, o)
  local elsewhere, none = experts - experts / o.expert, 1
  for chosen = 0, math.min(o.top_k, experts) - 1 do
    none = none * math.max(0, elsewhere - chosen) / (experts - chosen)
  end
  return 1 - none
end

local function token_bytes(model, o)
  if o.tokens == 0 or o.expert * o.tensor == 1 then return 0 end
  if not o.top_k then check.fail("%s: give top_k with tokens", OWNER) end
  local bytes = 0
  for name, module in model:named_modules() do
    if module._held or module.weight and check.is_tensor(module.weight) and attributes.get(module.weight).is_stack then
      check.fail("%s: %s are experts of your own, whose traffic it cannot tell; leave tokens out", OWNER, name)
    elseif is_stacked(module) then
      local to_each = o.tokens * chance_of_rank(module.num_experts, o)
      local rows = (o.expert - 1) * to_each + (o.tensor - 1) * o.expert * to_each
      local one_pass = 2 * module.w_up:size(3) * bytes_of(module.w_up.dtype) + 8 * o.top_k
      bytes = bytes + rows * one_pass * (o.recompute and 3 or 2)
    end
  end
  return bytes
end

---What one rank holds and sends, in bytes. Activations and the buckets under way come on top.
---@class moe.ParallelEstimate
---@field parameters number How many the rank holds.
---@field weights number
---@field state number Its moments and master weights.
---@field between_steps number Both, with the gradients that a step leaves.
---@field during_backward number Both, with whole gradients, as while micro-batches are added up.
---@field gradients_sent number In a step.
---@field parameters_sent number
---@field tokens_sent number
---@field bytes_sent number All three.

---@class moe.ParallelEstimateOptions
---@field ranks? integer
---@field expert? integer As for `init`, and so are the next three.
---@field tensor? integer
---@field shard_optimizer? boolean
---@field reduce_dtype? "float32"|"bfloat16"
---@field moments? integer The optimizer's numbers for each parameter: 2 for AdamW, and about 1 for Muon.
---@field tokens? integer Those of one rank in a step, over all its micro-batches.
---@field top_k? integer
---@field recompute? boolean Whether each MoE layer runs again in the backward pass, with its exchange.

---Works out a rank's memory and traffic in training under a layout, which need not be the running one. It assumes that
---every parameter trains with a dense gradient, that routing is even, and that no layer sets its own `parallel`.
---@param build fun(): moe.Module Makes the model, whose layers take no memory here.
---@param options? moe.ParallelEstimateOptions
---@return moe.ParallelEstimate
return function(build, options)
  check.value(OWNER, "the first argument, which builds the model,", "callable", build)
  if tree.is_module(build) then check.fail("%s: expected a function that builds the model, got a module", OWNER) end
  local o = check.options(OWNER, OPTIONS, options)
  if o.ranks % (o.expert * o.tensor) ~= 0 then
    check.fail("%s: expert = %d times tensor = %d does not divide %d ranks", OWNER, o.expert, o.tensor, o.ranks)
  end
  local model, kept_gradients = without_weights(build), 0
  local e = { parameters = 0, weights = 0, state = 0, gradients_sent = 0, parameters_sent = 0 }
  each_parameter(model, o, function(tensor, copies, parts)
    if not tensor:is_floating_point() then return end
    local count, replicas, size = tensor:numel() * copies / parts, o.ranks / parts, bytes_of(tensor.dtype)
    local own, others = o.shard_optimizer and count / replicas or count, count * (replicas - 1) / replicas
    e.parameters, e.weights = e.parameters + count, e.weights + count * size
    e.state = e.state + own * FLOAT32 * (o.moments + (size < FLOAT32 and 1 or 0))
    kept_gradients = kept_gradients + own * FLOAT32
    e.gradients_sent = e.gradients_sent + others * bytes_of(o.reduce_dtype) * (o.shard_optimizer and 1 or 2)
    e.parameters_sent = e.parameters_sent + (o.shard_optimizer and others * size or 0)
  end)
  e.between_steps = e.weights + e.state + kept_gradients
  e.during_backward = e.weights + e.state + e.parameters * FLOAT32
  e.tokens_sent = token_bytes(model, o)
  e.bytes_sent = e.gradients_sent + e.parameters_sent + e.tokens_sent
  return e
end
