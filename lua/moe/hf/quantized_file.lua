-- The weights of a quantized model as one file, which loads by mapping. docs/quantization.md has the format.
local check = require "moe.util.check"
local core = require "moe.core"
local expert_cache = require "moe.quantization.expert_cache"
local json = require "moe.formats.json"
local progress = require "moe.hf.progress"
local safetensors = require "moe.formats.safetensors"
local slices = require "moe.formats.slices"
local targets = require "moe.quantization.targets"
local with_origin = require "moe.formats.with_origin"

local quantized_file = {}

---The file's name, and the `quant_method` by which config.json says that a folder has it.
quantized_file.NAME, quantized_file.METHOD = "quantized.safetensors", "luamoe"

local FORMAT, VERSION, MIN_SHOWN_BYTES = "luamoe-quantized", 1, 2 ^ 31
local ENCODINGS = check.set "int8 int4 mxfp4 fp8 fp8_32"

-- The tensors that a checkpoint of the family has, under their names in the model's state_dict.
local function tensors_of(model, entries)
  local is_stored, tensors = {}, {}
  for _, entry in ipairs(entries) do
    for _, part in ipairs(entry.parts) do
      is_stored[part.parameter] = true
    end
  end
  for name, tensor in pairs(model:state_dict()) do
    tensors[name] = is_stored[tensor] and tensor or nil
  end
  return tensors
end

---The encoding of most of a model's quantized weights; nil if it has none.
---@param model moe.Module
---@return moe.WeightEncoding?
function quantized_file.main_encoding(model)
  local counts, main = {}, nil
  for _, parameter in model:named_parameters() do
    local encoding = core.encoding(parameter)
    if encoding then
      counts[encoding] = (counts[encoding] or 0) + parameter:numel()
      if counts[encoding] > (counts[main] or 0) then main = encoding end
    end
  end
  return main
end

-- ---- Writing

-- Cached experts pass through without staying resident.
local function streamed(tensor, dtype)
  local function each_piece(write)
    safetensors.each_piece(core.stored_rows(tensor), function(piece)
      write(piece:to(dtype))
      if core.is_cached(tensor) then core.drop_pages(piece) end
    end)
  end
  return { dtype = dtype, shape = core.stored_rows(tensor):shape(), each_piece = each_piece }
end

local function checksum_of(tensor, content)
  local rows, checksum = core.stored_rows(tensor), 0
  if rows.device == "cpu" and rows.dtype == content.dtype then return core.checksum(rows) end
  content.each_piece(function(piece) checksum = core.crc32(checksum, (core.encode(piece))) end)
  return checksum
end

---@param folder string A temporary one.
---@param model moe.models.Decoder
---@param entries moe.hf.Entry[] With their types.
function quantized_file.write(folder, model, entries)
  local dtype_of, contents, index = {}, {}, {}
  for _, entry in ipairs(entries) do
    for _, part in ipairs(entry.parts) do
      dtype_of[part.parameter] = entry.dtype == "bfloat16" and entry.dtype or "float32"
    end
  end
  for name, tensor in pairs(tensors_of(model, entries)) do
    local encoding = core.encoding(tensor)
    contents[name] = streamed(tensor, encoding and "uint8" or dtype_of[tensor])
    local inputs = encoding and tensor:size(-1)
    index[name] = json.object { crc32 = checksum_of(tensor, contents[name]), encoding = encoding, inputs = inputs }
  end
  local text = json.encode(json.object(index))
  local metadata =
    { format = FORMAT, version = tostring(VERSION), tensors = text, crc32 = tostring(core.crc32(0, text)) }
  safetensors.write(folder .. "/" .. quantized_file.NAME, contents, metadata)
end

-- ---- Reading

local function read_index(file)
  local metadata, version = file.metadata, tonumber(file.metadata.version)
  if metadata.format ~= FORMAT or not version then check.fail("%s is not a quantized model of luamoe's", file.path) end
  if version ~= VERSION then
    check.fail("%s has version %s of its format, and this luamoe reads %d", file.path, metadata.version, VERSION)
  end
  local is_intact = metadata.tensors and tostring(core.crc32(0, metadata.tensors)) == metadata.crc32
  local index = is_intact and json.decode(metadata.tensors)
  if type(index) ~= "table" then check.fail("%s is damaged: its list of tensors has the wrong checksum", file.path) end
  return index --[[@as table]]
end

