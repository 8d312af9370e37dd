-- NumPy's .npy files.
--
-- After the magic, the version and its own length, the header is a Python literal. It is matched, never evaluated.
local check = require "moe.util.check"
local core = require "moe.core"
local dtypes = require "moe.tensor.dtypes"
local files = require "moe.formats.files"
local schemas = require "moe.util.schemas"
local with_origin = require "moe.formats.with_origin"

local npy = {}

local MAGIC, PIECE_ELEMENTS, MAX_HEADER_BYTES = "\147NUMPY", 2 ^ 20, 65535
local STORED = {
  b1 = "BOOL",
  u1 = "U8",
  u2 = "U16",
  u4 = "U32",
  u8 = "I64",
  i1 = "I8",
  i2 = "I16",
  i4 = "I32",
  i8 = "I64",
  f2 = "F16",
  f4 = "F32",
  f8 = "F64",
}

local function each_piece(flat, visit)
  for first = 1, #flat, PIECE_ELEMENTS do
    visit(flat:narrow(1, first, math.min(PIECE_ELEMENTS, #flat - first + 1)))
  end
end

-- NumPy's name for a type, such as "<f4".
local function descr_of(dtype)
  local traits = dtypes.traits[dtype]
  local letter = ({ bool = "b", float = "f" })[traits.kind] or traits.is_signed and "i" or "u"
  return (traits.size == 1 and "|" or "<") .. letter .. traits.size
end

---Writes a tensor. NumPy has no bfloat16, so that is written as float32.
---@param path string
---@param tensor moe.Tensor
function npy.save(path, tensor)
  check.value("npy.save", "the path", "string", path)
  local shape = table.concat(check.value("npy.save", "the second argument", "tensor", tensor):shape(), ", ")
  local dtype = dtypes.is_low_precision(tensor.dtype) and "float32" or tensor.dtype
  local header = ("{'descr': '%s', 'fortran_order': False, 'shape': (%s%s), }"):format(
    descr_of(dtype),
    shape,
    tensor:dim() == 1 and "," or ""
  )
  header = header .. (" "):rep(-(#header + 11) % 64) .. "\n"
  files.replace(path, function(write)
    write(MAGIC .. string.char(1, 0, #header % 256, math.floor(#header / 256)) .. header)
    each_piece(tensor:detach():flatten(), function(piece) write((core.encode(piece:to(dtype)))) end)
  end)
end

local function read_bytes(file, path, count)
  local bytes, cause = file:read(count)
  if not bytes or #bytes < count then check.fail("%s: %s", path, cause or "the file is truncated") end
  return bytes
end

local function read_header(file, path)
  local start = read_bytes(file, path, 8)
  if start:sub(1, 2) == "PK" then check.fail("%s is an .npz archive; unzip it, and load each .npy file", path) end
  if start:sub(1, 6) ~= MAGIC then check.fail("%s is not an .npy file", path) end
  local version = start:byte(7)
  if version < 1 or version > 3 then check.fail("%s has format version %d; 1 to 3 can be read", path, version) end
  local length =
    core.decode(read_bytes(file, path, version == 1 and 2 or 4), version == 1 and "U16" or "U32", {}, "cpu"):item()
  if length > MAX_HEADER_BYTES then
    check.fail("%s: the header has %d bytes, and the limit is %d", path, length, MAX_HEADER_BYTES)
  end
  local header = read_bytes(file, path, length):gsub("%s", ""):gsub('"', "'")
  local descr, order, sizes =
    header:match("'descr':([^,}]*)"), header:match("'fortran_order':(%a+)"), header:match("'shape':%(([%dL,]*)%)")
  if not (descr and sizes and (order == "True" or order == "False")) then
    check.fail("%s: the header is damaged", path)
  end
  local byte_order, code = descr:match("^'([<>|=]?)(%w+)'$")
  if not STORED[code] then
    check.fail(
      "%s holds the type %s; only booleans, integers and floats of up to 64 bits can be read",
      path,
      descr:find("^%[") and "of records" or check.describe((descr:gsub("'", "")))
    )
  end
  local shape = {}
  for size in sizes:gmatch("%d+") do
    table.insert(shape, order == "True" and 1 or #shape + 1, tonumber(size))
  end
  if #shape > 8 then check.fail("%s has %d dimensions, and a tensor at most 8", path, #shape) end
  return { code = code, shape = shape, big_endian = byte_order == ">", reversed = order == "True" and #shape > 1 }
end

local function read_tensor(file, path, device)
  local header = read_header(file, path)
  local stored, start, count = STORED[header.code], file:seek(), 1
  local size, dtype = core.stored_type(stored)
  for _, extent in ipairs(header.shape) do
    count = count * extent
  end
  local present = file:seek("end") - start
  if present < count * size then
    check.fail("%s: the file is truncated: its shape takes %.0f bytes, but there are %.0f", path, count * size, present)
  end
  file:seek("set", start)
  local tensor = with_origin(path, core.empty, header.shape, dtype, device)
  each_piece(tensor:view(count), function(piece)
    local bytes = read_bytes(file, path, #piece * size)
    if header.big_endian then bytes = core.encode(core.decode(bytes, "U8", { #piece, size }, "cpu"):flip(2)) end
    piece:copy_(core.decode(bytes, stored, { #piece }, tensor.device))
  end)
  if header.code == "u8" and tensor:lt(0):any():item() then
    check.fail("%s has a uint64 that int64 cannot hold", path)
  end
  local order = {}
  for dim = 1, tensor:dim() do
    order[dim] = -dim
  end
  return header.reversed and tensor:permute(order):contiguous() or tensor
end

local LOAD = { device = { "string" } }
schemas.register(LOAD, "moe.npy.load")

---Reads a tensor, in either byte order and in C or Fortran order. Floats become float32, and integers of a type that
---tensors lack become the next wider one.
---@param path string
---@param options? { device: string? }
---@return moe.Tensor
function npy.load(path, options)
  local device = check.options("npy.load", LOAD, options).device
  local file = files.open(check.value("npy.load", "the path", "string", path), "rb")
  return (check.finally(function() file:close() end, pcall(read_tensor, file, path, device)))
end

return npy
