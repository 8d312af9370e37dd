-- Completing names: variables, globals, fields and methods. It indexes values, but never calls one.
local annotations = require "moe.cli.help.annotations"
local check = require "moe.util.check"
local core = require "moe.core"
local topics = require "moe.cli.help.topics"

local KEYWORDS =
  "and break do else elseif end false for function if in local nil not or repeat return then true until while"

local function index(value, key)
  local ok, member = pcall(function() return value[key] end)
  if ok then return member end
end

local function add_keys(names, map)
  for key in pairs(map) do
    if type(key) == "string" and key:match("^[%a_][%w_]*$") then names[key] = true end
  end
end

-- The names that a value may have. Behind an __index function they are looked for in the tables that it uses.
local function candidates(value, names, depth)
  if type(value) == "table" then add_keys(names, value) end
  local class = debug.getmetatable(value)
  local inherited = class and rawget(class, "__index")
  if type(inherited) == "table" and depth < 20 then candidates(inherited, names, depth + 1) end
  for i = 1, type(inherited) == "function" and debug.getinfo(inherited, "u").nups or 0 do
    local _, upvalue = debug.getupvalue(inherited, i)
    if type(upvalue) == "table" then add_keys(names, upvalue) end
  end
  if type(value) == "userdata" and debug.getfenv(value) ~= _G then
    candidates(debug.getfenv(value), names, depth + 1)
  end
  return names
end

-- A userdata's declared fields are not read, since some take long to work out.
local function members(value, start, methods_only)
  local class = type(getmetatable(value)) == "string" and annotations.classes()[getmetatable(value)]
  local fields, names = class and class.members or {}, {}
  for name in pairs(check.merge(candidates(value, {}, 0), fields)) do
    if name:sub(1, #start) == start and (start:sub(1, 1) == "_" or name:sub(1, 1) ~= "_") then
      local is_data = fields[name] and not fields[name].params
      local member = is_data or index(value, name)
      if member ~= nil and (type(member) == "function" or not methods_only) then names[#names + 1] = name end
    end
  end
  return names
end

local function visible(session, start)
  local names = members(_G, start, false)
  for name in (KEYWORDS .. " " .. table.concat(session:names(), " ")):gmatch("%S+") do
    if name:sub(1, #start) == start and _G[name] == nil then names[#names + 1] = name end
  end
  return names
end

-- A call is not made: if it is said to give a tensor, any tensor stands in for its result.
local function result_of(fn)
  local topic = type(fn) == "function" and topics.of_value(fn)
  local result = topic and topic.returns and topic.returns[1]
  return result and result.type == "moe.Tensor" and core.empty({ 0 }, "float32", "cpu") or nil
end

-- The value of the chain such as `a.b[1]:c()` at the end of some text.
local function value_of(session, text)
  local called = text:match("^(.-)%s*%b()$") or text:match("^(.-)%s*%b{}$")
  if called then return result_of(value_of(session, called)) end
  local before, key = text:match("^(.*)%[%s*(%-?%d+)%s*%]$")
  if before then return index(value_of(session, before), tonumber(key)) end
  before, key = text:match("^(.-)([%a_][%w_]*)$")
  if not before then return nil end
  if before:match("[^.][.:]$") then return index(value_of(session, before:sub(1, -2)), key) end
  return session:get(key)
end

local function common_start(names)
  local first, last, length = names[1], names[#names], 0
  while length < #first and first:byte(length + 1) == last:byte(length + 1) do
    length = length + 1
  end
  return first:sub(1, length)
end

local function in_columns(names)
  local width, lines = 0, {}
  for _, name in ipairs(names) do
    width = math.max(width, #name + 2)
  end
  local rows = math.ceil(#names / math.max(1, math.floor(((core.terminal_width(1) or 80) - 1) / width)))
  for i, name in ipairs(names) do
    local row = (i - 1) % rows + 1
    lines[row] = (lines[row] or "") .. name .. (i + rows <= #names and (" "):rep(width - #name) or "")
  end
  return table.concat(lines, "\n")
end

---What to insert after `text`, or else the choices to show. At the start of a line, a tab indents.
---@param session moe.Session
---@param text string
---@return string? insertion
---@return string? choices
return function(session, text)
  if not text:find("%S") then return "  " end
  local before, start = text:match("^(.-)([%w_]*)$")
  local owner, operator = before:match("^(.*[^.])([.:])$")
  local names = owner and members(value_of(session, owner), start, operator == ":") or visible(session, start)
  if #names == 0 then return nil end
  table.sort(names)
  local insertion = common_start(names):sub(#start + 1)
  if insertion ~= "" or #names == 1 then return insertion end
  return nil, in_columns(names)
end
