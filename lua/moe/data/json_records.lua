-- The records of JSON Lines, with an object on each line, or of one JSON array of objects.
local check = require "moe.util.check"
local json = require "moe.formats.json"

---Calls `visit` with each record, the start of a message about it, and its text, with the keys in their order.
---@param path string For messages.
---@param text string
---@param visit fun(record: table, place: string, line: string)
return function(path, text, visit)
  local function visit_object(record, place, line)
    local is_object = type(record) == "table" and record ~= json.null and #record == 0
    if not is_object then check.fail("%s: a record must be a JSON object", place) end
    visit(record, place, line)
  end
  if text:find("^%s*%[") then
    local records, cause = json.decode(text, json.null)
    if not records then check.fail("%s is not JSON: %s", path, cause) end
    local next_text = json.encode(records, true, text):gsub("\n  {%s*}", "\n  {\n  }"):gmatch("\n  ({.-\n  })")
    for i, record in ipairs(records) do
      visit_object(record, ("%s: record %d"):format(path, i), next_text())
    end
    return
  end
  local number = 0
  for line in text:gmatch("([^\n]*)\n") do
    number = number + 1
    if line:find("%S") and not line:find("^%s*//") then
      local record, cause = json.decode(line, json.null)
      if cause then
        check.fail("%s:%d: the line is not JSON: %s; JSON Lines has one object on each line", path, number, cause)
      end
      visit_object(record, ("%s:%d"):format(path, number), line)
    end
  end
end
