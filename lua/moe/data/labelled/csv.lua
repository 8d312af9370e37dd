-- Labelled texts from delimited records.
local check = require "moe.util.check"
local columns = require "moe.data.labelled.columns"
local core = require "moe.core"

local trim = columns.trim

local DELIMITERS, MAX_TITLE_ROWS, MAX_NAME_WORDS = { "\t", ",", ";", "|" }, 20, 3

local function is_blank(fields, first) return trim(table.concat(fields, "", first)) == "" end

-- The first record that has both columns when the text is split at this delimiter.
local function find_first_record(text, delimiter, o)
  local offset = 0
  for _ = 0, MAX_TITLE_ROWS do
    local fields, after = core.read_record(text, offset, delimiter)
    if not fields then return nil end
    local label, words = columns.find(fields, o.label_column, "label"), columns.find(fields, o.text_column, "text")
    if label and words and not is_blank(fields) then
      return { delimiter = delimiter, fields = fields, label = label, text = words, offset = offset, after = after }
    end
    if not (o.header or is_blank(fields) or text:find("^sep=.\n", offset + 1)) then return nil end
    offset = after
  end
end

-- How many of the next records have as many fields as the first. Commas within texts may pass for delimiters, but the
-- true delimiter scores highest.
local function records_alike(text, layout)
  local alike, offset = 0, layout.after
  for _ = 1, MAX_TITLE_ROWS do
    local fields, after = core.read_record(text, offset, layout.delimiter)
    if not fields then break end
    alike, offset = alike + (#fields == #layout.fields and 1 or 0), after
  end
  return alike
end

local function check_unambiguous(path, fields, chosen)
  local other, name = columns.duplicate(fields, chosen), check.describe(trim(fields[chosen]))
  if other then
    check.fail("%s: columns %d and %d are both named %s; give one by position", path, chosen, other, name)
  end
end

local function find_layout(path, text, o)
  local best, max_alike = nil, -1
  for _, delimiter in ipairs(o.delimiter and { o.delimiter } or DELIMITERS) do
    local layout = find_first_record(text, delimiter, o)
    local alike = layout and records_alike(text, layout) or -1
    if alike > max_alike then
      best, max_alike = layout, alike
    end
  end
  if best then return best end
  if not text:find("%S") then check.fail("%s: there are no texts", path) end
  check.fail(
    "%s: found no columns %s in a file that starts %s; give the label column and the text column by the names in its "
      .. "header, or by position with the option `header` (--header or --no-header)",
    path,
    columns.describe(o),
    check.describe(text:match("%S[^\n]*"))
  )
end

local function problem_with(fields, layout)
  local width = #layout.fields
  if #fields < math.max(layout.label, layout.text) or not is_blank(fields, width + 1) then
    local hint = #fields > width and "; put a field that holds the delimiter in quotes" or ""
    return ("the line has %d field%s, but the first has %d%s"):format(#fields, #fields == 1 and "" or "s", width, hint)
  end
  if trim(fields[layout.label]) == "" then return "the label is empty" end
end

---@return any
local function fail_at(path, text, offset, problem)
  return check.fail("%s:%d: %s", path, select(2, text:sub(1, offset):gsub("\n", "")) + 1, problem)
end

-- For columns that are given by position without the option `header`. The first row is a header if it has a usual name,
-- or a word where all other labels are numbers.
-- Otherwise a label that only the first row has is ambiguous: it may be a name or a rare class.
local function starts_with_header(path, texts, names)
  local seen, repeats, all_numbers = {}, false, true
  for i = 2, #names do
    if names[i] ~= names[1] or texts[i] ~= texts[1] then
      repeats, all_numbers = repeats or seen[names[i]], all_numbers and tonumber(names[i]) ~= nil
      seen[names[i]] = true
    end
  end
  if seen[names[1]] then return false end
  local is_short = select(2, texts[1]:gsub("%S+", "")) <= MAX_NAME_WORDS
  if columns.find({ names[1] }, nil, "label") or columns.find({ texts[1] }, nil, "text") then return true end
  if not next(seen) then return false end
  if all_numbers and is_short and not tonumber(names[1]) then return true end
  local doubt = ("%s: only the first row has the label %s, so it may be a header"):format(
    path,
    check.describe(names[1])
  ) .. "; say whether it is with the option `header` (--header or --no-header)"
  if repeats and is_short then check.fail("%s", doubt) end
  if repeats or is_short then check.warn(doubt) end
  return false
end

local function read_rows(path, text, layout, has_header)
  local texts, names = {}, {}
  local offset, header = has_header and layout.after or layout.offset, has_header and table.concat(layout.fields, "\0")
  while offset < #text do
    local fields, after = core.read_record(text, offset, layout.delimiter)
    if not fields then fail_at(path, text, offset, after) end
    ---@cast fields -nil
    if not (is_blank(fields) or (header and table.concat(fields, "\0") == header)) then
      local problem = problem_with(fields, layout)
      if problem then fail_at(path, text, offset, problem) end
      texts[#texts + 1], names[#names + 1] = trim(fields[layout.text]), trim(fields[layout.label])
    end
    offset = after
  end
  return texts, names
end

---@param path string For messages.
---@param text string
---@param o moe.LabelledOptions
---@return string[] texts
---@return string[] labels
return function(path, text, o)
  local by_position = type(o.label_column) == "number" and type(o.text_column) == "number"
  if o.header == false and not by_position then
    check.fail("read_labelled: with no header, label_column and text_column must be positions")
  end
  local has_header = o.header or not by_position
  local layout = find_layout(path, text, check.merge(o, { header = has_header }))
  if layout.label == layout.text then check.fail("%s: the label and the text are the same column", path) end
  for _, role in ipairs { "label", "text" } do
    if type(o[role .. "_column"]) ~= "number" then check_unambiguous(path, layout.fields, layout[role]) end
  end
  local texts, names = read_rows(path, text, layout, has_header)
  if by_position and o.header == nil and starts_with_header(path, texts, names) then
    return read_rows(path, text, layout, true)
  end
  return texts, names
end
