-- The index of a folder of token shards. docs/corpora.md gives the format.
local check = require "moe.util.check"
local files = require "moe.formats.files"
local json = require "moe.formats.json"

local index = { FORMAT = "luamoe-corpus", VERSION = 1, NAME = "corpus.json", TOKENIZER_FOLDER = "tokenizer" }

---@class moe.ShardEntry
---@field tokens integer
---@field documents integer Those that start in it.
---@field bytes integer
---@field crc32 integer Of all that follows the header.

---@class moe.CorpusIndex
---@field tokenizer string Its fingerprint.
---@field vocab_size integer
---@field shards moe.ShardEntry[]
---@field finished boolean
---@field skipped_records integer
---@field settings table Those of the preparation that decide the tokens.
---@field position table How far the preparation has come.

local FIELDS = { tokenizer = "string", vocab_size = "count", shards = "table", finished = "boolean" }
FIELDS.skipped_records, FIELDS.settings, FIELDS.position = "natural", "table", "table"

local SHARD_FIELDS = { tokens = "count", documents = "natural", bytes = "count", crc32 = "natural" }

local MAX_NUMBER = 2 ^ 48

---Raises unless a table from a file has these fields.
---@param path string
---@param name string
---@param values any
---@param kinds table<string, moe.Kind>
function index.check_fields(path, name, values, kinds)
  check.value(path, name, "table", values)
  for key, kind in pairs(kinds) do
    local value = check.value(path, key, kind, values[key])
    if type(value) == "number" and value > MAX_NUMBER then check.fail("%s: %s is over 2^48", path, key) end
  end
end

---Raises for another format, or a later version of this one.
---@param path string
---@param values table
---@param format string
function index.check_version(path, values, format)
  if values.format ~= format then check.fail("%s is not of the format %s", path, format) end
  if tonumber(values.version) ~= index.VERSION then
    local text = "%s has version %s of its format, and this luamoe reads version %d"
    check.fail(text, path, check.describe(values.version), index.VERSION)
  end
end

---@param folder string
---@return moe.CorpusIndex
function index.read(folder)
  local path = folder .. "/" .. index.NAME
  local values, cause = json.decode(files.read_text(path))
  if type(values) ~= "table" then check.fail("%s is damaged: %s", path, cause or "it is no JSON object") end
  index.check_version(path, values, index.FORMAT)
  index.check_fields(path, "the index", values, FIELDS)
  for i = 1, table.maxn(values.shards) do
    index.check_fields(path, "each shard", values.shards[i], SHARD_FIELDS)
  end
  return values
end

---@param folder string
---@param values moe.CorpusIndex
function index.write(folder, values)
  local named = check.merge(values, { format = index.FORMAT, version = index.VERSION })
  files.replace(folder .. "/" .. index.NAME, json.encode(json.object(named, { "format", "version" }), true) .. "\n")
end

---@param folder string
---@param number integer From 1.
---@return string
function index.shard_path(folder, number) return ("%s/shard-%05d.safetensors"):format(folder, number) end

return index
