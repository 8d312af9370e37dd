-- Weights that are quantized or in an expert cache. Layers read them, and other operations refuse them.
local core = require "moe.core"

---@class moe.Tensor
local Tensor = core.Tensor

---@alias moe.WeightEncoding "int8"|"int4"|"mxfp4"|"fp8"|"fp8_32"

---How a quantized weight is stored; nil for any other tensor.
---@return moe.WeightEncoding?
function Tensor:encoding() return core.encoding(self) end

---The values of a quantized or cached weight, or of any other tensor, as a new tensor without history. With an id,
---only those of that expert or row.
---@param id? integer
---@return moe.Tensor
function Tensor:dequantize(id)
  local encoding, stored = core.encoding(self), core.stored_rows(self)
  local part = id ~= nil and stored:at(id) or stored
  local rows = part:to(self.device)
  local values = encoding and core.dequantize_rows(rows, encoding, self:size(-1), self.dtype) or rows:clone()
  if core.is_cached(self) then core.drop_pages(part) end
  return values
end

---Makes a quantized or cached weight an ordinary one, in place. It stays frozen.
---@return self
function Tensor:dequantize_()
  if core.encoding(self) or core.is_cached(self) then core.set_stored_rows(self, nil, self:dequantize()) end
  return self
end

local stored_weights = {}

---Whether operations can read a tensor's elements.
---@param tensor moe.Tensor
---@return boolean
function stored_weights.is_readable(tensor) return not (core.encoding(tensor) or core.is_cached(tensor)) end

return stored_weights
