-- Plots for the terminal. Each function returns a string, which the REPL shows and a script prints.
local check = require "moe.util.check"
local schemas = require "moe.util.schemas"

-- The code that draws is loaded on first use.
local plot = {}

---@class moe.PlotOptions
---@field title? string
---@field width? integer In characters. By default the terminal's, up to 80.

local COMMON = { title = { "string" }, width = { "count" } }

---@class moe.LineOptions: moe.PlotOptions
---@field height? integer In lines.
---@field x? moe.Tensor|number[] Where the points lie; at 1, 2, ... by default.
---@field color? boolean By default, true on a terminal.

local LINE = check.merge(COMMON, { height = { "count", 12 }, x = { "any" }, color = { "boolean" } })
schemas.register(LINE, "moe.plot.line")

---A line plot.
---@param values moe.Tensor|table One series, the rows of a matrix, or a table of series by name.
---@param options? moe.LineOptions
---@return string
function plot.line(values, options)
  local draw = require "moe.monitor.plot.line"
  return draw(values, check.options("line", LINE, options))
end

---@class moe.HistogramOptions: moe.PlotOptions
---@field bins? integer By default one for each of up to 64 whole numbers, or else 10.

local HISTOGRAM = check.merge(COMMON, { bins = { "count" } })
schemas.register(HISTOGRAM, "moe.plot.histogram")

---How often the values fall in each range.
---@param values moe.Tensor|table Of any shape.
---@param options? moe.HistogramOptions
---@return string
function plot.histogram(values, options)
  local draw = require "moe.monitor.plot.histogram"
  return draw(values, check.options("histogram", HISTOGRAM, options))
end

---@class moe.HeatmapOptions: moe.PlotOptions
---@field height? integer The most rows. Beyond it, or the width, neighbours are averaged.
---@field rows? string[] The rows' names, in place of their ids.
---@field color? boolean By default, true on a terminal.

local HEATMAP = check.merge(COMMON, { height = { "count", 32 }, rows = { "table" }, color = { "boolean" } })
schemas.register(HEATMAP, "moe.plot.heatmap")

---A matrix as shaded cells, with the ids of its rows and columns.
---@param values moe.Tensor|table [rows, columns]
---@param options? moe.HeatmapOptions
---@return string
function plot.heatmap(values, options)
  local draw = require "moe.monitor.plot.heatmap"
  return draw(values, check.options("heatmap", HEATMAP, options))
end

return plot
