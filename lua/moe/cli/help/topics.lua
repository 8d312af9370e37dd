-- What there is to say about each public name. Values are found by walking `moe`, their descriptions in the
-- annotations, and their options in the registered schemas, so nothing here lists the API.
local annotations = require "moe.cli.help.annotations"
local arguments = require "moe.util.arguments"
local check = require "moe.util.check"
local core = require "moe.core"
local home = require "moe.util.home"
local schemas = require "moe.util.schemas"

---@class moe.Topic
---@field name string
---@field text string
---@field params? moe.Typed[] If it can be called.
---@field returns? moe.Typed[]
---@field options? moe.Option[]
---@field class? moe.Class What it makes, or is.
---@field contents? moe.Topic[] A namespace's.

---@alias moe.Option { name: string, wanted: string, default: string, text: string }

local topics = {}

local library

---Gives the table `moe` to describe, before any topic is asked for. It is passed in because it loads this module.
---@param moe table
function topics.set_library(moe) library = moe end

local function is_module_class(value) return type(value) == "table" and rawget(value, "is_module_class") == true end

local function source_of(fn)
  local info = debug.getinfo(arguments.unwrap(fn), "S")
  local path = info.source:match("^@(.*)")
  return path and core.path_kind(path) == "file" and annotations.of_file(path) or nil, info.linedefined
end

local function annotation_of(fn)
  local file, line = source_of(fn)
  return file and file.functions[line]
end

-- ---- Options

local function default_text(rule)
  local value = rule[2]
  if type(value) == "table" then return "{ " .. table.concat(value, ", ") .. " }" end
  return rule.required and "required"
    or type(value) == "string" and ('"%s"'):format(value)
    or value == nil and ""
    or tostring(value)
end

---A class's member, or one that it inherits.
---@param class moe.Class?
---@param name string
---@return moe.Annotation?
function topics.member(class, name)
  local seen = {} -- A user's comments may make a class its own ancestor.
  while class and not seen[class] do
    if class.members[name] then return class.members[name] end
    class, seen[class] = annotations.classes()[class.parent], true
  end
end

local TAKES_OPTIONS = { options = true, definition = true, draws = true }

local function options_of(schema, params)
  for _, param in ipairs(params) do
    local class = annotations.classes()[param.type:match("moe%.[%w_.]+Options")]
    if TAKES_OPTIONS[param.name] or class then
      local options = {}
      for i, name in ipairs(check.sorted_keys(schema)) do
        local field, rule = topics.member(class, name), schema[name]
        options[i] = {
          name = name,
          wanted = check.wanted(rule[1]),
          default = default_text(rule),
          text = field and field.text or "",
        }
      end
      return options, param
    end
  end
end

-- ---- Functions, classes and namespaces

local function from_annotation(name, annotation, schema)
  local topic = { name = name, text = annotation.text, params = {}, returns = annotation.returns }
  local options, holder
  if schema then
    options, holder = options_of(schema, annotation.params)
  end
  local optional = true
  for _, option in ipairs(options or {}) do
    optional = optional and option.default ~= "required"
  end
  for i, param in ipairs(annotation.params) do
    topic.params[i] = param == holder
        and param.name ~= "..."
        and check.merge(param, { type = "table", optional = optional })
      or param
  end
  topic.options = options
  return topic
end

---The name that a class's methods go by.
---@param class moe.Class
---@return string
function topics.class_name(class) return (class.name:gsub("^moe%.", "")) end

local function name_of(member)
  return (member.is_static and member.class.name .. "." or topics.class_name(member.class) .. ":") .. member.name
end

local function of_method(member)
  local name = name_of(member)
  local topic = from_annotation(name, member, schemas.find(name))
  if member.type then table.remove(topic.params, 1) end -- A stub spells `self` out.
  return topic
end

local function key_of(map, value)
  for _, key in ipairs(check.sorted_keys(map)) do
    if rawequal(map[key], value) then return key end
  end
end

