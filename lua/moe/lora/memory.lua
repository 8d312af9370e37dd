-- How much memory a run of LoRA will take, from a model's config.json alone.
local Decoder = require "moe.models.decoder"
local apply = require "moe.lora.apply"
local check = require "moe.util.check"
local config = require "moe.hf.config"
local documents = require "moe.hf.documents"
local layout = require "moe.lora.layout"
local quantized_file = require "moe.hf.quantized_file"
local schemas = require "moe.util.schemas"
local shardings = require "moe.experts.parallel.sharding"
local sizes = require "moe.hf.sizes"
local sources = require "moe.hf.sources"
local targets = require "moe.lora.targets"
local text_config = require "moe.hf.text_config"
local verify = require "moe.hf.verify"
local with_origin = require "moe.formats.with_origin"

local OWNER = "lora.estimate_memory"

local OPTIONS = check.merge(sources.OPTIONS, {
  dtype = { { "float32", "bfloat16", "auto" }, "float32" },
  quantize = { { "int8", "int4", "stored" } },
  expert_cache = { "count" },
  rank = apply.OPTIONS.rank,
  targets = apply.OPTIONS.targets,
  train_router = apply.OPTIONS.train_router,
  tokens = { "count", 1024 },
  recompute = { "boolean", true },
})
schemas.register(OPTIONS, "moe.lora.estimate_memory")

-- For a weight, with its share of the scales.
local BYTES = { float32 = 4, bfloat16 = 2, int8 = 34 / 32, int4 = 19 / 32, mxfp4 = 17 / 32, fp8 = 33 / 32 }

-- The program with a tokenizer, and the garbage that may wait for a collection. The pool also keeps idle blocks of the
-- activations' sizes.
local PROGRAM_BYTES, IDLE_SHARE = 300e6, 0.5

local function elements_of(target)
  local shape = layout.sizes(target)
  return (shape.experts or 1) * shape.inputs * shape.all_outputs
end

-- As `moe.hf.load` has it: the vocabulary keeps 8 bits, and MXFP4 checkpoints have only their experts in it.
local function bytes_of_each(target, o)
  if target and target.group == "router" then return 4 end
  local is_vocabulary = not target or target.path == "lm_head"
  if o.quantize == "int8" or o.quantize == "int4" then return BYTES[is_vocabulary and "int8" or o.quantize] end
  local is_kept = not is_vocabulary and (o.quantize == "fp8" or o.quantize == "mxfp4" and target.each)
  return BYTES[is_kept and o.quantize or o.dtype]
end

local function weight_bytes(model, list, o, ranks)
  local rest, bytes, experts = sizes.of_model(model), 0, 0
  for _, target in ipairs(list) do
    local count = elements_of(target)
    rest = rest - count
    if target.each then
      experts = experts + count * bytes_of_each(target, o) / ranks
    else
      bytes = bytes + count * bytes_of_each(target, o)
    end
  end
  return bytes + rest * bytes_of_each(nil, o) + math.min(experts, o.expert_cache or experts), experts
end

local function encoding_of(name, asked, quantization)
  local method = type(quantization) == "table" and quantization.quant_method
  if method == quantized_file.METHOD then return tostring(quantization.encoding):match("^%w+") end
  if asked ~= "stored" then return asked end
  return method or check.fail('%s: quantize = "stored" needs a quantized checkpoint, and %s is none', OWNER, name)
end

-- Each number that trains has a gradient and two moments in float32, and in bfloat16 a master copy too.
local function adapter_bytes(list, o, ranks)
  local count = 0
  for _, target in ipairs(apply.choose(OWNER, list, o.targets)) do
    local shape = layout.sizes(target)
    count = count + o.rank * (shape.inputs + shape.all_outputs) * (shape.experts and shape.experts / ranks or 1)
  end
  for _, target in ipairs(o.train_router and list or {}) do
    count = count + (target.group == "router" and elements_of(target) or 0)
  end
  return count * (o.dtype == "bfloat16" and 18 or 16)
end

-- Backward keeps about each projection's input and output, for each of a token's routes. The layer that is running has
-- their gradients and the adapters' updates too.
local function activation_bytes(model, list, o)
  local by_layer, all, most, settings = {}, 0, 0, model.config
  for _, target in ipairs(list) do
    local layer, shape = target.path:match("^layers%.%d+"), layout.sizes(target)
    if layer then
      local kept = (shape.experts and settings.num_experts_per_tok or 1) * (shape.inputs + shape.all_outputs)
      by_layer[layer] = (by_layer[layer] or 0) + kept
      all, most = all + kept, math.max(most, by_layer[layer])
    end
  end
  local kept = o.recompute and #model.layers * settings.hidden_size + most or all
  return (kept + 2 * most) * o.tokens * BYTES[o.dtype]
end

---In bytes, on each rank's device.
---@class moe.lora.MemoryEstimate
---@field weights number The frozen ones, with no more of the experts than `expert_cache`.
---@field experts number All of this rank's experts, cached or not.
---@field unquantized number The whole model in its type, as after merging.
---@field adapters number With their gradients and the state of AdamW.
---@field activations number
---@field total number With the program itself, and memory that waits to be collected.

---@class moe.lora.MemoryOptions: moe.hf.HubOptions
---@field dtype? string
---@field quantize? "int8"|"int4"|"stored"
---@field expert_cache? integer
---@field rank? integer
---@field targets? string[]
---@field train_router? boolean
---@field tokens? integer In each forward pass.
---@field recompute? boolean Whether the model has `gradient_checkpointing`.

---Estimates the memory of training adapters on a decoder, with these options of `moe.hf.load` and `moe.lora.apply`. It
---reads no weights.
---@param name string A folder, or a name on the hub.
---@param options? moe.lora.MemoryOptions
---@return moe.lora.MemoryEstimate
return function(name, options)
  local o = check.options(OWNER, OPTIONS, options)
  local path = sources.need(sources.open(OWNER, name, o), "config.json")
  local stored, _, quantization = text_config(path, documents.read(path, false))
  local model = with_origin(path, verify.build_without_weights, Decoder, config.options(path, stored))
  if o.dtype == "auto" then o.dtype = (stored.dtype or stored.torch_dtype) == "bfloat16" and "bfloat16" or "float32" end
  o.quantize = encoding_of(name, o.quantize, quantization)
  local list, group = targets.list(OWNER, model), shardings.group()
  local ranks, estimate = group and group.size or 1, { activations = activation_bytes(model, list, o) }
  estimate.weights, estimate.experts = weight_bytes(model, list, o, ranks)
  estimate.unquantized = sizes.of_model(model) * BYTES[o.dtype]
  estimate.adapters = adapter_bytes(list, o, ranks)
  estimate.total = estimate.weights + estimate.adapters + estimate.activations * (1 + IDLE_SHARE) + PROGRAM_BYTES
  return estimate
end
