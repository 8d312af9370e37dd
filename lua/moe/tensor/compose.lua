-- Tensor methods that are a few of the runtime's operations put together.
local axes = require "moe.tensor.axes"
local check = require "moe.util.check"
local core = require "moe.core"
local dtypes = require "moe.tensor.dtypes"
local schemas = require "moe.util.schemas"

---@class moe.Tensor
local Tensor = core.Tensor

local BACKWARD = { retain_graph = { "boolean", false } }
schemas.register(BACKWARD, "Tensor:backward")

---Adds this tensor's gradient to the `grad` of each leaf that it came from.
---@param grad? moe.Tensor Needed unless the tensor has one element.
---@param options? { retain_graph: boolean? }
function Tensor:backward(grad, options)
  core.backward({ self }, { grad }, check.options("backward", BACKWARD, options).retain_graph)
end

---Lets go of the memory now rather than at the next collection. Views and a tape that need it keep it alive.
function Tensor:free() core.free(check.value("free", "the argument", "tensor", self)) end

---Sets every element to 0.
---@return moe.Tensor self
function Tensor:zero_() return self:fill_(0) end

---Whether its type is a float type.
---@return boolean
function Tensor:is_floating_point() return dtypes.traits[core.dtype(self)].kind == "float" end

---As float32.
---@return moe.Tensor
function Tensor:float() return self:to("float32") end

---As int64.
---@return moe.Tensor
function Tensor:long() return self:to("int64") end

---True where it is not 0.
---@return moe.Tensor
function Tensor:bool() return self:to("bool") end

-- Shapes

---A view with the last two dimensions swapped.
---@return moe.Tensor
function Tensor:t() return self:transpose(-2, -1) end

