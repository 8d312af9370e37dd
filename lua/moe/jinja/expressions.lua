-- The parser of expressions, by recursive descent. Each node is a table whose `kind` names its rule in evaluate.lua.
local check = require "moe.util.check"
local limits = require "moe.jinja.limits"
local values = require "moe.jinja.values"

local Parser = {}
Parser.__index = Parser

local CONSTANTS =
  { ["true"] = true, True = true, ["false"] = false, False = false, none = values.NONE, None = values.NONE }
local COMPARISONS = check.set "== != < <= > >= in"

-- From the loosest to the tightest. All group to the left, as even ** does in Jinja.
local LEVELS = { check.set "+ -", check.set "~", check.set "* / // %", check.set "**" }

---@param tokens moe.jinja.Token[]
---@return table parser Its `names` are the variables that the template reads.
function Parser.new(tokens) return setmetatable({ tokens = tokens, at = 1, names = {} }, Parser) end

---The next name or symbol, or "" for another token.
function Parser:peek(ahead)
  local token = self.tokens[self.at + (ahead or 0)]
  return token and (token.kind == "name" or token.kind == "symbol") and token.value or ""
end

function Parser:next()
  self.at = self.at + 1
  limits.line = self.tokens[self.at - 1].line
  return self.tokens[self.at - 1].value
end

function Parser:is_at(kind) return self.tokens[self.at].kind == kind end

function Parser:accept(word) return self:peek() == word and self:next() end

function Parser:refuse(wanted)
  local token = self.tokens[self.at]
  limits.line = token.line
  limits.fail("expected %s, not %s", wanted, token.kind == "end" and token.value or check.describe(token.value))
end

function Parser:expect(word) return self:accept(word) or self:refuse("'" .. word .. "'") end

function Parser:name() return self:is_at("name") and self:next() or self:refuse("a name") end

---Calls `read` for each item, up to and with the closing bracket.
function Parser:commas(closer, read)
  while not self:accept(closer) do
    read()
    if self:peek() ~= closer then self:expect(",") end
  end
end

function Parser:arguments()
  local arguments = { named = {} }
  if not self:accept("(") then return arguments end
  self:commas(")", function()
    if self:peek() == "*" or self:peek() == "**" then limits.fail("arguments with * or ** are not supported") end
    if self:peek(1) == "=" then
      local name = self:name()
      self:next()
      table.insert(arguments.named, { name = name, value = self:expression() })
    else
      arguments[#arguments + 1] = self:expression()
    end
  end)
  return arguments
end

function Parser:collection(kind, closer)
  local node = { kind = kind }
  self:commas(closer, function()
    node[#node + 1] = self:expression()
    if kind == "dict" then node[#node + 1] = self:expect(":") and self:expression() end
  end)
  return node
end

function Parser:primary()
  if self:is_at("literal") then
    local parts = { self:next() }
    while type(parts[1]) == "string" and self:is_at("literal") and type(self.tokens[self.at].value) == "string" do
      parts[#parts + 1] = self:next()
    end
    return { kind = "constant", value = parts[2] and table.concat(parts) or parts[1] }
  elseif self:is_at("name") then
    local name = self:next()
    if CONSTANTS[name] ~= nil then return { kind = "constant", value = CONSTANTS[name] } end
    self.names[name] = true
    return { kind = "variable", name = name }
  end
  if self:accept("[") then return self:collection("list", "]") end
  if self:accept("{") then return self:collection("dict", "}") end
  if not self:accept("(") then self:refuse("an expression") end
  local node = self:peek() == ")" and { kind = "tuple" } or self:tuple(self.expression)
  self:expect(")")
  return node
end

function Parser:subscript(subject)
  local function bound() return self:peek() ~= ":" and self:peek() ~= "]" and self:expression() or nil end
  local node = { kind = "item", subject = subject, key = bound() }
  if self:accept(":") then
    node = { kind = "slice", subject = subject, start = node.key, stop = bound() }
    node.step = self:accept(":") and bound() or nil
  elseif not node.key then
    self:refuse("a subscript")
  end
  self:expect("]")
  return node
end

function Parser:postfix(node)
  while true do
    if self:accept(".") then
      node = self:is_at("literal") and { kind = "item", subject = node, key = self:primary() }
        or { kind = "attribute", subject = node, name = self:name() }
    elseif self:accept("[") then
      node = self:subscript(node)
    elseif self:peek() == "(" then
      node = { kind = "call", subject = node, arguments = self:arguments() }
    else
      return node
    end
  end
end

function Parser:filter(subject)
  local name = self:name()
  return { kind = "filter", subject = subject, name = name, arguments = self:arguments() }
end

local ENDS_TEST = check.set "else or and"

function Parser:test(subject)
  local is_negated, name = self:accept("not"), self:name()
  local is_bare = self:is_at("literal") or self:peek():find("^[%a_[]") or self:peek() == "{"
  local arguments = is_bare and not ENDS_TEST[self:peek()] and { self:postfix(self:primary()), named = {} }
  local node = { kind = "test", subject = subject, name = name, arguments = arguments or self:arguments() }
  return is_negated and { kind = "not", subject = node } or node
end

function Parser:signed()
  limits.enter()
  local sign = self:accept("-") or self:accept("+")
  return limits.leave(sign and { kind = "sign", sign = sign, subject = self:signed() } or self:postfix(self:primary()))
end

function Parser:filtered()
  local node = self:signed()
  while self:peek() == "|" or self:peek() == "is" do
    node = self:next() == "|" and self:filter(node) or self:test(node)
  end
  return node
end

function Parser:arithmetic(level)
  if not LEVELS[level] then return self:filtered() end
  local node = self:arithmetic(level + 1)
  while LEVELS[level][self:peek()] do
    local operator = self:next()
    node = { kind = "binary", operator = operator, left = node, right = self:arithmetic(level + 1) }
  end
  return node
end

function Parser:comparison()
  local node = { kind = "comparison", subject = self:arithmetic(1) }
  while COMPARISONS[self:peek()] or (self:peek() == "not" and self:peek(1) == "in") do
    local operator = self:accept("not") and "not " .. self:next() or self:next()
    node[#node + 1] = { operator = operator, right = self:arithmetic(1) }
  end
  return node[1] and node or node.subject
end

function Parser:negation()
  limits.enter()
  return limits.leave(self:accept("not") and { kind = "not", subject = self:negation() } or self:comparison())
end

function Parser:chain(word, read)
  local node = read(self)
  while self:accept(word) do
    node = { kind = word, left = node, right = read(self) }
  end
  return node
end

function Parser:conjunction() return self:chain("and", self.negation) end

function Parser:disjunction() return self:chain("or", self.conjunction) end

function Parser:expression()
  limits.enter()
  local node = self:disjunction()
  while self:accept("if") do
    node = { kind = "conditional", subject = node, condition = self:disjunction() }
    node.otherwise = self:accept("else") and self:expression()
  end
  return limits.leave(node)
end

local ENDS_TUPLE = check.set ") }} %}"

---One item, or with commas a tuple of them.
function Parser:tuple(read)
  local node = { kind = "tuple", read(self) }
  if self:peek() ~= "," then return node[1] end
  while self:accept(",") and not ENDS_TUPLE[self:peek()] do
    node[#node + 1] = read(self)
  end
  return node
end

return Parser
