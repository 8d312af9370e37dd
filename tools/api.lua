-- Prints all that a program may rely on, a fact to a line:  ./run tools/api.lua >spec/api.txt
local check = require "moe.util.check"
local files = require "moe.formats.files"
local topics = require "moe.cli.help.topics"

topics.set_library(require "moe")

local facts = {}

local function add(format, ...) facts[format:format(...)] = true end

-- Functions that have gained something since a release. The narrower signature is a fact for as long as they offer it:
-- so many parameters if the next is optional, so many results, or these first choices for the first parameter.
local NARROWER = {
  ["moe.data.read_fortunes"] = { params = 1 },
  ["moe.data.read_text"] = { params = 1 },
  ["moe.rotary"] = { params = 3 },
  ["models.Decoder:forward"] = { returns = 2 },
  ["moe.set_expert_gemm"] = { choices = '"auto"|"grouped"|"cublas"|"timed"' },
}

local function add_narrower(topic, was)
  local params = { unpack(topic.params, 1, was.params) }
  if was.params and not topic.params[was.params + 1].optional then return end
  if was.choices and params[1].type:find(was.choices, 1, true) then
    params[1] = check.merge(params[1], { type = was.choices })
  end
  add(
    "%s",
    topics.signature(check.merge(topic, { params = params, returns = { unpack(topic.returns, 1, was.returns) } }))
  )
end

local function add_lua()
  for name, topic in pairs(topics.all()) do
    if topic.params then add("%s", name == topic.name and topics.signature(topic) or name .. " = " .. topic.name) end
    if NARROWER[name] then add_narrower(topic, NARROWER[name]) end
    for _, option in ipairs(topic.options or {}) do
      add("%s { %s%s }", topic.name, option.name, option.default ~= "" and " = " .. option.default or "")
    end
  end
  for _, class in ipairs((topics.public_classes())) do
    for _, field in ipairs((topics.members(class))) do
      add("%s.%s: %s", topics.class_name(class), field.name, (field.type:gsub("moe%.", "")))
    end
  end
end

local function add_flags(name, command)
  local pipe = assert(io.popen(command .. " --help"))
  for flag in pipe:read("*a"):gmatch("[ [](%-%-?%l[%l%d-]*)") do
    add("%s %s", name, flag)
  end
  pipe:close()
end

local function add_commands()
  add_flags("./run", "./run")
  add_flags("./run prepare", "./run prepare")
  add_flags("./run bench", "luajit bench/main.lua")
  for _, name in ipairs(files.list("examples")) do
    local path = "examples/" .. name
    if name:find("%.lua$") and files.read(path):find(":parse%(") then add_flags(path, "luajit " .. path) end
  end
end

local function add_c()
  for header in files.read("runtime/include/moe/moe.h"):gmatch('#include "(.-)"') do
    local code = files.read("runtime/include/" .. header):gsub("//[^\n]*", "")
    for declaration in code:gmatch("\n(%a[%w_ *]*moe_[%w_]+%b());") do
      add("%s: %s", header, (declaration:gsub("%s+", " ")))
    end
  end
end

add_lua()
add_commands()
add_c()
print(table.concat(check.sorted_keys(facts), "\n"))