---Removes a dimension if its size is 1, or all such dimensions.
---@param dim? integer
---@return moe.Tensor
function Tensor:squeeze(dim)
  local only, shape = dim and axes.positive(self, dim), {}
  for d, size in ipairs(self:shape()) do
    if size ~= 1 or (only and d ~= only) then shape[#shape + 1] = size end
  end
  return self:view(shape)
end

---Merges the dimensions from `first` to `last`.
---@param first? integer
---@param last? integer
---@return moe.Tensor
function Tensor:flatten(first, last)
  if self:dim() == 0 then return self:view(1) end
  first, last = axes.positive(self, first or 1), axes.positive(self, last or -1)
  if first > last then check.fail("flatten: dimension %d comes after %d", first, last) end
  if first == last then return self end
  local shape = {}
  for d, size in ipairs(self:shape()) do
    if d > first and d <= last then
      shape[first] = shape[first] * size
    else
      shape[#shape + 1] = size
    end
  end
  return self:reshape(shape)
end

---Splits into at most `count` parts of equal length, but for the last.
---@param count integer
---@param dim? integer
---@return moe.Tensor[]
function Tensor:chunk(count, dim)
  check.value("chunk", "the count", "count", count)
  return self:split(math.max(1, math.ceil(self:size(dim or 1) / count)), dim)
end

---The slices along a dimension, without it.
---@param dim? integer
---@return moe.Tensor[]
function Tensor:unbind(dim)
  dim = dim or 1
  local slices = self:size(dim) > 0 and self:split(1, dim) or {}
  for i, slice in ipairs(slices) do
    slices[i] = slice:squeeze(dim)
  end
  return slices
end

---A copy that is reversed along these dimensions.
---@param ... integer The dimensions.
---@return moe.Tensor
function Tensor:flip(...)
  local flipped = self
  for i = 1, math.max(1, select("#", ...)) do
    local dim = check.value("flip", "a dimension", "integer", (select(i, ...)))
    flipped = flipped:index_select(dim, self:size(dim) - 1 - core.arange(self:size(dim), self.device))
  end
  return flipped
end

---Repeats each slice along a dimension.
---@param times integer
---@param dim? integer Without it, the tensor is flattened first.
---@return moe.Tensor
function Tensor:repeat_interleave(times, dim)
  if not dim then return self:flatten():repeat_interleave(times, 1) end
  dim = axes.positive(self, dim)
  local shape = self:shape()
  table.insert(shape, dim + 1, check.value("repeat_interleave", "times", "natural", times))
  return self:unsqueeze(dim + 1):expand(shape):flatten(dim, dim + 1)
end

-- Column minus row, for the last two dimensions.
local function diagonals(tensor)
  return core.arange(tensor:size(-1), tensor.device) - core.arange(tensor:size(-2), tensor.device):unsqueeze(2)
end

---Zeros above the diagonal, or above the one that many places to its right.
---@param diagonal? integer
---@return moe.Tensor
function Tensor:tril(diagonal) return core.where(diagonals(self):le(diagonal or 0), self, false) end

---Zeros below the diagonal, or below the one that many places to its right.
---@param diagonal? integer
---@return moe.Tensor
function Tensor:triu(diagonal) return core.where(diagonals(self):ge(diagonal or 0), self, false) end

-- Elementwise

---@return moe.Tensor
function Tensor:square() return self:mul(self) end

---@return moe.Tensor
function Tensor:reciprocal() return 1 / self end

---log(sigmoid(x)), without overflow.
---@return moe.Tensor
function Tensor:logsigmoid() return -(-self):softplus() end

---The point that lies the fraction `weight` of the way to `target`. It is exact at both ends.
---@param target moe.Tensor
---@param weight moe.Operand
---@return moe.Tensor
function Tensor:lerp(target, weight)
  if not self:is_floating_point() then check.fail("lerp: expected floats, got %s", self.dtype) end
  local start, finish = self:float(), check.value("lerp", "the target", "tensor", target):float()
  local way = finish - start
  if check.is_tensor(weight) then
    local share = (weight --[[@as moe.Tensor]]):float()
    return core.where(share:abs():lt(0.5), start + share * way, finish - (1 - share) * way):to(self.dtype)
  end
  check.value("lerp", "a weight that is no tensor", "number", weight)
  return (math.abs(weight --[[@as number]]) < 0.5 and start + weight * way or finish - (1 - weight) * way):to(
    self.dtype
  )
end

---Limits each element to the bounds that are given.
---@param low? number|moe.Tensor
---@param high? number|moe.Tensor
---@return moe.Tensor
function Tensor:clamp(low, high)
  if not low and not high then check.fail("clamp: give a lower bound, an upper bound or both") end
  local raised = low and self:maximum(low) or self
  return high and raised:minimum(high) or raised
end

---This tensor where `condition` is true, else `other`.
---@param condition moe.Tensor
---@param other moe.Operand
---@return moe.Tensor
function Tensor:where(condition, other) return core.where(condition, self, other) end

---A copy with `value` where the mask is true.
---@param mask moe.Tensor
---@param value moe.Operand
---@return moe.Tensor
function Tensor:masked_fill(mask, value) return core.where(mask, value, self) end

---@return moe.Tensor
function Tensor:isnan() return self:ne(self) end

---@return moe.Tensor
function Tensor:isinf() return self:abs():eq(math.huge) end

---@return moe.Tensor
function Tensor:isfinite() return self:abs():lt(math.huge) end

---@return moe.Tensor
function Tensor:logical_not() return self:eq(false) end

local function truth(name, other) return check.value(name, "the other operand", "tensor", other):bool() end

---@param other moe.Tensor
---@return moe.Tensor
function Tensor:logical_and(other) return self:bool():minimum(truth("logical_and", other)) end

---@param other moe.Tensor
---@return moe.Tensor
function Tensor:logical_or(other) return self:bool():maximum(truth("logical_or", other)) end

---@param other moe.Tensor
---@return moe.Tensor
function Tensor:logical_xor(other) return self:bool():ne(truth("logical_xor", other)) end

-- Reductions

---Whether some element is true, over these dimensions or all.
---@param dims? moe.Dims
---@param keepdim? boolean
---@return moe.Tensor
function Tensor:any(dims, keepdim) return self:bool():sum(dims, keepdim):gt(0) end

---Whether every element is true, over these dimensions or all.
---@param dims? moe.Dims
---@param keepdim? boolean
---@return moe.Tensor
function Tensor:all(dims, keepdim) return self:logical_not():sum(dims, keepdim):eq(0) end

---The variance, over these dimensions or all.
---@param dims? moe.Dims
---@param keepdim? boolean
---@param correction? number Taken from the count: 1, the default, gives the sample variance.
---@return moe.Tensor
function Tensor:var(dims, keepdim, correction)
  correction = check.value("var", "the correction", "number", correction or 1)
  local wide = self:float()
  local squares = ((wide - wide:mean(dims, true)) ^ 2):sum(dims, keepdim)
  local variance = squares / math.max(0, self:numel() / math.max(1, squares:numel()) - correction)
  return self:is_floating_point() and variance:to(self.dtype) or variance
end

---The square root of `var`.
---@param dims? moe.Dims
---@param keepdim? boolean
---@param correction? number
---@return moe.Tensor
function Tensor:std(dims, keepdim, correction) return self:var(dims, keepdim, correction):sqrt() end

---The p-norm. Its gradient at zero is zero.
---@param p? number 2 by default.
---@param dims? moe.Dims
---@param keepdim? boolean
---@return moe.Tensor
function Tensor:norm(p, dims, keepdim)
  p = check.value("norm", "p", "positive", p or 2)
  local sum = (self:float():abs() ^ p):sum(dims, keepdim)
  local zero = sum:eq(0)
  local norm = (sum:masked_fill(zero, 1) ^ (1 / p)):masked_fill(zero, 0)
  return self:is_floating_point() and norm:to(self.dtype) or norm
end

---Divides by the p-norm along a dimension, or by `eps` where that is larger.
---@param p? number 2 by default.
---@param dim? integer The last by default, for a vector or a matrix only.
---@param eps? number 1e-12 by default.
---@return moe.Tensor
function Tensor:normalize(p, dim, eps)
  if not dim and self:dim() > 2 then
    check.fail("normalize: give the dimension for shape %s", check.shape_text(self:shape()))
  end
  local wide = self:float()
  local unit = wide
    / wide:norm(p, dim or -1, true):maximum(check.value("normalize", "eps", "nonnegative", eps or 1e-12))
  return self:is_floating_point() and unit:to(self.dtype) or unit
end

---The ids that would sort it.
---@param dim? integer
---@param descending? boolean
---@return moe.Tensor
function Tensor:argsort(dim, descending) return (select(2, self:detach():sort(dim, descending))) end

---How often each id from 0 to `length` - 1 occurs. Other ids, such as -1 for no route, are skipped.
---@param length integer
---@return moe.Tensor
function Tensor:bincount(length) return core.ops.count_ids(self, length) end

---Whether two tensors have the same shape and values. It waits for the device.
---@param other moe.Tensor
---@return boolean
function Tensor:equal(other)
  check.value("equal", "the other operand", "tensor", other)
  return check.shape_text(self:shape()) == check.shape_text(other:shape()) and self:eq(other):all():item() == true
end

-- More changes in place

for _, name in ipairs { "clamp", "lerp", "masked_fill", "scatter", "scatter_add", "index_add" } do
  Tensor[name .. "_"] = function(self, ...) return self:copy_(Tensor[name](self, ...)) end
end

---Fills it with normal draws, standard by default.
---@param mean? number
---@param std? number
---@return moe.Tensor self
function Tensor:normal_(mean, std)
  mean = check.value("normal_", "the mean", "number", mean or 0)
  std = check.value("normal_", "std", "nonnegative", std or 1)
  return self:copy_(mean + std * core.randn(self:shape(), "float32", self.device, "shared"))
end

---Fills it with uniform draws, from [0, 1) by default.
---@param low? number
---@param high? number
---@return moe.Tensor self
function Tensor:uniform_(low, high)
  low = check.value("uniform_", "the lower bound", "number", low or 0)
  high = check.value("uniform_", "the upper bound", "number", high or 1)
  return self:copy_(low + (high - low) * core.rand(self:shape(), "float32", self.device, "shared"))
end
