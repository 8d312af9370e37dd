-- What the page draws of a run's records. Its size does not grow with their number.
local Series = require "moe.monitor.report.series"

---@class moe.History
---@field step? integer The latest.
---@field values table<string, moe.Series> By name.
---@field load table<string, moe.Series> By layer, as are the next two.
---@field dropped table<string, moe.Series>
---@field unrouted table<string, moe.Series>
local History = {}
History.__index = History

local function add(by_name, name, step, values)
  by_name[name] = by_name[name] or Series()
  by_name[name]:add(step, values)
end

---@param record moe.Record
function History:add(record)
  self.step = record.step
  for name, value in pairs(record.values) do
    add(self.values, name, record.step, { value })
  end
  for name, layer in pairs(record.routing) do
    add(self.load, name, record.step, layer.load)
    add(self.dropped, name, record.step, { layer.dropped })
    add(self.unrouted, name, record.step, { layer.unrouted })
  end
end

---@return moe.History
return function() return setmetatable({ values = {}, load = {}, dropped = {}, unrouted = {} }, History) end
