-- From config.json to the options of a model. In `stored`, false stands for null.
local check = require "moe.util.check"
local config_keys = require "moe.hf.config_keys"
local families = require "moe.models.decoder.families"
local read_rope = require "moe.hf.rope_config"
local resolve = require "moe.models.decoder.resolve"
local vit = require "moe.models.vit"

local config = {}

local refuse = config_keys.refuse

---Those of some values that a family has a setting for. False means "not set", unless the setting takes it.
---@param family moe.Family
---@param values table
---@return table
function config.family_options(family, values)
  local options = { model_type = family.model_type }
  for name in pairs(family.settings) do
    local kind = family.options[name][1]
    if values[name] or kind == "boolean" or kind == "any" then options[name] = values[name] end
  end
  if values.rope_scaling == false and family.settings.rope_scaling then
    options.rope_scaling = { rope_type = "default" }
  end
  return options
end

local function check_attention(path, stored, resolved, family)
  if stored.use_sliding_window and family.settings.sliding_window == nil then
    refuse(path, "use_sliding_window", true)
  end
  local kind = resolved.sliding_window and "sliding_attention" or "full_attention"
  for _, given in
    pairs(check.value(path, "layer_types", "table", not resolved.layer_types and stored.layer_types or {}))
  do
    if given ~= kind then refuse(path, "layer_types", given) end
  end
  if stored.is_causal == false then refuse(path, "is_causal", false) end
end

-- In a family without windows, transformers still cuts its KV cache to `sliding_window`, though only when generating.
local function check_stray_window(path, stored, resolved, family)
  local window = stored.sliding_window
  if not window or resolved.sliding_window or check.set(family.keys).sliding_window or stored.layer_types then
    return
  end
  if type(window) ~= "number" or window < resolved.max_position_embeddings then
    refuse(path, ("in a %s model, sliding_window"):format(stored.model_type), window)
  end
end

-- transformers writes an infinite number as an object, and reads both forms.
local function is_infinite(value)
  return (type(value) == "table" and value.__float__ == "Infinity") or value == math.huge
end

local ACTIVATIONS = { silu = "silu", swish = "silu", gelu_pytorch_tanh = "gelu_tanh" }

local function decoder_options(path, stored, family)
  stored = check.merge(stored)
  if family.read then family.read(stored, path) end
  config_keys.refuse_unsupported(path, stored, family.settings)
  stored = check.merge(family.absent, families.without_aliases(family, stored))
  read_rope(path, stored, family)
  if is_infinite(stored.clip_qkv) then stored.clip_qkv = nil end
  local options = config.family_options(family, stored)
  local resolved = resolve(path, options)
  check_attention(path, stored, resolved, family)
  check_stray_window(path, stored, resolved, family)
  if stored.hidden_act and ACTIVATIONS[stored.hidden_act] ~= resolved.activation then
    refuse(path, "hidden_act", stored.hidden_act)
  end
  return options
end

local function vit_options(path, stored)
  config_keys.refuse_unsupported(path, stored, {})
  local options = {}
  for name, rule in pairs(vit.OPTIONS) do
    if stored[name] or rule[1] == "boolean" then options[name] = stored[name] end
  end
  if type(stored.id2label) == "table" then options.num_labels = #check.sorted_keys(stored.id2label) end
  if options.hidden_act == "swish" then options.hidden_act = "silu" end
  options.dtype, options.device = nil, nil
  options = check.options(path, vit.OPTIONS, options)
  if stored.is_causal then refuse(path, "is_causal", true) end
  local head_dim = options.hidden_size / options.num_attention_heads
  if (stored.head_dim or head_dim) ~= head_dim then refuse(path, "head_dim", stored.head_dim) end
  return options
end

---The options of moe.models.ViT or Decoder. It refuses what would change the numbers and is not built.
---@param path string
---@param stored table
---@return table
function config.options(path, stored)
  if stored.model_type == "vit" then return vit_options(path, stored) end
  return decoder_options(path, stored, families.get(path, stored.model_type))
end

return config
