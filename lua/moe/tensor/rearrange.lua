-- Tensor methods that pad, shift or collect elements.
local axes = require "moe.tensor.axes"
local check = require "moe.util.check"
local core = require "moe.core"
local schemas = require "moe.util.schemas"

---@class moe.Tensor
local Tensor = core.Tensor

-- For each mode: the most that can be added to a side, and the source of each position, where the tensor starts at 0.
local PADDINGS = {
  replicate = {
    function(size) return size > 0 and math.huge or 0 end,
    function(at, size) return at:clamp(0, size - 1) end,
  },
  circular = { function(size) return size end, function(at, size) return at % math.max(1, size) end },
  reflect = {
    function(size) return math.max(0, size - 1) end,
    function(at, size) return size - 1 - (size - 1 - at:abs()):abs() end,
  },
}

local function pad_dimension(tensor, dim, before, after, mode, value)
  local size = tensor:size(dim)
  if size + math.min(0, before) + math.min(0, after) < 0 then
    check.fail("pad: %d and %d cut more than the %d positions of dimension %d", before, after, size, dim)
  end
  if mode == "constant" then
    local kept = tensor:split(
      { math.max(0, -before), size + math.min(0, before) + math.min(0, after), math.max(0, -after) },
      dim
    )[2]
    return core.cat(
      { axes.block(tensor, dim, math.max(0, before), value), kept, axes.block(tensor, dim, math.max(0, after), value) },
      dim
    )
  end
  local most, source = unpack(PADDINGS[mode])
  if math.max(before, after) > most(size) then
    check.fail("pad: '%s' can add at most %d to a side of dimension %d", mode, most(size), dim)
  end
  return tensor:index_select(dim, source(core.arange(before + size + after, tensor.device) - before, size))
end

