-- Writing a folder that transformers loads. Rank 0 writes it, and the others send their experts one at a time.
local Decoder = require "moe.models.decoder"
local decoder_layout = require "moe.hf.decoder_layout"
local dispatch = require "moe.experts.dispatch"
local schemas = require "moe.util.schemas"
local ViT = require("moe.models.vit").new
local check = require "moe.util.check"
local check_hooks = require "moe.hf.check_hooks"
local core = require "moe.core"
local documents = require "moe.hf.documents"
local families = require "moe.models.decoder.families"
local files = require "moe.formats.files"
local folders = require "moe.formats.folders"
local json = require "moe.formats.json"
local layout = require "moe.hf.layout"
local meshes = require "moe.distributed.mesh"
local names = require "moe.hf.names"
local origin = require "moe.hf.origin"
local quantized_file = require "moe.hf.quantized_file"
local saved_texts = require "moe.hf.saved_texts"
local stored_types = require "moe.hf.stored_types"
local verify = require "moe.hf.verify"
local safetensors = require "moe.formats.safetensors"
local tokenizers = require "moe.hf.tokenizers"
local propagate_errors = require "moe.distributed.propagate_errors"

local OPTIONS = {
  tokenizer = { "table" },
  dtype = { { "float32", "bfloat16" } },
  max_shard_size = { "count", 5e9 },
}
schemas.register(OPTIONS, "moe.hf.save")

local INDEX = "model.safetensors.index.json"

-- Returns the sharding of each parameter that the ranks hold between them.
local function check_complete(model, entries)
  local placed, sharding_by_parameter = {}, {}
  for _, entry in ipairs(entries) do
    for _, part in ipairs(entry.parts) do
      placed[part.parameter] = true
    end
  end
  for name, parameter in model:named_parameters() do
    if not placed[parameter] then
      check.fail("hf.save: the format has no place for the parameter %s; moe.save keeps any model", name)
    end
  end
  for _, module in model:named_modules() do
    local sharding = dispatch.sharding_of(module)
    for _, parameter in ipairs(sharding and module:parameters() or {}) do
      sharding_by_parameter[parameter] = sharding
    end
  end
  return sharding_by_parameter
end

local function whole_part(part, sharding)
  if core.is_cached(part.parameter) then return part.parameter:dequantize(part.expert) end
  local held, slice = layout.held(part)
  if held and slice then
    held = sharding.tensor:all_gather(held, { dim = slice.dim, ragged = true, purpose = "hf.save" })
  end
  if not sharding or sharding.group.size == 1 then return held end
  for slot, id in ipairs(sharding.order) do
    if id == part.expert then
      local root = math.floor((slot - 1) / sharding.held)
      held = held or core.empty(part.shape, part.parameter.dtype, part.parameter.device)
      return sharding.group:broadcast(held, { root = root, purpose = "hf.save" })
    end
  end
end

---@return moe.Streamed
local function streamed(entry, sharding_by_parameter)
  local dtype = entry.dtype
  local function each_piece(write)
    if #entry.parts == 0 then write(stored_types.convert(core.zeros(entry.shape, "float32", "cpu", 0), dtype)) end
    local at_once = layout.is_rearranged(entry) and entry.parts_per_expert or 1
    for first = 1, #entry.parts, at_once do
      local parts = {}
      for i, part in ipairs { unpack(entry.parts, first, first + at_once - 1) } do
        parts[i] = whole_part(part, sharding_by_parameter[part.parameter])
      end
      local values = layout.is_rearranged(entry) and layout.join(entry, parts) or parts[1]
      safetensors.each_piece(values, function(piece) write(stored_types.convert(piece, dtype)) end)
    end
  end
  return { dtype = dtype, shape = entry.shape, each_piece = each_piece }
end

