-- Runs statements. A rule writes to `output`, and returns "break" or "continue" to leave its loop's body.
local evaluate = require "moe.jinja.evaluate"
local format = require "moe.jinja.format"
local limits = require "moe.jinja.limits"
local values = require "moe.jinja.values"

local RULES = {}

local function execute(body, scope, output)
  limits.enter()
  for _, node in ipairs(body) do
    limits.line = node.line
    local jump = RULES[node.kind](node, scope, output)
    if jump then return limits.leave(jump) end
  end
  return limits.leave(nil)
end

local function inner(scope)
  limits.spend(4)
  return setmetatable({}, { __index = scope })
end

local function write(output, text)
  output[#output + 1], output.bytes = text, output.bytes + #text
end

local function capture(body, scope, spans)
  local output = { bytes = 0, spans = spans }
  execute(body, inner(scope), output)
  return limits.concat(output)
end

local function assign(target, value, scope)
  limits.spend(1)
  if target.attribute then
    values.expect(scope[target.name] or values.undefined(target.name), "namespace").map[target.attribute] = value
  elseif target.name then
    scope[target.name] = value
  else
    local items = values.items(value)
    if #items ~= #target then limits.fail("%d values cannot be unpacked into %d names", #items, #target) end
    for i, part in ipairs(target) do
      assign(part, items[i], scope)
    end
  end
end

function RULES.print(node, scope, output) write(output, format.str(evaluate(node.value, scope))) end

RULES["if"] = function(node, scope, output)
  for _, branch in ipairs(node) do
    if values.is_true(evaluate(branch.condition, scope)) then return execute(branch.body, scope, output) end
  end
  return execute(node.otherwise, scope, output)
end

local function loop_at(items, i)
  limits.spend(8)
  local map = { index = i, index0 = i - 1, revindex = #items - i + 1, revindex0 = #items - i, depth = 1, depth0 = 0 }
  map.first, map.last, map.length, map.previtem, map.nextitem = i == 1, i == #items, #items, items[i - 1], items[i + 1]
  return { kind = "loop", map = map }
end

RULES["for"] = function(node, scope, output)
  local function scope_of(item)
    local variables = inner(scope)
    assign(node.target, item, variables)
    return variables
  end
  local items = {}
  for _, item in ipairs(values.items(evaluate(node.items, scope))) do
    if not node.condition or values.is_true(evaluate(node.condition, scope_of(item))) then items[#items + 1] = item end
  end
  -- Jinja runs the `else` unless some pass has reached the end of the body.
  local has_finished_pass = false
  for i, item in ipairs(items) do
    local variables = scope_of(item)
    variables.loop = loop_at(items, i)
    local jump = execute(node.body, variables, output)
    if jump == "break" then break end
    has_finished_pass = has_finished_pass or not jump
  end
  if not has_finished_pass then return execute(node.otherwise, inner(scope), output) end
end

RULES["break"] = function(node) return node.kind end
RULES.continue = RULES["break"]

function RULES.set(node, scope)
  if node.value then return assign(node.target, evaluate(node.value, scope), scope) end
  local value = capture(node.body, scope)
  if node.filter then value = evaluate(node.filter, scope, value) end
  assign(node.target, value, scope)
end

function RULES.filter(node, scope, output)
  write(output, format.str(evaluate(node.filter, scope, capture(node.body, scope))))
end

function RULES.macro(node, scope)
  local function call(_, positional, named)
    local variables, used, line = inner(scope), 0, limits.line
    limits.spend(#node.parameters)
    for i, parameter in ipairs(node.parameters) do
      local value = positional[i]
      if value == nil and named.map[parameter.name] ~= nil then
        value, used = named.map[parameter.name], used + 1
      end
      if value == nil and parameter.default then value = evaluate(parameter.default, variables) end
      variables[parameter.name] = value == nil and values.undefined(parameter.name) or value
    end
    if #positional > #node.parameters or used < #named.keys then
      limits.fail("the macro %s is given an argument that it does not take", node.name)
    end
    local text = capture(node.body, variables)
    limits.line = line
    return text
  end
  limits.spend(4)
  scope[node.name] = { kind = "function", call = call }
end

function RULES.generation(node, scope, output)
  local first = output.bytes
  write(output, capture(node.body, scope))
  if output.spans then
    table.insert(output.spans, { first, output.bytes })
  else
    scope[RULES].is_incomplete = true
  end
end

---@param body table[]
---@param variables table
---@return string text
---@return table spans For each `generation` block, the number of bytes before its start and before its end. A block
---in a macro or in another block has no such place, and sets `is_incomplete`.
return function(body, variables)
  local spans, scope = {}, inner(variables)
  scope[RULES] = spans -- No template can spell this key.
  return capture(body, scope, spans), spans
end
