-- Opening a folder of token shards. Each shard's length is checked at once, and its header when it is first read.
local check = require "moe.util.check"
local core = require "moe.core"
local index = require "moe.data.corpus.index"
local safetensors = require "moe.formats.safetensors"

local shards = { FORMAT = "luamoe-tokens" }

local ID_BYTES, BLOCK_BYTES = { U16 = 2, I32 = 4 }, 2 ^ 22

---@class moe.TokenFile
---@field path string
---@field tokens integer
---@field layout fun(): table As `core.read_tokens` takes it.
---@field verify? fun() Raises unless the file matches its checksum.

---@class moe.TokenFiles
---@field files moe.TokenFile[]
---@field documents integer
---@field checksum integer
---@field vocab_size? integer
---@field tokenizer_folder? string
---@field fingerprint? string The tokenizer's.

local function has_shape(tensor, count) return tensor and #tensor.shape == 1 and tensor.shape[1] == count end

local function read_layout(path, entry, fingerprint)
  local file = safetensors.open(path)
  file:close()
  index.check_version(path, file.metadata, shards.FORMAT)
  if file.metadata.tokenizer ~= fingerprint then
    check.fail("%s was made with another tokenizer than the rest of its corpus", path)
  end
  local ids, starts, data_bytes = file.tensors.tokens, file.tensors.document_starts, 0
  local is_listed = tonumber(file.metadata.crc32) == entry.crc32 and file.bytes == entry.bytes
  if not (is_listed and has_shape(ids, entry.tokens) and has_shape(starts, entry.documents)) then
    check.fail("%s is not the shard that %s lists", path, index.NAME)
  end
  if not (ID_BYTES[ids.dtype] and starts.dtype == "I64") then
    check.fail("%s: its tokens must be U16 or I32, and its document_starts I64", path)
  end
  for _, tensor in pairs(file.tensors) do
    data_bytes = math.max(data_bytes, tensor.data_offsets[2])
  end
  local header_bytes = file.bytes - data_bytes
  local function integers(tensor, size)
    local offset = header_bytes + tensor.data_offsets[1]
    return { path = path, file_bytes = file.bytes, offset = offset, count = tensor.shape[1], size = size }
  end
  return { ids = integers(ids, ID_BYTES[ids.dtype]), starts = integers(starts, 8), start_unit = 1 }, header_bytes
end

---Raises unless a shard is there with the length that the index gives.
---@param path string
---@param entry moe.ShardEntry
---@param fingerprint string The tokenizer's.
function shards.check_length(path, entry, fingerprint)
  local bytes, cause = core.file_info(path)
  if not bytes then check.fail("cannot read %s", cause) end
  if bytes == entry.bytes then return end
  local is_whole, file = pcall(safetensors.open, path)
  if is_whole then
    file:close()
    read_layout(path, entry, fingerprint) -- It knows the cause better.
  end
  local text = "%s is %s: it has %.0f bytes, and should have %.0f"
  check.fail(text, path, bytes < entry.bytes and "cut short" or "too long", bytes, entry.bytes)
end

local function verify(path, entry, fingerprint)
  local _, header_bytes = read_layout(path, entry, fingerprint)
  local file, checksum = assert(io.open(path, "rb")), 0
  file:seek("set", header_bytes)
  for block in file:lines(BLOCK_BYTES) do
    checksum = core.crc32(checksum, block)
  end
  file:close()
  if checksum ~= entry.crc32 then check.fail("%s is damaged: it does not match its checksum", path) end
end

local function open_shard(path, entry, fingerprint)
  shards.check_length(path, entry, fingerprint)
  local shard, layout = { path = path, tokens = entry.tokens }, nil
  function shard.layout()
    layout = layout or read_layout(path, entry, fingerprint)
    return layout
  end
  function shard.verify() verify(path, entry, fingerprint) end
  return shard
end

---@param folder string
---@param tokenizer? moe.Tokenizer
---@return moe.TokenFiles
function shards.open(folder, tokenizer)
  local listed = index.read(folder)
  if not listed.finished then check.fail("%s is not finished; run its preparation again, which goes on", folder) end
  local opened = { files = {}, documents = 0, checksum = 0, vocab_size = listed.vocab_size }
  opened.tokenizer_folder, opened.fingerprint = folder .. "/" .. index.TOKENIZER_FOLDER, listed.tokenizer
  if tokenizer and tokenizer:_fingerprint() ~= listed.tokenizer then
    local text = "%s was made with another tokenizer: %s has that one, of %d tokens, and this has %d"
    check.fail(text, folder, opened.tokenizer_folder, listed.vocab_size, tokenizer.vocab_size)
  end
  for i, entry in ipairs(listed.shards) do
    opened.files[i] = open_shard(index.shard_path(folder, i), entry, listed.tokenizer)
    opened.documents = opened.documents + entry.documents
    opened.checksum = core.crc32(opened.checksum, ("%.0f %.0f "):format(entry.tokens, entry.crc32))
  end
  return opened
end

return shards
