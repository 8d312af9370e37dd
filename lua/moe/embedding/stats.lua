-- A cache's statistics: the ratios that follow from its counts, and their text.
local stats = {}

---@class moe.CacheTraffic
---@field rows integer
---@field elements integer With the optimizer's state.
---@field bytes integer
---@field transfers integer
---@field seconds number That the host has spent on them.
---@field bandwidth number In MB/s.

---@class moe.CacheStats
---@field calls integer
---@field lookups integer Ids, with repeats.
---@field missed_lookups integer
---@field miss_ratio number Of the look-ups.
---@field hit_rate number
---@field hits integer Distinct ids, summed over the calls.
---@field misses integer
---@field write_backs integer Changed rows that the calls have evicted.
---@field last { hits: integer, misses: integer, write_backs: integer } The same for the last call.
---@field loaded moe.CacheTraffic From the table to the cache.
---@field stored moe.CacheTraffic And back.
---@field cached_rows integer
---@field bookkeeping_bytes integer

local function ratio(part, whole) return whole > 0 and part / whole or 0 end

local function traffic_text(name, traffic)
  return ("%s %.1f MB in %.3f s (%.0f MB/s)"):format(name, traffic.bytes / 1e6, traffic.seconds, traffic.bandwidth)
end

local metatable = {}

function metatable.__tostring(s)
  local hits = ("hit rate %.1f%% of %.0f look-ups"):format(100 * s.hit_rate, s.lookups)
  return table.concat({ hits, traffic_text("loaded", s.loaded), traffic_text("stored", s.stored) }, ", ")
end

local function add(sum, counts)
  for name, count in pairs(counts) do
    sum[name] = type(count) == "table" and add(sum[name] or {}, count) or (sum[name] or 0) + count
  end
  return sum
end

local function no_traffic() return { rows = 0, elements = 0, bytes = 0, transfers = 0, seconds = 0 } end

---The statistics of caches that serve the same calls.
---@param list table[] As the runtime gives them. There may be none.
---@return moe.CacheStats
function stats.joint(list)
  local sum = { lookups = 0, missed_lookups = 0, cached_rows = 0, bookkeeping_bytes = 0 }
  sum.last, sum.loaded, sum.stored = { hits = 0, misses = 0, write_backs = 0 }, no_traffic(), no_traffic()
  add(sum, sum.last)
  for _, counts in ipairs(list) do
    add(sum, counts)
  end
  sum.calls = list[1] and list[1].calls or 0
  return stats.complete(sum)
end

---@param counts table As the runtime gives them.
---@return moe.CacheStats
function stats.complete(counts)
  counts.miss_ratio = ratio(counts.missed_lookups, counts.lookups)
  counts.hit_rate = ratio(counts.lookups - counts.missed_lookups, counts.lookups)
  for _, traffic in ipairs { counts.loaded, counts.stored } do
    traffic.bandwidth = ratio(traffic.bytes / 1e6, traffic.seconds)
  end
  return setmetatable(counts, metatable)
end

return stats
