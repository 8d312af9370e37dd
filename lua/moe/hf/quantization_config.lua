-- The `quantization_config` of config.json. Which tensors are quantized shows in the files, so the lists of modules
-- need no reading. Activations are never quantized, as when transformers dequantizes a model.
local check = require "moe.util.check"

---@class moe.hf.Quantization
---@field method "fp8"|"mxfp4"|"compressed-tensors"
---@field blocks number[][] The rows and columns that may share a scale. `math.huge` stands for all.

local ALL = math.huge

local KNOWN = {
  fp8 = check.set [[
    quant_method activation_scheme weight_block_size fmt scale_fmt expert_dtype dequantize
    modules_to_not_convert modules_to_convert ignored_layers weight_per_tensor act_per_tensor
  ]],
  mxfp4 = check.set [[quant_method modules_to_not_convert dequantize]],
  ["compressed-tensors"] = check.set [[
    quant_method config_groups format quantization_status kv_cache_scheme sparsity_config transform_config ignore
    moe_sparsity_config global_compression_ratio version run_compressed dequantize use_optimized_inference
  ]],
}

local function allow(owner, settings, key, ...)
  if settings[key] then check.value(owner, key, { ... }, settings[key]) end
end

local function refuse(owner, settings, ...)
  for _, key in ipairs { ... } do
    local value = settings[key]
    if value and (type(value) ~= "table" or next(value)) then check.fail("%s: %s is not supported", owner, key) end
  end
end

local function block_of(owner, key, sizes)
  if type(sizes) == "string" then sizes = { tonumber(sizes:match("^(%d+)x")), tonumber(sizes:match("x(%d+)$")) } end
  if type(sizes) ~= "table" or #sizes ~= 2 then check.fail("%s: %s must be two sizes", owner, key) end
  return {
    check.value(owner, "each of " .. key, "count", sizes[1]),
    check.value(owner, "each of " .. key, "count", sizes[2]),
  }
end

local function fp8_blocks(owner, config)
  allow(owner, config, "fmt", "e4m3", "float8_e4m3fn")
  allow(owner, config, "scale_fmt", "float", "ue8m0")
  allow(owner, config, "expert_dtype", "fp8")
  local scheme = config.activation_scheme
  allow(
    owner,
    { activation_scheme = type(scheme) == "string" and scheme:lower() or scheme },
    "activation_scheme",
    "dynamic",
    "static"
  )
  if config.weight_block_size == false then return { { ALL, ALL } } end
  return { block_of(owner, "weight_block_size", config.weight_block_size or { 128, 128 }) }
end

local function block_of_group(owner, weights)
  check.value(owner, "type", { "float" }, weights.type or "int")
  allow(owner, weights, "num_bits", 8)
  if weights.symmetric == false then check.fail("%s: symmetric = false is not supported", owner) end
  refuse(owner, weights, "actorder")
  local implied = not weights.group_size and "tensor" or weights.group_size == -1 and "channel" or "group"
  local strategy = check.value(owner, "strategy", { "tensor", "channel", "block" }, weights.strategy or implied)
  if strategy == "block" then return block_of(owner, "block_structure", weights.block_structure) end
  return { strategy == "channel" and 1 or ALL, ALL }
end

local function compressed_blocks(owner, config)
  refuse(owner, config, "kv_cache_scheme", "sparsity_config", "transform_config", "moe_sparsity_config")
  check.value(owner, "quantization_status", { "compressed" }, config.quantization_status or "initialized")
  local groups, blocks = check.value(owner, "config_groups", "table", config.config_groups), {}
  for i, name in ipairs(check.sorted_keys(groups)) do
    local place, group = ("%s: %s"):format(owner, name), check.value(owner, name, "table", groups[name])
    check.value(place, "format", { "float-quantized", "naive-quantized" }, group.format or config.format or "dense")
    blocks[i] = block_of_group(place, check.value(place, "weights", "table", group.weights))
  end
  return blocks
end

---@param path string That of config.json.
---@param config table With false for null.
---@return moe.hf.Quantization
return function(path, config)
  local owner = path .. ": quantization_config"
  local method = check.value(path, "quantization_config", "table", config).quant_method
  if config.load_in_4bit or config.load_in_8bit then method = "bitsandbytes" end
  check.value(owner, "quant_method", check.sorted_keys(KNOWN), method)
  for _, key in ipairs(check.sorted_keys(config)) do
    if not KNOWN[method][key] then
      check.warn(("%s: the unknown key %s has no effect"):format(owner, check.describe(key)))
    end
  end
  local blocks = method == "mxfp4" and { { 1, 32 } }
    or (method == "fp8" and fp8_blocks or compressed_blocks)(owner, config)
  return { method = method, blocks = blocks }
end
