-- Reads the LuaCATS comments of Lua files: the one source of help(), the reference and the editor's types.
local files = require "moe.formats.files"
local home = require "moe.util.home"

---A parameter, a result or a field.
---@class moe.Typed
---@field name? string
---@field type string
---@field optional? boolean
---@field text string

---What is said of a function or a field.
---@class moe.Annotation
---@field name? string
---@field text string
---@field type? string A field's.
---@field params? moe.Typed[] A function's.
---@field returns? moe.Typed[]
---@field class? moe.Class The one that it is a member of.
---@field is_static? boolean Whether it is a function of the class itself, and no method.

---@class moe.Class
---@field name string
---@field parent? string
---@field text string
---@field members table<string, moe.Annotation>

---@class moe.SourceFile
---@field header string The comment that it starts with.
---@field functions table<integer, moe.Annotation> By the line on which they start.
---@field entries table<string, string> The comments on the entries of its tables, by key.
---@field constructors table<string, moe.Annotation> Its casts `@as fun(...): CLASS`, by class.

local annotations = {}

local classes, aliases, parsed = {}, {}, {}

-- Splits "TYPE and the rest". A type ends at a space, but not inside brackets or after `:`, `,` or `|`.
local function split_type(text)
  local depth = 0
  for at, char in text:gmatch("()(.)") do
    depth = depth + (char:find("[({<%[]") and 1 or char:find("[)}>%]]") and -1 or 0)
    if char == " " and depth == 0 and not text:sub(at - 1, at - 1):find("[:,|]") then
      return text:sub(1, at - 1), text:sub(at + 1)
    end
  end
  return text, ""
end

local function split_list(text)
  local items, first, masked = {}, 1, text
  for _, brackets in ipairs { "%b()", "%b{}", "%b<>", "%b[]" } do
    masked = masked:gsub(brackets, function(inner) return ("."):rep(#inner) end)
  end
  for after in (masked .. ","):gmatch("(),") do
    items[#items + 1], first = text:sub(first, after - 1):match("%S.*"), after + 1
  end
  return items
end

local function typed(name, kind, text)
  local optional = name:sub(-1) == "?" or (kind:sub(-1) == "?" and not kind:find("^fun"))
  return {
    name = name:gsub("%?$", ""),
    type = optional and kind:gsub("%?$", "") or kind,
    optional = optional,
    text = text,
  }
end

local function declared(line)
  local name, rest = line:match("^(%S+) (.*)$")
  return typed(name or line, split_type(rest or "any"))
end

-- A field whose type is `fun(...)`, or an alias of one, is a function.
local function as_member(field)
  local params, returns = (aliases[field.type] or field.type):match("^fun(%b()):? ?(.*)$")
  if not params then return field end
  field.params, field.returns = {}, {}
  for i, param in ipairs(split_list(params:sub(2, -2))) do
    field.params[i] = typed(param:match("^[^:]*"), param:match(": (.*)") or "any", "")
  end
  for i, kind in ipairs(split_list(returns)) do
    field.returns[i] = { type = kind, text = "" }
  end
  return field
end

local TAGS = {}

function TAGS.param(block, rest)
  block.last = declared(rest)
  table.insert(block.params, block.last)
end

TAGS["return"] = function(block, rest)
  local kind, text = split_type(rest)
  local name, after = text:match("^([%l_][%w_]*%f[%s%z]) ?(.*)$")
  block.last = { name = name, type = kind, text = after or text:gsub("^%.%.%. ?", "") }
  table.insert(block.returns, block.last)
end

-- A method that only the library calls.
function TAGS.nodoc(block) block.internal = true end
TAGS.private, TAGS.package = TAGS.nodoc, TAGS.nodoc

function TAGS.alias(_, rest) aliases[rest:match("%S+") or ""] = split_type(rest:match("%S+ (.*)") or "any") end

function TAGS.class(block, rest)
  local name = rest:gsub("^%s*%b()", ""):match("[%w_.]+") -- After an attribute such as (exact).
  if not name then return end
  classes[name] = classes[name] or { name = name, text = "", members = {} }
  block.defines = classes[name]
  block.defines.parent = rest:match(": ([%w_.]+)") or block.defines.parent
  if block.text ~= "" then block.defines.text = block.text end
end

function TAGS.field(block, rest)
  if not block.defines or rest:find("^package ") or rest:find("^private ") or not rest:find("^%a") then return end
  block.last = as_member(declared(rest))
  block.last.class, block.defines.members[block.last.name] = block.defines, block.last
end

local function add_comment(block, comment)
  local tag, rest = comment:match("^@(%a+) ?(.*)$")
  if tag then
    block.last = nil
    return TAGS[tag] and TAGS[tag](block, rest)
  end
  local target = block.last or block -- A line without a tag goes on from the one before.
  target.text = (target.text .. " " .. comment):match("^%s*(.-)%s*$")
end

-- Parameters without a tag still have their names.
local function add_function(block, parameter_list)
  local tagged = {}
  for _, param in ipairs(block.params) do
    tagged[param.name] = param
  end
  block.params = {}
  for name in parameter_list:gmatch("[%w_.]+") do
    table.insert(block.params, tagged[name] or { name = name, type = "any", text = "" })
  end
  return block
end

local function new_block() return { text = "", params = {}, returns = {} } end

---@param path string
---@return moe.SourceFile
function annotations.of_file(path)
  if parsed[path] then return parsed[path] end
  local source, block, number, class_of = files.read(path), new_block(), 0, {}
  local header = source:match("^(%-%- .-)\n%-?%-?\n") or ""
  local file = { functions = {}, entries = {}, constructors = {} }
  file.header = header:gsub("\n[^-].*", ""):gsub("\n?%-%- ", " "):sub(2)
  for line in source:gmatch("([^\r\n]*)\r?\n?") do
    number = number + 1
    local comment = line:match("^%s*%-%-%-(.*)$")
    if comment then
      add_comment(block, comment)
    else
      local parameter_list, key = line:match("%f[%w_]function[%s%w_.:]*(%b())"), line:match("^%s*([%w_]+) =")
      local owner, separator, method = line:match("^function ([%w_]+)([:.])([%w_]+)")
      if block.defines then class_of[line:match("^local ([%w_]+)") or ""] = block.defines end
      if parameter_list then file.functions[number] = add_function(block, parameter_list) end
      local cast, made = line:match("%[%[@as (fun%b(): ([%w_.]+))%]%]")
      if cast then file.constructors[made] = as_member { type = cast, text = "" } end
      if key and block.text ~= "" then file.entries[key] = block.text end
      -- Namespaces are declared as classes too, but in lower case. Their functions are no members.
      local is_member = separator == ":" or separator and owner:find("^%u") and block.text ~= ""
      if class_of[owner] and is_member and not block.internal then
        block.name, block.class, block.is_static = method, class_of[owner], separator == "."
        block.class.members[method] = block
      end
      block = new_block()
    end
  end
  parsed[path] = file
  return file
end

local complete = false

---Every class of the library and of the stubs in types/, by name.
---@return table<string, moe.Class> classes
---@return table<string, string> aliases
function annotations.classes()
  for _, folder in pairs(complete and {} or { home.folder("types"), home.library }) do
    for _, path in ipairs(files.below(folder, { share = true })) do
      if path:find("%.lua$") then annotations.of_file(path) end
    end
  end
  complete = true
  return classes, aliases
end

return annotations
