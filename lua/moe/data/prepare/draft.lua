-- Writing one shard. Its ids and its documents' starts go to two hidden files, which are joined and renamed at the end.
local atomic = require "moe.formats.atomic"
local core = require "moe.core"
local folders = require "moe.formats.folders"
local index = require "moe.data.corpus.index"
local json = require "moe.formats.json"
local little_endian = require "moe.formats.little_endian"
local shards = require "moe.data.corpus.shards"

---@class moe.ShardDraft
---@field tokens integer
---@field package _path string
---@field package _id_bytes integer
---@field package _documents integer
---@field package _checksum integer
---@field package _files table<"ids"|"starts", file*>
local Draft = {}
Draft.__index = Draft

-- The header is written last, in room that is kept for it.
local HEADER_BYTES, BLOCK_BYTES = 512, 2 ^ 20

local function temporary(self, role) return ("%s/.%s.draft"):format(atomic.parent_of(self._path), role) end

local function write_data(self, bytes)
  atomic.succeed(self._path, self._files.ids:write(bytes))
  self._checksum = core.crc32(self._checksum, bytes)
end

---@param ids string Packed.
---@param starts moe.Tensor int64: where documents start among these ids, from 0.
function Draft:add(ids, starts)
  write_data(self, ids)
  atomic.succeed(self._path, self._files.starts:write((core.encode(starts + self.tokens))))
  self.tokens, self._documents = self.tokens + #ids / self._id_bytes, self._documents + #starts
end

local function header_of(tensors, metadata)
  local header, offset = { __metadata__ = metadata }, 0
  for _, tensor in ipairs(tensors) do
    local name, dtype, size, count = unpack(tensor)
    header[name] = { dtype = dtype, shape = { count }, data_offsets = { offset, offset + size * count } }
    offset = offset + size * count
  end
  local text = json.encode(header)
  return little_endian.pack(HEADER_BYTES - 8, 8) .. text .. (" "):rep(HEADER_BYTES - 8 - #text), offset
end

---Puts the shard in its place, once it is on the disk.
---@param fingerprint string The tokenizer's.
---@return moe.ShardEntry
function Draft:finish(fingerprint)
  local path, files, padding = self._path, self._files, -self.tokens * self._id_bytes % 8
  write_data(self, ("\0"):rep(padding))
  atomic.succeed(path, files.starts:flush())
  atomic.succeed(path, files.starts:seek("set"))
  for block in files.starts:lines(BLOCK_BYTES) do
    write_data(self, block)
  end
  local metadata = { format = shards.FORMAT, version = tostring(index.VERSION), tokenizer = fingerprint }
  metadata.crc32 = ("%.0f"):format(self._checksum)
  local header, data_bytes = header_of({
    { "tokens", self._id_bytes == 2 and "U16" or "I32", self._id_bytes, self.tokens },
    { "padding", "U8", 1, padding },
    { "document_starts", "I64", 8, self._documents },
  }, metadata)
  atomic.succeed(path, files.ids:seek("set"))
  atomic.succeed(path, files.ids:write(header))
  atomic.succeed(path, files.ids:close())
  folders.sync(temporary(self, "ids"))
  atomic.succeed(path, os.rename(temporary(self, "ids"), path))
  folders.sync(atomic.parent_of(path))
  self:discard()
  local bytes = HEADER_BYTES + data_bytes
  return { tokens = self.tokens, documents = self._documents, bytes = bytes, crc32 = self._checksum }
end

function Draft:discard()
  for role, file in pairs(self._files) do
    if io.type(file) == "file" then file:close() end
    os.remove(temporary(self, role))
  end
end

---@param path string
---@param id_bytes integer
---@return moe.ShardDraft
return function(path, id_bytes)
  local self = { tokens = 0, _path = path, _id_bytes = id_bytes, _documents = 0, _checksum = 0, _files = {} }
  for _, role in ipairs { "ids", "starts" } do
    self._files[role] = atomic.succeed(path, io.open(temporary(self, role), "w+b"))
  end
  atomic.succeed(path, self._files.ids:seek("set", HEADER_BYTES))
  return setmetatable(self, Draft)
end
