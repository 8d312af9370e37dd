-- How a cached table's cost grows with its size:  ./run --device cpu bench/tables.lua
-- The steps are those of the `embedding` workload, but no batch comes twice, or a large cache would hold them all.
package.path = (arg[0]:match("^(.*)/") or ".") .. "/?.lua;" .. package.path

local embedding = require "embedding"
local moe = require "moe"
local timing = require "timing"
local workloads = require "workloads"

local TIMED_STEPS, FILE_BYTES = 51, 8e9
-- In memory, until the rows from the warm-up have gone. A file is far slower, and its cache need only fill.
local WARM_STEPS = { memory = 200, file = 40 }
local MAX_SLOWDOWN, MAX_BOOKKEEPING, MAX_PRIVATE_MB = 1.5, 8, 1000

---What this process holds that is not file cache, page tables included.
---@return number
local function private_bytes()
  local bytes = 0
  for line in io.lines("/proc/self/status") do
    local name, kibibytes = line:match("^(%w+):%s*(%d+) kB")
    if name == "RssAnon" or name == "RssShmem" or name == "VmPTE" then bytes = bytes + 1024 * kibibytes end
  end
  return bytes
end

---Prints and returns the median time of a step.
---@param rows integer
---@param path? string
---@return { ms: number, bookkeeping: number, private_mb: number }
local function measure(rows, path)
  local sizes = setmetatable({ rows = rows }, { __index = workloads.TABLE })
  local bag, step = embedding.new(sizes, path)
  local warm_steps, times, max_bytes = WARM_STEPS[path and "file" or "memory"], {}, 0
  for i = 1, warm_steps + TIMED_STEPS do
    local ids = embedding.batch(sizes)
    if i == warm_steps + 1 then bag:reset_stats() end
    local start = moe.clock()
    step(ids)
    moe.synchronize()
    if i > warm_steps then times[#times + 1] = 1e3 * (moe.clock() - start) end
    max_bytes = math.max(max_bytes, private_bytes())
  end
  local stats, ms = bag:stats(), timing.median(times)
  local distinct, misses = (stats.hits + stats.misses) / TIMED_STEPS, stats.misses / TIMED_STEPS
  local row = "%8d rows in %s: %6.2f ms a step, with %.0f distinct ids and %.0f misses"
  print(row:format(rows, path and "a file" or "memory", ms, distinct, misses))
  return { ms = ms, bookkeeping = stats.bookkeeping_bytes / rows, private_mb = max_bytes / 1e6 }
end

local function within(value, limit, text) timing.verdict(value <= limit, text .. "; the limit is %g", value, limit) end

local file = measure(FILE_BYTES / 4 / workloads.TABLE.width, os.getenv("TMPDIR") or "/var/tmp")
local small, large = measure(workloads.TABLE.rows), measure(10 * workloads.TABLE.rows)
within(large.ms / small.ms, MAX_SLOWDOWN, "ten times the rows take %.2f times as long")
within(large.bookkeeping, MAX_BOOKKEEPING, "bookkeeping takes %.2f bytes for each row")
within(file.private_mb, MAX_PRIVATE_MB, "a table of 8 GB in a file trains in %.0f MB that are not file cache")
timing.finish()
