-- The weights of a checkpoint: one safetensors file, or the shards that an index lists.
local check = require "moe.util.check"
local documents = require "moe.hf.documents"
local safetensors = require "moe.formats.safetensors"

---@class moe.hf.Weights
---@field name string What errors call it.
---@field package _files table<string, moe.SafetensorsFile> By the file's name.
---@field package _file_of table<string, moe.SafetensorsFile> By the tensor's name.
local Weights = {}
Weights.__index = Weights

local SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
local FLOAT_TYPES = { F64 = true, F32 = true, F16 = true, BF16 = true }

-- With one spelling for each file, so that none is opened twice.
local function stays_inside(name)
  return type(name) == "string" and not (name:find("[%z\\]") or ("/" .. name .. "/"):find("/%.?%.?/"))
end

local function read_index(path)
  local weight_map = documents.read(path).weight_map
  if type(weight_map) ~= "table" then check.fail("%s has no weight_map", path) end
  for tensor, file in pairs(weight_map) do
    if not stays_inside(file) then
      check.fail(
        "%s puts %s in %s, which is outside the folder or not a plain path",
        path,
        tensor,
        check.describe(file)
      )
    end
  end
  return weight_map
end

local function add_file(self, name, path)
  documents.check_not_pointer(path)
  self._files[name] = safetensors.open(path)
  return self._files[name]
end

local function add_shards(self, source, index_name, index)
  local weight_map = read_index(index)
  for _, tensor in ipairs(check.sorted_keys(weight_map)) do
    local name = weight_map[tensor]
    local path = self._files[name] or source:find(name)
    if not path then
      check.fail("%s lacks the shard %s, which %s lists", self.name, check.describe(name), index_name)
    end
    local file = self._files[name] or add_file(self, name, path)
    if not file.tensors[tensor] then
      check.fail("%s lacks the tensor %s, which %s puts there", file.path, tensor, index_name)
    end
    self._file_of[tensor] = file
  end
end

local function add_single(self, name, path)
  local file = add_file(self, name, path)
  for tensor in pairs(file.tensors) do
    self._file_of[tensor] = file
  end
end

local function open_named(self, source, name)
  local is_index = stays_inside(name) and name:find("%.safetensors%.index%.json$")
  local is_known = is_index or stays_inside(name) and name:find("%.safetensors$")
  local path = is_known and source:find(name)
  if not path then
    local problem = is_known and "is missing" or "is no safetensors file or index within the folder"
    check.fail("%s: transformers_weights in config.json is %s, which %s", self.name, check.describe(name), problem)
  end
  if is_index then return add_shards(self, source, name, path) end
  add_single(self, name, path)
end

local function open_files(self, source, name)
  if name then return open_named(self, source, name) end
  local single = source:find(SINGLE)
  if single then return add_single(self, SINGLE, single) end
  local index = source:find(INDEX)
  if not index then check.fail("%s has neither %s nor %s; no other format is read", self.name, SINGLE, INDEX) end
  add_shards(self, source, INDEX, index)
end

---@param name string
---@return { dtype: string, shape: integer[] }?
function Weights:header(name) return self._file_of[name] and self._file_of[name].tensors[name] end

---@return string[]
function Weights:names() return check.sorted_keys(self._file_of) end

---The length of all the files.
---@return integer
function Weights:bytes()
  local bytes = 0
  for _, file in pairs(self._files) do
    bytes = bytes + file.bytes
  end
  return bytes
end

---Raises unless there is a float tensor of this name, and of this shape if one is given.
---@param name string
---@param shape? integer[]
function Weights:expect(name, shape)
  local header = self:header(name) or check.fail("%s lacks the tensor %s", self.name, name) --[[@as table]]
  local path, stored = self._file_of[name].path, check.shape_text(header.shape)
  if shape and stored ~= check.shape_text(shape) then
    check.fail("%s: %s has shape %s, but config.json needs %s", path, name, stored, check.shape_text(shape))
  end
  if not FLOAT_TYPES[header.dtype] then
    check.fail("%s: %s has the type %s, but weights must be F32, BF16, F16 or F64", path, name, header.dtype)
  end
end

---@param a string
---@param b string
---@return boolean
function Weights:are_equal(a, b) return self._file_of[a]:crc32(a) == self._file_of[b]:crc32(b) end

---Fills a tensor with elements that follow one another in a stored one, as `moe.SafetensorsFile:read_run` does.
---@param name string
---@param offset integer The first element, counted from 0.
---@param destination moe.Tensor
---@param slice? moe.Placement Where `destination` lies in the tensor that starts at `offset`.
function Weights:read_run(name, offset, destination, slice)
  self._file_of[name]:read_run(name, offset, destination, slice)
end

---@param name string
---@param offset integer
---@param count integer
---@return string
function Weights:read_bytes(name, offset, count) return self._file_of[name]:read_bytes(name, offset, count) end

---Calls `use` with the weights of a source, and closes their files afterwards.
---@generic T
---@param source moe.hf.Source
---@param name? string The file or the index, where config.json names one.
---@param use fun(weights: moe.hf.Weights): T
---@return T
return function(source, name, use)
  local self = setmetatable({ name = source.name, _files = {}, _file_of = {} }, Weights)
  local function close()
    for _, file in pairs(self._files) do
      file:close()
    end
  end
  return check.finally(
    close,
    pcall(function()
      open_files(self, source, name)
      return use(self)
    end)
  )
end
