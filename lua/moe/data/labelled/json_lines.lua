-- Labelled texts from JSON Lines, with an object on each line, or from one JSON array of objects.
local check = require "moe.util.check"
local columns = require "moe.data.labelled.columns"
local each_record = require "moe.data.json_records"
local json = require "moe.formats.json"

local json_lines = {}

local ROLES = { "label", "text" }

---Whether a text starts as an object or an array of objects does. A field of a delimited file may start so too, but
---its line then has more after the value.
---@param text string
---@return boolean
function json_lines.matches(text)
  local start = text:match("^%s*[`/#][^\n]*()") or 1 -- Past a comment or a Markdown fence.
  if not (text:find('^%s*{%s*"', start) or text:find('^%s*%[%s*{%s*"', start)) then return false end
  local _, cause = json.decode(text:match("%S[^\n]*", start))
  return not (cause and cause:find("there is more after the end"))
end

local function choose_keys(record, place, o)
  local names, keys = check.sorted_keys(record), {}
  for _, role in ipairs(ROLES) do
    local wanted = o[role .. "_column"]
    local position = columns.find(names, wanted, role)
    if not position then
      local advice = "give the label column and the text column by name"
      check.fail(
        "%s: found no keys %s among %s; %s",
        place,
        columns.describe(o),
        check.describe(table.concat(names, ", ")),
        advice
      )
    end
    keys[role] = wanted and record[wanted] ~= nil and wanted or names[position]
    if
      keys[role] ~= wanted and columns.duplicate(names, position --[[@as integer]])
    then
      check.fail("%s: several keys are spelt like %s; give one exactly", place, check.describe(keys[role]))
    end
  end
  if keys.label == keys.text then check.fail("%s: the label and the text are the same column", place) end
  return keys
end

-- A value as a CSV file would have it. Data frames write an empty cell as null or NaN.
local function cell(record, key, place)
  local value = record[key]
  if value == nil then check.fail("%s: the object has no %s", place, check.describe(key)) end
  if value == json.null or value ~= value then return "" end
  if type(value) == "table" then
    check.fail("%s: %s is an array or an object, not one value", place, check.describe(key))
  end
  if type(value) == "number" and math.abs(value) >= 2 ^ 53 then
    check.fail("%s: the number in %s is too large to be kept exactly; put it in quotes", place, check.describe(key))
  end
  return type(value) == "string" and columns.trim(value) or json.encode(value)
end

---@param path string For messages.
---@param text string
---@param o moe.LabelledOptions
---@return string[] texts
---@return string[] labels
function json_lines.read(path, text, o)
  for _, name in ipairs { "header", "delimiter" } do
    if o[name] ~= nil then check.fail("%s is JSON, which has no %s; leave that option out", path, name) end
  end
  if type(o.label_column) == "number" or type(o.text_column) == "number" then
    check.fail("%s is JSON, whose keys have no positions; give the columns by name", path)
  end
  local texts, names, keys = {}, {}, nil
  each_record(path, text, function(record, place)
    keys = keys or choose_keys(record, place, o)
    names[#names + 1], texts[#texts + 1] = cell(record, keys.label, place), cell(record, keys.text, place)
    if names[#names] == "" then check.fail("%s: the label is empty", place) end
  end)
  return texts, names
end

return json_lines
