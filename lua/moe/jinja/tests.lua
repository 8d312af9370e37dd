-- What may follow `is`.
local check = require "moe.util.check"
local limits = require "moe.jinja.limits"
local operators = require "moe.jinja.operators"
local values = require "moe.jinja.values"

local function unary(holds) return values.signature("", holds) end

local function binary(holds)
  return values.signature("other", function(value, other)
    if other == nil then limits.fail("a test lacks its argument") end
    return holds(value, other)
  end)
end

local function of_kind(kinds)
  local is_wanted = check.set(kinds)
  return unary(function(value) return is_wanted[values.kind(value)] == true end)
end

local function leaves(value, divisor, remainder) return values.equal(operators["%"](value, divisor), remainder) end

local tests = {
  defined = unary(function(value) return values.kind(value) ~= "undefined" end),
  undefined = of_kind "undefined",
  none = of_kind "none",
  boolean = of_kind "boolean",
  integer = of_kind "integer",
  float = of_kind "float",
  number = of_kind "integer float boolean",
  string = of_kind "string",
  mapping = of_kind "dict",
  sequence = of_kind "string list tuple dict undefined",
  callable = of_kind "function undefined",
  iterable = unary(values.is_iterable),
  ["true"] = unary(function(value) return value == true end),
  ["false"] = unary(function(value) return value == false end),
  odd = unary(function(value) return leaves(value, 2, 1) end),
  even = unary(function(value) return leaves(value, 2, 0) end),
  divisibleby = binary(function(value, divisor) return leaves(value, divisor, 0) end),
  sameas = binary(rawequal),
}

for _, names in ipairs { "== eq equalto", "!= ne", "< lt lessthan", "<= le", "> gt greaterthan", ">= ge", "in" } do
  for name in names:gmatch("%S+") do
    tests[name] = binary(operators[names:match("%S+")])
  end
end

return tests
