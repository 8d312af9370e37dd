-- Reading the records of a metrics.jsonl.
local check = require "moe.util.check"
local core = require "moe.core"
local files = require "moe.formats.files"
local json = require "moe.formats.json"

local CHUNK_BYTES = 2 ^ 20

local function is_within(value, max) return type(value) == "number" and value >= 0 and value <= max end

local function are_shares(values)
  for i = 1, #values do
    if not is_within(values[i], 1) then return false end
  end
  return #values > 0
end

jit.on(is_within) -- See moe/util/interpreted.lua.
jit.on(are_shares)

local function is_routing(layers)
  if type(layers) ~= "table" then return false end
  for name, layer in pairs(layers) do
    local is_whole = type(name) == "string" and type(layer) == "table" and type(layer.load) == "table"
    if not (is_whole and is_within(layer.dropped, 1) and is_within(layer.unrouted, 1)) then return false end
    if not are_shares(layer.load) then return false end
  end
  return true
end

-- The record that a line holds, or nil and the cause.
local function record_of(line)
  local entries, cause = json.decode(line)
  if type(entries) ~= "table" then return nil, cause or "it is no object" end
  if not is_within(entries.step, 2 ^ 53) or entries.step % 1 ~= 0 then return nil, "its step is no whole number" end
  local routing = entries.routing or {}
  if not is_routing(routing) then return nil, "its routing is damaged" end
  local time = tonumber(entries.time)
  local record = { step = entries.step, time = is_within(time, 2 ^ 53) and time or 0, routing = routing, values = {} }
  entries.step, entries.time, entries.routing = nil, nil, nil
  for name, value in pairs(entries) do
    record.values[name] = tonumber(value)
    if not record.values[name] then return nil, ("its %s is no number"):format(check.describe(name)) end
  end
  return record
end

local function count_line_endings(path)
  local file, newlines, returns = files.open(path, "rb"), 0, 0
  for chunk in file:lines(CHUNK_BYTES) do
    newlines, returns = newlines + select(2, chunk:gsub("\n", "")), returns + select(2, chunk:gsub("\r", ""))
  end
  file:close()
  return math.max(newlines, returns)
end

---Calls `visit` with each record and its line. A run that was killed may have left a last line with no ending, which is
---skipped if it is no record or no text.
---@param path string
---@param visit fun(record: moe.Record, line: string)
return function(path, visit)
  local lines = core.open_text(path, "UTF-8")
  for number = 1, math.huge do
    local is_text, line = pcall(core.Lines.next_line, lines)
    if not line then return end
    local record, cause = nil, not is_text and line
    if is_text and line:find("%S") then
      record, cause = record_of(line)
    end
    if cause and number > count_line_endings(path) then return end
    if cause then check.fail("Report: line %d of %s is no record: %s", number, path, cause) end
    if record then visit(record, line) end
  end
end
