-- Python's values. A string, a boolean and an integer are Lua's own; any other is a table with a `kind`. A template
-- sees only these, and never indexes one as Lua would, so nothing leads from them to Lua's functions.
local check = require "moe.util.check"
local limits = require "moe.jinja.limits"
local strings = require "moe.jinja.strings"

local fail = limits.fail

local values = { NONE = { kind = "none" } }

local KIND_OF_TYPE = { string = "string", boolean = "boolean", number = "integer" }

-- These hold their items as a Lua list. A view is what `items()` gives, and a generator what `map` gives.
local HOLDS_ITEMS = check.set "list tuple view generator"

---@param value any
---@return string
function values.kind(value) return KIND_OF_TYPE[type(value)] or value.kind end

local kind_of = values.kind

---@param name string What was looked for.
---@return table
function values.undefined(name) return { kind = "undefined", name = name } end

---@param number number
---@return table
function values.float(number) return { kind = "float", number = number } end

---@param number number
---@return integer
function values.integer(number)
  if number ~= number or math.abs(number) > 2 ^ 53 then fail("an integer is past the limit of 2^53") end
  return number == 0 and 0 or number
end

---@param items table It becomes the result.
---@param kind? string
---@return table
function values.list(items, kind)
  limits.spend(2 + #items / 2)
  items.kind = kind or "list"
  return items
end

---@return table
function values.dict()
  limits.spend(4)
  return { kind = "dict", keys = {}, map = {} }
end

---@param dict table
---@param key any
---@param value any
function values.put(dict, key, value)
  if type(key) == "table" and key ~= values.NONE then values.refuse(key, "be a key") end
  limits.spend(1)
  if dict.map[key] == nil then dict.keys[#dict.keys + 1] = key end
  dict.map[key] = value
end

---@param value any
---@param action string What it cannot do.
---@return any never
function values.refuse(value, action)
  if kind_of(value) == "undefined" then fail("%s is undefined", check.describe(value.name)) end
  return fail("a value of type %s cannot %s", kind_of(value), action)
end

---@param value any
---@return number? number Nil unless Python can count with it.
function values.number(value)
  if type(value) == "boolean" then return value and 1 or 0 end
  return type(value) == "number" and value or type(value) == "table" and value.number or nil
end

---An argument that must be of one kind. If it has a default, none stands for that too.
---@param value any
---@param kind string
---@param ... any The default, if there is one.
---@return any
function values.expect(value, kind, ...)
  if (value == nil or value == values.NONE) and select("#", ...) > 0 then return (...) end
  if value == nil then fail("an argument of type %s is missing", kind) end
  if kind == "integer" and type(value) == "boolean" then return values.number(value) end
  if kind_of(value) ~= kind then values.refuse(value, "be used as type " .. kind) end
  return value
end

---@param value any An absent argument is false.
---@return boolean
function values.is_true(value)
  if type(value) ~= "table" then return value ~= nil and value ~= false and value ~= 0 and value ~= "" end
  local kind = value.kind
  if kind == "float" then return value.number ~= 0 end
  if kind == "dict" then return #value.keys > 0 end
  if HOLDS_ITEMS[kind] then return #value > 0 or kind == "generator" end
  return kind ~= "none" and kind ~= "undefined"
end

---@param value any
---@return boolean
function values.is_iterable(value)
  local kind = kind_of(value)
  return HOLDS_ITEMS[kind] or kind == "string" or kind == "dict" or kind == "undefined"
end

---What a loop over the value would meet, as a new Lua list. It uses a generator up.
---@param value any
---@return any[]
function values.items(value)
  if not values.is_iterable(value) then values.refuse(value, "be iterated") end
  if type(value) == "string" then return strings.characters(value) end
  local source, items = value.keys or value, {}
  limits.spend(1 + #source)
  for i = 1, #source do
    items[i] = source[i]
    if value.kind == "generator" then source[i] = nil end
  end
  return items
end

---@param dict table
---@return table[] pairs Tuples of a key and its value.
function values.pairs(dict)
  local items = {}
  for i, key in ipairs(dict.keys) do
    items[i] = values.list({ key, dict.map[key] }, "tuple")
  end
  return items
end

---@param value any
---@return integer
function values.length(value)
  if type(value) == "string" then return strings.length(value) end
  if not values.is_iterable(value) or value.kind == "generator" then values.refuse(value, "have a length") end
  return #(value.keys or value)
end

local function have_equal_parts(a, b)
  if #(a.keys or a) ~= #(b.keys or b) then return false end
  for i, item in ipairs(a.keys or a) do
    if a.keys and (b.map[item] == nil or not values.equal(a.map[item], b.map[item])) then return false end
    if not a.keys and not values.equal(item, b[i]) then return false end
  end
  return true
end

---@param a any
---@param b any
---@return boolean
function values.equal(a, b)
  limits.enter()
  if a == b or values.number(a) then return limits.leave(a == b or values.number(a) == values.number(b)) end
  local kind = kind_of(a)
  if kind ~= kind_of(b) then return limits.leave(false) end
  return limits.leave(kind == "undefined" or (kind == "dict" or HOLDS_ITEMS[kind] == true) and have_equal_parts(a, b))
end

---@param a any
---@param b any
---@return boolean
function values.less(a, b)
  limits.enter()
  if values.number(a) and values.number(b) then return limits.leave(values.number(a) < values.number(b)) end
  local kind = kind_of(a)
  if kind ~= kind_of(b) or not (kind == "string" or kind == "list" or kind == "tuple") then
    values.refuse(a, "be ordered against type " .. kind_of(b))
  end
  if kind == "string" then
    limits.spend_bytes(math.min(#a, #b))
    return limits.leave(a < b)
  end
  for i = 1, math.min(#a, #b) do
    if not values.equal(a[i], b[i]) then return limits.leave(values.less(a[i], b[i])) end
  end
  return limits.leave(#a < #b)
end

---@param container any
---@param item any
---@return boolean
function values.contains(container, item)
  if type(container) == "string" then return strings.find(container, values.expect(item, "string")) ~= nil end
  if kind_of(container) == "dict" then return container.map[item] ~= nil end
  for _, other in ipairs(values.items(container)) do
    if values.equal(other, item) then return true end
  end
  return false
end

---Every call passes a list of positional arguments and a dict of named ones. This makes such a function of `fn`, which
---gets the subject (a filter's input, or a method's object) and then its parameters, with nil for absent ones.
---@param parameters string Their names.
---@param fn function
---@return fun(subject: any, positional: any[], named: table): any, boolean?
function values.signature(parameters, fn)
  local place_of, count = {}, 0
  for name in parameters:gmatch("%S+") do
    count = count + 1
    place_of[name] = count
  end
  return function(subject, positional, named)
    if #positional > count then fail("a call has %d arguments, and takes at most %d", #positional, count) end
    local given = { unpack(positional) }
    for _, name in ipairs(named.keys) do
      if not place_of[name] or given[place_of[name]] ~= nil then fail("the argument %s is unexpected", name) end
      given[place_of[name]] = named.map[name]
    end
    return fn(subject, unpack(given, 1, count))
  end
end

return values
