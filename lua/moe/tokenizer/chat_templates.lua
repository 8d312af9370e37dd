-- Where a tokenizer's files keep its chat templates, and which of them a call uses.
local check = require "moe.util.check"

local chat_templates = { FOLDER = "additional_chat_templates" }

local MAIN = "chat_template.jinja"

local function name_of(path)
  return path == MAIN and "default" or path:match("^" .. chat_templates.FOLDER .. "/(.+)%.jinja$")
end

---Files come before the setting, which is a template or a list of named ones.
---@param files table<string, string>
---@param setting any The `chat_template` of tokenizer_config.json.
---@return string|table<string, string>|nil
function chat_templates.read(files, setting)
  local named = {}
  for path, source in pairs(files) do
    if name_of(path) then named[name_of(path)] = source end
  end
  if next(named) then return #check.sorted_keys(named) == 1 and named.default or named end
  if type(setting) ~= "table" or setting[1] == nil then return setting end
  for _, entry in ipairs(setting) do
    if type(entry) == "table" and entry.name then named[entry.name] = entry.template end
  end
  return named
end

local function by_name(templates) return type(templates) == "table" and templates or { default = templates } end

---Puts the templates among the files, if they are not the ones that were read.
---@param files table<string, string>
---@param templates string|table<string, string>|nil
---@param as_read string|table<string, string>|nil
function chat_templates.update(files, templates, as_read)
  local named, has_changed = by_name(templates), false
  for name in pairs(check.merge(named, by_name(as_read))) do
    has_changed = has_changed or named[name] ~= by_name(as_read)[name]
  end
  if not has_changed then return end
  for path in pairs(files) do
    if name_of(path) then files[path] = nil end
  end
  for name, source in pairs(named) do
    if not tostring(name):find("^[%w_-]+$") then
      check.fail("hf.save: %s cannot name a chat template", check.describe(name))
    end
    local path = name == "default" and MAIN or ("%s/%s.jinja"):format(chat_templates.FOLDER, name)
    files[path] = check.value("hf.save", "each chat template", "string", source)
  end
end

---@param templates string|table<string, string>|nil
---@param wanted? string A name, or a template.
---@param has_tools boolean
---@return string source
function chat_templates.choose(templates, wanted, has_tools)
  local named = by_name(templates)
  local source = named[wanted or has_tools and named.tool_use and "tool_use" or "default"]
  if source then return check.value("apply_chat_template", "the tokenizer's chat_template", "string", source) end
  -- A single word would render as itself, so it is a mistaken name.
  if wanted and not wanted:find("^[%w_-]+$") then return wanted end
  if not next(named) then
    check.fail("apply_chat_template: the tokenizer has no chat template; give one as the option chat_template")
  end
  local text = "apply_chat_template: no chat template is named %s; the option chat_template may be one of %s"
  check.fail(text, check.describe(wanted or "default"), table.concat(check.sorted_keys(named), ", "))
  return ""
end

return chat_templates
