-- The parser of statements. A body is a list of nodes, whose `kind` names their rule in execute.lua.
local Parser = require "moe.jinja.expressions"
local check = require "moe.util.check"
local lex = require "moe.jinja.lexer"
local limits = require "moe.jinja.limits"

local TAGS = {}

local function statement(parser)
  if parser:is_at("text") then return { kind = "print", value = { kind = "constant", value = parser:next() } } end
  if parser:accept("{{") then
    local node = { kind = "print", value = parser:tuple(parser.expression) }
    parser:expect("}}")
    return node
  end
  parser:expect("{%")
  local name = parser:name()
  if not TAGS[name] then limits.fail("the tag %s is out of place, or not supported", check.describe(name)) end
  local node = TAGS[name](parser)
  node.kind = name
  parser:expect("%}")
  return node
end

local function statements(parser, is_ending)
  limits.enter()
  local nodes = {}
  while not (parser:is_at("end") or parser:peek() == "{%" and is_ending[parser:peek(1)]) do
    local line = parser.tokens[parser.at].line
    nodes[#nodes + 1] = statement(parser)
    nodes[#nodes].line = line
  end
  return limits.leave(nodes)
end

-- From the end of the opening tag to the name of one of the ending tags, which it returns too.
local function body(parser, endings)
  parser:accept(":")
  parser:expect("%}")
  local nodes = statements(parser, check.set(endings))
  if not parser:accept("{%") then parser:refuse(endings:match("%S+$")) end
  return nodes, parser:next()
end

local function body_in_loop(parser, is_in_loop, endings)
  local was_in_loop = parser.is_in_loop
  parser.is_in_loop = is_in_loop
  local nodes, ending = body(parser, endings)
  parser.is_in_loop = was_in_loop
  return nodes, ending
end

local function target(parser)
  limits.enter()
  if parser:accept("(") then
    local node = parser:tuple(target)
    parser:expect(")")
    return limits.leave(node)
  end
  local name = parser:name()
  return limits.leave { name = name, attribute = parser:accept(".") and parser:name() }
end

-- The innermost filter has no subject: it takes the text of the block.
local function block_filters(parser, node)
  while parser:accept("|") do
    node = parser:filter(node)
  end
  return node
end

local function parameters(parser)
  local list = {}
  parser:commas(")", function()
    local name = parser:name()
    list[#list + 1] = { name = name, default = parser:accept("=") and parser:expression() }
  end)
  return list
end

TAGS["if"] = function(parser)
  local node, ending = {}, "elif"
  while ending == "elif" do
    local branch = { condition = parser:tuple(parser.disjunction) }
    branch.body, ending = body(parser, "elif else endif")
    node[#node + 1] = branch
  end
  node.otherwise = ending == "else" and body(parser, "endif") or {}
  return node
end

TAGS["for"] = function(parser)
  local node = { target = parser:tuple(target) }
  node.items = parser:expect("in") and parser:tuple(parser.disjunction)
  node.condition = parser:accept("if") and parser:expression()
  if parser:peek() == "recursive" then limits.fail("recursive loops are not supported") end
  local nodes, ending = body_in_loop(parser, true, "else endfor")
  node.body, node.otherwise = nodes, ending == "else" and body(parser, "endfor") or {}
  return node
end

TAGS["break"] = function(parser) return parser.is_in_loop and {} or limits.fail("break and continue need a loop") end
TAGS.continue = TAGS["break"]

function TAGS.set(parser)
  local node = { target = parser:tuple(target) }
  if parser:accept("=") then
    node.value = parser:tuple(parser.expression)
  else
    node.filter = block_filters(parser)
    node.body = body_in_loop(parser, false, "endset")
  end
  return node
end

function TAGS.filter(parser)
  local filter = block_filters(parser, parser:filter())
  return { filter = filter, body = (body_in_loop(parser, false, "endfilter")) }
end

function TAGS.macro(parser)
  local node = { name = parser:name() }
  node.parameters = parser:expect("(") and parameters(parser)
  node.body = body_in_loop(parser, false, "endmacro")
  return node
end

function TAGS.generation(parser)
  parser.marks_generation = true
  return { body = (body_in_loop(parser, false, "endgeneration")) }
end

---@class moe.jinja.Template
---@field body table[]
---@field names table<string, true> The variables that it reads.
---@field marks_generation boolean Whether it has a `generation` block.

---@param source string
---@return moe.jinja.Template
return function(source)
  local parser = Parser.new(lex(source))
  local nodes = statements(parser, {})
  return { body = nodes, names = parser.names, marks_generation = parser.marks_generation == true }
end
