-- Arguments and results that may lie in plain tables.
local check = require "moe.util.check"

local nested = {}

---A copy of nested plain tables with `change` applied to everything else, in a fixed order.
---@param value any
---@param change fun(leaf: any): any
---@param copies? table<table, table> Those made so far, for tables that are met twice.
---@return any
function nested.map(value, change, copies)
  if type(value) ~= "table" or getmetatable(value) then return change(value) end
  copies = copies or {}
  if copies[value] then return copies[value] end
  local copy = {}
  copies[value] = copy
  for _, key in ipairs(check.sorted_keys(value)) do
    copy[key] = nested.map(value[key], change, copies)
  end
  return copy
end

---The same, for the tensors alone.
---@param value any
---@param change fun(tensor: moe.Tensor): any
---@return any
function nested.map_tensors(value, change)
  return nested.map(value, function(leaf) return check.is_tensor(leaf) and change(leaf) or leaf end)
end

---A copy of settings in nested tables, whatever their metatables.
---@generic T
---@param value T
---@return T
function nested.copy(value)
  if type(value) ~= "table" then return value end
  local copy = {}
  for key, item in pairs(value) do
    copy[key] = nested.copy(item)
  end
  return copy
end

---Whether two values are the same, or are tables with equal contents. NaN equals NaN.
---@param a any
---@param b any
---@return boolean
function nested.equal(a, b)
  if rawequal(a, b) or a ~= a and b ~= b then return true end
  if type(a) ~= "table" or type(b) ~= "table" then return false end
  for key in pairs(check.merge(a, b)) do
    if not nested.equal(a[key], b[key]) then return false end
  end
  return true
end

return nested
