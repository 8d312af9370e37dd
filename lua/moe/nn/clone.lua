-- A deep copy of a module.
local attributes = require "moe.tensor.attributes"
local check = require "moe.util.check"
local core = require "moe.core"
local is_readable = require("moe.tensor.stored_weights").is_readable
local tree = require "moe.nn.tree"

-- The other attributes concern work that is under way.
local LASTING = { "row_order", "stable_name", "untrainable", "is_layout", "is_stack", "is_table" }

local copy

local function copy_tensor(tensor, copies)
  -- A quantized or cached weight never changes, so its copy shares its rows.
  local twin = is_readable(tensor) and tensor:detach():clone() or tensor:detach()
  copies[tensor] = twin
  if tensor:placement() then core.place(twin, tensor:placement()) end
  for _, name in ipairs(LASTING) do
    local value = attributes.get(tensor)[name]
    if value then attributes.set(twin, name, copy(value, copies)) end
  end
  return twin:requires_grad_(tensor.is_leaf and tensor.requires_grad)
end

local function copy_fields(from, to, copies)
  for key, value in pairs(from) do
    rawset(to, copy(key, copies), copy(value, copies))
  end
end

-- The attributes of its tensors may lead back to it, and then it has been copied by the time that they have.
local function copy_userdata(module, copies)
  if not module._remake then
    check.fail("clone: a %s cannot be copied; save it, and load that into a new one", module.class_name)
  end
  local body, twins = debug.getfenv(module), {}
  for key, value in pairs(body) do
    twins[key] = check.is_tensor(value) and copy(value, copies) or nil
  end
  if copies[module] then return copies[module] end
  local twin, own_fields = module:_remake(twins)
  local twin_body = setmetatable({}, getmetatable(body))
  copies[module] = debug.setfenv(twin, twin_body)
  copy_fields(body, twin_body, copies)
  for key, value in pairs(own_fields or {}) do
    twin_body[key] = value:copy_(body[key])
  end
  return twin
end

-- An object that is no module is shared, unless its metatable has `__fields_to_copy(object)`.
function copy(value, copies)
  if type(value) ~= "table" and type(value) ~= "userdata" then return value end
  if copies[value] then return copies[value] end
  if check.is_tensor(value) then return copy_tensor(value, copies) end
  if type(value) == "userdata" then return tree.is_module(value) and copy_userdata(value, copies) or value end
  local class = getmetatable(value)
  local fields = value
  if class and not tree.is_module(value) then
    fields = type(class) == "table" and rawget(class, "__fields_to_copy") and class.__fields_to_copy(value)
    if not fields then return value end
  end
  copies[value] = setmetatable({}, class)
  copy_fields(fields, copies[value], copies)
  return copies[value]
end

---@param module moe.Module
---@return moe.Module
return function(module) return copy(module, {}) end
