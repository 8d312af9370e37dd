-- What may follow `|`. A second result, true, marks a text as safe HTML.
local access = require "moe.jinja.access"
local check = require "moe.util.check"
local format = require "moe.jinja.format"
local json = require "moe.jinja.json"
local limits = require "moe.jinja.limits"
local operators = require "moe.jinja.operators"
local strings = require "moe.jinja.strings"
local tests = require "moe.jinja.tests"
local values = require "moe.jinja.values"

local expect, is_true, items_of, list, str = values.expect, values.is_true, values.items, values.list, format.str

local filters = {}

local function define(names, parameters, fn)
  for name in names:gmatch("%S+") do
    filters[name] = values.signature(parameters, fn)
  end
end

local function find(functions, what, name)
  return functions[name] or limits.fail("the %s %s is not supported", what, check.describe(name))
end

local function or_else(value, default)
  if value == nil then return default end
  return value
end

define("default d", "default_value boolean", function(value, default, if_false)
  if values.kind(value) == "undefined" or (is_true(if_false) and not is_true(value)) then
    return or_else(default, "")
  end
  return value
end)

-- ---- Text

define("string", "", str)
define("safe", "", function(value) return str(value), true end)
define("escape e", "", function(value) return strings.escape_html(str(value)), true end)
define("lower", "", function(value) return strings.lower(str(value)) end)
define("upper", "", function(value) return strings.upper(str(value)) end)
define("capitalize", "", function(value) return strings.capitalize(str(value)) end)
define("title", "", function(value) return strings.title(str(value), "[^-%s({[<]+") end)
define(
  "trim",
  "chars",
  function(value, chars) return strings.strip(str(value), true, true, expect(chars, "string", nil)) end
)

define("replace", "old new count", function(value, old, new, most)
  if old == nil or new == nil then limits.fail("replace takes the old text and the new") end
  return strings.replace(str(value), str(old), str(new), expect(most, "integer", -1))
end)

function filters.format(value, positional, named)
  if #named.keys > 0 then limits.fail("format with named arguments is not supported") end
  return format.percent(str(value), positional)
end

local function indentation(width)
  if type(width) == "string" then return width end
  return strings.rep(" ", expect(width, "integer"))
end

define("indent", "width first blank", function(value, width, first, blank)
  local lines, margin = strings.lines(expect(value, "string") .. "\n"), indentation(or_else(width, 4))
  for i, line in ipairs(lines) do
    if i == 1 and is_true(first) or i > 1 and (line ~= "" or is_true(blank)) then
      lines[i] = limits.concat { margin, line }
    end
  end
  return limits.concat(lines, "\n")
end)

-- This is transformers' own, which does not escape HTML.
define(
  "tojson",
  "ensure_ascii indent separators sort_keys",
  function(value, ensure_ascii, indent, separators, sort_keys)
    local style = { ensure_ascii = is_true(ensure_ascii), sort_keys = is_true(sort_keys) }
    if or_else(indent, values.NONE) ~= values.NONE then style.indent = indentation(indent) end
    separators = is_true(separators) and items_of(separators) or { style.indent and "," or ", ", ": " }
    style.comma, style.colon = expect(separators[1], "string"), expect(separators[2], "string")
    return json.encode(value, style)
  end
)

-- ---- Numbers

