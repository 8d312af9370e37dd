-- Gemma 4's layer. Each branch has a norm on both sides, the experts run beside a dense MLP, the last layers may read
-- the keys and values of earlier ones, and each layer may get an embedding of the token of its own.
local Attention = require "moe.models.decoder.attention"
local DecoderLayer = require "moe.models.decoder.layer"
local activations = require "moe.nn.activations"
local blocks = require "moe.models.decoder.blocks"
local check = require "moe.util.check"
local core = require "moe.core"
local nn = require "moe.nn"
local parameter = require "moe.nn.parameter"

local function linear(from, to, place) return nn.Linear(from, to, check.merge(place, { bias = false })) end

-- ---- Attention

local GemmaAttention = Attention:extend("Attention")

-- `call.shared` holds the keys and values that go from one layer to another, by layer type.
function GemmaAttention:_keys_and_values(x, call, visible)
  if not self.k_proj then return unpack(call.shared[self._type]) end
  local projected = self.k_proj(x)
  local k = self:_heads(projected, call, self.k_norm, self.rotary)
  local v = self:_heads(self.v_proj and self.v_proj(x) or projected, call, self.v_norm)
  k, v = call:with_cached(self.k_proj, k, visible), call:with_cached(self.v_norm, v, visible)
  if self._shares then call.offered = { [self._type] = { k, v } } end
  return k, v
end

local function first_reader(config) return config.num_hidden_layers - config.num_kv_shared_layers end

-- The last layer of this type that has keys of its own.
local function source_for(config, kind)
  for id = first_reader(config) - 1, 0, -1 do
    if config.layer_types[id + 1] == kind then return id end
  end
  check.fail("Decoder: num_kv_shared_layers leaves no %s layer with keys of its own", kind)
end

local function new_attention(config, layer)
  local is_full, source = layer.type == "full_attention", source_for(config, layer.type)
  local sizes = is_full and { head_dim = config.global_head_dim, num_kv_heads = config.num_global_key_value_heads }
    or {}
  local attention = blocks.attention(config, layer, sizes, GemmaAttention) --[[@as any]]
  attention._type, attention._shares = layer.type, layer.id == source and config.num_kv_shared_layers > 0
  if layer.id > source then
    attention.k_proj, attention.v_proj, attention.k_norm = nil, nil, nil
    return attention
  end
  attention.v_norm = nn.RMSNorm(attention.head_dim, { eps = config.rms_norm_eps, elementwise_affine = false })
  if is_full and config.attention_k_eq_v then attention.v_proj = nil end
  return attention
end

-- ---- The layer

local Layer = DecoderLayer:extend("Gemma4DecoderLayer")

local function add_experts(self, config, layer)
  self.post_feedforward_layernorm_1 = blocks.norm(config, layer)
  self.router_norm = blocks.norm(config, layer, { elementwise_affine = false })
  self.router_scale = parameter.placed(layer.place, { config.hidden_size }, { constant = 1 })
  self.pre_feedforward_layernorm_2 = blocks.norm(config, layer)
  self.mlp = blocks.feed_forward(config, layer)
  self.post_feedforward_layernorm_2 = blocks.norm(config, layer)
end

function Layer:init(config, layer)
  self.input_layernorm = blocks.norm(config, layer)
  self.self_attn = new_attention(config, layer)
  self.post_attention_layernorm = blocks.norm(config, layer)
  self.pre_feedforward_layernorm = blocks.norm(config, layer)
  self._mlp_widening = config.use_double_wide_mlp and layer.id >= first_reader(config) and 2 or 1
  self[layer.policy and "dense_mlp" or "mlp"] = blocks.mlp(config, layer, self._mlp_widening * config.intermediate_size)
  if layer.policy then add_experts(self, config, layer) end
  self.post_feedforward_layernorm = blocks.norm(config, layer)
  if config.hidden_size_per_layer_input > 0 then
    self.layer_id = layer.id
    self.per_layer_input_gate = linear(config.hidden_size, config.hidden_size_per_layer_input, layer.place)
    self.per_layer_projection = linear(config.hidden_size_per_layer_input, config.hidden_size, layer.place)
    self.post_per_layer_input_norm = blocks.norm(config, layer)
  end
  self:register_buffer("layer_scalar", core.ones({ 1 }, layer.place.dtype, layer.place.device, 1))
end

local function feed_forward(self, x, call)
  local normed = self.pre_feedforward_layernorm(x)
  if not self.dense_mlp then return (self.mlp(normed, call.routing)) end
  local router_input = self.router_norm(x):float() * (self.router_scale:float() / math.sqrt(x:size(3)))
  local routed =
    self.mlp(self.pre_feedforward_layernorm_2(x), check.merge(call.routing, { router_input = router_input }))
  return self.post_feedforward_layernorm_1(self.dense_mlp(normed)) + self.post_feedforward_layernorm_2(routed)
end

local GELU = { activation = "gelu_tanh" }

-- Keys and values for later layers leave as a result, since only results get a gradient under recompute.
function Layer:forward(x, call)
  call.offered = nil
  x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), call))
  x = x + self.post_feedforward_layernorm(feed_forward(self, x, call))
  if self.per_layer_input_gate then
    local gated = activations.apply(GELU, self.per_layer_input_gate(x), call.extra_inputs:select(3, self.layer_id + 1))
    x = x + self.post_per_layer_input_norm(self.per_layer_projection(gated))
  end
  return x * self.layer_scalar, call.offered
end

-- ---- The embeddings for each layer

local PerLayerInputs = nn.Module:extend("PerLayerInputs")

function PerLayerInputs:init(config, place)
  local width, rows = config.num_hidden_layers * config.hidden_size_per_layer_input, config.vocab_size_per_layer_input
  self.embed_tokens = nn.Embedding(rows, width, check.merge(place, { std = 0.02 }))
  local pad = config.pad_token_id
  self.embed_tokens.padding_idx = pad and pad >= -rows and pad < rows and pad % rows or nil
  self.projection = linear(config.hidden_size, width, place)
  self.norm = nn.RMSNorm(config.hidden_size_per_layer_input, check.merge(place, { eps = config.rms_norm_eps }))
end

-- Gives [batch, positions, layers, width].
function PerLayerInputs:forward(input_ids, embedded)
  local width = #self.norm.weight
  local shape = { #embedded, embedded:size(2), #self.projection.weight / width, width }
  local projected = self.norm((self.projection(embedded) / math.sqrt(embedded:size(3))):view(shape))
  return (projected + self.embed_tokens(input_ids):view(shape) * math.sqrt(width)) / math.sqrt(2)
end

local function per_layer_inputs(config, place)
  return config.hidden_size_per_layer_input > 0 and PerLayerInputs(config, place) or nil
end

return { Layer = Layer, per_layer_inputs = per_layer_inputs }
