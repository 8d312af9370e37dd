-- JSON, through json-c. NaN, Infinity and -Infinity are read and written as Python's json module spells them.
local check = require "moe.util.check"
local core = require "moe.core"

local json = { null = setmetatable({}, { __jsontype = "null" }) }

local REAL = { __jsontype = "real" }

---A copy of a table that is written as an object, even when empty.
---@param map table
---@param leading? string[] Keys to put first.
---@return table
function json.object(map, leading)
  return setmetatable(check.merge(map), { __jsontype = "object", __jsonorder = leading })
end

---Stands for a number that is written as a real even if it is whole: 1.0, and not 1.
---@param number number
---@return table
function json.real(number) return setmetatable({ number }, REAL) end

---Keys are sorted, whole numbers are integers, and other numbers have the fewest digits that keep their value.
---
---A template, usually the text that the value was decoded from, supplies what Lua's values lack, wherever both have the
---same key: the order of keys, whether an empty table is an object, and whether a number is real. A number that has not
---changed keeps its spelling.
---@param value any
---@param indent? boolean
---@param template? string
---@return string
function json.encode(value, indent, template) return core.encode_json(value, indent, template) end

---@param text any
---@param null? any What null becomes, if not nil: false or `json.null`.
---@return any value
---@return string? cause Why there is none.
function json.decode(text, null)
  if type(text) ~= "string" then return nil, "it is missing" end
  local value, cause = core.decode_json(text, null)
  return value, cause or (value == nil and "it is null" or nil)
end

return json
