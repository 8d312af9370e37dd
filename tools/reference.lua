-- Prints docs/reference.md:  ./run tools/reference.lua > docs/reference.md
local check = require "moe.util.check"
local topics = require "moe.cli.help.topics"

topics.set_library(require "moe")

local lines = {}

local function add(text) lines[#lines + 1] = text ~= "" and text .. "\n" or nil end
local function code(text) return text ~= "" and "`" .. text:gsub("moe%.", "") .. "`" or "" end

local function add_table(heads, list, cells_of)
  local rows = { "| " .. table.concat(heads, " | ") .. " |", ("|---"):rep(#heads) .. "|" }
  for _, item in ipairs(list or {}) do
    local cells = { cells_of(item) }
    for i, cell in ipairs(cells) do
      cells[i] = cell:gsub("|", "\\|")
    end
    rows[#rows + 1] = "| " .. table.concat(cells, " | ") .. " |"
  end
  add(#rows > 2 and table.concat(rows, "\n") or "")
end

-- A function's description, with the notes on its arguments and results.
local function description(topic)
  local parts = { topic.text ~= "" and topic.text or nil }
  for _, list in ipairs { topic.params or {}, topic.returns or {} } do
    for _, item in ipairs(list) do
      parts[#parts + 1] = item.text ~= ""
          and ("*%s*: %s"):format(item.name or "result", item.text:gsub("([^.])$", "%1."))
        or nil
    end
  end
  return table.concat(parts, " ")
end

-- Those with options get a heading each, and the others a row of one table.
local function add_functions(list)
  local plain, with_options = {}, {}
  for _, topic in ipairs(list) do
    table.insert(topic.options and with_options or plain, topic)
  end
  add_table(
    { "Call", "Does" },
    plain,
    function(topic) return "`" .. topics.signature(topic) .. "`", description(topic) end
  )
  for _, topic in ipairs(with_options) do
    add("### " .. topic.name)
    add("`" .. topics.signature(topic) .. "`")
    add(description(topic))
    add_table(
      { "Option", "Must be", "Default", "Meaning" },
      topic.options,
      function(option) return code(option.name), option.wanted, option.default, option.text end
    )
  end
end

local sections = {}

local function add_section(title)
  sections[#sections + 1] = ("[%s](#%s)"):format(title, title:lower():gsub("[^%w _]", ""):gsub(" ", "-"))
  add("## " .. title)
end

local function add_namespace(namespace)
  local functions, inner = {}, {}
  for _, topic in ipairs(namespace.contents) do
    table.insert(topic.contents and inner or functions, topic)
  end
  add_section(namespace.name)
  add(namespace.name ~= "moe" and namespace.text or "")
  add_functions(functions)
  for _, topic in ipairs(inner) do
    add_namespace(topic)
  end
end

local function add_class(class)
  local fields, methods = topics.members(class)
  if #fields + #methods == 0 then return end
  add_section("Class " .. topics.class_name(class))
  add(((class.parent and ("A kind of %s. "):format(code(class.parent)) or "") .. class.text):gsub(" $", ""))
  add_table(
    { "Field", "Type", "Meaning" },
    fields,
    function(field) return code(field.name), code(field.type .. (field.optional and "?" or "")), field.text end
  )
  add_functions(methods)
end

add_namespace(topics.root())
local classes, aliases = topics.public_classes()
for _, class in ipairs(classes) do
  add_class(class)
end
add_section("Other types")
add_table({ "Type", "Is" }, check.sorted_keys(aliases), function(name) return code(name), code(aliases[name]) end)

print([[
# Reference

`tools/reference.lua` makes this page from the annotations and option schemas in `lua/moe` and `types`, which `help()`
and an editor read too. [By example](examples.md) shows each name in use. A `?` marks what may be left out.
]])
print(table.concat(sections, ",\n") .. "\n")
io.write(table.concat(lines, "\n"))
