local bit = require "bit"
local check = require "moe.util.check"
local common = require "moe.monitor.plot.common"
local core = require "moe.core"
local text = require "moe.util.text"

local COLORS = { 34, 33, 32, 31, 35, 36 }
local DOTS = { { 0x01, 0x02, 0x04, 0x40 }, { 0x08, 0x10, 0x20, 0x80 } } -- A braille character's 2 x 4.

local function braille(dots) return string.char(0xE2, 0xA0 + math.floor(dots / 64), 0x80 + dots % 64) end

local function tinted(series, shown) return ("\27[%dm%s\27[0m"):format(COLORS[(series - 1) % #COLORS + 1], shown) end

local function set_dot(canvas, series, x, y)
  local cell = math.floor(y / 4) * canvas.columns + math.floor(x / 2)
  canvas.dots[cell], canvas.series[cell] = bit.bor(canvas.dots[cell] or 0, DOTS[x % 2 + 1][y % 4 + 1]), series
end

local function round(value) return math.floor(value + 0.5) end

local function draw_segment(canvas, series, x0, y0, x1, y1)
  local steps = math.max(1, math.abs(x1 - x0), math.abs(y1 - y0))
  for i = 0, steps do
    set_dot(canvas, series, round(x0 + (x1 - x0) * i / steps), round(y0 + (y1 - y0) * i / steps))
  end
end

-- `xs` and `ys` are in dots. A value that is not finite breaks the line.
local function draw_series(canvas, series, xs, ys)
  local last
  for i, y in ipairs(ys) do
    local drawn = math.abs(y) < math.huge and math.abs(xs[i]) < math.huge
    if drawn then draw_segment(canvas, series, xs[last or i], ys[last or i], xs[i], y) end
    last = drawn and i or nil
  end
end

local function to_dots(values, from, to, dots)
  local fractions = from == to and 0 * values + 0.5 or (values - from) / (to - from)
  return (fractions * (dots - 1)):round():totable()
end

local function read_series(values)
  local named = type(values) == "table" and type((next(values))) == "string"
  local names, rows = named and check.sorted_keys(values) or {}, {}
  for i, name in ipairs(names) do
    rows[i] = common.numbers("line", values[name]):flatten()
    if #rows[i] ~= #rows[1] then
      check.fail("line: '%s' has %d values, but '%s' %d", name, #rows[i], names[1], #rows[1])
    end
  end
  local numbers = common.numbers("line", named and rows or values)
  if numbers:dim() > 2 then
    check.fail("line: the values must be [points] or [series, points], not %s", check.shape_text(numbers:shape()))
  end
  return numbers:dim() == 2 and numbers or numbers:reshape(1, -1), names
end

local function row_text(canvas, row, in_color)
  local cells = {}
  for cell = row * canvas.columns, (row + 1) * canvas.columns - 1 do
    local char = canvas.dots[cell] and braille(canvas.dots[cell]) or " "
    cells[#cells + 1] = in_color and canvas.series[cell] and tinted(canvas.series[cell], char) or char
  end
  return (table.concat(cells):gsub(" +$", ""))
end

---@param values moe.Tensor|table
---@param o table The checked options of `moe.plot.line`.
---@return string
return function(values, o)
  local series, names = read_series(values)
  local xs = o.x and common.numbers("line", o.x):flatten() or (core.arange(series:size(2), "cpu") + 1):float()
  if #xs ~= series:size(2) then check.fail("line: x has %d values for %d points", #xs, series:size(2)) end
  local low, high = common.range("line", series)
  local left, right = common.range("line", xs)

  local labels = {}
  for row = 1, o.height do
    labels[row] = row == 1 and text.number(high) or row == o.height and text.number(low) or ""
  end
  local margin, in_color = common.align(labels), common.in_color(o.color) and #series > 1
  local canvas = { columns = math.max(2, common.width(o) - margin - 2), dots = {}, series = {} }
  local across = to_dots(xs, left, right, 2 * canvas.columns)
  for i = 1, #series do
    draw_series(canvas, i, across, to_dots(series[i], high, low, 4 * o.height))
  end

  local lines, first, last = {}, text.number(left), text.number(right)
  for row, label in ipairs(labels) do
    lines[row] = label .. (label:find("%S") and " ┤" or " │") .. row_text(canvas, row - 1, in_color)
  end
  lines[#lines + 1] = (" "):rep(margin) .. " └" .. ("─"):rep(canvas.columns)
  lines[#lines + 1] = (" "):rep(margin + 2) .. first .. (" "):rep(math.max(1, canvas.columns - #first - #last)) .. last
  for i, name in ipairs(names) do
    local key = ("%s%s, last %s"):format("── ", text.printable(name), text.number(series[{ i, -1 }]:item()))
    lines[#lines + 1] = (" "):rep(margin + 2) .. (in_color and tinted(i, key) or key)
  end
  return common.finish(o, lines, series)
end