---Adds positions at the ends of the last dimensions, or cuts them off where an amount is negative.
---@param amounts integer[] Before and after the last dimension, then before and after the one before it, and so on.
---@param mode? "constant"|"reflect"|"replicate"|"circular"
---@param value? number|boolean For "constant", the default: 0 if left out.
---@return moe.Tensor
function Tensor:pad(amounts, mode, value)
  mode = check.value("pad", "the mode", { "constant", "reflect", "replicate", "circular" }, mode or "constant")
  if value ~= nil and mode ~= "constant" then check.fail("pad: '%s' takes no value", mode) end
  if #check.value("pad", "the amounts", "table", amounts) % 2 == 1 or #amounts > 2 * self:dim() then
    check.fail("pad: expected a pair of amounts for each of at most %d dimensions, got %d", self:dim(), #amounts)
  end
  local padded = self
  for i = 1, #amounts / 2 do
    local before = check.value("pad", "each amount", "integer", amounts[2 * i - 1])
    local after = check.value("pad", "each amount", "integer", amounts[2 * i])
    padded = pad_dimension(padded, self:dim() + 1 - i, before, after, mode, value or 0)
  end
  return padded
end

---Moves the elements forwards along dimensions. Those that pass the end come back at the start.
---@param shifts integer|integer[]
---@param dims? moe.Dims One for each shift. Without them, the elements move in their flat order.
---@return moe.Tensor
function Tensor:roll(shifts, dims)
  if not dims then return self:flatten():roll(shifts, 1):view(self:shape()) end
  local amounts, along = type(shifts) == "table" and shifts or { shifts }, type(dims) == "table" and dims or { dims }
  if #amounts ~= #along then check.fail("roll: there are %d shifts for %d dimensions", #amounts, #along) end
  local rolled = self
  for i, dim in
    ipairs(along --[[@as integer[] ]])
  do
    local size = self:size(dim)
    local moved = check.value("roll", "each shift", "integer", amounts[i]) % math.max(1, size)
    local parts = rolled:split({ size - moved, moved }, dim)
    rolled = core.cat({ parts[2], parts[1] }, dim)
  end
  return rolled
end

---A matrix's diagonal as a vector, or a square matrix with a vector on its diagonal.
---@param diagonal? integer That many places to the right of the main one.
---@return moe.Tensor
function Tensor:diag(diagonal)
  local offset = check.value("diag", "the diagonal", "integer", diagonal or 0)
  local row, column = math.max(0, -offset), math.max(0, offset)
  local function places(count, width) return core.arange(count, self.device) * (width + 1) + (row * width + column) end
  if self:dim() == 2 then
    local count = math.max(0, math.min(#self - row, self:size(2) - column))
    return self:flatten():index_select(1, places(count, self:size(2)))
  end
  if self:dim() ~= 1 then
    check.fail("diag: expected a vector or a matrix, got shape %s", check.shape_text(self:shape()))
  end
  local width = #self + math.abs(offset)
  return axes.block(self, 1, width * width, 0):scatter(1, places(#self, width), self):view(width, width)
end

-- ---- Scans. Each round doubles the stretch that an element has gathered, so there are log2(size) of them.

local function shifted(tensor, dim, count, value)
  return core.cat({ axes.block(tensor, dim, count, value), tensor:narrow(dim, 1, tensor:size(dim) - count) }, dim)
end

---The running product along a dimension. Its gradient is right at zeros too.
---@param dim integer
---@return moe.Tensor
function Tensor:cumprod(dim)
  check.value("cumprod", "dim", "integer", dim)
  local product, reach = (self:is_floating_point() and self:float() or self:long()):clone(), 1
  while reach < self:size(dim) do
    product, reach = product * shifted(product, dim, reach, 1), 2 * reach
  end
  return self:is_floating_point() and product:to(self.dtype) or product
end

-- Each element combined with all the earlier ones that have its key. The keys are sorted.
local function scan_runs(values, keys, dim, combine)
  local reach = 1
  while reach < values:size(dim) do
    local in_run = keys:eq(shifted(keys, dim, reach, -1))
    values, reach =
      core.where(in_run, combine(values, core.where(in_run, shifted(values, dim, reach, 1), 1)), values), 2 * reach
  end
  return values
end

-- ---- scatter_reduce

local COMBINE = { prod = Tensor.mul, amax = Tensor.maximum, amin = Tensor.minimum }

-- The last write to a position wins, and in sorted order that one has combined all the others. Scatter would give
-- the overwritten ones a gradient too.
local function scatter_combined(target, dim, index, source, combine)
  local keys, order = index:long():sort(dim)
  local scanned = scan_runs(source:gather(dim, order), keys, dim, combine)
  local is_last = keys:ne(core.cat({ keys, axes.block(keys, dim, 1, -1) }, dim):split({ 1, keys:size(dim) }, dim)[2])
  return target:scatter(dim, keys, core.where(is_last, scanned, scanned:detach()))
end

-- Adds nothing, but gives each of the elements that equal a result an equal share of its gradient.
local function share_between_ties(result, own, takes_own, dim, index, source)
  local function gradient_only(x, is_tie) return core.where(is_tie:logical_and(x:isfinite()), x - x:detach(), 0) end
  local own_ties, ties = takes_own:logical_and(own:eq(result)), source:eq(result:gather(dim, index))
  local count = own_ties:float():scatter_add(dim, index, ties:float()):maximum(1)
  return result + gradient_only(own, own_ties):scatter_add(dim, index, gradient_only(source, ties)) / count
end

local function reduce_into(own, dim, index, source, reduce, include_self)
  local hits = core.zeros(own:shape(), "int64", own.device, 0):scatter_add(dim, index, 1)
  local takes_own = include_self and hits:ge(0) or hits:eq(0)
  if not COMBINE[reduce] then
    local sum = core.where(takes_own, own, 0):scatter_add(dim, index, source)
    if reduce == "sum" then return sum end
    return own:is_floating_point() and sum / (hits + takes_own:long()) or sum:floor_divide(hits + takes_own:long())
  end
  local combine = COMBINE[reduce]
  local function combined(first, rest)
    local scattered = scatter_combined(first, dim, index, rest, combine)
    return include_self and combine(first, core.where(hits:gt(0), scattered, reduce == "prod" and 1 or first))
      or scattered
  end
  if reduce == "prod" or not (own.requires_grad or source.requires_grad) then return combined(own, source) end
  return share_between_ties(combined(own:detach(), source:detach()), own, takes_own, dim, index, source)
end

local SCATTER_REDUCE = { include_self = { "boolean", true } }
schemas.register(SCATTER_REDUCE, "Tensor:scatter_reduce")

---As `scatter`, but what meets at a position is reduced. Without `include_self`, the old value there is left out.
---@param dim integer
---@param index moe.Tensor
---@param source moe.Tensor Of the shape of `index`.
---@param reduce "sum"|"mean"|"prod"|"amax"|"amin"
---@param options? { include_self: boolean? }
---@return moe.Tensor
function Tensor:scatter_reduce(dim, index, source, reduce, options)
  local o = check.options("scatter_reduce", SCATTER_REDUCE, options)
  check.value("scatter_reduce", "the reduction", { "sum", "mean", "prod", "amax", "amin" }, reduce)
  local shape = check.shape_text(check.value("scatter_reduce", "the index", "tensor", index):shape())
  local given = check.shape_text(check.value("scatter_reduce", "the source", "tensor", source):shape())
  if shape ~= given then check.fail("scatter_reduce: the index has shape %s, but the source %s", shape, given) end
  if source.dtype ~= self.dtype then
    check.fail("scatter_reduce: the source is %s, not %s", source.dtype, self.dtype)
  end
  local wide = self:is_floating_point() and "float32" or "int64"
  return reduce_into(self:to(wide), dim, index, source:to(wide), reduce, o.include_self):to(self.dtype)
end
