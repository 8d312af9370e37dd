-- Errors, warnings and tables of options.
require "moe.util.interpreted"
local core = require "moe.core"
local home = require "moe.util.home"

local check = {}

-- Errors are placed at the first line that lies outside the library.
core.set_library_source("@" .. home.library .. "/")

---Raises an error at the user's line.
---@param format string
---@param ... any
function check.fail(format, ...) core.raise(format:format(...)) end

local warned = {}

---Writes a warning to standard error, once.
---@param message string
function check.warn(message)
  if not warned[message] then io.stderr:write("luamoe: warning: ", message, "\n") end
  warned[message] = true
end

---@param value any
---@return boolean
function check.is_tensor(value) return getmetatable(value) == "moe.Tensor" end

---A value as an error message should name it.
---@param value any
---@return string
function check.describe(value)
  local kind = type(value)
  if kind == "string" then return ("'%s'"):format(value:sub(1, 60)) end
  if kind == "number" or kind == "boolean" or kind == "nil" then return tostring(value) end
  local class = getmetatable(value)
  return "a " .. (type(class) == "string" and class or kind)
end

---@param shape integer[]
---@return string
function check.shape_text(shape) return "[" .. table.concat(shape, ", ") .. "]" end

---The keys of a table in a fixed order: numbers first, then strings.
---@param map table
---@return any[]
function check.sorted_keys(map)
  local keys = {}
  for key in pairs(map) do
    keys[#keys + 1] = key
  end
  table.sort(keys, function(a, b)
    if type(a) ~= type(b) then return type(a) < type(b) end
    if type(a) == "number" then return a < b end
    return tostring(a) < tostring(b)
  end)
  return keys
end

---The words of a text, as the keys of a table.
---@param words string
---@return table<string, true>
function check.set(words)
  local set = {}
  for word in words:gmatch("%S+") do
    set[word] = true
  end
  return set
end

local function finite(value) return type(value) == "number" and math.abs(value) < math.huge end
local function whole(value) return finite(value) and value == math.floor(value) end
local function of_type(name)
  return function(value) return type(value) == name end
end

local function callable(value)
  local class = debug.getmetatable(value)
  return type(value) == "function" or (class ~= nil and class.__call ~= nil)
end

---@type table<string, [string, fun(value: any): boolean]>
local KINDS = {
  any = { "any value", function(value) return value ~= nil end },
  boolean = { "true or false", of_type("boolean") },
  string = { "a string", of_type("string") },
  table = { "a table", of_type("table") },
  callable = { "a function or a module", callable },
  tensor = { "a tensor", check.is_tensor },
  number = { "a finite number", finite },
  integer = { "an integer", whole },
  count = { "an integer of at least 1", function(value) return whole(value) and value >= 1 end },
  natural = { "an integer of at least 0", function(value) return whole(value) and value >= 0 end },
  positive = { "a number above 0", function(value) return finite(value) and value > 0 end },
  nonnegative = { "a number of at least 0", function(value) return finite(value) and value >= 0 end },
  rate = { "at least 0 and below 1", function(value) return finite(value) and value >= 0 and value < 1 end },
  fraction = { "from 0 to 1", function(value) return finite(value) and value >= 0 and value <= 1 end },
}

---@alias moe.Kind string|any[] A name from KINDS, or the allowed values.

---A kind in words, or nil if it is none.
---@param kind moe.Kind
---@return string?
function check.wanted(kind)
  if type(kind) ~= "table" then return KINDS[kind] and KINDS[kind][1] end
  if type(kind[1]) ~= "string" and type(kind[1]) ~= "number" then return nil end
  return #kind == 1 and check.describe(kind[1]) or "one of '" .. table.concat(kind, "', '") .. "'"
end

---Returns `value` if it is of the given kind.
---@generic T
---@param owner string The function that was called.
---@param name string The argument or option.
---@param kind moe.Kind
---@param value T
---@return T
function check.value(owner, name, kind, value)
  if type(kind) == "table" and rawget(kind, "or_callable") and callable(value) then return value end
  if type(kind) == "table" then
    for _, choice in ipairs(kind) do
      if value == choice then return value end
    end
  elseif KINDS[kind][2](value) then
    return value
  end
  check.fail("%s: %s must be %s, not %s", owner, name, check.wanted(kind), check.describe(value))
  return value
end

local function edit_distance(a, b)
  local row = {}
  for j = 0, #b do
    row[j] = j
  end
  for i = 1, #a do
    local diagonal = row[0]
    row[0] = i
    for j = 1, #b do
      diagonal, row[j] = row[j], math.min(row[j] + 1, row[j - 1] + 1, diagonal + (a:byte(i) == b:byte(j) and 0 or 1))
    end
  end
  return row[#b]
end

local function refuse_option(owner, key, schema)
  local known, typed = check.sorted_keys(schema), tostring(key):sub(1, 60):lower()
  local nearest, least = nil, math.max(2, #typed / 2) + 1
  for _, name in ipairs(known) do
    local distance = (name:find(typed, 1, true) or typed:find(name, 1, true)) and 2 or math.huge
    distance = math.min(distance, edit_distance(typed, name))
    if distance < least then
      nearest, least = name, distance
    end
  end
  local hint = nearest and ("did you mean '%s'?"):format(nearest) or "the options are " .. table.concat(known, ", ")
  check.fail("%s: unknown option %s; %s", owner, check.describe(key), hint)
end

---@alias moe.Schema table<string, { [1]: moe.Kind, [2]: any, required: boolean? }> Each option's kind and default.

---Checks a table of options, and returns a copy with the defaults filled in.
---@param owner string
---@param schema moe.Schema
---@param given table?
---@return table
function check.options(owner, schema, given)
  if given == nil then given = {} end
  check.value(owner, "the options", "table", given)
  for key in pairs(given) do
    if not schema[key] then refuse_option(owner, key, schema) end
  end
  local options = {}
  for name, rule in pairs(schema) do
    if given[name] ~= nil then
      options[name] = check.value(owner, name, rule[1], given[name])
    elseif rule.required then
      check.fail("%s: option '%s' is required", owner, name)
    else
      options[name] = type(rule[2]) == "table" and check.merge(rule[2]) or rule[2]
    end
  end
  return options
end

---Joins tables into a new one; later ones win.
---@param ... table?
---@return table
function check.merge(...)
  local merged = {}
  for _, map in ipairs { ... } do
    for key, value in pairs(map) do
      merged[key] = value
    end
  end
  return merged
end

---Takes the results of pcall: runs `cleanup`, then returns them or raises again. Make `cleanup` before the change
---that it undoes, since making a function can run out of memory.
---@param cleanup fun()
---@param ok boolean
---@param ... any
---@return any ...
function check.finally(cleanup, ok, ...)
  cleanup()
  if not ok then error((...), 0) end
  return ...
end

---@param ... any
---@return { n: integer, [integer]: any }
function check.pack(...) return { n = select("#", ...), ... } end

return check
