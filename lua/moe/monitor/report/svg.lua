-- The report's figures, as inline SVG.
local core = require "moe.core"
local png = require "moe.formats.png"
local text = require "moe.util.text"

local svg = {}

local WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 480, 250, 52, 14, 10, 36
local MAX_IMAGE_SIDE = 96 -- The page shows an image 88 pixels wide.
local PALETTE =
  { "#4269d0", "#efb118", "#ff725c", "#6cc5b0", "#3ca951", "#ff8ab7", "#a463f2", "#97bbf5", "#9c6b4e", "#9498a0" }

---The colour of an expert or a series.
---@param id integer
---@return string
function svg.color(id) return PALETTE[id + 1] or ("hsl(%d,62%%,%d%%)"):format(id * 137.5 % 360, 42 + id % 3 * 12) end

-- Round numbers that cover a range, and the place of a value between the pixels `from` and `to`.
local function axis(low, high, from, to, widen)
  if low == high then
    low, high =
      low - (widen and low ~= 0 and math.abs(low) / 10 or 0), high + (widen and low ~= 0 and math.abs(low) / 10 or 1)
  end
  local step = 10 ^ math.floor(math.log10((high - low) / 4))
  local rough = (high - low) / 4 / step
  step = math.max(widen and 0 or 1, step * (rough > 7 and 10 or rough > 3 and 5 or rough > 1.5 and 2 or 1))
  if widen then
    low, high = math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step
  end
  local ticks = {}
  for i = 0, 12 do
    local tick = (math.ceil(low / step - 1e-9) + i) * step
    ticks[#ticks + 1] = tick <= high + 1e-9 * step and tick + 0 or nil
  end
  return ticks, function(value) return from + (to - from) * (value - low) / (high - low) end
end

local function chart(title, steps, values, percent, draw)
  local step_ticks, x = axis(steps[1], steps[2], LEFT, WIDTH - RIGHT, false)
  local value_ticks, y = axis(values[1], values[2], HEIGHT - BOTTOM, TOP, true)
  local parts = { ('<svg viewBox="0 0 %d %d" role="img" aria-label="%s">'):format(WIDTH, HEIGHT, text.html(title)) }
  local function add(format, ...) parts[#parts + 1] = format:format(...) end
  for _, tick in ipairs(value_ticks) do
    add('<path class="grid" d="M%d %.1fH%d"/>', LEFT, y(tick), WIDTH - RIGHT)
    add(
      '<text x="%d" y="%.1f" text-anchor="end">%s</text>',
      LEFT - 6,
      y(tick) + 4,
      percent and text.number(100 * tick) .. "%" or text.number(tick)
    )
  end
  for _, tick in ipairs(step_ticks) do
    add('<text x="%.1f" y="%d" text-anchor="middle">%s</text>', x(tick), HEIGHT - BOTTOM + 16, text.number(tick))
  end
  add('<text x="%d" y="%d" text-anchor="middle">step</text>', (LEFT + WIDTH - RIGHT) / 2, HEIGHT - 3)
  draw(add, function(step, value) return ("%.1f,%.1f"):format(x(step), y(value)) end)
  return table.concat(parts) .. "</svg>"
end

local function widen(range, value)
  if math.abs(value) < math.huge then
    range[1], range[2] = math.min(range[1] or value, value), math.max(range[2] or value, value)
  end
end

local function draw_line(add, place, points, color)
  local path, pen = {}, "M"
  for _, point in ipairs(points) do
    local finite = math.abs(point[2]) < math.huge
    path[#path + 1], pen = finite and pen .. place(point[1], point[2]) .. "h0" or nil, finite and "L" or "M"
    if finite and #points <= 12 then
      add('<path class="dot" stroke="%s" d="M%sh0"/>', color, place(point[1], point[2]))
    end
  end
  add('<path class="line" stroke="%s" d="%s"/>', color, table.concat(path))
end

-- The area within a point's third number of its value, over each run of finite points.
local function draw_band(add, place, points, color)
  local outline = {}
  for i = 1, #points + 1 do
    local step, value, spread = unpack(points[i] or {})
    if spread and math.abs(value + spread) < math.huge then
      table.insert(outline, 1, place(step, value - spread))
      table.insert(outline, place(step, value + spread))
    elseif #outline > 0 then
      add('<polygon class="band" fill="%s" points="%s"/>', color, table.concat(outline, " "))
      outline = {}
    end
  end
end

---@param title string
---@param series { points: number[][], color: integer? }[] A point is a step, a value and perhaps its spread. The
---colours are by default 0, 1, ...
---@param percent? boolean Whether the values are shares.
---@return string
function svg.lines(title, series, percent)
  local steps, values, lines = {}, percent and { 0, 0.01 } or {}, {}
  for i, one in ipairs(series) do
    lines[i] = one.points
    for _, point in ipairs(lines[i]) do
      widen(steps, point[1])
      widen(values, point[2])
      widen(values, point[2] - (point[3] or 0))
      widen(values, point[2] + (point[3] or 0))
    end
  end
  return chart(title, steps, values[1] and values or { 0, 1 }, percent, function(add, place)
    for i, points in ipairs(lines) do
      draw_band(add, place, points, svg.color(series[i].color or i - 1))
    end
    for i, points in ipairs(lines) do
      draw_line(add, place, points, svg.color(series[i].color or i - 1))
    end
  end)
end

---Shares that add up to 1, stacked with expert 0 at the bottom.
---@param title string
---@param points number[][] Each is a step and then the shares.
---@return string
function svg.stack(title, points)
  if #points == 1 then table.insert(points, 1, table.move(points[1], 2, #points[1], 2, { 0 })) end
  return chart(title, { points[1][1], points[#points][1] }, { 0, 1 }, true, function(add, place)
    local floor = {}
    for id = 0, #points[1] - 2 do
      local outline = {}
      for i, point in ipairs(points) do
        outline[2 * #points + 1 - i] = place(point[1], floor[i] or 0)
        floor[i] = (floor[i] or 0) + (point[id + 2] or 0)
        outline[i] = place(point[1], floor[i])
      end
      add(
        '<polygon fill="%s" points="%s"><title>expert %d</title></polygon>',
        svg.color(id),
        table.concat(outline, " "),
        id
      )
    end
  end)
end

local DIGITS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"

local function base64(bytes)
  return (
    bytes:gsub("..?.?", function(group)
      local a, b, c = group:byte(1, 3)
      local value, digits = a * 65536 + (b or 0) * 256 + (c or 0), ""
      for i = 0, #group do
        local digit = math.floor(value / 64 ^ (3 - i)) % 64 + 1
        digits = digits .. DIGITS:sub(digit, digit)
      end
      return digits .. ("="):rep(3 - #group)
    end)
  )
end

local function thumbnail(image)
  local stride = math.ceil(math.max(image:size(2), image:size(3)) / MAX_IMAGE_SIDE)
  for dim = 2, 3 do
    image = image:index_select(dim, core.arange(math.ceil(image:size(dim) / stride), "cpu") * stride)
  end
  return image
end

---An image, with each patch in its expert's colour if they are given.
---@param image moe.Tensor uint8 [channels, height, width]
---@param patches? integer[][]
---@return string
function svg.image(image, patches)
  local _, height, width = unpack(image:shape())
  local template = '<svg viewBox="0 0 %d %d"><image %swidth="%d" height="%d" href="data:image/png;base64,%s"/>'
  local parts = {
    template:format(
      width,
      height,
      patches and 'class="under" ' or "",
      width,
      height,
      base64(png.encode(thumbnail(image)))
    ),
  }
  for row, experts in ipairs(patches or {}) do
    local down, across = height / #patches, width / #experts
    for column, expert in ipairs(experts) do
      local patch = '<rect x="%g" y="%g" width="%g" height="%g" fill="%s"><title>%s</title></rect>'
      local fill, title =
        expert < 0 and "transparent" or svg.color(expert), expert < 0 and "dropped" or "expert " .. expert
      parts[#parts + 1] = patch:format((column - 1) * across, (row - 1) * down, across, down, fill, title)
    end
  end
  return table.concat(parts) .. "</svg>"
end

return svg
