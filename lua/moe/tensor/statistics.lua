-- Tensor methods that are built on sorting and searching.
local axes = require "moe.tensor.axes"
local check = require "moe.util.check"
local core = require "moe.core"
local schemas = require "moe.util.schemas"

---@class moe.Tensor
local Tensor = core.Tensor

local function same_leading_shape(a, b)
  return b:dim() > 0 and check.shape_text(axes.shape_with(a, -1, 0)) == check.shape_text(axes.shape_with(b, -1, 0))
end

local SEARCHSORTED = { right = { "boolean", false } }
schemas.register(SEARCHSORTED, "Tensor:searchsorted")

---For each value, how many elements of this sorted tensor are below it, or with `right` not above it. Unless it is a
---vector, each of its rows is searched for the same row of the values.
---@param values moe.Operand
---@param options? { right: boolean? }
---@return moe.Tensor ids
function Tensor:searchsorted(values, options)
  local right, sorted, size = check.options("searchsorted", SEARCHSORTED, options).right, self:detach(), self:size(-1)
  if not check.is_tensor(values) then
    ---@cast values number
    local is_whole = check.value("searchsorted", "a value that is no tensor", "number", values) % 1 == 0
    values = core.full({}, is_whole and not self:is_floating_point() and "int64" or "float32", self.device, values)
  end
  ---@cast values moe.Tensor
  if self:dim() > 1 and not same_leading_shape(self, values) then
    local shapes = { check.shape_text(self:shape()), check.shape_text(values:shape()) }
    check.fail("searchsorted: shapes %s and %s differ before their last dimension", unpack(shapes))
  end
  local wanted = self:dim() == 1 and values:detach():flatten() or values:detach()
  local count, stride = core.zeros(wanted:shape(), "int64", self.device, 0), 2 ^ (select(2, math.frexp(size)) - 1)
  while stride >= 1 do
    local further = (count + stride):minimum(size)
    local last = sorted:gather(-1, further - 1)
    local passes = (right and last:le(wanted) or last:lt(wanted)):logical_or(wanted:isnan())
    count, stride = core.where(passes, further, count), stride / 2
  end
  return count:view(values:shape())
end

local function round_to_even(x) return x % 1 == 0.5 and 2 * math.floor(x / 2 + 0.5) or math.floor(x + 0.5) end

-- From a fractional id in the sorted elements to the one to read.
local INTERPOLATIONS = {
  linear = function(id) return id end,
  lower = math.floor,
  higher = math.ceil,
  nearest = round_to_even,
  midpoint = function(id) return (math.floor(id) + math.ceil(id)) / 2 end,
}

local QUANTILE = { interpolation = { check.sorted_keys(INTERPOLATIONS), "linear" } }
schemas.register(QUANTILE, "Tensor:quantile")

---The value below which the fraction `q` of the elements lie, along a dimension or of all. It is NaN if one of them is.
---@param q number|number[]|moe.Tensor Several give a new first dimension. A tensor is read, which waits for its device.
---@param dim? integer
---@param keepdim? boolean
---@param options? { interpolation: string? }
---@return moe.Tensor
function Tensor:quantile(q, dim, keepdim, options)
  local place_of = INTERPOLATIONS[check.options("quantile", QUANTILE, options).interpolation]
  if keepdim ~= nil then check.value("quantile", "keepdim", "boolean", keepdim) end
  local sorted, along = (dim and self or self:flatten()):float():sort(dim or 1), dim or 1
  local size, results = sorted:size(along), {}
  if size == 0 then check.fail("quantile: there are no elements") end
  local fractions = check.is_tensor(q) and (q --[[@as moe.Tensor]]):totable() or q
  local largest = sorted:narrow(along, size, 1)
  local shape = largest:sum(along, keepdim):shape()
  for d = 1, keepdim and not dim and self:dim() or 0 do
    shape[d] = 1
  end
  for i, fraction in ipairs(type(fractions) == "table" and fractions or { fractions or false }) do
    local id = place_of(check.value("quantile", "q", "fraction", fraction) * (size - 1))
    local value = sorted:narrow(along, math.floor(id) + 1, 1)
    if id % 1 > 0 then value = value:lerp(sorted:narrow(along, math.ceil(id) + 1, 1), id % 1) end
    results[i] = core.where(largest:isnan(), largest, value):view(shape):unsqueeze(1)
  end
  local result = type(fractions) == "table" and core.cat(results) or results[1]:squeeze(1)
  return self:is_floating_point() and result:to(self.dtype) or result
end

local UNIQUE = { return_inverse = { "boolean", false }, return_counts = { "boolean", false } }
schemas.register(UNIQUE, "Tensor:unique")

---The distinct values in rising order. It waits for the device.
---@param options? { return_inverse: boolean?, return_counts: boolean? }
---@return moe.Tensor values
---@return moe.Tensor ... Those asked for: each element's id among the values, and how often each value occurs.
function Tensor:unique(options)
  local o = check.options("unique", UNIQUE, options)
  local sorted, order = self:detach():flatten():sort(1)
  local is_first = sorted:ne(sorted:roll(1)):logical_or(core.arange(#sorted, self.device):eq(0))
  local results, ids = { sorted[is_first] }, is_first:long():cumsum(1) - 1
  if o.return_inverse then table.insert(results, ids:scatter(1, order, ids):view(self:shape())) end
  if o.return_counts then table.insert(results, ids:bincount(#results[1])) end
  return unpack(results)
end

-- A draw that rounds up to the total would pass the last id that has a chance.
local function draw_with_replacement(chances, count, source)
  local bounds = chances:cumsum(-1)
  local total = bounds:narrow(-1, bounds:size(-1), 1)
  local draws = core.rand(axes.shape_with(chances, -1, count), "float32", chances.device, source) * total
  return bounds:searchsorted(draws, { right = true }):minimum(bounds:searchsorted(total))
end

-- Each id arrives after an exponential time whose rate is its chance, and the first ones to arrive are taken.
local function draw_without_replacement(chances, count, source)
  local times = -(-core.rand(chances:shape(), "float32", chances.device, source)):log1p()
  return (select(2, core.where(chances:gt(0), chances:log() - times:log(), -math.huge):topk(count, -1)))
end

local MULTINOMIAL = { replacement = { "boolean", false }, seed = { "natural" } }
schemas.register(MULTINOMIAL, "Tensor:multinomial")

---Draws ids along the last dimension, with chances in proportion to the elements. A row with a negative or non-finite
---element, or too few above 0, is an error on the CPU. A GPU does not wait to find out, and gives -1 for that row.
---@param count integer
---@param options? { replacement: boolean?, seed: integer? }
---@return moe.Tensor ids [..., count]
function Tensor:multinomial(count, options)
  local o, chances = check.options("multinomial", MULTINOMIAL, options), self:detach():float()
  local needed = check.value("multinomial", "the count", "count", count)
  if o.replacement then needed = 1 end
  if needed > self:size(-1) then check.fail("multinomial: cannot draw %d of %d ids", needed, self:size(-1)) end
  local is_valid = chances:ge(0):logical_and(chances:isfinite()):all(-1, true)
  is_valid = is_valid:logical_and(chances:gt(0):sum(-1, true):ge(needed))
  if self.device == "cpu" and not is_valid:all():item() then
    check.fail("multinomial: each row's chances must be finite and not negative, with at least %d above 0", needed)
  end
  local draw = o.replacement and draw_with_replacement or draw_without_replacement
  return core.where(is_valid, draw(chances, count, o.seed or "shared"), -1)
end
