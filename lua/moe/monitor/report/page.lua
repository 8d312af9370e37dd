-- report.html: one file with no script, which asks for nothing from anywhere else.
local check = require "moe.util.check"
local png = require "moe.formats.png"
local svg = require "moe.monitor.report.svg"
local text = require "moe.util.text"

local html = text.html

local page = {}

-- Each section has a budget, and together they keep the page under 5 MB. A point of a line takes 14 bytes, an expert's
-- point in a stack 24, and a table's cell 50.
local MAX_LINE_POINTS, MAX_STACK_POINTS, MAX_CELLS, MAX_IMAGE_BYTES = 20000, 60000, 16000, 1.2e6
local MAX_CLASSES = 200

local HEAD = [[
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
  :root { color-scheme: light dark; --ink: #1d2330; --soft: #667085; --rule: #e2e5eb; --paper: #fff }
  @media (prefers-color-scheme: dark) { :root { --ink: #e6e9ef; --soft: #98a2b3; --rule: #303642; --paper: #15181e } }
  body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1080px;
         margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
  h1 { margin: 0 } h2 { margin: 2rem 0 0; font-size: 1.2rem } p { margin: .2rem 0 .8rem; color: var(--soft) }
  .figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 420px), 1fr)); gap: 1rem 2rem }
  figure { margin: 0 } figcaption { font-weight: 600 } .wide { overflow-x: auto }
  svg { display: block; width: 100% } text { font-size: 12px; fill: var(--soft) } .grid { stroke: var(--rule) }
  .line, .dot { fill: none; stroke-width: 2; stroke-linejoin: round; stroke-linecap: round } .dot { stroke-width: 7 }
  .band { fill-opacity: .15 } .last td { padding: 2px 12px; white-space: nowrap }
  .keys { font-size: 13px; color: var(--soft) } .keys span { display: inline-block; margin-right: 1em }
  i { display: inline-block; width: .8em; height: .8em; margin-right: .35em; border-radius: 2px }
  table { border-collapse: collapse; font-size: 13px; overflow-wrap: normal } td { text-align: center }
  th { font-weight: 400; white-space: nowrap; padding: 2px 8px } th[scope=row] { text-align: right }
  .images td { padding: 2px } .images svg { width: 88px; image-rendering: pixelated }
  .under { filter: grayscale(1) } .images rect { fill-opacity: .6 }
  .images th[scope=col] { white-space: normal; overflow-wrap: anywhere; padding: 0; max-width: 88px }
</style>
]]

local function swatch(id) return ('<i style="background:%s"></i>'):format(svg.color(id)) end

local function keys(labels, colors)
  local parts = {}
  for i, label in ipairs(labels) do
    parts[i] = ("<span>%s%s</span>"):format(swatch(colors and colors[i] or i - 1), html(label))
  end
  return '<div class="keys">' .. table.concat(parts) .. "</div>"
end

local function expert_keys(count)
  local labels = {}
  for id = 0, count - 1 do
    labels[id + 1] = id == 0 and "expert 0" or id
  end
  return keys(labels)
end

local function figure(title, content)
  return ("<figure><figcaption>%s</figcaption>%s</figure>\n"):format(html(title), content)
end

local function section(title, note, figures)
  if #figures == 0 then return "" end
  return ('<h2>%s</h2><p>%s</p>\n<div class="figures">\n%s</div>\n'):format(title, note, table.concat(figures))
end