-- The tensor's entry in the index, once its type and shape are known to be those that the model needs.
local function described(file, index, name, tensor, target)
  local header, about = file.tensors[name], index[name]
  if not header or type(about) ~= "table" then check.fail("%s lacks the tensor %s", file.path, name) end
  local shape = tensor:placement() and tensor:placement().whole or tensor:shape()
  if about.encoding then
    if not (ENCODINGS[about.encoding] and target) then
      check.fail("%s: %s cannot have the encoding %s", file.path, name, check.describe(about.encoding))
    end
    if about.inputs ~= shape[#shape] then
      local text = "%s: %s has rows of %s weights, but config.json needs %d"
      check.fail(text, file.path, name, check.describe(about.inputs), shape[#shape])
    end
    shape[#shape] = core.row_bytes(about.encoding, about.inputs)
  end
  local stored, wanted = check.shape_text(header.shape), check.shape_text(shape)
  if stored ~= wanted then
    check.fail("%s: %s has shape %s, but config.json needs %s", file.path, name, stored, wanted)
  end
  if not (about.encoding and { U8 = true } or { F32 = true, BF16 = true })[header.dtype] then
    check.fail("%s: %s cannot have the type %s", file.path, name, header.dtype)
  end
  return about
end

-- This rank's experts.
local function held_rows(file, name, weight, rows)
  local slice = slices.of(weight)
  if not slice then return rows end
  if slice.dim > 1 then check.fail("%s: tensor parallelism cannot cut %s, which is mapped", file.path, name) end
  return rows:narrow(1, slice.first, slice.length)
end

local function fill(file, model, allocate, entries, o)
  local index, tensors, all, target_of, name_of =
    read_index(file), tensors_of(model, entries), targets.of("hf.load", model), {}, {}
  for _, target in ipairs(all) do
    target_of[target.weight] = target
  end
  for _, name in ipairs(check.sorted_keys(tensors)) do
    described(file, index, name, tensors[name], target_of[tensors[name]])
    name_of[tensors[name]] = name
  end
  for _, name in ipairs(check.sorted_keys(file.tensors)) do
    if not (tensors[name] or name:find("%.expert_bias$")) then
      check.fail("%s: config.json has no place for the tensor %s", file.path, name)
    end
  end
  local function encoding_of(target) return (index[name_of[target.weight]] or {}).encoding end
  local cache_rows = o.expert_cache and expert_cache.new("hf.load", all, encoding_of, o.expert_cache, o.offload_folder)
  local is_shown, done, types = file.bytes >= MIN_SHOWN_BYTES and core.job().rank == 0, 0, {}
  local show = progress("checking " .. quantized_file.NAME, is_shown and file.bytes or nil)
  for _, name in ipairs(check.sorted_keys(tensors)) do
    local tensor, about, target = tensors[name], index[name], target_of[tensors[name]]
    local stored = file:map(name)
    if core.checksum(stored) ~= about.crc32 then
      check.fail("%s is damaged: %s has the wrong checksum", file.path, name)
    end
    if cache_rows and target and target.is_stack then
      cache_rows(
        target,
        about.encoding,
        held_rows(file, name, tensor, stored):to(about.encoding and "uint8" or tensor.dtype)
      )
    elseif about.encoding then
      with_origin(file.path, core.set_stored_rows, tensor, about.encoding, held_rows(file, name, tensor, stored))
    else
      if allocate[tensor] then allocate[tensor]() end
      file:read_into(name, tensor)
    end
    allocate[tensor], types[tensor] = nil, not about.encoding and stored.dtype or nil
    local offsets = file.tensors[name].data_offsets
    done = done + offsets[2] - offsets[1]
    show(done)
    stored:free()
  end
  show(file.bytes)
  for _, allocate_one in pairs(allocate) do
    allocate_one()
  end
  return types
end

---Opens the file, and calls `build` once it is known to have that many layers. Every tensor is then checked against its
---checksum, and the quantized ones are mapped.
---@param path string
---@param layers integer
---@param build fun(): moe.models.Decoder, table<moe.Tensor, fun()>, moe.hf.Entry[] With deferred matrices.
---@param o moe.hf.LoadOptions
---@return moe.models.Decoder model
---@return table<moe.Tensor, string> types The stored type of each tensor that is not quantized.
function quantized_file.read(path, layers, build, o)
  local file = safetensors.open(path)
  local function read()
    if layers > #check.sorted_keys(file.tensors) then
      check.fail("%s has fewer tensors than config.json has layers", path)
    end
    local model, allocate, entries = build()
    return model, setmetatable(fill(file, model, allocate, entries, o), { __mode = "k" })
  end
  return check.finally(function() file:close() end, pcall(read))
end

return quantized_file