-- The contents of each file, and the bytes of all.
local function cut_into_shards(entries, sharding_by_parameter, o)
  local shards, room, total = {}, 0, 0
  for _, entry in ipairs(entries) do
    local bytes = layout.count(entry.shape) * select(2, safetensors.stored_type(entry.dtype))
    if bytes > room or #shards == 0 then
      shards[#shards + 1], room = {}, o.max_shard_size
    end
    shards[#shards][entry.name], room, total = streamed(entry, sharding_by_parameter), room - bytes, total + bytes
  end
  return shards, total
end

local function write_weights(folder, shards, total)
  local weight_map = {}
  for i, shard in ipairs(shards) do
    local name = #shards == 1 and "model.safetensors" or ("model-%05d-of-%05d.safetensors"):format(i, #shards)
    safetensors.write(folder .. "/" .. name, shard, { format = "pt" })
    for tensor in pairs(shard) do
      weight_map[tensor] = name
    end
  end
  if #shards == 1 then return end
  local index = { metadata = { total_size = total }, weight_map = json.object(weight_map) }
  files.replace(folder .. "/" .. INDEX, documents.encode(index))
end

-- The collectives of write_weights, in its order.
local function send_weights(shards)
  for _, shard in ipairs(shards) do
    for _, name in ipairs(safetensors.file_order(shard)) do
      shard[name].each_piece(function() end)
    end
  end
end

-- The entries of the weights, the texts of the other files, and the shardings. It refuses a model that the folder would
-- not reproduce. `world` is nil where not all ranks are calling.
local function contents_of(model, world)
  if getmetatable(model) ~= ViT and getmetatable(model) ~= Decoder then
    check.fail("hf.save: the model must be a moe.models.Decoder or ViT, not %s", check.describe(model))
  end
  for name, module in model:named_modules() do
    if module.class_name == "LoRA" then
      check.fail("hf.save: %s is an adapter; moe.lora.save writes the adapters, and moe.lora.merge adds them in", name)
    end
  end
  local texts = saved_texts.of(model)
  local options = saved_texts.options(texts)
  local family = families.find(options.model_type or false)
  local built = verify.structure(model, options, family)
  local entries = family and decoder_layout(model, built, family, names.new(family)) or layout.of_vit(model)
  local sharding_by_parameter = check_complete(model, entries)
  local is_quantized = quantized_file.main_encoding(model) ~= nil
  if is_quantized and not family then
    check.fail("hf.save: only a decoder can be saved quantized; save the ViT before")
  end
  for parameter in pairs(sharding_by_parameter) do
    if is_quantized or core.is_cached(parameter) then
      check.fail("hf.save: a model that is quantized or has cached experts must be whole, not sharded over ranks")
    end
  end
  check_hooks(model, world)
  return entries, texts, sharding_by_parameter
end

-- The files of an earlier model that would stay in force, unless they are written again.
local function stale_test(model, tokenizer)
  local settings = getmetatable(model) == ViT and { origin.PREPROCESSOR, origin.PROCESSOR } or { origin.GENERATION }
  local stale =
    check.set(("model.safetensors %s %s %s"):format(quantized_file.NAME, INDEX, table.concat(settings, " ")))
  return function(name)
    local is_shard = name:find("^model%-%d+%-of%-%d+%.safetensors$") ~= nil
    return stale[name] or is_shard or (tokenizer ~= nil and tokenizers.owns(name))
  end
end

local function check_destination(folder, is_quantized)
  if is_quantized and (core.path_kind(folder .. "/model.safetensors") or core.path_kind(folder .. "/" .. INDEX)) then
    check.fail("hf.save: %s has weights that are not quantized, which would be lost; give another folder", folder)
  end
  if core.path_kind(folder) == "file" then check.fail("hf.save: %s is a file, and not a folder", folder) end
  if core.path_kind(folder .. "/model.safetensors") and not core.path_kind(folder .. "/config.json") then
    check.fail("hf.save: %s has a model.safetensors of another kind, which would be lost", folder)
  end
  if core.path_kind(folder .. "/adapter_config.json") then
    check.fail("hf.save: %s has an adapter_config.json, whose adapter transformers would add to the model", folder)
  end
end

local function write_folder(folder, model, options)
  local o, mesh = check.options("hf.save", OPTIONS, options), meshes.required("hf.save")
  if check.value("hf.save", "the folder", "string", folder) == "" then check.fail("hf.save: the folder has no name") end
  if o.tokenizer and not o.tokenizer.files then check.fail("hf.save: tokenizer must be one of moe.hf.tokenizer's") end
  local entries, texts, sharding_by_parameter = contents_of(model, mesh.world)
  local encoding = quantized_file.main_encoding(model)
  local quantization_config = encoding and json.object { quant_method = quantized_file.METHOD, encoding = encoding }
  if encoding and (options or {}).max_shard_size then
    check.fail("hf.save: a quantized model is one file, and takes no max_shard_size")
  end
  saved_texts.describe_weights(texts, stored_types.assign(model, entries, o.dtype, mesh.world), quantization_config)
  if o.tokenizer then
    texts = check.merge(tokenizers.files_beside(o.tokenizer, json.decode(texts["config.json"])), texts)
  end
  local shards, total = cut_into_shards(entries, sharding_by_parameter, o)
  if mesh.rank == 0 then
    check_destination(folder, encoding ~= nil)
    if not o.tokenizer then tokenizers.check_kept(folder, texts["config.json"]) end
    folders.update(folder, stale_test(model, o.tokenizer), function(temporary)
      if encoding then
        quantized_file.write(temporary, model, entries)
      else
        write_weights(temporary, shards, total)
      end
      for name, text in pairs(texts) do
        folders.make((temporary .. "/" .. name):match("^(.*)/"))
        files.replace(temporary .. "/" .. name, text)
      end
    end, tokenizers.TEMPLATES)
  elseif mesh.data.rank == 0 and not encoding then
    send_weights(shards)
  end
  mesh.world:barrier { purpose = "the end of hf.save" }
end

---@class moe.hf.SaveOptions
---@field tokenizer? moe.Tokenizer Its files go with the model.
---@field dtype? string The stored type. By default a tensor keeps the one it was loaded from, if that loses nothing.
---@field max_shard_size? integer In bytes.

---Writes a model as a folder that transformers loads, under the family that fits it now. The folder's other files
---stay. All ranks call it. A quantized model gets a format of luamoe's own, which `moe.hf.load` maps.
---@param folder string
---@param model moe.models.Decoder|moe.models.ViT
---@param options? moe.hf.SaveOptions
local function save(folder, model, options) propagate_errors(write_folder, folder, model, options) end

---Raises the error that `moe.hf.save` would raise for a model, so that it need not wait for the end of training.
---@param model moe.models.Decoder|moe.models.ViT
local function check_savable(model) contents_of(model) end

return { save = save, check_savable = check_savable }
