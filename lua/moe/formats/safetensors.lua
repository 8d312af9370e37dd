-- The safetensors format: the length of a JSON header as 8 bytes, the header, then the tensors' bytes.
-- Tensors pass through in pieces, so neither reading nor writing needs memory for a second copy.
local arguments = require "moe.util.arguments"
local check = require "moe.util.check"
local core = require "moe.core"
local dtypes = require "moe.tensor.dtypes"
local files = require "moe.formats.files"
local json = require "moe.formats.json"
local schemas = require "moe.util.schemas"
local slices = require "moe.formats.slices"
local with_origin = require "moe.formats.with_origin"

local safetensors = {}

local PIECE_ELEMENTS, MAX_HEADER_BYTES = slices.PIECE_ELEMENTS, 100e6

---The format's name for a type, and the size of an element.
---@param dtype moe.DType|string
---@return string
---@return integer
function safetensors.stored_type(dtype)
  if dtype == "float16" then return "F16", 2 end -- No tensor has this type, but one that is written in pieces may.
  return dtypes.traits[dtype].safetensors_name, dtypes.traits[dtype].size
end

local function stored_size(tensor) return select(2, safetensors.stored_type(tensor.dtype)) end

---Calls `visit` with consecutive parts of a tensor, in the order of its elements.
---@param tensor moe.Tensor
---@param visit fun(view: moe.Tensor)
local function each_piece(tensor, visit)
  if tensor:numel() <= PIECE_ELEMENTS then return visit(tensor) end
  local rows = math.floor(PIECE_ELEMENTS / (tensor:numel() / #tensor))
  for first = 1, #tensor, math.max(1, rows) do
    each_piece(rows == 0 and tensor[first] or tensor:narrow(1, first, math.min(rows, #tensor - first + 1)), visit)
  end
end

safetensors.each_piece = each_piece

---The CRC-32 of a tensor's bytes.
---@param tensor moe.Tensor
---@return integer
function safetensors.crc32(tensor)
  local checksum = 0
  each_piece(tensor:detach(), function(piece) checksum = core.crc32(checksum, (core.encode(piece))) end)
  return checksum
end

---Wider types go first, so that every tensor is aligned.
---@param tensors table<string, { dtype: moe.DType }>
---@return string[] names
function safetensors.file_order(tensors)
  local names = check.sorted_keys(tensors)
  table.sort(names, function(a, b)
    local wider = stored_size(tensors[a]) - stored_size(tensors[b])
    return wider > 0 or (wider == 0 and a < b)
  end)
  return names
end

local function header_of(contents, names, metadata)
  local header, offset = { __metadata__ = metadata and json.object(metadata) }, 0
  for _, name in ipairs(names) do
    if name == "__metadata__" then check.fail("safetensors: no tensor may be named %s", name) end
    local content = contents[name]
    local shape, bytes = check.is_tensor(content) and content:shape() or content.shape, stored_size(content)
    for _, size in ipairs(shape) do
      bytes = bytes * size
    end
    local entry = { dtype = (safetensors.stored_type(content.dtype)), shape = shape }
    entry.data_offsets = { offset, offset + bytes }
    header[name] = json.object(entry, { "dtype", "shape" })
    offset = offset + bytes
  end
  local text = json.encode(json.object(header))
  if not core.check_json(text) then check.fail("safetensors: the names and metadata must be UTF-8") end
  text = text .. (" "):rep(-#text % 8)
  if #text > MAX_HEADER_BYTES then
    check.fail("safetensors: the names and metadata take %d bytes, and a header may have %d", #text, MAX_HEADER_BYTES)
  end
  return core.encode(core.tensor(#text, "int64", "cpu")) .. text
end

---@alias moe.Streamed { dtype: moe.DType, shape: integer[], each_piece: fun(write: fun(piece: moe.Tensor)) }

local function write_through(put, path, contents, metadata)
  local names = safetensors.file_order(contents)
  local header, length, checksum = header_of(contents, names, metadata), 0, 0
  put(check.value("safetensors", "the path", "string", path), function(write)
    local function write_bytes(bytes)
      write(bytes)
      length, checksum = length + #bytes, core.crc32(checksum, bytes)
    end
    local function write_piece(piece) write_bytes((core.encode(piece))) end
    write_bytes(header)
    for _, name in ipairs(names) do
      local content = contents[name]
      if check.is_tensor(content) then
        each_piece(content:detach(), write_piece)
      else
        content.each_piece(write_piece)
      end
    end
  end)
  return length, checksum
end

---As `save`, for a file in a temporary folder: it is written in place. A tensor may also be one that comes in pieces.
---@param path string
---@param contents table<string, moe.Tensor|moe.Streamed>
---@param metadata? table<string, string>
---@return integer bytes
---@return integer crc32
function safetensors.write(path, contents, metadata) return write_through(files.write, path, contents, metadata) end

---Writes a file, and returns its length and CRC-32. A failure leaves the file that was there.
---@param path string
---@param tensors table<string, moe.Tensor>
---@param metadata? table<string, string>
---@return integer bytes
---@return integer crc32
function safetensors.save(path, tensors, metadata)
  for key, value in pairs(check.value("safetensors", "the metadata", "table", metadata or {})) do
    local name = check.value("safetensors", "a metadata key", "string", key)
    check.value("safetensors", "metadata " .. name, "string", value)
  end
  for name, tensor in pairs(check.value("safetensors", "the tensors", "table", tensors)) do
    check.value("safetensors", check.value("safetensors", "a name", "string", name), "tensor", tensor)
  end
  return write_through(files.replace, path, tensors, metadata)
end

---An open file whose header has been checked against its length.
---@class moe.SafetensorsFile
---@field path string
---@field bytes integer
---@field metadata table<string, string>
---@field tensors table<string, { dtype: string, shape: integer[], data_offsets: integer[] }>
---@field package _file file*
---@field package _data_start integer
local File = {}
File.__index = File

local function refuse(self, format, ...)
  self:close()
  check.fail("%s: " .. format, self.path, ...)
end

local function read_bytes(self, count)
  local bytes, cause = "", nil
  if count > 0 then
    bytes, cause = self._file:read(count)
  end
  if not bytes or #bytes < count then refuse(self, "%s", cause or "the file is truncated") end
  return bytes
end

local function is_list_of_sizes(list)
  for key, size in pairs(type(list) == "table" and list or { false }) do
    if type(key) ~= "number" or type(size) ~= "number" or size < 0 or size % 1 ~= 0 then return false end
  end
  return true
end

local function check_entry(self, name, entry)
  local well_formed = type(entry) == "table" and type(entry.dtype) == "string" and is_list_of_sizes(entry.shape)
  if not (well_formed and is_list_of_sizes(entry.data_offsets) and #entry.data_offsets == 2) then
    refuse(self, "the header's entry for '%s' is malformed", name)
  end
  local first, after = unpack(entry.data_offsets)
  if first > after then refuse(self, "'%s' ends before it starts", name) end
  if self._data_start + after > self.bytes then
    refuse(self, "the file is truncated: '%s' ends at byte %.0f of %.0f", name, self._data_start + after, self.bytes)
  end
  local known, bytes = pcall(core.stored_type, entry.dtype)
  if not known then return end -- Only reading that tensor is an error.
  for _, size in ipairs(entry.shape) do
    bytes = bytes * size
  end
  if after - first ~= bytes then
    refuse(
      self,
      "'%s' has %.0f bytes, but %s %s takes %.0f",
      name,
      after - first,
      entry.dtype,
      check.shape_text(entry.shape),
      bytes
    )
  end
end

-- As the format demands. Tensors that shared their bytes would let a small file fill the memory.
local function check_tiling(self, names)
  local function offsets(name) return self.tensors[name].data_offsets end
  table.sort(
    names,
    function(a, b)
      return offsets(a)[1] < offsets(b)[1] or (offsets(a)[1] == offsets(b)[1] and offsets(a)[2] < offsets(b)[2])
    end
  )
  local covered = 0
  for _, name in ipairs(names) do
    local first = offsets(name)[1]
    if first ~= covered then
      refuse(self, "'%s' %s", name, first < covered and "overlaps another tensor" or "comes after unused bytes")
    end
    covered = offsets(name)[2]
  end
  if self._data_start + covered < self.bytes then refuse(self, "the file is longer than its header says") end
end

local function check_metadata(self)
  for key, value in pairs(type(self.metadata) == "table" and self.metadata or { false }) do
    if type(key) ~= "string" or type(value) ~= "string" then
      refuse(self, "the header's metadata must map names to strings")
    end
  end
end

local function read_header(self)
  local start = read_bytes(self, 9)
  local length = core.decode(start:sub(1, 8), "I64", {}, "cpu"):item()
  if length < 2 or start:sub(9) ~= "{" then refuse(self, "not a safetensors file") end
  if length > MAX_HEADER_BYTES then refuse(self, "the header claims %.0f bytes, and the limit is 100 MB", length) end
  self._data_start = 8 + length
  if self._data_start > self.bytes then refuse(self, "the file is truncated: it ends in the header") end
  local header, cause = json.decode("{" .. read_bytes(self, length - 1), false)
  if not header then refuse(self, "the header is damaged: %s", cause) end
  self.metadata, header.__metadata__, self.tensors = header.__metadata__ or {}, nil, header
  check_metadata(self)
  local names = check.sorted_keys(header)
  for _, name in ipairs(names) do
    check_entry(self, name, header[name])
  end
  check_tiling(self, names)
end

---@param path string
---@return moe.SafetensorsFile
function safetensors.open(path)
  local file, message = io.open(check.value("safetensors", "the path", "string", path), "rb")
  if not file then check.fail("cannot read %s", message) end
  ---@cast file -nil
  local self = setmetatable({ path = path, bytes = file:seek("end") or 0, _file = file }, File)
  file:seek("set")
  read_header(self)
  return self
end

function File:close()
  if io.type(self._file) == "file" then self._file:close() end
end

local function open_handle(self)
  if io.type(self._file) ~= "file" then check.fail("%s has been closed", self.path) end
  return self._file
end

local function entry_named(self, name)
  if not self.tensors[name] then check.fail("%s has no tensor %s", self.path, check.describe(name)) end
  return self.tensors[name]
end

local function read_elements(self, entry, offset, shape, count, device)
  local size = core.stored_type(entry.dtype)
  open_handle(self):seek("set", self._data_start + entry.data_offsets[1] + offset * size)
  return core.decode(read_bytes(self, count * size), entry.dtype, shape, device)
end

-- Left to the collector, the pieces would pile up to a quarter of what has been loaded.
local function move(to, piece)
  to:copy_(piece)
  piece:free()
end

-- A piece that holds nothing of the slice is never read.
local function read_slice(read, offset, target, slice)
  local matrix = slices.as_matrix(target, slice)
  for _, piece in ipairs(slices.pieces(slice)) do
    local shape, values = { piece.rows, piece.columns }, nil
    for _, overlap in ipairs(slices.overlaps(slice, piece)) do
      values = values or read(offset + piece.offset, shape, piece.rows * piece.columns, "cpu")
      move(overlap.in_slice(matrix), overlap.in_piece(values))
    end
    if values then values:free() end
  end
end

---Fills a tensor a piece at a time, from a run of elements.
---@param target moe.Tensor
---@param offset integer The first element.
---@param slice? moe.Placement Where the target lies in those elements, unless it is all of them.
---@param read fun(offset: integer, shape: integer[], count: integer, device: string): moe.Tensor It is freed after use.
function safetensors.fill(target, offset, slice, read)
  if slice then return read_slice(read, offset, target, slice) end
  each_piece(target, function(piece)
    move(piece, read(offset, piece:shape(), piece:numel(), target.device))
    offset = offset + piece:numel()
  end)
end

---Some of a tensor's bytes, which the caller knows it to have.
---@nodoc
---@param name string
---@param offset integer
---@param count integer
---@return string
function File:read_bytes(name, offset, count)
  open_handle(self):seek("set", self._data_start + entry_named(self, name).data_offsets[1] + offset)
  return read_bytes(self, count)
end

---A tensor over the file's own pages, which must not be changed. Its stored type must be one of the runtime's.
---@nodoc
---@param name string
---@return moe.Tensor
function File:map(name)
  local entry = entry_named(self, name)
  local _, dtype = core.stored_type(entry.dtype)
  return core.map_file(open_handle(self), self.path, self._data_start + entry.data_offsets[1], entry.shape, dtype)
end

---Fills a tensor from a stored one's elements, which the caller knows to be enough.
---@nodoc
---@param name string
---@param offset integer The first element.
---@param target moe.Tensor
---@param slice? moe.Placement Where the target lies in those elements, unless it is all of them.
function File:read_run(name, offset, target, slice)
  local entry = entry_named(self, name)
  if not slice and not core.cache_device(target) then
    local start = self._data_start + entry.data_offsets[1] + offset * core.stored_type(entry.dtype)
    local is_read, cause = core.read_into(open_handle(self), start, entry.dtype, target)
    if cause then refuse(self, "%s", cause) end
    if is_read then return end
  end
  safetensors.fill(target, offset, slice, function(...) return read_elements(self, entry, ...) end)
end

---Fills a tensor, converting to its type. A parameter that is a slice gets its own part.
---@param name string
---@param target moe.Tensor
---@return moe.Tensor target
function File:read_into(name, target)
  check.value("read_into", "the target", "tensor", target)
  open_handle(self) -- Before the target is cleared.
  local entry, placement = entry_named(self, name), target:placement() or { whole = target:shape() }
  local stored, wanted = check.shape_text(entry.shape), check.shape_text(placement.whole)
  if stored ~= wanted then check.fail("%s: %s has shape %s, but %s is needed", self.path, name, stored, wanted) end
  local destination, slice = target:detach(), slices.of(target)
  -- Or a first piece would have it all drawn. A cached table has been drawn, and may be too large for a second pass.
  if (slice or target:numel() > PIECE_ELEMENTS) and not core.cache_device(target) then destination:zero_() end
  self:read_run(name, 0, destination, slice)
  return target
end

---@param name string
---@param device? string
---@return moe.Tensor
function File:read(name, device)
  local entry = entry_named(self, name)
  local origin = ("%s: '%s'"):format(self.path, name)
  local _, dtype = with_origin(origin, core.stored_type, entry.dtype)
  return self:read_into(name, with_origin(origin, core.empty, entry.shape, dtype, device))
end

---The CRC-32 of a tensor's bytes, or of the whole file.
---@param name? string
---@return integer
function File:crc32(name)
  local checksum, first, after = 0, 0, self.bytes
  if name then
    local offsets = entry_named(self, name).data_offsets
    first, after = self._data_start + offsets[1], self._data_start + offsets[2]
  end
  open_handle(self):seek("set", first)
  for done = first, after - 1, PIECE_ELEMENTS do
    checksum = core.crc32(checksum, read_bytes(self, math.min(PIECE_ELEMENTS, after - done)))
  end
  return checksum
end

arguments.limit(File)

local LOAD = { device = { "string" } }
schemas.register(LOAD, "moe.safetensors.load")

---Reads every tensor of a file. Types that the runtime lacks are converted.
---@param path string
---@param options? { device: string? }
---@return table<string, moe.Tensor> tensors
---@return table<string, string> metadata
function safetensors.load(path, options)
  local device, file, tensors = check.options("safetensors", LOAD, options).device, safetensors.open(path), {}
  local function read_all()
    for name in pairs(file.tensors) do
      tensors[name] = file:read(name, device)
    end
  end
  check.finally(function() file:close() end, pcall(read_all))
  return tensors, file.metadata
end

return safetensors
