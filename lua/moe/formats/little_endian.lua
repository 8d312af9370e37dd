-- Whole numbers from 0 to 2^53 as bytes, with the lowest first.
local little_endian = {}

---@param value integer
---@param size integer
---@return string
function little_endian.pack(value, size)
  if size == 0 then return "" end
  return string.char(value % 256) .. little_endian.pack(math.floor(value / 256), size - 1)
end

---@param bytes string
---@return integer
function little_endian.unpack(bytes)
  local value = 0
  for i = #bytes, 1, -1 do
    value = value * 256 + bytes:byte(i)
  end
  return value
end

return little_endian