-- With the numbers in names taken as numbers, so that blocks.9 comes before blocks.11.
local function in_order(map)
  local names = check.sorted_keys(map)
  local function padded(name)
    return (name:gsub("%d+", function(digits) return ("0"):rep(12 - #digits) .. digits end))
  end
  table.sort(names, function(a, b) return padded(a) < padded(b) end)
  return names
end

-- How many points each series may have, if all their values are to fit a budget.
local function point_limit(by_name, budget)
  local width = 0
  for _, series in pairs(by_name) do
    width = width + #series.last
  end
  return math.max(2, math.floor(budget / math.max(1, width)))
end

local function line_figure(title, by_name, limit, percent)
  local lines, labels = {}, {}
  for i, name in ipairs(in_order(by_name)) do
    local last = by_name[name].last[1]
    lines[i] = { points = by_name[name]:points(limit) }
    labels[i] = ("%s: %s"):format(name, percent and ("%.1f%%"):format(100 * last) or text.number(last))
  end
  return figure(title, svg.lines(title, lines, percent) .. keys(labels))
end

local function curves(history)
  local groups, figures, limit = {}, {}, point_limit(history.values, MAX_LINE_POINTS)
  for name, series in pairs(history.values) do
    local group = name:match("^[^/]*")
    groups[group] = groups[group] or {}
    groups[group][name] = series
  end
  for _, group in ipairs(in_order(groups)) do
    table.insert(figures, group == "loss" and 1 or #figures + 1, line_figure(group, groups[group], limit))
  end
  return section("Curves", "Each key gives the last value.", figures)
end

local function loads(history)
  local figures, limit = {}, point_limit(history.load, MAX_STACK_POINTS)
  for i, name in ipairs(in_order(history.load)) do
    local points = history.load[name]:points(limit)
    local experts = #points[1] - 1
    figures[i] = figure(name, svg.stack("load of " .. name, points) .. expert_keys(experts))
  end
  return section("Expert load", "Each expert's share of the routes in training, before any are dropped.", figures)
end

local function drops(history)
  local figures, limit = {}, point_limit(history.dropped, MAX_LINE_POINTS / 2)
  if next(history.dropped) then
    figures[1] = line_figure("routes dropped", history.dropped, limit, true)
    figures[2] = line_figure("tokens left with no route", history.unrouted, limit, true)
  end
  local note = "In training. A token has a route for each expert that it chooses, and a full expert drops the route."
  return section("Dropped tokens", note, figures)
end

local function class_name(survey, label) return html(survey.classes and survey.classes[label + 1] or label) end

local function class_table(survey, routes, max_rows)
  local shares = routes / routes:sum(2, true):maximum(1)
  local largest, totals, parts = shares:max():item(), routes:sum(2):totable(), { "<tr><td>" }
  for id = 0, routes:size(2) - 1 do
    parts[#parts + 1] = ('<th scope="col">%s%d'):format(swatch(id), id)
  end
  for row, cells in ipairs(shares:narrow(1, 1, math.min(#shares, max_rows)):totable()) do
    parts[#parts + 1] = totals[row] > 0 and '\n<tr><th scope="row">' .. class_name(survey, row - 1) or nil
    for _, share in ipairs(totals[row] > 0 and cells or {}) do
      parts[#parts + 1] = ('<td style="background:rgba(66,125,230,%.2f)">%.0f'):format(
        0.8 * share / largest,
        100 * share
      )
    end
  end
  local note = #shares > max_rows and ("<p>The first %d of %d classes.</p>"):format(max_rows, #shares) or ""
  return ('<div class="wide"><table>%s</table></div>%s'):format(table.concat(parts), note)
end

local function classes(survey)
  local figures, layers, experts = {}, survey and survey.layers or {}, 0
  for _, layer in ipairs(layers) do
    experts = experts + layer.routes:size(2)
  end
  local max_rows = math.max(1, math.min(MAX_CLASSES, math.floor(MAX_CELLS / experts)))
  for i, layer in ipairs(layers) do
    figures[i] = figure(layer.name, class_table(survey, layer.routes, max_rows))
  end
  return section(
    "Classes and experts",
    "The percentage of each class's routes that each expert takes, in evaluation.",
    figures
  )
end

-- For as many images as fit the budget, a column of cells: the image, and then its patches in each layer.
local function image_columns(survey, layers)
  local columns, bytes = {}, 0
  for i = 1, #survey.images do
    local column = { svg.image(survey.images[i]) }
    for row, layer in ipairs(layers) do
      column[row + 1] = svg.image(survey.images[i], layer.patches[i])
    end
    bytes = bytes + #table.concat(column)
    if i > 1 and bytes > MAX_IMAGE_BYTES then break end
    columns[i] = column
  end
  return columns
end

local function images(survey)
  local layers = {}
  for _, layer in ipairs(survey and survey.layers or {}) do
    layers[#layers + 1] = layer.patches and layer or nil
  end
  if not (survey and survey.images and layers[1]) then return "" end
  if not png.is_available() then return "<h2>Patches and experts</h2><p>Images need libpng; see moe doctor.</p>\n" end
  local columns, parts, experts = image_columns(survey, layers), { "<tr><td>" }, 0
  for i = 1, #columns do
    parts[#parts + 1] = '<th scope="col">' .. class_name(survey, survey.labels[i])
  end
  for row, layer in ipairs { { name = "image" }, unpack(layers) } do
    parts[#parts + 1] = '\n<tr><th scope="row">' .. html(layer.name)
    for _, column in ipairs(columns) do
      parts[#parts + 1] = "<td>" .. column[row]
    end
    experts = math.max(experts, layer.routes and layer.routes:size(2) or 0)
  end
  local note = "Each patch has the colour of the expert that weighs most for it, or none if it was dropped."
  if #columns < #survey.images then note = ("%s The first %d of %d images."):format(note, #columns, #survey.images) end
  local form = '<h2>Patches and experts</h2><p>%s</p>\n<div class="wide"><table class="images">%s</table></div>%s\n'
  return form:format(note, table.concat(parts), expert_keys(experts))
end

local function top(title, note)
  return ("<title>%s</title>\n<h1>%s</h1><p>%s</p>\n"):format(html(title), html(title), note)
end

---@param title string
---@param history moe.History
---@param survey? moe.Survey
---@return string
function page.of_run(title, history, survey)
  local progress = history.step and ("Up to step %d."):format(history.step) or "Nothing has been logged."
  return table.concat {
    HEAD,
    top(title, progress),
    curves(history),
    loads(history),
    drops(history),
    classes(survey),
    images(survey),
    "</html>\n",
  }
end

-- Nil for a value that was logged only once in each run, which the table shows better.
local function overlay_figure(name, labels, by_group)
  local lines, shown, colors, is_curve = {}, {}, {}, false
  for _, i in ipairs(check.sorted_keys(by_group)) do
    lines[#lines + 1] = { points = by_group[i].points, color = i - 1 }
    shown[#lines], colors[#lines] = labels[i], i - 1
    is_curve = is_curve or #by_group[i].points > 1
  end
  return is_curve and figure(name, svg.lines(name, lines) .. keys(shown, colors)) or nil
end

local function last_text(last)
  if last.runs == 1 then return text.number(last.mean) end
  return ("%s ± %.2g (%d)"):format(text.number(last.mean), last.deviation, last.runs)
end

local function last_values(names, labels, by_name)
  local parts = { "<tr><td>" }
  for _, name in ipairs(names) do
    parts[#parts + 1] = '<th scope="col">' .. html(name)
  end
  for i, label in ipairs(labels) do
    parts[#parts + 1] = ('\n<tr><th scope="row">%s %s'):format(html(label), swatch(i - 1))
    for _, name in ipairs(names) do
      parts[#parts + 1] = "<td>" .. (by_name[name][i] and last_text(by_name[name][i].last) or "")
    end
  end
  local form = '<h2>Last values</h2><p>%s</p>\n<div class="wide"><table class="last">%s</table></div>\n'
  return form:format("The mean, the standard deviation and the number of runs.", table.concat(parts))
end

---@param title string
---@param labels string[] Of the groups of runs.
---@param by_name table<string, table<integer, moe.Spread>> By the value's name, and then by the group's number.
---@return string
function page.of_runs(title, labels, by_name)
  local names, figures = {}, {}
  for _, name in ipairs(in_order(by_name)) do
    names[#names + 1] = name:match("^[^/]*") == "loss" and name or nil
  end
  for _, name in ipairs(in_order(by_name)) do
    names[#names + 1] = name:match("^[^/]*") ~= "loss" and name or nil
  end
  for _, name in ipairs(names) do
    figures[#figures + 1] = overlay_figure(name, labels, by_name[name])
  end
  local note = "A line is the mean of a group's runs, and its band one standard deviation to each side."
  local body = #names > 0 and section("Curves", note, figures) .. last_values(names, labels, by_name) or ""
  return HEAD .. top(title, #names > 0 and "" or "Nothing has been logged.") .. body .. "</html>\n"
end

return page
