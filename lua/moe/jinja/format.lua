-- Values as text: Python's str, repr, % and str.format.
local limits = require "moe.jinja.limits"
local strings = require "moe.jinja.strings"
local values = require "moe.jinja.values"

local format = {}

-- The fewest digits that keep the value.
local function float_text(number)
  if number ~= number then return "nan" end
  if math.abs(number) == math.huge then return number > 0 and "inf" or "-inf" end
  local decimals = 0
  while tonumber(("%." .. decimals .. "e"):format(number)) ~= number do
    decimals = decimals + 1
  end
  limits.spend(4 * decimals)
  local text = ("%." .. decimals .. "e"):format(number)
  local exponent = tonumber(text:match("e(.*)"))
  if exponent < -4 or exponent >= 16 then return text end
  return ("%." .. math.max(1, decimals - exponent) .. "f"):format(number)
end

local ESCAPES = { ["\\"] = "\\\\", ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t" }

local function quoted(text)
  local quote = text:find("'", 1, true) and not text:find('"', 1, true) and '"' or "'"
  limits.spend(#text / 2)
  local escaped = text:gsub("[%z\1-\31\\'\127\194-\244][\128-\191]*", function(character)
    if character == "'" then return quote == "'" and "\\'" or "'" end
    if ESCAPES[character] or not strings.has(character, [=[[\p{C}\p{Z}]]=]) then return ESCAPES[character] end
    local point = strings.point_of(character)
    return (point < 0x100 and "\\x%02x" or point < 0x10000 and "\\u%04x" or "\\U%08x"):format(point)
  end)
  return quote .. escaped .. quote
end

local function listed(container)
  local parts = {}
  for i, item in ipairs(container.keys or container) do
    parts[i] = format.repr(item) .. (container.keys and ": " .. format.repr(container.map[item]) or "")
  end
  return limits.concat(parts, ", ")
end

local REPR = {
  string = quoted,
  integer = function(value) return ("%.0f"):format(value) end,
  boolean = function(value) return value and "True" or "False" end,
  float = function(value) return value.spelling or float_text(value.number) end,
  none = function() return "None" end,
  undefined = function() return "Undefined" end,
  list = function(value) return "[" .. listed(value) .. "]" end,
  tuple = function(value) return "(" .. listed(value) .. (#value == 1 and ",)" or ")") end,
  dict = function(value) return "{" .. listed(value) .. "}" end,
}

---@param value any
---@return string
function format.repr(value)
  limits.enter()
  return limits.leave((REPR[values.kind(value)] or values.refuse(value, "be printed"))(value))
end

---@param value any
---@return string
function format.str(value)
  if type(value) == "string" then return value end
  return values.kind(value) == "undefined" and "" or format.repr(value)
end

local function substitute(text, pattern, replacement)
  limits.spend(#text)
  return (
    text:gsub(pattern, function(...)
      local part = replacement(...)
      limits.spend_bytes(#part)
      return part
    end)
  )
end

---`text % arguments`.
---@param text string
---@param arguments any[]
---@return string
function format.percent(text, arguments)
  local used = 0
  local result = substitute(text, "%%([-+%d.]*)(.?)", function(flags, letter)
    if flags .. letter == "%" then return "%" end
    used = used + 1
    local value = arguments[used]
    if value == nil then limits.fail("a format has too few arguments") end
    if flags .. letter == "s" then return format.str(value) end
    if flags .. letter == "r" then return format.repr(value) end
    if
      not (letter:find("[dfeg]") and flags:find("^[-+0]?%d?%d?$") or letter:find("[feg]") and flags:find("^%d?%.%d$"))
    then
      limits.fail("the format %%%s is not supported", flags:sub(1, 20) .. letter:gsub("%W", ""))
    end
    return ("%" .. flags .. letter):format(values.number(value) or values.refuse(value, "be formatted as a number"))
  end)
  if used < #arguments then limits.fail("a format has too many arguments") end
  return result
end

---`text.format(...)`, for fields that are empty, a number or a name.
---@param text string
---@param positional any[]
---@param named table
---@return string
function format.braces(text, positional, named)
  local parts, from, used = {}, 1, 0
  limits.spend(#text)
  while true do
    local at = text:find("[{}]", from)
    parts[#parts + 1] = text:sub(from, at and at - 1)
    if not at then return limits.concat(parts) end
    local field, value = text:match("^{([%w_]*)}", at), nil
    if text:byte(at) == text:byte(at + 1) then
      value, from = text:sub(at, at), at + 2
    elseif field then
      used, from = used + (field == "" and 1 or 0), at + #field + 2
      value = named.map[field]
      if field:find("^%d*$") then value = positional[field == "" and used or tonumber(field) + 1] end
    end
    if value == nil then limits.fail("a field of a format has no argument, or is not supported") end
    parts[#parts + 1] = format.str(value)
  end
end

return format
