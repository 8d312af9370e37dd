local arguments = require "moe.util.arguments"
local check = require "moe.util.check"
local core = require "moe.core"
local schemas = require "moe.util.schemas"

---A click log in Criteo's format, which is read as it is needed and so may be of any size.
---@class moe.data.ClickLog
---@field num_counts integer How many counts a click has.
---@field num_categories integer And how many categories.
---@field package _path string
---@field package _options { batch_size: integer, buckets: integer, encoding: string? }
---@field package _lines userdata
---@field package _batches integer Read so far.
local ClickLog = { num_counts = 13, num_categories = 26 }
ClickLog.__index = ClickLog

---The next batch, on the CPU, or nothing after the last.
---@return moe.Tensor? labels float32 [n]
---@return moe.Tensor? counts float32 [n, 13]: log(1 + count), or 0 for one that is empty or negative.
---@return moe.Tensor? ids int64 [n, 26]: the categories, hashed to below `buckets`.
function ClickLog:next()
  local labels, counts, ids = core.Lines.read_clicks(self._lines, self._options.batch_size, self._options.buckets)
  if #labels == 0 then return end
  self._batches = self._batches + 1
  return labels, counts, ids
end

---Goes back to the first line.
function ClickLog:rewind()
  self._lines, self._batches = core.open_text(self._path, self._options.encoding), 0
end

---@return { batches: integer, batch_size: integer }
function ClickLog:state_dict() return { batches = self._batches, batch_size = self._options.batch_size } end

---Raises unless the state suits this log.
---@param state table
function ClickLog:check_state_dict(state)
  check.value(
    "ClickLog",
    "the state's batches",
    "natural",
    check.value("ClickLog", "the state", "table", state).batches
  )
  check.value("ClickLog", "the state's batch_size", { self._options.batch_size }, state.batch_size)
end

---Reads up to where the state was taken.
---@param state table
function ClickLog:load_state_dict(state)
  self:check_state_dict(state)
  self:rewind()
  while self._batches < state.batches do
    if not self:next() then check.fail("ClickLog: %s ends before batch %d", self._path, state.batches) end
  end
end

arguments.limit(ClickLog)

local OPTIONS =
  { batch_size = { "count", required = true }, buckets = { "count", required = true }, encoding = { "string" } }
schemas.register(OPTIONS, "moe.data.ClickLog")

---Opens a click log in Criteo's format, gzipped or not.
---@param path string
---@param options { batch_size: integer, buckets: integer, encoding: string? }
---@return moe.data.ClickLog
return function(path, options)
  local self = setmetatable({ _path = path, _options = check.options("ClickLog", OPTIONS, options) }, ClickLog)
  self:rewind()
  return self
end
