-- Reading a model that transformers has saved.
local Decoder = require "moe.models.decoder"
local schemas = require "moe.util.schemas"
local ViT = require("moe.models.vit").new
local with_origin = require "moe.formats.with_origin"
local check = require "moe.util.check"
local config = require "moe.hf.config"
local config_keys = require "moe.hf.config_keys"
local decoder_layout = require "moe.hf.decoder_layout"
local documents = require "moe.hf.documents"
local expert_cache = require "moe.quantization.expert_cache"
local families = require "moe.models.decoder.families"
local fill = require "moe.hf.fill"
local frozen_weights = require "moe.hf.frozen_weights"
local layout = require "moe.hf.layout"
local names = require "moe.hf.names"
local origin = require "moe.hf.origin"
local parameter = require "moe.nn.parameter"
local quantized = require "moe.hf.quantized"
local quantized_file = require "moe.hf.quantized_file"
local quantize = require("moe.quantization").quantize
local read_quantization = require "moe.hf.quantization_config"
local sizes = require "moe.hf.sizes"
local sources = require "moe.hf.sources"
local stored_types = require "moe.hf.stored_types"
local text_config = require "moe.hf.text_config"
local verify = require "moe.hf.verify"
local propagate_errors = require "moe.distributed.propagate_errors"
local with_weights = require "moe.hf.weights"

local OPTIONS = check.merge(sources.OPTIONS, expert_cache.OPTIONS, {
  dtype = { { "float32", "bfloat16", "auto" }, "float32" },
  device = { "string" },
  policy = { "any" },
  quantize = { { "int8", "int4", "stored" } },
  expert_cache = { "positive" },
})
schemas.register(OPTIONS, "moe.hf.load")

local ADAPTER = "adapter_config.json"

-- As in transformers, "auto" goes by config.json, and by the weights only where that names no type.
local function dtype_for(o, stored, weights, name)
  weights:expect(name)
  if o.dtype ~= "auto" then return o.dtype end
  local named = stored.dtype or stored.torch_dtype or stored_types.NAMES[weights:header(name).dtype]
  return named == "bfloat16" and named or "float32"
end

-- Stops a wild config before its model is allocated. The bound is loose: a small mismatch is named by its tensor.
local function check_fits(path, count, weights)
  if count <= weights:bytes() then return end
  check.fail(
    "%s describes a model of %.4g parameters, but its weights have only %.0f bytes",
    path,
    count,
    weights:bytes()
  )
end

local function expect_layers(weights, count, name_of)
  for id = 0, count - 1 do
    weights:expect(name_of(id))
  end
end

-- The name of the embedding table. Of two that are tied, a checkpoint may have either or both.
local function settle_tying(options, weights, embedding, head)
  local has_both = weights:header(embedding) and weights:header(head)
  if options.tie_word_embeddings and has_both and not weights:are_equal(embedding, head) then
    check.warn(("%s: %s differs from the embedding table, so the two are not tied"):format(weights.name, head))
    options.tie_word_embeddings = false
  end
  return options.tie_word_embeddings and weights:header(head) and not has_both and head or embedding
end

local function build_decoder(path, stored, options, weights, o)
  local family = families.get(path, options.model_type)
  local name = names.new(family, function(tensor) return weights:header(tensor) end)
  if options.tie_word_embeddings == nil then options.tie_word_embeddings = family.settings.tie_word_embeddings end
  local head, layers = name:of("lm_head.weight"), options.num_hidden_layers
  local table_name = settle_tying(options, weights, name:of("embed_tokens.weight"), head)
  -- Before anything of the config's sizes is allocated.
  weights:expect(table_name, { options.vocab_size, options.hidden_size })
  expect_layers(weights, layers, function(id) return name:of("post_attention_layernorm.weight", id) end)
  check_fits(path, sizes.of_model(with_origin(path, verify.build_without_weights, Decoder, options)), weights)
  options.dtype, options.device, options.policy = dtype_for(o, stored, weights, table_name), o.device, o.policy
  local model, allocate
  if o.quantize or o.expert_cache then
    model, allocate = parameter.with_deferred_matrices(with_origin, path, Decoder, options)
  else
    model = with_origin(path, Decoder, options)
  end
  local entries = decoder_layout(model, model, family, name)
  entries[1].name = table_name
  local extra_layers = tonumber(stored.num_nextn_predict_layers or stored.num_mtp_layers or 0)
  return model, entries, { layers = layers, extra_layers = extra_layers, head = head }, allocate
end

local function build_vit(path, stored, options, weights, o)
  if o.policy then check.fail("hf.load: a vit model has no experts for a policy to choose from; see moe.upcycle") end
  if o.expert_cache then check.fail("hf.load: a vit model has no experts for expert_cache to hold") end
  local layers = options.num_hidden_layers
  expect_layers(weights, layers, function(id) return ("vit.encoder.layer.%d.layernorm_before.weight"):format(id) end)
  check_fits(path, sizes.of_vit(path, options), weights)
  options.dtype, options.device = dtype_for(o, stored, weights, "classifier.weight"), o.device
  local model = with_origin(path, ViT, options)
  for id, label in pairs(type(stored.id2label) == "table" and stored.id2label or {}) do
    local number = check.value(path, "each key of id2label", "natural", tonumber(id) or id)
    model.id2label[number] = check.value(path, "each label of id2label", "string", label)
  end
  return model, layout.of_vit(model), { layers = layers }
