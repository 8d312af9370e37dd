-- The tokens that `generate` has put into a KVCache, so that a later prompt is read only from where it differs.
-- A cache does not know its tokens, and any call of a model may overwrite them. So a record holds only while no tensor
-- of the cache, and no parameter of the model, has changed.
local check = require "moe.util.check"
local core = require "moe.core"
local tree = require "moe.nn.tree"

local cached_tokens = {}

---@class moe.CachedTokens
---@field ids moe.Tensor [batch, positions], of which the cache holds the first `length`.
---@field mask? moe.Tensor bool [batch, the first positions]: false for padding.
---@field length integer
---@field stores moe.Versions
---@field parameters moe.Versions

---@alias moe.Versions { count: integer, [moe.Tensor]: string|integer }

---@type table<moe.models.KVCache, moe.CachedTokens>
local records = setmetatable({}, { __mode = "k" })

local WEAK_KEYS = { __mode = "k" }

local function add_tensors(list, value, visited)
  if check.is_tensor(value) then return table.insert(list, value) end
  if type(value) ~= "table" or visited[value] or tree.is_module(value) then return end
  visited[value] = true
  for _, field in pairs(value) do
    add_tensors(list, field, visited)
  end
end

local function versions_of(tensors, version)
  local versions = setmetatable({ count = #tensors }, WEAK_KEYS)
  for _, tensor in ipairs(tensors) do
    versions[tensor] = version(tensor)
  end
  return versions
end

local function store_versions(cache)
  local tensors = {}
  add_tensors(tensors, cache, {})
  return versions_of(tensors, function(tensor) return tensor:version() end)
end

-- `model:to` gives a parameter new memory, which counts its own changes.
local function parameter_versions(model)
  return versions_of(model:parameters(), function(tensor) return tensor:version() .. tensor.dtype .. tensor.device end)
end

local function are_same(now, before)
  for key, version in pairs(now) do
    if before[key] ~= version then return false end
  end
  return true
end

-- The first `count` ids, with -1 for padding.
local function masked(ids, mask, count)
  ids = ids:narrow(2, 1, count)
  if not mask then return ids end
  local rest = core.ones({ #mask, math.max(0, count - mask:size(2)) }, "bool", mask.device, true)
  return core.where(core.cat({ mask, rest }, 2):narrow(2, 1, count), ids, -1)
end

-- The last token of a prompt is always read, for its logits.
local function common_length(record, run)
  local count = math.min(record.length, run.cache.length, run.prompt:size(2) - 1)
  if count == 0 or #record.ids ~= #run.prompt then return 0 end
  local differs = masked(record.ids, record.mask, count):ne(masked(run.prompt, run.prompt_mask, count)):any(1)
  return differs:long():cumsum(1):eq(0):sum():item()
end

---Crops a run's cache to what all its prompts start with, or to less.
---@param run moe.Generation
---@param model moe.models.Decoder
function cached_tokens.crop(run, model)
  local cache = run.cache
  local record = records[cache]
  local holds = record
    and are_same(store_versions(cache), record.stores)
    and are_same(parameter_versions(model), record.parameters)
  cache:crop(holds and common_length(record, run) or 0)
  records[cache] = nil
end

---Records what a run's cache holds after a step. Nothing waits for the device.
---@param run moe.Generation
---@param model moe.models.Decoder
---@param previous? moe.CachedTokens The run's last record.
---@return moe.CachedTokens
function cached_tokens.record(run, model, previous)
  records[run.cache] = {
    ids = run.seen,
    mask = run.prompt_mask,
    length = run.cache.length,
    stores = store_versions(run.cache),
    parameters = previous and previous.parameters or parameter_versions(model),
  }
  return records[run.cache]
end

---Whether a cache is as it was at a record.
---@param cache moe.models.KVCache
---@param record moe.CachedTokens
---@return boolean
function cached_tokens.is_current(cache, record)
  return records[cache] == record and cache.length == record.length and are_same(store_versions(cache), record.stores)
end

return cached_tokens
