-- One quantized tensor of a checkpoint: a stack of matrices in FP8 or FP4, with a scale for each block of a matrix.
local core = require "moe.core"
local safetensors = require "moe.formats.safetensors"

---@class moe.hf.QuantizedTensor
---@field weights moe.hf.Weights
---@field elements string The name of the stored elements.
---@field scales string
---@field bits 4|8
---@field rows integer Of each matrix, as it is stored.
---@field columns integer
---@field block integer[] The rows and columns that share a scale.
---@field shares_scales boolean Whether all the matrices have the same scales.
---@field rounds boolean Whether the values are rounded to bfloat16, whatever they are read as.
local QuantizedTensor = {}
QuantizedTensor.__index = QuantizedTensor

-- Exponents are often stored as plain bytes.
local function read_scales(self, matrix, first, count)
  local down, across = math.ceil(self.rows / self.block[1]), math.ceil(self.columns / self.block[2])
  local stored = self.weights:header(self.scales).dtype
  local size, offset = core.stored_type(stored), ((self.shares_scales and 0 or matrix) * down + first) * across
  local bytes = self.weights:read_bytes(self.scales, offset * size, count * across * size)
  return core.decode(bytes, stored == "U8" and "F8_E8M0" or stored, { count, across }, "cpu"):float()
end

-- Rows count from 0 through all the matrices. These lie in one.
local function convert_rows(self, first, count, convert, result)
  local row, row_bytes, height = first % self.rows, self.columns * self.bits / 8, self.block[1]
  local first_block, skipped = math.floor(row / height), row % height
  local scales = read_scales(self, (first - row) / self.rows, first_block, math.ceil((skipped + count) / height))
  local bytes = self.weights:read_bytes(self.elements, first * row_bytes, count * row_bytes)
  return convert(bytes, self.bits, count, self.columns, height, self.block[2], skipped, scales, result)
end

-- Left to the collector, the pieces of a large file would pile up.
local function free_all(tensors)
  for _, tensor in ipairs(tensors) do
    tensor:free()
  end
end

-- A run of elements, from the rows that it touches. `read_rows` takes a first row and a count, within one matrix.
local function read_piece(rows, columns, read_rows, offset, shape, count)
  local first, after, parts = math.floor(offset / columns), math.ceil((offset + count) / columns), {}
  local row = first
  while row < after do
    local taken = math.min(after - row, rows - row % rows)
    parts[#parts + 1], row = read_rows(row, taken), row + taken
  end
  if #parts > 1 then parts[#parts + 1] = core.cat(parts) end
  local flat = parts[#parts]:view(-1)
  local run = flat:narrow(1, offset - first * columns + 1, count)
  local piece = run:view(shape)
  free_all(parts)
  free_all { flat, run }
  return piece
end

local function fill(target, offset, slice, rows, columns, read_rows)
  if target:numel() == 0 then return end
  safetensors.fill(target, offset, slice, function(...) return read_piece(rows, columns, read_rows, ...) end)
end

---Fills a tensor with elements in the order in which they are stored.
---@param offset integer
---@param target moe.Tensor
---@param slice? moe.Placement
function QuantizedTensor:read_run(offset, target, slice)
  local dtype = (self.rounds or target.dtype == "bfloat16") and "bfloat16" or "float32"
  fill(
    target,
    offset,
    slice,
    self.rows,
    self.columns,
    function(row, count) return convert_rows(self, row, count, core.dequantize, dtype) end
  )
end

---The same, as if each matrix were transposed. It holds one widened matrix at a time.
---@param offset integer
---@param target moe.Tensor
---@param slice? moe.Placement
function QuantizedTensor:read_transposed_run(offset, target, slice)
  local matrix, held = core.empty({ self.rows, self.columns }, self.rounds and "bfloat16" or "float32", "cpu"), nil
  fill(target, offset, slice, self.columns, self.rows, function(column, count)
    local wanted = math.floor(column / self.columns)
    if held ~= wanted then self:read_run(wanted * matrix:numel(), matrix) end
    held = wanted
    local part = core.empty({ count, self.rows }, matrix.dtype, "cpu")
    return part:copy_(matrix:narrow(2, column % self.columns + 1, count):t())
  end)
  matrix:free()
end

---The encoding that keeps its values as they are, if its blocks suit one.
---@return moe.WeightEncoding?
function QuantizedTensor:encoding()
  if self.bits == 4 then return "mxfp4" end
  local width = self.block[2]
  return (width >= self.columns or width % 128 == 0) and "fp8" or width % 32 == 0 and "fp8_32" or nil
end

---Rows as the kernels read them.
---@param first integer Counted from 0 through all the matrices.
---@param count integer They lie in one matrix.
---@param encoding moe.WeightEncoding
---@return moe.Tensor
function QuantizedTensor:read_stored_rows(first, count, encoding)
  return convert_rows(self, first, count, core.repack_rows, encoding)
end

---@param fields table All those of the class.
---@return moe.hf.QuantizedTensor
return function(fields) return setmetatable(fields, QuantizedTensor) end
