-- Snapshots of the fields of modules: their settings, members and methods. Tensors count by identity.
local home = require "moe.util.home"

---@class moe.FieldSnapshot
---@field package _copies table<table, table> The fields of each table.
---@field package _counts table<table, integer>
---@field package _upvalues? { fn: function, index: integer, value: any }[] Only a deep snapshot has them.
---@field package _seen table<any, true>
---@field package _from_upvalues table<table, true> The tables that were reached only through upvalues.
local Snapshot = {}
Snapshot.__index = Snapshot

local fields = {}

-- In a copy, it matches any value.
local ANY = {}

local function same(a, b) return rawequal(a, b) or rawequal(a, ANY) or (a ~= a and b ~= b) end

local function is_users(fn)
  local info = debug.getinfo(fn, "S")
  return info.what ~= "C" and not home.owns(info.source)
end

local function is_module(value)
  local class = debug.getmetatable(value)
  return class ~= nil and (rawget(class, "is_module_class") or rawget(class, "is_module_type")) == true
end

-- A snapshot leaves out weak tables, and the library's objects, such as an optimizer or a KV cache.
local function manages_itself(value)
  for name, method in pairs(debug.getmetatable(value) or ANY) do
    if name == "__mode" then return true end
    if type(method) == "function" and home.owns(debug.getinfo(method, "S").source) then return true end
  end
  return false
end

local function upvalues_of(fn)
  local index = 0
  return function()
    index = index + 1
    local name, value = debug.getupvalue(fn, index)
    return name and index, value
  end
end

local function add(self, value, from_upvalue, is_field)
  local kind = type(value)
  if is_field and not self._upvalues and is_module(value) then return end
  if not (kind == "table" or kind == "function" or kind == "userdata" and is_module(value)) or self._seen[value] then
    return
  end
  self._seen[value] = true
  if kind == "function" then
    if not (self._upvalues and is_users(value)) then return end
    for index, upvalue in upvalues_of(value) do
      table.insert(self._upvalues, { fn = value, index = index, value = upvalue })
      add(self, upvalue, true)
    end
    return
  end
  local module = is_module(value)
  if not module and not rawget(value, "is_module_class") and manages_itself(value) then return end
  local body, copy, count = kind == "userdata" and debug.getfenv(value) or value, {}, 0
  self._copies[body], self._from_upvalues[body] = copy, from_upvalue and not module or nil
  for key, field in next, body do
    -- The order of the fields is bookkeeping, and changes when `training` is first set.
    copy[key], count = key == "_field_order" and ANY or field, count + 1
    if key ~= "_field_order" then add(self, field, self._from_upvalues[body], true) end
  end
  self._counts[body] = count
  if module then copy.training = body.training end
  local class = debug.getmetatable(body)
  if class then add(self, rawget(body, "is_module_class") and class.__index or class, self._from_upvalues[body]) end
end

---@param deep? boolean Whether a module brings its submodules along, and the upvalues of the user's functions in it.
---@return moe.FieldSnapshot
function fields.snapshot(deep)
  local self = { _copies = {}, _counts = {}, _seen = { [_G] = true }, _from_upvalues = {} }
  self._upvalues = deep and {} or nil
  -- An upvalue is often a whole library.
  for _, library in pairs(deep and package.loaded or ANY) do
    if type(library) == "table" and rawget(library, "is_module_class") == nil then
      for _, member in next, library do
        if type(member) == "function" then self._seen[library] = true end
      end
    end
  end
  return setmetatable(self, Snapshot)
end

---Adds a module, unless it is in the snapshot already.
---@param module any
function Snapshot:add(module) add(self, module) end

---Takes a module's fields again, after a change that is not to be undone.
---@param module any
function Snapshot:update(module)
  self._seen[module] = nil
  add(self, module)
end

local function add_modules(self, value, seen)
  if is_module(value) then return add(self, value) end
  local kind = type(value)
  if seen[value] or (kind ~= "table" and kind ~= "function") then return end
  seen[value] = true
  if kind == "function" and is_users(value) then
    for _, upvalue in upvalues_of(value) do
      if type(upvalue) ~= "table" or is_module(upvalue) then add_modules(self, upvalue, seen) end
    end
  elseif kind == "table" and not getmetatable(value) then
    for _, entry in next, value do
      add_modules(self, entry, seen)
    end
  end
end

---Adds the modules in a value: itself, the entries of a plain table, or the upvalues of a function.
---@param value any
function Snapshot:add_modules_in(value) add_modules(self, value, {}) end

local function is_unchanged(body, copy, count)
  for key, value in next, body do
    if not rawequal(copy[key], value) and not same(copy[key], value) then return false end
    count = count - 1
  end
  if count == 0 then return true end
  for key, value in next, copy do
    if not same(value, body[key]) then return false end
  end
  return true
end

---@return boolean
function Snapshot:is_unchanged()
  for body, copy in next, self._copies do
    if not is_unchanged(body, copy, self._counts[body]) then return false end
  end
  for _, upvalue in ipairs(self._upvalues or ANY) do
    if not same(upvalue.value, (select(2, debug.getupvalue(upvalue.fn, upvalue.index)))) then return false end
  end
  return true
end

---Stops watching what a call has changed as a mere side effect: the fields in which it has left a tensor or a plan,
---and upvalues, such as a hook's counter. Nothing more can be added afterwards.
function Snapshot:ignore_side_effects()
  for body, copy in next, self._copies do
    for key, value in next, body do
      if type(value) == "userdata" and not is_module(value) and not rawequal(copy[key], value) then copy[key] = ANY end
    end
    if self._from_upvalues[body] and not is_unchanged(body, copy, self._counts[body]) then self._copies[body] = nil end
  end
  for _, upvalue in ipairs(self._upvalues or ANY) do
    if not same(upvalue.value, (select(2, debug.getupvalue(upvalue.fn, upvalue.index)))) then upvalue.value = ANY end
  end
  self._seen, self._from_upvalues = {}, {}
end

---A snapshot of the same tables as they are now.
---@return moe.FieldSnapshot
function Snapshot:retake()
  local now = fields.snapshot()
  for body, old in next, self._copies do
    local copy = {}
    for key, value in next, body do
      copy[key] = rawequal(old[key], ANY) and ANY or value
    end
    now._copies[body] = copy
  end
  return now
end

---Gives every table its fields back.
function Snapshot:restore()
  for body, copy in next, self._copies do
    for key in next, body do
      if copy[key] == nil then rawset(body, key, nil) end
    end
    for key, value in next, copy do
      if not rawequal(value, ANY) then rawset(body, key, value) end
    end
  end
end

return fields
