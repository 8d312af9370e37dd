-- The weights of an FP8 or MXFP4 checkpoint, as an unquantized one would store them. A tensor is widened as it is read.
--
-- MXFP4 packs an expert as [out, in], while its plain form is [in, out]. Such a tensor's header has `is_transposed`,
-- and `read_transposed_run` reads it as if it were [experts, out, in], which needs no transposing.
local QuantizedTensor = require "moe.hf.quantized_tensor"
local check = require "moe.util.check"
local core = require "moe.core"
local read_config = require "moe.hf.quantization_config"

---@class moe.hf.QuantizedWeights: moe.hf.Weights
---@field package _stored moe.hf.Weights
---@field package _quantization moe.hf.Quantization
---@field package _headers table<string, table> Those of the quantized tensors, by their plain names.
---@field package _hidden table<string, true> The stored tensors that those stand for.
local Weights = {}
Weights.__index = Weights

local SCALE_TYPES = check.set [[F32 BF16 F16 F8_E8M0 U8]]
local MXFP4_BLOCK = 32

local function product(shape, last)
  local count = 1
  for d = 1, last or #shape do
    count = count * shape[d]
  end
  return count
end

-- ---- Finding the quantized tensors

-- The names that a tensor's scales may have, and those of the scales of its activations.
local function companions(method, name)
  local module = name:match("^(.*%.)weight$")
  if method == "compressed-tensors" then
    return { name .. "_scale" }, module and { module .. "input_scale", module .. "output_scale" } or {}
  end
  if not module then return { name .. "_scale_inv" }, { name .. "_activation_scale" } end
  return { name .. "_scale_inv", module .. "scale", module .. "qscale_weight" }, {
    module .. "activation_scale",
    module .. "input_scale",
  }
end

local function add_fp8(self, name)
  local stored = self._stored
  local candidates, unused = companions(self._quantization.method, name)
  local header, scales = stored:header(name), candidates[1]
  if not (header.dtype:find("^F8_") or stored:header(scales)) then return end
  for _, candidate in ipairs(candidates) do
    if not stored:header(scales) and stored:header(candidate) then scales = candidate end
  end
  self._headers[name] = { dtype = "BF16", shape = header.shape, elements = name, scales = scales }
  for _, hidden in ipairs { scales, unpack(unused) } do
    self._hidden[hidden] = true
  end
end

local function add_mxfp4(self, name)
  local plain = name:match("^(.+)_blocks$")
  if not plain then return end
  local packed = self._stored:header(name)
  local experts, rows, blocks, bytes = unpack(packed.shape)
  if packed.dtype ~= "U8" or #packed.shape ~= 4 or bytes ~= MXFP4_BLOCK / 2 then
    local text = "%s: %s is %s %s, but MXFP4 needs U8 [experts, rows, blocks, 16]"
    check.fail(text, self.name, name, packed.dtype, check.shape_text(packed.shape))
  end
  local shape, scales = { experts, blocks * MXFP4_BLOCK, rows }, plain .. "_scales"
  self._headers[plain] = { dtype = "BF16", shape = shape, is_transposed = true, elements = name, scales = scales }
  self._hidden[name], self._hidden[scales] = true, true
end

-- ---- Matching a tensor with its scales. That waits until it is wanted, so a part that is skipped raises nothing.

-- The scales down and across each matrix, and whether all the matrices share them.
local function grid_of(shape, scales)
  local stacked = #shape - 2
  if product(scales) == 1 then return 1, 1, true end
  for d = 1, stacked do
    if scales[d] ~= shape[d] then return nil end
  end
  if product(scales) == product(shape, stacked) then return 1, 1, false end
  if #scales == #shape then return scales[stacked + 1], scales[stacked + 2], false end
end

local function block_for(quantization, rows, columns, down, across)
  local found
  for _, sizes in ipairs(quantization.blocks) do
    local block = { math.min(sizes[1], rows), math.min(sizes[2], columns) }
    if math.ceil(rows / block[1]) == down and math.ceil(columns / block[2]) == across then
      if found and (found[1] ~= block[1] or found[2] ~= block[2]) then return nil end
      found = block
    end
  end
  -- transformers lets an FP8 tensor have blocks of its own, if they divide it.
  local divides = quantization.method == "fp8" and rows % down == 0 and columns % across == 0
  return found or divides and { rows / down, columns / across } or nil
end

-- compressed-tensors multiplies in the type of the scales. But transformers widens the experts that it stacks by
-- itself, in float32, and those are all but Llama 4's.
local function rounds(method, name, scale_type)
  local is_stacked = name:find("%.experts%.") and not name:find("feed_forward%.experts%.%d+%.%a+_proj")
  return method == "mxfp4" or method == "compressed-tensors" and scale_type == "BF16" and not is_stacked
end

