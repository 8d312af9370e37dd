-- Several runs on one page, with the mean and the spread of each group of seeds.
local History = require "moe.monitor.report.history"
local check = require "moe.util.check"
local core = require "moe.core"
local each_record = require "moe.monitor.report.records"
local files = require "moe.formats.files"
local folders = require "moe.formats.folders"
local page = require "moe.monitor.report.page"
local propagate_errors = require "moe.distributed.propagate_errors"
local schemas = require "moe.util.schemas"
local text = require "moe.util.text"

---One value of one group of runs.
---@class moe.Spread
---@field points number[][] Each is a step, the mean and the standard deviation.
---@field last { mean: number, deviation: number, runs: integer } Of each run's last value.

local MAX_POINTS, MAX_PAGE_POINTS = 200, 60000

local function history_of(folder)
  local path, history = check.value("compare_reports", "each folder", "string", folder) .. "/metrics.jsonl", History()
  if not core.path_kind(path) then check.fail("compare_reports: there is no %s", path) end
  each_record(path, function(record)
    record.routing = {}
    history:add(record)
  end)
  return history
end

-- The sample standard deviation, which is 0 for one value.
local function moments(values)
  local mean, squares = 0, 0
  for _, value in ipairs(values) do
    mean = mean + value / #values
  end
  for _, value in ipairs(values) do
    squares = squares + (value - mean) ^ 2
  end
  return mean, math.sqrt(squares / math.max(1, #values - 1))
end

-- A run's value at a step, on the line between its two nearest points. Nil outside its steps.
local function value_at(points, step)
  for i, point in ipairs(points) do
    if point[1] == step then return point[2] end
    local before = points[i - 1]
    if point[1] > step then
      return before and before[2] + (point[2] - before[2]) * (step - before[1]) / (point[1] - before[1])
    end
  end
end

-- Runs may log at different steps and stop early. So each is read at the steps of the one that goes furthest, and
-- counts only as far as it goes.
local function spread_of(series, limit)
  local curves, lasts, furthest = {}, {}, nil
  for i, one in ipairs(series) do
    curves[i], lasts[i] = one:points(limit), one.last[1]
    if not furthest or curves[i][#curves[i]][1] > furthest[#furthest][1] then furthest = curves[i] end
  end
  local points = {}
  for i, point in ipairs(furthest) do
    local values = {}
    for _, curve in ipairs(curves) do
      values[#values + 1] = curve == furthest and point[2] or value_at(curve, point[1])
    end
    points[i] = { point[1], moments(values) }
  end
  local mean, deviation = moments(lasts)
  return { points = points, last = { mean = mean, deviation = deviation, runs = #series } }
end

-- By the value's name and then by the group's number, a series for each run.
local function gather(groups, labels)
  local by_name, curves = {}, 0
  for i, label in ipairs(labels) do
    local runs = type(groups[label]) == "string" and { groups[label] } or groups[label]
    if type(runs) ~= "table" or #runs == 0 then
      check.fail("compare_reports: %s must have a folder, or a list of them", check.describe(label))
    end
    for _, folder in ipairs(runs) do
      for name, series in pairs(history_of(folder).values) do
        by_name[name] = by_name[name] or {}
        if not by_name[name][i] then
          by_name[name][i], curves = {}, curves + 1
        end
        table.insert(by_name[name][i], series)
      end
    end
  end
  return by_name, curves
end

local function write(path, groups, title)
  local labels = check.sorted_keys(groups)
  local by_name, curves = gather(groups, labels)
  local limit = math.max(2, math.min(MAX_POINTS, math.floor(MAX_PAGE_POINTS / math.max(1, curves))))
  for _, by_group in pairs(by_name) do
    for i, series in pairs(by_group) do
      by_group[i] = spread_of(series, limit)
    end
  end
  for i, label in ipairs(labels) do
    labels[i] = text.printable(type(label) == "number" and type(groups[label]) == "string" and groups[label] or label)
  end
  if path:find("./") then folders.make(path:match("^(.*)/")) end
  files.replace(path, page.of_runs(title, labels, by_name))
end

local OPTIONS = { title = { "string", "Runs compared" } }
schemas.register(OPTIONS, "moe.compare_reports")

---Writes a page that overlays the curves of several reports, with the mean and the standard deviation of each group.
---Among ranks, rank 0 reads and writes.
---@param path string The page to write.
---@param groups table<string, string|string[]> By label, the folder of a run or those of its seeds.
---@param options? { title: string? }
---@return string path
return function(path, groups, options)
  local title = check.options("compare_reports", OPTIONS, options).title
  check.value("compare_reports", "the path", "string", path)
  if not next(check.value("compare_reports", "the groups", "table", groups)) then
    check.fail("compare_reports: there are no runs")
  end
  if core.job().rank == 0 then propagate_errors(write, path, groups, title) end
  return path
end
