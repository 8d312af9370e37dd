-- Python's binary operators and comparisons, by their symbols.
local format = require "moe.jinja.format"
local limits = require "moe.jinja.limits"
local strings = require "moe.jinja.strings"
local values = require "moe.jinja.values"

local kind_of, number = values.kind, values.number

local function arithmetic(symbol, compute)
  return function(a, b)
    if not (number(a) and number(b)) then
      if kind_of(b) == "undefined" then values.refuse(b, "be an operand") end
      values.refuse(a, ("take %s with type %s"):format(symbol, kind_of(b)))
    end
    if symbol:find("[/%%]") and number(b) == 0 then limits.fail("division by zero") end
    local is_float = symbol == "/" or type(a) == "table" or type(b) == "table" or (symbol == "**" and number(b) < 0)
    return (is_float and values.float or values.integer)(compute(number(a), number(b)))
  end
end

local add = arithmetic("+", function(a, b) return a + b end)
local multiply = arithmetic("*", function(a, b) return a * b end)
local modulo = arithmetic("%", function(a, b) return a % b end)

local function is_list(value) return kind_of(value) == "list" or kind_of(value) == "tuple" end

local function repeated(list, count)
  local items = {}
  limits.spend(#list * math.max(count, 0))
  for i = 0, #list * count - 1 do
    items[i + 1] = list[i % #list + 1]
  end
  return values.list(items, list.kind)
end

return {
  ["+"] = function(a, b)
    if type(a) == "string" and type(b) == "string" then return limits.concat { a, b } end
    if not (is_list(a) and kind_of(a) == kind_of(b)) then return add(a, b) end
    return values.list(table.move(b, 1, #b, #a + 1, values.items(a)), a.kind)
  end,
  ["*"] = function(a, b)
    if type(a) == "number" and not number(b) then
      a, b = b, a
    end
    if type(a) == "string" then return strings.rep(a, values.expect(b, "integer")) end
    return is_list(a) and repeated(a, values.expect(b, "integer")) or multiply(a, b)
  end,
  ["%"] = function(a, b)
    return type(a) == "string" and format.percent(a, kind_of(b) == "tuple" and b or { b }) or modulo(a, b)
  end,
  ["-"] = arithmetic("-", function(a, b) return a - b end),
  ["/"] = arithmetic("/", function(a, b) return a / b end),
  ["//"] = arithmetic("//", function(a, b) return math.floor(a / b) end),
  ["**"] = arithmetic("**", function(a, b) return a ^ b end),
  ["~"] = function(a, b) return limits.concat { format.str(a), format.str(b) } end,
  ["=="] = values.equal,
  ["!="] = function(a, b) return not values.equal(a, b) end,
  ["<"] = values.less,
  [">"] = function(a, b) return values.less(b, a) end,
  ["<="] = function(a, b) return values.less(a, b) or values.equal(a, b) end,
  [">="] = function(a, b) return values.less(b, a) or values.equal(a, b) end,
  ["in"] = function(a, b) return values.contains(b, a) end,
  ["not in"] = function(a, b) return not values.contains(b, a) end,
}
