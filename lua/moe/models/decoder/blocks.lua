-- The parts of a decoder, each built from its config.
local Attention = require "moe.models.decoder.attention"
local check = require "moe.util.check"
local grouped_topk = require "moe.routing.presets.grouped_topk"
local nn = require "moe.nn"
local presets = require "moe.routing.presets"
local shardings = require "moe.experts.parallel.sharding"

---What one layer of a decoder is built from, beside the config.
---@class moe.LayerPlace
---@field id integer From 0.
---@field type? string Its entry in `layer_types`.
---@field place { dtype: moe.DType, device: string? } Options for each of its modules.
---@field rotary moe.nn.RotaryEmbedding The model's, or that of this type of layer.
---@field policy? moe.Policy Absent in a dense layer.
---@field family moe.Family

local blocks = {}

local function options_of(choice, ...) return type(choice) == "function" and choice(...) or choice or {} end

local function norm_options(config) return { eps = config.rms_norm_eps, zero_centered = config.zero_centered_norm } end

---@param config table
---@param layer { place: table }
---@param options? table
---@return moe.nn.RMSNorm
function blocks.norm(config, layer, options)
  return nn.RMSNorm(config.hidden_size, check.merge(layer.place, norm_options(config), options))
end

local function rotary_with(config, head_dim, theta, scaling, device)
  return nn.RotaryEmbedding {
    dim = math.floor(head_dim * config.partial_rotary_factor),
    rope_theta = theta,
    rope_scaling = scaling or nil,
    interleaved = config.rope_interleave,
    device = device,
  }
end

---One for the model, or with `rope_parameters` one for each type of layer.
---@param config table
---@param device? string
---@return moe.nn.RotaryEmbedding|table<string, moe.nn.RotaryEmbedding>
function blocks.rotary(config, device)
  if not config.rope_parameters then
    return rotary_with(config, config.head_dim, config.rope_theta, config.rope_scaling, device)
  end
  local by_type = {}
  for kind in pairs(check.set(table.concat(config.layer_types, " "))) do
    local scaling =
      check.merge(check.value("Decoder", "rope_parameters." .. kind, "table", config.rope_parameters[kind]))
    local theta, head_dim = scaling.rope_theta, kind == "full_attention" and config.global_head_dim or config.head_dim
    scaling.rope_theta = nil
    by_type[kind] =
      rotary_with(config, head_dim, theta, (scaling.rope_type or "default") ~= "default" and scaling, device)
  end
  return by_type
end

---@param config table
---@param layer moe.LayerPlace
---@param changes? table Options of nn.GroupedQueryAttention. With `rotary = false` it has none.
---@param class? any A subclass of the usual one.
---@return moe.nn.GroupedQueryAttention
function blocks.attention(config, layer, changes, class)
  local options = check.merge(layer.place, {
    d_model = config.hidden_size,
    num_heads = config.num_attention_heads,
    num_kv_heads = config.num_key_value_heads,
    head_dim = config.head_dim,
    rotary = layer.rotary,
    chunk_size = layer.type == "chunked_attention" and config.attention_chunk_size or nil,
    qk_norm = config.qk_norm or nil,
    norm = config.qk_norm and norm_options(config) or nil,
    bias = config.qkv_bias,
    output_bias = config.attention_bias,
  }, options_of(layer.family.attention, config, layer), changes)
  options.rotary = options.rotary or nil
  return (class or Attention)(options, config, not layer.type or layer.type == "sliding_attention")
end

---@param config table
---@param layer moe.LayerPlace
---@param width integer
---@return moe.nn.MLP
function blocks.mlp(config, layer, width)
  local options = { d_model = config.hidden_size, d_ff = width, activation = config.activation, bias = config.mlp_bias }
  return nn.MLP(check.merge(layer.place, options, { gated = true }))
end

-- Unlike those of nn.MoE's own, these shared experts may have biases that the routed ones lack.
local function add_shared_experts(moe, config, layer, is_gated)
  moe.shared_experts = blocks.mlp(config, layer, config.shared_expert_intermediate_size)
  moe.shared_expert_gate = is_gated and nn.Linear(config.hidden_size, 1, check.merge(layer.place, { bias = false }))
    or nil
end

---An MoE layer, or a dense one where the layer has no policy.
---@param config table
---@param layer moe.LayerPlace
---@return moe.nn.MLP|moe.nn.MoE
function blocks.feed_forward(config, layer)
  if not layer.policy then
    return blocks.mlp(config, layer, config.intermediate_size_mlp or config.intermediate_size)
  end
  local options = check.merge(layer.place, {
    d_model = config.hidden_size,
    d_ff = config.moe_intermediate_size,
    num_experts = config.num_experts,
    activation = config.activation,
    gated = true,
    policy = layer.policy,
    parallel = shardings.mode_for(config.num_experts),
  }, options_of(layer.family.experts, config))
  local is_gated = options.shared_expert_gate
  options.shared_expert_gate = nil
  local moe = nn.MoE(options)
  if config.shared_expert_intermediate_size > 0 then add_shared_experts(moe, config, layer, is_gated) end
  return moe
end

---The policy that a config describes.
---@param config table
---@return moe.Policy
function blocks.policy(config)
  local options = {
    top_k = config.num_experts_per_tok,
    norm_topk_prob = config.norm_topk_prob,
    -- transformers takes the mean of the layers' balance losses, and `collect` their sum.
    aux_loss_coef = config.router_aux_loss_coef / math.max(1, config.num_hidden_layers - #config.mlp_only_layers),
  }
  local is_plain = config.scoring_func == "softmax" and config.n_group == 1 and config.routed_scaling_factor == 1
  if is_plain and not config.use_expert_bias then return presets.topk(options) end
  for name in ("scoring_func n_group topk_group group_score use_expert_bias routed_scaling_factor"):gmatch("%S+") do
    options[name] = config[name]
  end
  -- A policy with no bias learns the number of experts only when it first runs.
  grouped_topk.check_groups("grouped_topk", options, config.num_experts)
  return presets.grouped_topk(check.merge(options, { norm_eps = config.topk_norm_eps }))
end

return blocks
