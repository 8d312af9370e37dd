-- Copies the user's Lua data into a template's values. docs/chat.md gives the rules.
local check = require "moe.util.check"
local limits = require "moe.jinja.limits"
local text = require "moe.util.text"
local values = require "moe.jinja.values"

-- A Lua table has no order, so its keys take the one that is usual in messages and JSON schemas.
local LEADING = "role content type id function name description parameters arguments properties items enum required"
local RANKS = {}
for at, key in LEADING:gmatch("()(%S+)") do
  RANKS[key] = at
end

-- An empty table is a list, except under these keys.
local HOLDS_OBJECT = check.set "arguments parameters properties"

local function ordered_keys(map, order)
  local keys, ranks = {}, order and {} or RANKS
  for rank, key in ipairs(order or {}) do
    ranks[key] = rank
  end
  for key in pairs(map) do
    if type(key) ~= "string" then limits.fail("a table must be a list without holes, or have only strings as keys") end
    keys[#keys + 1] = key
  end
  table.sort(keys, function(a, b)
    if ranks[a] == ranks[b] then return a < b end
    return (ranks[a] or math.huge) < (ranks[b] or math.huge)
  end)
  return keys
end

local function is_list(value)
  local count = 0
  for _ in pairs(value) do
    count = count + 1
    if value[count] == nil then return false end
  end
  return true
end

local import

local function import_table(value, key)
  local class = type(getmetatable(value)) == "table" and getmetatable(value) or {}
  if class.__jsontype == "null" then return values.NONE end
  if class.__jsontype == "real" then return values.float(value[1]) end
  local is_object = class.__jsontype == "object" or (next(value) == nil and HOLDS_OBJECT[key] and not class.__jsontype)
  if not is_object and is_list(value) then
    local items = {}
    for i, item in ipairs(value) do
      items[i] = import(item)
    end
    return values.list(items)
  end
  local dict = values.dict()
  for _, name in ipairs(ordered_keys(value, class.__jsonorder)) do
    values.put(dict, import(name), import(value[name], name))
  end
  return dict
end

---@param value any
---@param key? string The key that it lies under.
---@return any
function import(value, key)
  limits.enter()
  local kind = type(value)
  if kind == "table" then return limits.leave(import_table(value, key)) end
  if kind == "number" then
    return limits.leave(value % 1 == 0 and math.abs(value) <= 2 ^ 53 and values.integer(value) or values.float(value))
  end
  if kind == "string" then
    limits.spend_bytes(#value)
    if text.lossy(value) ~= value then limits.fail("a text is not UTF-8; moe.data.read_text converts a file") end
  elseif kind ~= "boolean" then
    limits.fail("a template takes only text, numbers, booleans and tables, not %s", check.describe(value))
  end
  return limits.leave(value)
end

return import