local function of_function(name, fn)
  local classes, annotation = annotations.classes(), annotation_of(fn)
  local method = topics.member(classes["moe.Tensor"], key_of(core.Tensor, fn)) or annotation
  if method and method.class then return of_method(method) end
  annotation = annotation or topics.member(classes["moe.core"], key_of(core, fn))
  local topic = from_annotation(
    name,
    annotation or { text = "", params = { { name = "...", type = "any", text = "" } } },
    schemas.find(name)
  )
  local made = topic.returns and topic.returns[1] and classes[topic.returns[1].type]
  if made and name:find("%.%u[%w_]*$") then
    topic.class, topic.text = made, topic.text ~= "" and topic.text or made.text
  end
  return topic
end

local NOTHING = { text = "", params = {} }

local by_value, by_name = {}, {}

-- A class without an `init` of its own takes the options of its parent.
local function schema_of_class(name, class)
  local parent = not rawget(class, "init") and getmetatable(class).__index
  return schemas.find(name) or parent and schema_of_class(by_value[parent] and by_value[parent].name, parent) or nil
end

local function of_module_class(name, class)
  local classes, own = annotations.classes(), rawget(class, "init")
  local init, forward = annotation_of(class.init) or NOTHING, annotation_of(class.forward)
  local declared, file = classes[name] or (own and init.class), own and source_of(own)
  local made = declared or (forward and forward.class) or classes["moe.Module"]
  local takes_nothing = init.params[1] and init.params[1].name == "_"
  local constructor = file and file.constructors[made.name] or takes_nothing and NOTHING or init
  local topic = from_annotation(name, constructor, schema_of_class(name, class))
  topic.class, topic.text = made, declared and declared.text or file and file.header or ""
  topic.returns = { { type = topic.class.name, text = "" } }
  return topic
end

-- A table that is called to make an object, and may hold functions too.
local function of_constructor(name, value)
  local call, class = (getmetatable(value) or {}).__call, annotations.classes()[name]
  if not call then return nil end
  local topic = from_annotation(
    name,
    { text = "", params = { { name = "options", type = "table", text = "" } } },
    schemas.find(name)
  )
  topic.class, topic.text, topic.returns = class, class and class.text or "", { class and { type = name, text = "" } }
  return topic
end

local function is_optimizer_class(value) return type(value) == "table" and value.defaults and value.update end

local function of_optimizer_class(name)
  local params =
    { { name = "parameters", type = "moe.Parameters", text = "" }, { name = "options", type = "table", text = "" } }
  return from_annotation(
    name,
    { params = params, returns = { { type = "moe.Optimizer", text = "" } } },
    schemas.find(name)
  )
end

local function file_of_namespace(namespace)
  local path = package.searchpath(key_of(package.loaded, namespace) or "?", package.path)
  return path and annotations.of_file(path)
end

-- Adds the topics of a table's entries to `contents`, and returns what its file says of it.
local function walk(name, namespace, contents)
  local file = file_of_namespace(namespace) or { header = "", entries = {} }
  for _, key in ipairs(check.sorted_keys(namespace)) do
    local value, path = namespace[key], name .. "." .. key
    local topic
    if type(value) == "function" then
      topic = of_function(path, value)
    elseif is_module_class(value) then
      topic = of_module_class(path, value)
    elseif is_optimizer_class(value) then
      topic = of_optimizer_class(path)
    elseif type(value) == "table" and not key:find("^[%u_]+$") then
      topic = of_constructor(path, value) or { name = path, contents = {} }
    end
    if topic and not by_value[value] and not key:find("^_") then
      by_value[value], by_name[path], by_name[topic.name] = topic, topic, topic
      if topic.name == path then table.insert(contents, topic) end
      local header = type(value) == "table"
        and not (is_module_class(value) or is_optimizer_class(value))
        and walk(path, value, topic.contents or contents)
      topic.text = file.entries[key] or topic.text or header
    end
  end
  return file.header
end

---The topic of `moe` itself, which contains all the others.
---@return moe.Topic
function topics.root()
  if not by_name.moe then
    local root = { name = "moe", contents = {} }
    annotations.classes()
    by_value[library], by_name.moe, root.text = root, root, walk("moe", library, root.contents)
  end
  return by_name.moe
end

---@param class moe.Class
---@return moe.Topic
function topics.of_class(class) return { name = class.name, text = class.text, class = class } end

