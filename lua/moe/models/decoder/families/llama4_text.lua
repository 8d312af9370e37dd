local Attention = require "moe.models.decoder.attention"
local blocks = require "moe.models.decoder.blocks"
local settings = require "moe.models.decoder.settings"

-- Where a layer knows no positions, its queries grow with the length of the context, so that it stays sharp.
local TunedAttention = Attention:extend("Attention")

function TunedAttention:_queries(projected, call)
  local config = self._config
  local growth = ((call:indices() + 1):float() / config.floor_scale):floor():log1p() * config.attn_scale + 1
  return (Attention._queries(self, projected, call) * growth:unsqueeze(2)):to(projected.dtype)
end

-- Despite its name, no_rope_layers has a 1 for each layer that has rotary positions.
local function attention(c, layer)
  if c.no_rope_layers[layer.id + 1] == 0 then
    return blocks.attention(c, layer, { rotary = false }, c.attn_temperature_tuning and TunedAttention or nil)
  end
  local norm = { eps = c.rms_norm_eps, elementwise_affine = false }
  return blocks.attention(c, layer, c.use_qk_norm and { qk_norm = "head", norm = norm, norm_after_rotary = true } or {})
end

local function derive(c, owner)
  if not (c.no_rope_layers and c.no_rope_layers[1]) then
    c.no_rope_layers = settings.by_layer(c, function(id) return (id + 1) % c.no_rope_layer_interval == 0 and 0 or 1 end)
  end
  settings.check_by_layer(owner, c, "no_rope_layers", { 0, 1 })
  c.layer_types = c.layer_types
    or settings.by_layer(
      c,
      function(id)
        return c.attention_chunk_size and c.no_rope_layers[id + 1] == 1 and "chunked_attention" or "full_attention"
      end
    )
  c.moe_layers = c.moe_layers
    or settings.layers_where(c, function(id) return (id + 1) % c.interleave_moe_layer_step == 0 end)
  local is_sparse = settings.layer_set(owner, "moe_layers", c.moe_layers)
  c.mlp_only_layers = settings.layers_where(c, function(id) return not is_sparse[id] end)
  c.shared_expert_intermediate_size = c.intermediate_size
end

return {
  class = "Llama4ForCausalLM",
  wrapper = "llama4",
  settings = {
    attention_bias = false,
    head_dim = 128,
    use_qk_norm = true,
    attention_chunk_size = 8192,
    layer_types = false,
    no_rope_layers = false,
    no_rope_layer_interval = 4,
    attn_temperature_tuning = true,
    floor_scale = 8192,
    attn_scale = 0.1,
    max_position_embeddings = 131072,
    rope_theta = 5e5,
    rms_norm_eps = 1e-5,
    intermediate_size_mlp = 16384,
    moe_layers = false,
    interleave_moe_layer_step = 1,
    num_experts = 16,
    num_experts_per_tok = 1,
    router_aux_loss_coef = 0.001,
  },
  options = {
    use_qk_norm = { "boolean" },
    no_rope_layers = { "table" },
    no_rope_layer_interval = { "count" },
    attn_temperature_tuning = { "boolean" },
    floor_scale = { "positive" },
    attn_scale = { "number" },
    intermediate_size_mlp = { "count" },
    moe_layers = { "table" },
    interleave_moe_layer_step = { "count" },
  },
  fixed = { rope_interleave = true, scoring_func = "sigmoid", norm_topk_prob = false },
  layer_types = { "chunked_attention", "full_attention" },
  derive = derive,
  mixer = attention,
  experts = { apply_router_weight_on_input = true },
  aliases = { num_experts = { "num_local_experts" } },
  absent = { num_key_value_heads = 8 },
  keys = "router_jitter_noise for_llm_compressor cache_implementation",
  read = function(stored) -- The first files have a number here.
    local tuning = stored.attn_temperature_tuning
    if type(tuning) == "number" then stored.attn_temperature_tuning = tuning ~= 0 end
  end,
  stored_experts = "transposed",
  names = {
    mlp = "feed_forward",
    ["mlp.gate"] = "feed_forward.router",
    ["mlp.shared_experts"] = "feed_forward.shared_expert",
  },
}