end

-- Asking for another type than the file's is a change, which saving then keeps.
local function types_to_keep(weights, entries, asked)
  local types, main = setmetatable({}, { __mode = "k" }), stored_types.NAMES[weights:header(entries[1].name).dtype]
  for _, entry in ipairs((not asked or asked == "auto" or asked == main) and entries or {}) do
    for _, part in ipairs(entry.parts) do
      types[part.parameter] = stored_types.NAMES[weights:header(entry.name).dtype]
    end
  end
  return types
end

-- Each of these two returns the model, and the stored types of its tensors.

local function load_checkpoint(source, path, stored, settings, quantization, o, asked_dtype)
  local types
  local loaded = with_weights(source, stored.transformers_weights or nil, function(weights)
    weights = quantization and quantized.wrap(weights, path, quantization) or weights
    local build = stored.model_type == "vit" and build_vit or build_decoder
    local model, entries, parts, allocate = build(path, stored, settings, weights, o)
    fill(
      weights,
      entries,
      parts,
      allocate and function() return frozen_weights(model, allocate, weights, entries, o) end
    )
    if o.quantize and not allocate then quantize(model, o.quantize) end
    types = types_to_keep(weights, entries, asked_dtype)
    return model
  end)
  return loaded, types
end

local function load_quantized_file(source, path, stored, settings, quantization, o)
  if o.quantize and o.quantize ~= "stored" and o.quantize ~= quantization.encoding then
    local text = "hf.load: %s is quantized to %s already, so it cannot be loaded as %s"
    check.fail(text, source.name, check.describe(quantization.encoding), o.quantize)
  end
  local named = (stored.dtype or stored.torch_dtype) == "bfloat16" and "bfloat16" or "float32"
  settings.dtype, settings.device, settings.policy = o.dtype == "auto" and named or o.dtype, o.device, o.policy
  local function build()
    local family = families.get(path, settings.model_type)
    local model, allocate = parameter.with_deferred_matrices(with_origin, path, Decoder, settings)
    return model, allocate, decoder_layout(model, model, family, names.new(family))
  end
  return quantized_file.read(sources.need(source, quantized_file.NAME), settings.num_hidden_layers, build, o)
end

local function load(name, options)
  local o = check.options("hf.load", OPTIONS, options)
  if o.offload_folder and not o.expert_cache then check.fail("hf.load: offload_folder is only for expert_cache") end
  local source = sources.open("hf.load", name, o)
  local has_config = source:find("config.json")
  if source:find(ADAPTER) then
    local advice = has_config and "move the adapter to a folder of its own" or "load its base model"
    local text = "%s has an %s; %s, and add the adapter with moe.lora.load"
    check.fail(text, source.name, ADAPTER, advice)
  end
  local path = sources.need(source, "config.json")
  local outer, outer_text = documents.read(path, false)
  local stored, text, quantization = text_config(path, outer, outer_text)
  -- A refusal comes before the weights are downloaded.
  local is_mapped = type(quantization) == "table" and quantization.quant_method == quantized_file.METHOD
  if quantization and not is_mapped then read_quantization(path, quantization) end
  if o.quantize == "stored" and not quantization then
    check.fail('hf.load: quantize = "stored" needs a quantized checkpoint, and %s is none', source.name)
  end
  local settings = config.options(path, stored)
  config_keys.warn(path, stored, settings)
  local texts, read = origin.read_texts(source, stored, text), is_mapped and load_quantized_file or load_checkpoint
  local model, types = read(source, path, stored, settings, quantization, o, options and options.dtype)
  origin.apply(model, source.name, texts)
  model._origin =
    { name = source.name, model_type = outer.model_type, texts = texts, dtype = settings.dtype, types = types }
  return model:eval()
end

---@class moe.hf.LoadOptions: moe.hf.HubOptions
---@field dtype? string "auto" gives bfloat16 where the checkpoint is in bfloat16, and otherwise float32.
---@field device? string
---@field policy? moe.Policy For every MoE layer, in place of the family's own.
---@field quantize? string "int8" or "int4" as `moe.quantize` gives, or "stored" to keep FP8 and MXFP4 as they are.
---@field expert_cache? number The most bytes of experts on the device, or resident on a CPU. See `moe.cache_experts`.
---@field offload_folder? string Where experts that are not in a quantized file are kept for that.

---Loads a model from a folder or from the Hugging Face hub, in evaluation mode. Each rank reads only its own experts.
---@param name string A folder, or a name such as "HuggingFaceTB/SmolLM2-135M-Instruct".
---@param options? moe.hf.LoadOptions
---@return any model A moe.models.Decoder or ViT.
return function(name, options) return propagate_errors(load, name, options) end
