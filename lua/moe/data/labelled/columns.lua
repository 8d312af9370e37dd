-- Finding the label and the text among named columns.
local check = require "moe.util.check"

local columns = {}

local USUAL_NAMES = {
  label = { "label", "class", "category", "target", "sentiment", "topic" },
  text = { "text", "sentence", "content", "review", "message", "body", "comment", "tweet" },
}

---Without the spaces around it. A no-break space counts as a space.
---@param text string
---@return string
function columns.trim(text)
  text = text:gsub("\194\160", " ")
  return text:match("^.*%S", (text:find("%S"))) or ""
end

---The position of a column, which by default has one of the usual names for its role. Letter case is ignored.
---@param names string[]
---@param wanted? string|integer
---@param role "label"|"text"
---@return integer?
function columns.find(names, wanted, role)
  if type(wanted) == "number" then return wanted <= #names and wanted or nil end
  for _, name in ipairs(wanted and { wanted } or USUAL_NAMES[role]) do
    for position, field in ipairs(names) do
      if columns.trim(field):lower() == name:lower() then return position end
    end
  end
end

---The position of another column with the same name as the chosen one.
---@param names string[]
---@param chosen integer
---@return integer?
function columns.duplicate(names, chosen)
  for position, name in ipairs(names) do
    if position ~= chosen and columns.trim(name):lower() == columns.trim(names[chosen]):lower() then return position end
  end
end

---The two columns that were looked for, for a message.
---@param o moe.LabelledOptions
---@return string
function columns.describe(o)
  return ("%s and %s"):format(check.describe(o.label_column or "label"), check.describe(o.text_column or "text"))
end

return columns
