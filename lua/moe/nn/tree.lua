-- A module as a tree: finding, naming and printing its members.
local check = require "moe.util.check"

local tree = {}

local fields_set = 0

-- In a name, the entries of a list count from 0, as in every checkpoint.
local function label(key) return type(key) == "number" and tostring(key - 1) or tostring(key) end
local function join(prefix, name) return prefix == "" and name or prefix .. "." .. name end
local function body_of(module) return type(module) == "userdata" and debug.getfenv(module) or module end

local function private_table(body, name)
  if not rawget(body, name) then rawset(body, name, {}) end
  return rawget(body, name)
end

---@param value any
---@return boolean
function tree.is_module(value)
  local class = getmetatable(value)
  if type(class) == "string" then return rawget(debug.getmetatable(value), "is_module_type") == true end
  return type(class) == "table" and rawget(class, "is_module_class") == true
end

---A module's __newindex. It numbers the fields, since Lua's tables forget the order in which they were set.
---@param module table
---@param key any
---@param value any
function tree.add_field(module, key, value)
  fields_set = fields_set + 1
  private_table(module, "_field_order")[label(key)] = fields_set
  rawset(module, key, value)
end

---@param module moe.Module
---@param name string
---@param saved boolean
function tree.mark_buffer(module, name, saved)
  private_table(body_of(module), "_buffer_kinds")[name] = saved and "buffer" or "transient"
end

---Whether a field is a buffer that is not saved.
---@param module any
---@param key any
---@return boolean
function tree.is_transient(module, key) return (rawget(body_of(module), "_buffer_kinds") or {})[key] == "transient" end

---The fields that may hold members, in order. Those that start with "_" are private, and no part of the tree.
---@param body table
---@return any[]
function tree.keys(body)
  local keys, order = {}, rawget(body, "_field_order")
  for key, value in pairs(body) do
    local named = type(key) == "number" or (type(key) == "string" and key:sub(1, 1) ~= "_")
    if named and (type(value) == "table" or type(value) == "userdata") then keys[key] = true end
  end
  keys = check.sorted_keys(keys)
  if order then table.sort(keys, function(a, b) return (order[label(a)] or 0) < (order[label(b)] or 0) end) end
  return keys
end

local function kind_of(value, body, key)
  if tree.is_module(value) then return "module" end
  if not check.is_tensor(value) then return type(value) == "table" and not getmetatable(value) and "list" or nil end
  local kinds = rawget(body, "_buffer_kinds")
  local buffer = kinds and kinds[key]
  return buffer or ((value:placement() or (value.is_leaf and value.requires_grad)) and "parameter" or nil)
end

---@class moe.Member
---@field name string
---@field value any
---@field keeps_float32? boolean Whether a module above it says so.

---Everything of the wanted kinds under a module, depth first. What is shared comes once.
---@param root moe.Module
---@param wanted { module: true?, parameter: true?, buffer: true?, transient: true? }
---@return moe.Member[]
function tree.members(root, wanted)
  local members, seen = {}, {}
  local function visit(value, kind, name, keeps_float32)
    if not kind or seen[value] then return end
    seen[value] = true
    if wanted[kind] then members[#members + 1] = { name = name, value = value, keeps_float32 = keeps_float32 } end
    if kind ~= "module" and kind ~= "list" then return end
    keeps_float32 = keeps_float32 or (kind == "module" and value.keeps_float32)
    local body, first = body_of(value), #members + 1
    for _, key in ipairs(tree.keys(body)) do
      visit(body[key], kind_of(body[key], body, key), join(name, label(key)), keeps_float32)
    end
    for i = first, kind == "module" and value.saved_names and #members or 0 do
      local renamed = value.saved_names[members[i].name:sub(#join(name, "") + 1)]
      if renamed then members[i].name = join(name, renamed) end
    end
  end
  visit(root, "module", "", false)
  return members
end

---Raises unless `given` has a tensor of the right shape for each of `own`, and nothing else.
---@param owner string
---@param own table<string, moe.Tensor>
---@param given table<string, moe.Tensor>
---@param strict boolean Whether a missing or extra name counts.
function tree.check_fit(owner, own, given, strict)
  for _, name in ipairs(check.sorted_keys(given)) do
    if own[name] then
      local shape = check.shape_text(check.value(owner, name, "tensor", given[name]):shape())
      local wanted = check.shape_text(own[name]:shape())
      if shape ~= wanted then check.fail("%s: %s has shape %s, but %s is needed", owner, name, shape, wanted) end
    elseif strict then
      check.fail("%s: there is no place for %s", owner, check.describe(name))
    end
  end
  for _, name in ipairs(check.sorted_keys(own)) do
    if strict and not given[name] then check.fail("%s: '%s' is missing", owner, name) end
  end
end

local MAX_CHILDREN = 16

-- A run of equal entries of a list is shown once, and a later equal of a large entry by reference.
local function add_child(children, key, text)
  local last = children[#children]
  if type(key) == "number" and last and last.key == key - 1 and last.text == text then
    last.key, last.name = key, last.name:match("^%d+") .. "-" .. label(key)
    return
  end
  local twin
  for _, child in ipairs(type(key) == "number" and text:find("\n") and children or {}) do
    twin = twin or (child.text == text and " like " .. child.name:match("^[^-]*"))
  end
  children[#children + 1] = { key = key, name = label(key), text = text, shown = twin or text }
end

local function describe(value, indent, seen)
  local is_module, body, children = tree.is_module(value), body_of(value), {}
  local title = is_module and value.class_name .. (value.summary and "(" .. value:summary() .. ")" or "") or ""
  if seen[value] then return is_module and title .. " (shared)" or nil end
  seen[value] = true
  for _, key in ipairs(tree.keys(body)) do
    local kind = kind_of(body[key], body, key)
    local text = (kind == "module" or kind == "list") and describe(body[key], indent .. "  ", seen)
    if text then add_child(children, key, (kind == "list" and "" or " ") .. text) end
  end
  local lines = {}
  for i, child in ipairs(children) do
    if type(child.key) ~= "number" or i < MAX_CHILDREN - 1 or i == #children or #children <= MAX_CHILDREN then
      lines[#lines + 1] = ("\n%s  %s:%s"):format(indent, child.name, child.shown)
    elseif i == MAX_CHILDREN - 1 then
      lines[#lines + 1] = ("\n%s  ..."):format(indent)
    end
  end
  return (is_module or #lines > 0) and title .. table.concat(lines) or nil
end

---@param module moe.Module
---@return string
function tree.format(module) return describe(module, "", {}) or "" end

return tree
