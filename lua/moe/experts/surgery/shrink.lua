-- Giving one MoE layer fewer experts.
local Experts = require "moe.experts.stacked"
local Gate = require "moe.experts.gate"
local check = require "moe.util.check"
local dispatch = require "moe.experts.dispatch"
local policies = require "moe.routing.policy"
local parameter = require "moe.nn.parameter"
local remade_policy = require "moe.experts.surgery.remade_policy"
local shardings = require "moe.experts.parallel.sharding"
local slices = require "moe.distributed.slices"
local tree = require "moe.nn.tree"

local shrink = {}

---Raises unless the layer can be left with `count` experts.
---@param owner string
---@param name string
---@param layer moe.nn.MoE
---@param count integer
function shrink.check(owner, name, layer, count)
  local function refuse(format, ...) check.fail("%s: the layer '%s' " .. format, owner, name, ...) end
  if getmetatable(layer.experts) ~= "moe.Experts" or getmetatable(layer.gate) ~= "moe.Gate" or layer._zero_experts then
    refuse("has experts or a gate other than moe.Experts and moe.Gate of one size")
  end
  local policy, settings = policies.describe(layer.policy)
  if not remade_policy.is_possible(layer.policy) then
    refuse("has the policy %s, whose state is for its present experts", policy)
  end
  if layer.experts.lora_up or layer.experts.lora_down or layer.gate.lora then
    refuse("has an adapter; call moe.lora.merge first")
  end
  if count > layer.experts.num_experts then refuse("has only %d experts", layer.experts.num_experts) end
  settings = check.merge({ top_k = 1, n_group = 1, topk_group = 1 }, settings)
  if count % settings.n_group ~= 0 or settings.n_group > 1 and count < 2 * settings.n_group then
    refuse("has %d groups of experts, which must keep the same number, and at least 2 each", settings.n_group)
  end
  local within_reach = count * settings.topk_group / settings.n_group
  if settings.top_k > within_reach then
    refuse("routes each token to %d experts, which is more than %d", settings.top_k, within_reach)
  end
end

local function fewer_experts(old, count)
  local down, sharding = old.w_down, dispatch.sharding_of(old)
  local _, d_model, d_ff = unpack(down:placement().whole)
  local is_clamped = old.activation == "clamped_swiglu"
  return Experts.new {
    d_model = d_model,
    d_ff = d_ff,
    num_experts = count,
    activation = old.activation,
    swiglu_limit = is_clamped and old.swiglu_limit or nil,
    swiglu_alpha = is_clamped and old.swiglu_alpha or nil,
    gated = old.w_gate ~= nil,
    bias = old.b_down ~= nil,
    dropout = old.dropout,
    output_dropout = old.output_dropout,
    parallel = not sharding and "none" or shardings.mode_for(count, sharding),
    overlap = sharding and sharding.overlap,
    exchange = sharding and sharding.exchange,
    dtype = down.dtype,
    device = down.device,
  }
end

-- Fills each of a new module's own parameters with `change` of the whole of the old one's.
local function fill(new, old, names, change)
  for name in names:gmatch("%S+") do
    local from, to = old[name], new[name]
    if from then
      local values =
        change(slices.is_part(from:placement()) and slices.gather(from:detach(), from:placement()) or from:detach())
      to:detach():copy_(slices.is_part(to:placement()) and slices.own(values, to:placement()) or values)
      to:requires_grad_(from.requires_grad)
    end
  end
  return new:train(old.training)
end

---@param layer moe.nn.MoE
---@param kept moe.Tensor The ids of the experts that stay, with their rows of the gate.
---@param mix? moe.Tensor [kept, experts]: each new expert as a weighted sum of the old ones, in place of a copy.
function shrink.run(layer, kept, mix)
  local function selected(whole) return whole:index_select(1, kept:to(whole.device)) end
  local function mixed(whole)
    return assert(mix):to(whole.device):matmul(whole:float():flatten(2)):view(#kept, unpack(whole:shape(), 2))
  end
  local weight = layer.gate.weight
  local gate =
    Gate.new { d_model = weight:size(2), num_experts = #kept, bias = layer.gate.bias ~= nil, device = weight.device }
  layer:_set_experts(
    fill(gate, layer.gate, "weight bias", selected),
    fill(
      fewer_experts(layer.experts, #kept),
      layer.experts,
      "w_gate b_gate w_up b_up w_down b_down",
      mix and mixed or selected
    )
  )
  local scale = layer.per_expert_scale
  if scale then layer.per_expert_scale = parameter.new(selected(scale:detach())):requires_grad_(scale.requires_grad) end
  if tree.is_module(layer.policy) then remade_policy.prepare(layer, {})(kept) end
end

return shrink
