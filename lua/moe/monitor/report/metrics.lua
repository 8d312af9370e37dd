-- A run's numbers on disk: a line of metrics.jsonl and a TensorBoard event for each record.
local History = require "moe.monitor.report.history"
local check = require "moe.util.check"
local core = require "moe.core"
local each_record = require "moe.monitor.report.records"
local files = require "moe.formats.files"
local folders = require "moe.formats.folders"
local json = require "moe.formats.json"
local tensorboard = require "moe.formats.tensorboard"

---@class moe.Record
---@field step integer
---@field time number Seconds since 1970.
---@field values table<string, number>
---@field routing table<string, moe.LayerRouting> By layer.

---@class moe.Metrics
---@field history moe.History
---@field package _keys table<string, string[]> TensorBoard's keys for each layer's scalars.
---@field package _lines_path string
---@field package _events_path string
local Metrics = {}
Metrics.__index = Metrics

local EVENTS_FILE = "^events%.out%.tfevents%.%d+%.luamoe$"

-- A large model has thousands of shares, and table.concat writes them several times as fast as json.encode.
local function routing_text(routing)
  local layers = {}
  for i, name in ipairs(check.sorted_keys(routing)) do
    local layer, format = routing[name], '%s:{"dropped":%s,"load":[%s],"unrouted":%s}'
    layers[i] = format:format(json.encode(name), layer.dropped, table.concat(layer.load, ","), layer.unrouted)
  end
  return #layers > 0 and (',"routing":{%s}'):format(table.concat(layers, ",")) or ""
end

-- Standard JSON has no NaN or infinity, so those are strings.
local function line_of(record)
  local entries = { step = record.step, time = record.time }
  for name, value in pairs(record.values) do
    entries[name] = math.abs(value) < math.huge and tonumber(("%.9g"):format(value)) or tostring(value)
  end
  return json.encode(json.object(entries, { "step", "time" })):sub(1, -2) .. routing_text(record.routing) .. "}\n"
end

-- The keys of a layer's dropped and unrouted shares, and then of each expert's load.
local function layer_keys(self, name, experts)
  if not self._keys[name] or #self._keys[name] ~= 2 + experts then
    self._keys[name] = { tensorboard.key("dropped/" .. name), tensorboard.key("unrouted/" .. name) }
    for id = 0, experts - 1 do
      table.insert(self._keys[name], tensorboard.key(("load/%s/%d"):format(name, id)))
    end
  end
  return self._keys[name]
end

local function append(list, more) table.move(more, 1, #more, #list + 1, list) end

local function event_of(self, record)
  local keys, values = {}, {}
  for i, name in ipairs(check.sorted_keys(record.values)) do
    keys[i], values[i] = tensorboard.key(name), record.values[name]
  end
  for _, name in ipairs(check.sorted_keys(record.routing)) do
    local layer = record.routing[name]
    append(keys, layer_keys(self, name, #layer.load))
    append(values, { layer.dropped, layer.unrouted })
    append(values, layer.load)
  end
  return tensorboard.scalars(record.time, record.step, keys, values)
end

---@param record moe.Record
function Metrics:add(record)
  files.append(self._lines_path, line_of(record))
  files.append(self._events_path, event_of(self, record))
  self.history:add(record)
end

---@param folder string
---@param last_step integer The records up to this step stay. With 0, the old file becomes metrics.previous.jsonl.
---@return moe.Metrics
return function(folder, last_step)
  folders.make(folder)
  local path, events_name = folder .. "/metrics.jsonl", ("events.out.tfevents.%d.luamoe"):format(os.time())
  local self = { history = History(), _keys = {}, _lines_path = path, _events_path = folder .. "/" .. events_name }
  if last_step == 0 then os.rename(path, folder .. "/metrics.previous.jsonl") end
  -- Both files are written a record at a time, so a run of any length can be resumed.
  files.replace(path, function(write_line)
    files.replace(self._events_path, function(write_event)
      write_event(tensorboard.header(os.time()))
      if last_step == 0 or not core.path_kind(path) then return end
      each_record(path, function(record, line)
        if record.step > last_step then return end
        write_line(line .. "\n")
        write_event(event_of(self, record))
        self.history:add(record)
      end)
    end)
  end)
  for _, name in ipairs(files.list(folder)) do
    if name:find(EVENTS_FILE) and name ~= events_name then os.remove(folder .. "/" .. name) end
  end
  return setmetatable(self, Metrics)
end
