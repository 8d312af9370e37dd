-- The value of an expression. A scope is a table of variables, which inherits from the scope around it.
local access = require "moe.jinja.access"
local check = require "moe.util.check"
local filters = require "moe.jinja.filters"
local limits = require "moe.jinja.limits"
local operators = require "moe.jinja.operators"
local strings = require "moe.jinja.strings"
local tests = require "moe.jinja.tests"
local values = require "moe.jinja.values"

local RULES = {}

---@param node table
---@param scope table
---@param block? string The input of a filter that has no subject.
---@return any value
---@return boolean? is_safe Whether it is a text that `safe` has marked.
local function evaluate(node, scope, block)
  limits.enter()
  return limits.leave(RULES[node.kind](node, scope, block))
end

local function evaluate_all(nodes, scope)
  local items = {}
  for i, node in ipairs(nodes) do
    items[i] = evaluate(node, scope)
  end
  return items
end

local function call(fn, subject, arguments, scope)
  local positional, named = evaluate_all(arguments, scope), values.dict()
  for _, argument in ipairs(arguments.named) do
    values.put(named, argument.name, (evaluate(argument.value, scope)))
  end
  return fn(subject, positional, named)
end

function RULES.constant(node) return node.value end

function RULES.variable(node, scope)
  local value = scope[node.name]
  return value == nil and values.undefined(node.name) or value
end

function RULES.list(node, scope) return values.list(evaluate_all(node, scope), node.kind) end
RULES.tuple = RULES.list

function RULES.dict(node, scope)
  local dict, items = values.dict(), evaluate_all(node, scope)
  for i = 1, #items, 2 do
    values.put(dict, items[i], items[i + 1])
  end
  return dict
end

function RULES.attribute(node, scope) return access.attribute(evaluate(node.subject, scope), node.name) end

function RULES.item(node, scope) return access.item(evaluate(node.subject, scope), (evaluate(node.key, scope))) end

function RULES.slice(node, scope)
  local function bound(name) return node[name] and (evaluate(node[name], scope)) end
  return access.slice(evaluate(node.subject, scope), bound "start", bound "stop", bound "step")
end

function RULES.call(node, scope)
  local callee = evaluate(node.subject, scope)
  if values.kind(callee) ~= "function" then values.refuse(callee, "be called") end
  return call(callee.call, callee.subject, node.arguments, scope)
end

function RULES.filter(node, scope, block)
  local filter = filters[node.name] or limits.fail("the filter %s is not supported", check.describe(node.name))
  if not node.subject then return call(filter, block, node.arguments, scope) end
  return call(filter, evaluate(node.subject, scope, block), node.arguments, scope)
end

function RULES.test(node, scope)
  local test = tests[node.name] or limits.fail("the test %s is not supported", check.describe(node.name))
  return call(test, evaluate(node.subject, scope), node.arguments, scope)
end

function RULES.sign(node, scope)
  local value = evaluate(node.subject, scope)
  if not values.number(value) then values.refuse(value, "have a sign") end
  return operators["*"](value, node.sign == "-" and -1 or 1)
end

-- Adding a text to a safe one escapes it, even without autoescape, and models were trained on the result.
function RULES.binary(node, scope)
  local left, is_left_safe = evaluate(node.left, scope)
  local right, is_right_safe = evaluate(node.right, scope)
  if node.operator ~= "+" or not (is_left_safe or is_right_safe) then return operators[node.operator](left, right) end
  left = is_left_safe and left or strings.escape_html(values.expect(left, "string"))
  right = is_right_safe and right or strings.escape_html(values.expect(right, "string"))
  return limits.concat { left, right }, true
end

function RULES.comparison(node, scope)
  local left = evaluate(node.subject, scope)
  for _, link in ipairs(node) do
    local right = evaluate(link.right, scope)
    if not operators[link.operator](left, right) then return false end
    left = right
  end
  return true
end

function RULES.conditional(node, scope)
  if values.is_true(evaluate(node.condition, scope)) then return evaluate(node.subject, scope) end
  if node.otherwise then return evaluate(node.otherwise, scope) end
  return values.undefined("the else of an if")
end

RULES["not"] = function(node, scope) return not values.is_true(evaluate(node.subject, scope)) end

RULES["and"] = function(node, scope)
  local left = evaluate(node.left, scope)
  if values.is_true(left) == (node.kind == "or") then return left end
  return evaluate(node.right, scope)
end
RULES["or"] = RULES["and"]

return evaluate
