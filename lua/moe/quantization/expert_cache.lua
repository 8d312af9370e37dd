-- The expert cache: frozen experts stay in a mapped file or in host memory, and only some are on the device.
local check = require "moe.util.check"
local core = require "moe.core"
local schemas = require "moe.util.schemas"
local targets = require "moe.quantization.targets"
local with_origin = require "moe.formats.with_origin"

local expert_cache = {}

---@type moe.Schema
expert_cache.OPTIONS = { offload_folder = { "string" } }
schemas.register(expert_cache.OPTIONS, "moe.cache_experts")

local function is_host(device) return not device:find("^cuda") end

-- /tmp is often in memory, which would defeat the cache.
local function default_folder()
  local named = os.getenv("TMPDIR")
  return named ~= "" and named or "/var/tmp"
end

-- The rows where a cache for that device wants them.
local function offloaded(owner, rows, device, folder)
  if core.is_mapped(rows) or not (folder or is_host(device)) then return rows:to("cpu") end
  return with_origin(owner .. ": offload_folder", core.map_copy, rows, folder or default_folder())
end

local function bytes_of_one_expert(weight, encoding)
  local _, outputs, inputs = unpack(weight:shape())
  return outputs * (encoding and core.row_bytes(encoding, inputs) or inputs * core.dtypes()[weight.dtype].size)
end

---Puts a weight's rows behind a cache.
---@alias moe.CacheRows fun(target: moe.WeightTarget, encoding: moe.WeightEncoding?, rows: moe.Tensor)

---A new cache, once it is known to hold an expert of each layer.
---@param owner string
---@param all moe.WeightTarget[]
---@param encoding_of fun(target: moe.WeightTarget): moe.WeightEncoding?
---@param bytes integer
---@param folder? string
---@return moe.CacheRows
function expert_cache.new(owner, all, encoding_of, bytes, folder)
  local by_module, needed, device = {}, 0, nil
  for _, target in ipairs(all) do
    if target.is_stack then
      by_module[target.module] = (by_module[target.module] or 0)
        + bytes_of_one_expert(target.weight, encoding_of(target))
      needed, device = math.max(needed, by_module[target.module]), device or target.weight.device
      if target.weight.device ~= device then
        check.fail("%s: the experts are on different devices, %s and %s", owner, device, target.weight.device)
      end
    end
  end
  if not device then check.fail("%s: the model has no stacked experts for an expert cache to hold", owner) end
  if bytes < needed then
    check.fail("%s: an expert cache of %.0f bytes is too small, since one expert takes %.0f", owner, bytes, needed)
  end
  local cache = core.new_expert_cache(math.floor(math.min(bytes, 2 ^ 53)), device)
  return function(target, encoding, rows)
    core.set_stored_rows(target.weight, encoding, offloaded(owner, rows, device, folder), cache)
  end
end

---Freezes a model's stacked experts and moves them to a mapped file, or for a GPU to host memory. From then on at most
---`bytes` of them are resident, or on the GPU. No result changes.
---@generic T: moe.Module
---@param model T
---@param bytes number
---@param options? { offload_folder: string? } Where the file goes; by default `TMPDIR`, or else /var/tmp.
---@return T model
function expert_cache.cache_experts(model, bytes, options)
  local all, o = targets.of("cache_experts", model), check.options("cache_experts", expert_cache.OPTIONS, options)
  check.value("cache_experts", "the number of bytes", "positive", bytes)
  local function encoding_of(target) return core.encoding(target.weight) end
  local add, rows = expert_cache.new("cache_experts", all, encoding_of, bytes, o.offload_folder), {}
  -- All are written first, so that a full disk changes nothing.
  for i, target in ipairs(all) do
    local weight = target.weight
    rows[i] = target.is_stack and offloaded("cache_experts", core.stored_rows(weight), weight.device, o.offload_folder)
  end
  for i, target in ipairs(all) do
    if rows[i] then add(target, encoding_of(target), rows[i]) end
  end
  collectgarbage()
  core.empty_cache(all[1].weight.device)
  return model
end

---What the expert cache has done so far. It counts matrices, of which a gated expert has three.
---@class moe.ExpertCacheStats
---@field hits integer
---@field misses integer
---@field evictions integer
---@field hit_rate number 0 before the first use.
---@field loaded_bytes integer Moved to the device, or made resident.
---@field resident_bytes integer
---@field peak_bytes integer The most that `resident_bytes` has been.
---@field capacity_bytes integer
---@field total_bytes integer Of all the cached experts.
local Stats = {}

function Stats.__tostring(stats)
  local text = "expert cache: %.1f%% hits (%.0f of %.0f), %.1f MB loaded, %.1f of %.1f MB resident"
  local MB, uses = 1e6, stats.hits + stats.misses
  return text:format(
    100 * stats.hit_rate,
    stats.hits,
    uses,
    stats.loaded_bytes / MB,
    stats.resident_bytes / MB,
    stats.total_bytes / MB
  )
end

---The counts of a model's expert cache, which print as one line; nil if it has none.
---@param model moe.Module
---@return moe.ExpertCacheStats?
function expert_cache.stats(model)
  local total, seen = nil, {}
  for _, target in ipairs(targets.of("expert_cache_stats", model)) do
    local counts, identity = core.expert_cache_stats(target.weight)
    if counts and not seen[identity] then
      total, seen[identity] = total or setmetatable({}, Stats), true
      for name, count in pairs(counts) do
        total[name] = (total[name] or 0) + count
      end
    end
  end
  if total then total.hit_rate = total.hits / math.max(1, total.hits + total.misses) end
  return total
end

return expert_cache
