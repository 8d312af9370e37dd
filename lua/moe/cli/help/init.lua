-- help(x): a topic as text for the terminal.
local check = require "moe.util.check"
local manual = require "moe.cli.help.manual"
local topics = require "moe.cli.help.topics"

local help = {}

local WIDTH = 100

local function wrapped(text, first_indent, indent)
  local lines = { first_indent }
  for word in text:gmatch("%S+") do
    local line = lines[#lines]
    if #line + #word > WIDTH and #line > #indent then lines[#lines + 1] = indent end
    lines[#lines] = lines[#lines] .. word .. " "
  end
  return (table.concat(lines, "\n"):gsub(" +%f[\n%z]", ""))
end

-- Rows of a name and a description, under a title.
local function listing(title, rows)
  local width, lines = 0, { title }
  for _, row in ipairs(rows) do
    width = math.max(width, #row[1])
  end
  for i, row in ipairs(rows) do
    lines[i + 1] = wrapped(row[2], "  " .. row[1] .. (" "):rep(width - #row[1] + 2), (" "):rep(width + 4))
  end
  return #rows > 0 and table.concat(lines, "\n") or nil
end

local function rows_of(list, describe)
  local rows = {}
  for _, item in ipairs(list or {}) do
    local text = describe(item)
    if text ~= "" then rows[#rows + 1] = { item.name or "result", text } end
  end
  return rows
end

local function note_of(item) return item.text end
local function field_text(field)
  return ("%s%s %s"):format(field.type:gsub("moe%.", ""), field.text ~= "" and "." or "", field.text)
end

local function option_text(option)
  local default = option.default == "required" and "; required"
    or option.default ~= "" and "; default " .. option.default
  return ("%s%s%s %s"):format(option.wanted, default or "", option.text ~= "" and "." or "", option.text)
end

local function names_of(title, list)
  local names = {}
  for i, topic in ipairs(list or {}) do
    names[i] = topic.name:match("[%w_]+$")
  end
  return #names > 0 and title .. "\n" .. wrapped(table.concat(names, ", "), "  ", "  ") or nil
end

-- Methods that the library calls for you, and what has it do so.
local CALLED_BY = { state_dict = "moe.save", load_state_dict = "moe.load", check_state_dict = "moe.load" }

---@param topic moe.Topic
---@return string? code
---@return string? page
function help.example(topic)
  local class, method = topic.name:match("^(.*):(.*)$")
  if method ~= "forward" then return manual.example(class ~= "Module" and CALLED_BY[method] or topic.name) end
  local all = topics.all()
  for _, maker in ipairs(check.sorted_keys(all)) do
    local made = all[maker]
    if made.params and made.class and topics.class_name(made.class) == class then return manual.example(maker) end
  end
end

---@param topic moe.Topic
---@return string
function help.text(topic)
  local parts = { topics.signature(topic) }
  local function add(part) parts[#parts + 1] = part end
  add(topic.text ~= "" and wrapped(topic.text, "  ", "  ") or nil)
  add(listing("Arguments", rows_of(topic.params, note_of)))
  add(listing("Results", rows_of(topic.returns, note_of)))
  add(listing("Options", rows_of(topic.options, option_text)))
  add(names_of("Contents", topic.contents))
  if topic.class then
    local fields, methods = topics.members(topic.class)
    add(listing("Fields", rows_of(fields, field_text)))
    add(
      names_of(topic.class.parent and ("Methods, besides those of %s"):format(topic.class.parent) or "Methods", methods)
    )
  end
  local example, page = help.example(topic)
  add(
    topic.params and example and ("Example, from docs/%s\n  %s"):format(page, example:gsub("\n([^\n])", "\n  %1"))
      or nil
  )
  return table.concat(parts, "\n\n")
end

-- Whole names first, then their last parts, then any part.
local function search(name)
  local all, wanted = topics.all(), name:lower():gsub(":", ".")
  local last_part = "." .. wanted:match("[^.]*$")
  for _, fits in ipairs {
    function(known) return known == wanted or known == "moe." .. wanted end,
    function(known) return known:sub(-#last_part) == last_part end,
    function(known) return known:find(wanted, 1, true) end,
  } do
    local found = {}
    for known, topic in pairs(all) do
      if fits((known:lower():gsub(":", "."))) then found[topic.name] = topic end
    end
    local names = check.sorted_keys(found)
    if #names == 1 then return help.text(found[names[1]]) end
    if #names > 1 then
      return ("%s may mean\n%s"):format(check.describe(name), wrapped(table.concat(names, ", "), "  ", "  "))
    end
  end
  return ("Nothing is called %s; help(moe) lists what there is."):format(check.describe(name))
end

local WELCOME = [[
help(x) or ?x explains a function, a class, an object or a name:  ?moe.nn.MoE   ?layer   ?Tensor:topk   ?npy
A line that ends in ; prints nothing, _ is the last result, Ctrl-C stops a statement, and Ctrl-D leaves.
]]

---What `moe.help` does.
---@param subject? any
function help.show(subject)
  if subject == nil then return print(WELCOME .. "\n" .. help.text(topics.root())) end
  if type(subject) == "string" then return print(search(subject)) end
  local topic = topics.of_value(subject)
  print(topic and help.text(topic) or ("There is no help for %s."):format(check.describe(subject)))
end

---`?text` at the REPL: about the value of the text if it has one, or else about that name.
---@param text string
---@param evaluate fun(): any
function help.ask(text, evaluate)
  local ok, value = pcall(evaluate)
  if ok and value ~= nil then return help.show(value) end
  help.show(text ~= "" and text or nil)
end

return help