local function to_number(value)
  if values.kind(value) == "undefined" then values.refuse(value, "be a number") end
  if type(value) ~= "string" then return values.number(value) end
  limits.spend(#value)
  return not value:find("[xXbB]") and tonumber(value) or nil
end

define("int", "default", function(value, default)
  local number = to_number(value)
  return number and number == number and values.integer((math.modf(number))) or or_else(default, 0)
end)

define("float", "default", function(value, default)
  local number = to_number(value)
  return number and values.float(number) or or_else(default, values.float(0))
end)

define("abs", "", function(value) return operators["*"](value, values.less(value, 0) and -1 or 1) end)

define("round", "precision", function(value, precision)
  local number, digits = values.number(value) or values.refuse(value, "be rounded"), expect(precision, "integer", 0)
  if digits < 0 or digits > 15 then limits.fail("rounding to %d digits is not supported", digits) end
  if type(value) ~= "table" then return number end
  -- Python rounds a tie to even. Only a multiple of 2^-(digits + 1) can be one.
  local scaled = number * 10 ^ digits
  if number * 2 ^ (digits + 1) % 2 == 1 then return values.float(2 * math.floor(scaled / 2 + 0.5) / 10 ^ digits) end
  return values.float(tonumber(("%." .. digits .. "f"):format(number)) or number)
end)

-- ---- Collections

-- An attribute may be a path, such as "function.name".
local function follow(item, attribute)
  if attribute == nil or attribute == values.NONE then return item end
  for _, part in ipairs(type(attribute) == "string" and strings.split(attribute, ".", -1) or { attribute }) do
    item =
      access.item(item, type(part) == "string" and part:find("^%d+$") and values.integer(tonumber(part) or 0) or part)
  end
  return item
end

local function sort_key(item, attribute, case_sensitive)
  local key = follow(item, attribute)
  return type(key) == "string" and not is_true(case_sensitive) and strings.lower(key) or key
end

-- Python's sort is stable, and Lua's is not.
local function sorted(items, reverse, case_sensitive, attribute)
  local keys, order, is_reversed = {}, {}, is_true(reverse)
  for i, item in ipairs(items) do
    keys[i], order[i] = sort_key(item, attribute, case_sensitive), i
    if values.number(keys[i]) ~= values.number(keys[i]) then limits.fail("nan cannot be sorted") end
  end
  table.sort(order, function(i, j)
    if values.equal(keys[i], keys[j]) then return i < j end
    return values.less(keys[i], keys[j]) ~= is_reversed
  end)
  for place, i in ipairs(order) do
    order[place] = items[i]
  end
  return list(order)
end

local function first_of(items) return or_else(items[1], values.undefined("the item of an empty sequence")) end

define("length count", "", values.length)
define("list", "", function(value) return list(items_of(value)) end)
define("first", "", function(value) return first_of(items_of(value)) end)
define("last", "", function(value) return first_of { table.remove(items_of(value)) } end)
define("sort", "reverse case_sensitive attribute", function(value, ...) return sorted(items_of(value), ...) end)
define("min", "case_sensitive attribute", function(value, ...) return first_of(sorted(items_of(value), false, ...)) end)
define("max", "case_sensitive attribute", function(value, ...) return first_of(sorted(items_of(value), true, ...)) end)

define("reverse", "", function(value)
  if type(value) == "string" then return access.slice(value, nil, nil, -1) end
  return list(
    access.slice(list(items_of(value)), nil, nil, -1),
    values.kind(value) == "generator" and "list" or "generator"
  )
end)

define(
  "items",
  "",
  function(value)
    return list(values.kind(value) == "undefined" and {} or values.pairs(expect(value, "dict")), "generator")
  end
)

define("dictsort", "case_sensitive by reverse", function(value, case_sensitive, by, reverse)
  local place = ({ key = 0, value = 1 })[expect(by, "string", "key")] or limits.fail("dictsort is by key or by value")
  return sorted(values.pairs(expect(value, "dict")), reverse, case_sensitive, place)
end)

define("join", "d attribute", function(value, separator, attribute)
  local parts = items_of(value)
  for i, item in ipairs(parts) do
    parts[i] = str(follow(item, attribute))
  end
  return limits.concat(parts, str(or_else(separator, "")))
end)

define("sum", "attribute start", function(value, attribute, start)
  local total = or_else(start, 0)
  for _, item in ipairs(items_of(value)) do
    total = operators["+"](total, follow(item, attribute))
  end
  return total
end)

define("unique", "case_sensitive attribute", function(value, case_sensitive, attribute)
  local kept, keys = {}, list {}
  for _, item in ipairs(items_of(value)) do
    local key = sort_key(item, attribute, case_sensitive)
    if not values.contains(keys, key) then
      kept[#kept + 1], keys[#keys + 1] = item, key
    end
  end
  return list(kept, "generator")
end)

local function after(arguments, count) return table.move(arguments, count + 1, #arguments, 1, {}) end

local attribute_or_default = values.signature("attribute default", function(item, attribute, default)
  if attribute == nil then limits.fail("map takes a filter or an attribute") end
  local value = follow(item, attribute)
  if values.kind(value) == "undefined" and default ~= values.NONE then return or_else(default, value) end
  return value
end)

function filters.map(value, positional, named)
  limits.enter()
  local items, rest = is_true(value) and items_of(value) or {}, after(positional, 1)
  local change = #positional > 0 and find(filters, "filter", positional[1]) or attribute_or_default
  for i, item in ipairs(items) do
    items[i] = change(item, rest, named)
  end
  return limits.leave(list(items, "generator"))
end

local truth = values.signature("", is_true)

local function selector(keeps, by_attribute)
  return function(value, positional, named)
    local kept, place = {}, by_attribute and 2 or 1
    local test, rest = positional[place] and find(tests, "test", positional[place]) or truth, after(positional, place)
    for _, item in ipairs(is_true(value) and items_of(value) or {}) do
      if test(follow(item, by_attribute and positional[1] or nil), rest, named) == keeps then kept[#kept + 1] = item end
    end
    return list(kept, "generator")
  end
end

filters.select, filters.reject = selector(true, false), selector(false, false)
filters.selectattr, filters.rejectattr = selector(true, true), selector(false, true)

return filters
