-- Scalars in TensorBoard's event files: records with masked CRC-32C checksums, each holding one protobuf Event.
local bit = require "bit"
local ffi = require "ffi"

local tensorboard = {}

jit.on(true, true) -- See moe/util/interpreted.lua.

local CRC_OF_BYTE = ffi.new("int32_t[256]")
for byte = 0, 255 do
  local crc = byte
  for _ = 1, 8 do
    crc = bit.bxor(bit.rshift(crc, 1), bit.band(0x82F63B78, -bit.band(crc, 1)))
  end
  CRC_OF_BYTE[byte] = crc
end

local function crc32c(bytes)
  local crc = -1
  for i = 1, #bytes do
    crc = bit.bxor(bit.rshift(crc, 8), CRC_OF_BYTE[bit.band(bit.bxor(crc, bytes:byte(i)), 255)])
  end
  return bit.bnot(crc)
end

local function packed(c_type, value) return ffi.string(ffi.new(c_type .. "[1]", value), ffi.sizeof(c_type)) end

local function with_checksum(bytes)
  return bytes .. packed("int32_t", bit.tobit(bit.ror(crc32c(bytes), 15) + 0xA282EAD8))
end

local function varint(value)
  if value < 128 then return string.char(value) end
  return string.char(128 + value % 128) .. varint(math.floor(value / 128))
end

local VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5

local function field(number, wire_type, bytes)
  return varint(8 * number + wire_type) .. (wire_type == SIZED and varint(#bytes) or "") .. bytes
end

local function event(time, content)
  local message = field(1, FIXED64, packed("double", time)) .. content
  return with_checksum(packed("uint64_t", #message)) .. with_checksum(message)
end

---The record that a file starts with.
---@param time number Seconds since 1970.
---@return string
function tensorboard.header(time) return event(time, field(3, SIZED, "brain.Event:2")) end

local FLOAT_BYTES, float = 4, ffi.new("float[1]")

---The bytes that come before a scalar's value. They are the same in every event.
---@param tag string
---@return string
function tensorboard.key(tag)
  return field(1, SIZED, field(1, SIZED, tag) .. field(2, FIXED32, packed("float", 0))):sub(1, -FLOAT_BYTES - 1)
end

---@param time number
---@param step integer
---@param keys string[] From `tensorboard.key`.
---@param values number[]
---@return string
function tensorboard.scalars(time, step, keys, values)
  local parts = {}
  for i = 1, #keys do
    float[0] = values[i]
    parts[2 * i - 1], parts[2 * i] = keys[i], ffi.string(float, FLOAT_BYTES)
  end
  return event(time, field(2, VARINT, varint(step)) .. field(5, SIZED, table.concat(parts)))
end

return tensorboard