local function check_types(self, header, elements, scales)
  if not scales then
    check.fail("%s lacks the tensor %s, which scales %s", self.name, header.scales, header.elements)
  end
  if not header.is_transposed and (elements.dtype ~= "F8_E4M3" or #elements.shape < 2) then
    local text = "%s: %s is %s %s, but a weight with scales must be a matrix of F8_E4M3"
    check.fail(text, self.name, header.elements, elements.dtype, check.shape_text(elements.shape))
  end
  if not SCALE_TYPES[scales.dtype] then
    local text = "%s: %s has the type %s, but scales must be F32, BF16, F16, F8_E8M0 or U8"
    check.fail(text, self.name, header.scales, scales.dtype)
  end
end

local function tensor_of(self, name)
  local header, stored, quantization = self._headers[name], self._stored, self._quantization
  local elements, scales = stored:header(header.elements), stored:header(header.scales)
  check_types(self, header, elements, scales)
  ---@cast scales -nil
  local shape = header.is_transposed and { header.shape[1], header.shape[3], header.shape[2] } or header.shape
  local rows, columns = shape[#shape - 1], shape[#shape]
  local down, across, shares_scales = grid_of(shape, scales.shape)
  local block = product(shape) == 0 and { 1, 1 } or down and block_for(quantization, rows, columns, down, across)
  if not block then
    local text = "%s: %s has shape %s, which quantization_config does not explain for a weight of shape %s"
    check.fail(text, self.name, header.scales, check.shape_text(scales.shape), check.shape_text(shape))
  end
  return QuantizedTensor {
    weights = stored,
    elements = header.elements,
    scales = header.scales,
    bits = header.is_transposed and 4 or 8,
    rows = rows,
    columns = columns,
    block = block,
    shares_scales = shares_scales,
    rounds = rounds(quantization.method, name, scales.dtype),
  }
end

-- ---- The methods of moe.hf.Weights

function Weights:header(name)
  if self._hidden[name] then return nil end
  return self._headers[name] or self._stored:header(name)
end

function Weights:names()
  local names = check.merge(self._headers)
  for _, name in ipairs(self._stored:names()) do
    if not self._hidden[name] then names[name] = true end
  end
  return check.sorted_keys(names)
end

function Weights:bytes()
  local bytes = 0
  for _, name in ipairs(self:names()) do
    local header = self:header(name) --[[@as table]]
    local offsets = header.data_offsets
    bytes = bytes + (offsets and offsets[2] - offsets[1] or core.stored_type(header.dtype) * product(header.shape))
  end
  return bytes
end

function Weights:expect(name, shape)
  local header = self._headers[name]
  if not header then return self._stored:expect(name, shape) end
  local widened = check.shape_text(header.shape)
  if shape and widened ~= check.shape_text(shape) then
    check.fail("%s: %s has shape %s, but config.json needs %s", self.name, name, widened, check.shape_text(shape))
  end
  tensor_of(self, name)
end

function Weights:are_equal(a, b)
  local stored, first, second = self._stored, self._headers[a], self._headers[b]
  if not (first and second) then return not (first or second) and stored:are_equal(a, b) end
  self:expect(a)
  self:expect(b)
  return stored:are_equal(first.elements, second.elements) and stored:are_equal(first.scales, second.scales)
end

function Weights:read_run(name, offset, destination, slice)
  if not self._headers[name] then return self._stored:read_run(name, offset, destination, slice) end
  local tensor = tensor_of(self, name)
  local read = self._headers[name].is_transposed and tensor.read_transposed_run or tensor.read_run
  read(tensor, offset, destination, slice)
end

---As `read_run`, with the last two dimensions swapped. It is only for a tensor whose header has `is_transposed`.
---@param name string
---@param offset integer
---@param destination moe.Tensor
---@param slice? moe.Placement
function Weights:read_transposed_run(name, offset, destination, slice)
  if not (self._headers[name] or {}).is_transposed then
    check.fail("%s: %s is not stored transposed", self.name, name)
  end
  tensor_of(self, name):read_run(offset, destination, slice)
end

---@param name string
---@return moe.hf.QuantizedTensor? tensor Nil for one that is not quantized.
function Weights:quantized_tensor(name) return self._headers[name] and tensor_of(self, name) end

local quantized = {}

---@param weights moe.hf.Weights
---@param path string That of config.json.
---@param quantization_config table With false for null.
---@return moe.hf.QuantizedWeights
function quantized.wrap(weights, path, quantization_config)
  local quantization = read_config(path, quantization_config)
  local fields = { name = weights.name, _stored = weights, _quantization = quantization, _headers = {}, _hidden = {} }
  local self, add = setmetatable(fields, Weights), quantization.method == "mxfp4" and add_mxfp4 or add_fp8
  for _, name in ipairs(weights:names()) do
    add(self, name)
  end
  for name in pairs(self._hidden) do
    self._headers[name] = nil -- Scales may be of an F8 type themselves.
  end
  return self
end

return quantized
