-- Megatron's indexed data sets. PREFIX.bin has the ids. PREFIX.idx has a header, then each sequence's length as int32,
-- each one's byte offset as int64, and as int64 the first sequence of each document, and then their number.
local check = require "moe.util.check"
local core = require "moe.core"
local files = require "moe.formats.files"
local little_endian = require "moe.formats.little_endian"

local MAGIC, HEADER_BYTES, SAMPLE_BYTES = "MMIDIDX\0\0", 34, 2 ^ 16

-- By code. 6 and 7 are floating-point types.
local TYPES = {
  { size = 1 },
  { size = 1, is_signed = true },
  { size = 2, is_signed = true },
  { size = 4, is_signed = true },
  { size = 8, is_signed = true },
  [8] = { size = 2 },
}

local function read_at(path, offset, count)
  local file = files.open(path, "rb")
  local bytes, cause = file:seek("set", offset) and file:read(count), nil
  if not bytes then cause = select(2, file:read(0)) end
  file:close()
  if cause then check.fail("cannot read %s: %s", path, cause) end
  return bytes or ""
end

local function number_at(path, offset, size) return little_endian.unpack(read_at(path, offset, size)) end

local function bytes_of(path)
  local bytes, cause = core.file_info(path)
  if core.is_special_file(path) then check.fail("%s is no ordinary file", path) end
  return bytes or check.fail("cannot read %s", cause) --[[@as integer]]
end

local function read_header(path)
  local bytes, header = bytes_of(path), read_at(path, 0, HEADER_BYTES)
  if header:sub(1, 6) == "TNTIDX" then check.fail("%s has Megatron's old lazy format; only MMIDIDX is read", path) end
  if header:sub(1, #MAGIC) ~= MAGIC:sub(1, #header) then check.fail("%s is no index of Megatron's", path) end
  if #header < HEADER_BYTES then check.fail("%s is cut short: it ends in its header", path) end
  local version, code = little_endian.unpack(header:sub(10, 17)), header:byte(18)
  if version ~= 1 then check.fail("%s has version %.0f of Megatron's format, and only 1 is known", path, version) end
  if not TYPES[code] then check.fail("%s: the type with the code %d is no integer type", path, code) end
  local sequences, bounds = little_endian.unpack(header:sub(19, 26)), little_endian.unpack(header:sub(27, 34))
  local wanted = HEADER_BYTES + 12 * sequences + 8 * bounds
  if sequences > 0 and bytes == wanted + sequences then check.fail("%s is multimodal, which is not supported", path) end
  if bytes ~= wanted then
    local text = "%s is %s: it has %.0f bytes, and its header calls for %.0f"
    check.fail(text, path, bytes < wanted and "cut short" or "too long", bytes, wanted)
  end
  return { type = TYPES[code], sequences = sequences, bounds = bounds, bytes = bytes }
end

-- Only the ends of a file count, so that opening takes the same time for any size.
local function add_sample(checksum, path, bytes)
  checksum = core.crc32(checksum, ("%.0f "):format(bytes) .. read_at(path, 0, SAMPLE_BYTES))
  return core.crc32(checksum, read_at(path, math.max(0, bytes - SAMPLE_BYTES), SAMPLE_BYTES))
end

---@param prefix string
---@return moe.TokenFiles
return function(prefix)
  local idx, bin = prefix .. ".idx", prefix .. ".bin"
  local header, bytes = read_header(idx), bytes_of(bin)
  local sequences, size = header.sequences, header.type.size
  local function integers(offset, count)
    return { path = idx, file_bytes = header.bytes, offset = offset, count = count, size = 8, is_signed = true }
  end
  local starts = integers(HEADER_BYTES + 4 * sequences, sequences)
  local firsts = integers(starts.offset + 8 * sequences, header.bounds - 1)
  local wanted = sequences > 0 and number_at(idx, firsts.offset - 8, 8) + size * number_at(idx, starts.offset - 4, 4)
    or 0
  if bytes ~= wanted or bytes % size ~= 0 then
    local text = "%s is %s: it has %.0f bytes, and %s calls for %.0f"
    check.fail(text, bin, bytes < wanted and "cut short" or "not that of its index", bytes, idx, wanted)
  end
  local ids = check.merge(header.type, { path = bin, file_bytes = bytes, offset = 0, count = bytes / size })
  -- A builder need not end its documents, and Megatron's own training takes each sequence for one.
  local has_documents = header.bounds > 1 and number_at(idx, header.bytes - 8, 8) == sequences
  local layout = { ids = ids, starts = starts, start_unit = size, firsts = has_documents and firsts or nil }
  return {
    files = { { path = bin, tokens = ids.count, layout = function() return layout end } },
    documents = has_documents and firsts.count or sequences,
    checksum = add_sample(add_sample(0, bin, bytes), idx, header.bytes),
  }
end
