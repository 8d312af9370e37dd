-- t[key]. A key is a position, a tensor of ids, a bool mask, or a list with one entry for each leading dimension:
-- a position, or a slice { first, last } in which both bounds count and {} is everything.
local check = require "moe.util.check"

local subscript = {}

local function slice(tensor, dim, bounds)
  local size = tensor:size(dim)
  if table.maxn(bounds) > 2 then check.fail("tensor: a slice is { first, last }, and has no step") end
  local function resolve(bound)
    tensor:detach():select(dim, bound)
    return bound < 0 and size + bound + 1 or bound
  end
  local first, last = bounds[1] and resolve(bounds[1]) or 1, bounds[2] and resolve(bounds[2]) or size
  return tensor:narrow(dim, first, math.max(0, last - first + 1))
end

local function view(tensor, key)
  if type(key) == "number" then return tensor:select(1, key) end
  check.value("tensor", "a subscript that is no position or tensor", "table", key)
  local dim = 1
  for i = 1, table.maxn(key) do
    local entry = key[i]
    if type(entry) == "table" then
      tensor, dim = slice(tensor, dim, entry), dim + 1
    else
      tensor = tensor:select(dim, entry)
    end
  end
  return tensor
end

local function check_mask(tensor, mask)
  local leading = check.shape_text { unpack(tensor:shape(), 1, math.min(mask:dim(), tensor:dim())) }
  if mask:dim() == 0 or leading ~= check.shape_text(mask:shape()) then
    local shapes = { check.shape_text(mask:shape()), check.shape_text(tensor:shape()) }
    check.fail("tensor: a mask of shape %s does not match the leading dimensions of %s", unpack(shapes))
  end
end

---@param tensor moe.Tensor
---@param key any
---@return moe.Tensor
function subscript.read(tensor, key)
  if not check.is_tensor(key) then return view(tensor, key) end
  if key.dtype == "bool" then
    check_mask(tensor, key)
    return tensor:flatten(1, key:dim()):index_select(1, key:flatten():nonzero():flatten())
  end
  local shape = key:shape()
  for d = 2, tensor:dim() do
    shape[#shape + 1] = tensor:size(d)
  end
  return tensor:index_select(1, key:flatten()):view(shape)
end

---@param tensor moe.Tensor
---@param key any
---@param value moe.Operand
function subscript.write(tensor, key, value)
  if check.is_tensor(key) then check.fail("tensor: cannot assign through a tensor; use masked_fill or scatter") end
  view(tensor, key):copy_(value)
end

return subscript