-- An object's class is that of its methods.
local function class_of(object)
  local classes, metatable = annotations.classes(), getmetatable(object)
  if type(metatable) == "string" then return classes[metatable] end
  local holders = { metatable and metatable.__index }
  for index = 1, type(holders[1]) == "function" and debug.getinfo(holders[1], "u").nups or 0 do
    holders[#holders + 1] = select(2, debug.getupvalue(holders[1], index))
  end
  for _, holder in ipairs(holders) do
    for _, method in pairs(type(holder) == "table" and holder or {}) do
      local annotation = type(method) == "function"
        and home.owns(debug.getinfo(method, "S").source)
        and annotation_of(method)
      if annotation and annotation.class then return annotation.class end
    end
  end
end

---The topic of any value, a user's own functions and modules included.
---@param value any
---@return moe.Topic?
function topics.of_value(value)
  topics.root()
  if by_value[value] then return by_value[value] end
  if type(value) == "function" then
    local info = debug.getinfo(value, "S")
    return of_function(
      info.what == "C" and "function" or ("function at %s:%d "):format(info.short_src, info.linedefined),
      value
    )
  end
  local class = is_module_class(value) and value or getmetatable(value)
  if is_module_class(class) then return by_value[class] or of_module_class(class.class_name, class) end
  class = class_of(value)
  return class and topics.of_class(class)
end

---The names of a class's own members: its fields, then its methods.
---@param class moe.Class
---@return moe.Annotation[] fields
---@return moe.Topic[] methods
function topics.members(class)
  local fields, methods = {}, {}
  for _, name in ipairs(check.sorted_keys(class.members)) do
    local member = class.members[name]
    local internal = name == "init" or name == "summary" or name:find("^_")
    if not internal and member.params then
      methods[#methods + 1] = by_name[name_of(member)] or of_method(member)
    elseif not internal then
      fields[#fields + 1] = member
    end
  end
  return fields, methods
end

---The classes that users meet: those that a public function makes or takes, and theirs in turn.
---@return moe.Class[] classes
---@return table<string, string> aliases Those that they use.
function topics.public_classes()
  local classes, aliases = annotations.classes()
  local found, list, used = {}, {}, {}
  local visit_topic
  local function visit_type(text)
    for name in text:gmatch("moe%.[%w_.]+") do
      if not found[name] and not name:find("Options$") then
        found[name], list[#list + 1], used[name] = true, classes[name], aliases[name]
        visit_type(aliases[name] or classes[name] and classes[name].parent or "")
        for key, member in pairs(classes[name] and classes[name].members or {}) do
          if not key:find("^_") then visit_topic(member) end
        end
      end
    end
  end
  function visit_topic(topic)
    visit_type(not topic.params and topic.type or "")
    for _, part in ipairs { topic.params or {}, topic.returns or {}, topic.contents or {} } do
      for _, inner in ipairs(part) do
        visit_topic(inner)
      end
    end
  end
  visit_topic(topics.root())
  table.sort(list, function(a, b) return a.name < b.name end)
  return list, used
end

---Every public function, class and method, by name.
---@return table<string, moe.Topic>
function topics.all()
  topics.root()
  local all = check.merge(by_name)
  for _, class in ipairs((topics.public_classes())) do
    all[class.name] = all[class.name] or topics.of_class(class)
    for _, method in ipairs(select(2, topics.members(class))) do
      all[method.name] = method
    end
  end
  return all
end

---A function's name, parameters and results on one line.
---@param topic moe.Topic
---@return string
function topics.signature(topic)
  if not topic.params then return topic.name end
  local params, returns = {}, {}
  for i, param in ipairs(topic.params) do
    params[i] = param.name .. (param.optional and "?" or "") .. (param.type == "any" and "" or ": " .. param.type)
  end
  for i, result in ipairs(topic.returns or {}) do
    returns[i] = (result.name and result.name .. ": " or "") .. result.type
  end
  local types = ("(%s)%s%s"):format(
    table.concat(params, ", "),
    #returns > 0 and " -> " or "",
    table.concat(returns, ", ")
  )
  return topic.name .. types:gsub("moe%.", "")
end

return topics
