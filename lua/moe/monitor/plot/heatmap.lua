local check = require "moe.util.check"
local common = require "moe.monitor.plot.common"
local core = require "moe.core"
local text = require "moe.util.text"

local SHADES = { "·", "░", "▒", "▓", "█" }
local RAMP = { 53, 54, 61, 25, 31, 30, 36, 35, 71, 77, 113, 149, 185, 226 } -- Viridis, in xterm's 256 colours.

local function cell(fraction, width, in_color)
  if fraction ~= fraction or math.abs(fraction) == math.huge then return ("?"):rep(width) end
  local levels = in_color and RAMP or SHADES
  local level = levels[math.max(1, math.min(#levels, math.floor(fraction * #levels) + 1))]
  return in_color and ("\27[48;5;%dm%s\27[0m"):format(level, (" "):rep(width)) or tostring(level):rep(width)
end

-- Averages runs of neighbours along a dimension until at most `max_size` are left. Also returns the length of a run.
local function pooled(values, dim, max_size)
  local run, shape = math.ceil(values:size(dim) / max_size), values:shape()
  local groups = core.arange(shape[dim], "cpu"):floor_divide(run)
  shape[dim] = math.ceil(shape[dim] / run)
  local sums = core.zeros(shape, "float32", "cpu", 0):index_add(dim, groups, values)
  return sums / groups:bincount(shape[dim]):unsqueeze(3 - dim), run
end

local function column_ids(count, run, width)
  local line, every = "", math.ceil((#tostring(count * run) + 1) / width)
  for column = 0, count - 1, every do
    local id = tostring(column * run)
    if column * width + #id <= count * width then line = line .. (" "):rep(column * width - #line) .. id end
  end
  return line
end

---@param values moe.Tensor|table
---@param o table The checked options of `moe.plot.heatmap`.
---@return string
return function(values, o)
  local numbers = common.numbers("heatmap", values)
  if numbers:dim() > 2 then
    check.fail("heatmap: the values must be a matrix, not %s", check.shape_text(numbers:shape()))
  end
  local matrix, row_run = pooled(numbers:dim() == 2 and numbers or numbers:reshape(1, -1), 1, o.height)
  local labels = {}
  for row = 1, #matrix do
    local id = (row - 1) * row_run
    labels[row] = text.printable(o.rows and o.rows[id + 1] or id)
  end
  local margin, in_color = common.align(labels), common.in_color(o.color)
  local room = math.max(1, common.width(o) - margin - 1)
  local column_run
  matrix, column_run = pooled(matrix, 2, room)

  local low, high = common.range("heatmap", matrix:isfinite():any():item() and matrix or numbers)
  local width = math.min(3, math.floor(room / matrix:size(2)))
  local lines, scale = { (" "):rep(margin + 1) .. column_ids(matrix:size(2), column_run, width) }, {}
  for row, fractions in ipairs(((matrix - low) / (high > low and high - low or 1)):totable()) do
    for column, fraction in ipairs(fractions) do
      fractions[column] = cell(fraction, width, in_color)
    end
    lines[row + 1] = labels[row] .. " " .. table.concat(fractions)
  end
  for level = 1, #(in_color and RAMP or SHADES) do
    scale[level] = cell((level - 0.5) / #(in_color and RAMP or SHADES), 1, in_color)
  end
  local note = row_run * column_run > 1 and (", in means of %d x %d"):format(row_run, column_run) or ""
  lines[#lines + 1] = ("%s %s %s %s%s"):format(
    (" "):rep(margin),
    text.number(low),
    table.concat(scale),
    text.number(high),
    note
  )
  return common.finish(o, lines, numbers)
end
