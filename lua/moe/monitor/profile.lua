-- Where the time of a function goes.
local arguments = require "moe.util.arguments"
local check = require "moe.util.check"
local core = require "moe.core"
local files = require "moe.formats.files"
local json = require "moe.formats.json"

---@class moe.ProfiledOperation
---@field name string
---@field calls integer
---@field seconds number Without the operations within it.
---@field bytes integer Allocated, for results and for scratch.
---@field kernels integer

---The operations that a function ran. It prints as a table.
---@class moe.Profile
---@field operations moe.ProfiledOperation[] The slowest first.
---@field seconds number Of the whole call.
---@field package _started number
---@field package _measurements table[]
local Profile = {}
Profile.__index = Profile

local ROWS_SHOWN = 20

local function totals_of(measurements)
  local operations, named = {}, {}
  for _, one in ipairs(measurements) do
    if not named[one.name] then
      named[one.name] = { name = one.name, calls = 0, seconds = 0, bytes = 0, kernels = 0 }
      operations[#operations + 1] = named[one.name]
    end
    local total = named[one.name]
    total.calls, total.seconds = total.calls + 1, total.seconds + one.own_seconds
    total.bytes, total.kernels = total.bytes + one.bytes, total.kernels + one.kernels
  end
  table.sort(operations, function(a, b) return a.seconds > b.seconds end)
  return operations
end

function Profile:__tostring()
  local ROW, outside = "%-28s %10s %6s %8s %10s", self.seconds
  local lines, others = { ROW:format("operation", "ms", "share", "calls", "MB") }, { calls = 0, seconds = 0, bytes = 0 }
  local function add_line(name, row)
    local ms, share = ("%.3f"):format(1e3 * row.seconds), ("%.1f%%"):format(100 * row.seconds / self.seconds)
    local line = ROW:format(name, ms, share, row.calls or "", row.bytes and ("%.2f"):format(row.bytes / 1e6) or "")
    lines[#lines + 1] = line:gsub(" +$", "")
  end
  for i, operation in ipairs(self.operations) do
    outside = outside - operation.seconds
    if i <= ROWS_SHOWN then add_line(operation.name, operation) end
    for field, sum in pairs(i > ROWS_SHOWN and others or {}) do
      others[field] = sum + operation[field]
    end
  end
  if others.calls > 0 then add_line(("%d others"):format(#self.operations - ROWS_SHOWN), others) end
  add_line("Lua, between operations", { seconds = outside })
  add_line("total", { seconds = self.seconds })
  return table.concat(lines, "\n")
end

---Writes each call as an event of a Chrome trace, which Perfetto and chrome://tracing show. Its process is the rank.
---@param path string
function Profile:export_chrome_trace(path)
  local events, rank = {}, core.job().rank
  for i, one in ipairs(self._measurements) do
    local event =
      { name = one.name, ph = "X", pid = rank, tid = 0, args = { bytes = one.bytes, kernels = one.kernels } }
    event.ts, event.dur = 1e6 * (one.start - self._started), 1e6 * one.seconds
    events[i] = json.encode(event)
  end
  files.replace(
    check.value("export_chrome_trace", "the path", "string", path),
    '{"traceEvents":[\n' .. table.concat(events, ",\n") .. "\n]}\n"
  )
end

arguments.limit(Profile)

---Calls `fn`, and returns the time, calls and bytes of each operation in it, and then its results. On a GPU every
---operation waits for the device meanwhile, so nothing overlaps.
---@param fn any A function or a module.
---@param ... any
---@return moe.Profile
---@return any ...
return function(fn, ...)
  check.value("profile", "the first argument", "callable", fn)
  local self = setmetatable({ _started = 0 }, Profile)
  local function stop()
    self.seconds, self._measurements = core.clock() - self._started, core.stop_profile()
    self.operations = totals_of(self._measurements)
  end
  core.start_profile()
  self._started = core.clock()
  return self, check.finally(stop, pcall(fn, ...))
end
