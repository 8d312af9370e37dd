-- Turning dense feed-forward layers into MoE layers whose experts start as copies of them.
local MLP = require "moe.nn.mlp"
local MoE = require "moe.experts.layer"
local autograd = require "moe.autograd"
local check = require "moe.util.check"
local core = require "moe.core"
local schemas = require "moe.util.schemas"
local shardings = require "moe.experts.parallel.sharding"
local slices = require "moe.formats.slices"
local topk = require "moe.routing.presets.topk"
local tree = require "moe.nn.tree"

local OPTIONS = {
  num_experts = { "count", 8 },
  top_k = { "count" },
  aux_loss_coef = { "nonnegative" },
  policy = { "any" },
  layers = { "any" },
}
schemas.register(OPTIONS, "moe.upcycle")

local PROJECTIONS = { gate = "fc_gate", up = "fc1", down = "fc2" }

-- Each MLP that is no part of an MoE layer, with its name and all the places that hold it.
local function find_mlps(model)
  local names, mlps, of_module, seen = {}, {}, {}, {}
  for name, module in model:named_modules() do
    names[module] = name
  end
  local function visit(holder)
    if seen[holder] or getmetatable(holder) == MoE then return end
    seen[holder] = true
    for _, key in ipairs(tree.keys(holder)) do
      local value = holder[key]
      if getmetatable(value) == MLP then
        of_module[value] = of_module[value] or { module = value, name = names[value], places = {} }
        if #of_module[value].places == 0 then mlps[#mlps + 1] = of_module[value] end
        table.insert(of_module[value].places, { holder, key })
      elseif type(value) == "table" and (tree.is_module(value) or not getmetatable(value)) then
        visit(value)
      end
    end
  end
  visit(model)
  return mlps
end

-- A layer's id is the first number in its name, as in "layers.3.mlp".
local function choose(mlps, layers)
  local chosen, unmet = {}, {}
  for _, id in pairs(type(layers) == "table" and layers or {}) do
    unmet[check.value("upcycle", "each of layers", "natural", id)] = true
  end
  local listed = check.merge(unmet)
  for _, mlp in ipairs(mlps) do
    local id = tonumber(mlp.name:match("%f[%w_]%d+%f[^%w_]"))
    if not layers or listed[id] or (type(layers) == "function" and layers(id, mlp.name)) then
      for _, field in pairs(PROJECTIONS) do
        local is_adapted = mlp.module[field] and mlp.module[field].lora
        if is_adapted then check.fail("upcycle: %s has an adapter; call moe.lora.merge first", mlp.name) end
      end
      chosen[#chosen + 1], unmet[id or false] = mlp, nil
    end
  end
  if next(unmet) then check.fail("upcycle: layer %d has no dense MLP", check.sorted_keys(unmet)[1]) end
  if #chosen == 0 then check.fail("upcycle: no moe.nn.MLP within the model is left to turn into experts") end
  return chosen
end

local function policy_of(o, layer_count)
  if o.policy and (o.top_k or o.aux_loss_coef) then
    check.fail("upcycle: top_k and aux_loss_coef set up the default policy, so they cannot go with `policy`")
  end
  if o.policy then return o.policy end
  local top_k = o.top_k or math.min(2, o.num_experts)
  if top_k > o.num_experts then check.fail("upcycle: top_k is %d, but there are %d experts", top_k, o.num_experts) end
  return topk { top_k = top_k, norm_topk_prob = true, aux_loss_coef = (o.aux_loss_coef or 0.01) / layer_count }
end

-- Fills stacked weights, or this rank's slice of them, with copies of one.
local function replicate(stacked, dense)
  local slice, values = slices.of(stacked), dense:unsqueeze(1)
  if slice and slice.dim > 1 then
    local positions = {}
    for _, run in ipairs(slices.runs(slice)) do
      positions[#positions + 1] = values:narrow(slice.dim, run[1] + 1, run[2])
    end
    values = core.cat(positions, slice.dim)
  end
  stacked:copy_(values)
  stacked:requires_grad_(dense.requires_grad)
end

local function as_experts(mlp, num_experts, policy)
  local down = mlp.fc2.weight
  local layer = MoE {
    d_model = down:size(1),
    d_ff = down:size(2),
    num_experts = num_experts,
    policy = policy,
    activation = mlp.activation,
    swiglu_limit = mlp.swiglu_limit,
    swiglu_alpha = mlp.swiglu_alpha,
    gated = mlp.fc_gate ~= nil,
    bias = mlp.fc2.bias ~= nil,
    dropout = mlp.dropout,
    output_dropout = mlp.output_dropout,
    parallel = shardings.mode_for(num_experts),
    dtype = down.dtype,
    device = down.device,
  }
  for name, field in pairs(PROJECTIONS) do
    local linear = mlp[field]
    if linear then replicate(layer.experts["w_" .. name], linear.weight) end
    if linear and linear.bias then replicate(layer.experts["b_" .. name], linear.bias) end
  end
  return layer:train(mlp.training)
end

---@class moe.UpcycleOptions
---@field num_experts? integer
---@field top_k? integer 2 by default.
---@field aux_loss_coef? number The weight of the mean of the new layers' balance losses: 0.01 by default.
---@field policy? moe.Policy In place of those two. The output stays the same if each token's weights sum to 1.
---@field layers? integer[]|fun(id: integer?, name: string): boolean The layers' ids, or a test. By default, all.

---Replaces a model's dense MLPs, in place, with MoE layers that at first give the same output. Make the optimizer
---afterwards.
---@generic T: moe.Module
---@param model T
---@param options? moe.UpcycleOptions
---@return T model
---@return moe.nn.MoE[] layers The new ones.
return function(model, options)
  local o, layers = check.options("upcycle", OPTIONS, options), {}
  if type(model) ~= "table" or not tree.is_module(model) then
    check.fail("upcycle: expected a model, got %s", check.describe(model))
  end
  if type(o.layers) ~= "function" then check.value("upcycle", "layers, unless a function,", "table", o.layers or {}) end
  local chosen = choose(find_mlps(model), o.layers)
  local policy = policy_of(o, #chosen)
  for i, mlp in ipairs(chosen) do
    layers[i] = autograd.no_grad(as_experts, mlp.module, o.num_experts, policy)
  end
  for i, mlp in ipairs(chosen) do
    for _, place in ipairs(mlp.places) do
      place[1][place[2]] = layers[i]
    end
  end
  return model, layers
end
