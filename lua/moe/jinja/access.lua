-- Attributes, subscripts and slices. As in Jinja, `a.b` tries a method first, and `a["b"]` an item.
local format = require "moe.jinja.format"
local limits = require "moe.jinja.limits"
local methods = require "moe.jinja.methods"
local strings = require "moe.jinja.strings"
local values = require "moe.jinja.values"

local access = {}

local function is_sequence(kind) return kind == "string" or kind == "list" or kind == "tuple" end

local function method(subject, name)
  local of_kind = methods[values.kind(subject)]
  return of_kind and of_kind[name] and { kind = "function", call = of_kind[name], subject = subject }
end

---@param subject any
---@param key any
---@return any
function access.item(subject, key)
  local kind, found = values.kind(subject), nil
  if kind == "undefined" then values.refuse(subject, "have items") end
  if is_sequence(kind) and type(key) == "number" then
    local items = kind == "string" and strings.characters(subject) or subject
    found = items[key < 0 and #items + key + 1 or key + 1]
  elseif type(subject) == "table" and subject.map then
    found = subject.map[key]
  end
  if found ~= nil then return found end
  return method(subject, key) or values.undefined(type(key) == "table" and key.kind or format.str(key))
end

---@param subject any
---@param name string
---@return any
function access.attribute(subject, name) return method(subject, name) or access.item(subject, name) end

---@param subject any
---@param start any
---@param stop any
---@param step any
---@return any
function access.slice(subject, start, stop, step)
  local kind = values.kind(subject)
  if not is_sequence(kind) then values.refuse(subject, "be sliced") end
  step = values.expect(step, "integer", 1)
  if step == 0 then limits.fail("the step of a slice is 0") end
  local is_bytes = kind == "string" and step == 1 and strings.is_ascii(subject)
  local items = is_bytes and subject or values.items(subject)
  local low, high = step > 0 and 0 or -1, step > 0 and #items or #items - 1
  local function bound(given, default)
    local index = values.expect(given, "integer", nil)
    return index and math.max(low, math.min(high, index < 0 and index + #items or index)) or default
  end
  start, stop = bound(start, step > 0 and low or high), bound(stop, step > 0 and high or low)
  if is_bytes then return subject:sub(start + 1, stop) end
  local taken = {}
  for i = start, stop + (step > 0 and -1 or 1), step do
    taken[#taken + 1] = items[i + 1]
  end
  return kind == "string" and table.concat(taken) or values.list(taken, kind)
end

return access
