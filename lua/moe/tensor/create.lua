-- Making tensors, and the random streams behind some of them.
local check = require "moe.util.check"
local core = require "moe.core"
local schemas = require "moe.util.schemas"

---@class moe.create
local create = {}

---@class moe.TensorOptions
---@field dtype? moe.DType float32, bfloat16, int64, int32, uint8 or bool.
---@field device? string cpu, cuda or cuda:N; by default the default device.
---@field requires_grad? boolean

---@class moe.RandomOptions: moe.TensorOptions
---@field seed? integer Draw from this seed alone, and leave the streams as they are.

local OPTIONS = { dtype = { "string" }, device = { "string" }, requires_grad = { "boolean", false } }
schemas.register(
  OPTIONS,
  "moe.tensor",
  "moe.full",
  "moe.zeros",
  "moe.ones",
  "moe.empty",
  "moe.zeros_like",
  "moe.ones_like",
  "moe.arange",
  "moe.eye"
)
local RANDOM_OPTIONS = check.merge(OPTIONS, { seed = { "integer" } })
schemas.register(RANDOM_OPTIONS, "moe.rand", "moe.randn", "moe.randint", "moe.randperm")

local function finish(tensor, options) return options.requires_grad and tensor:requires_grad_() or tensor end

---A tensor from a number, a boolean or nested lists of them. Numbers are float32 unless `dtype` says otherwise.
---@param values number|boolean|table
---@param options? moe.TensorOptions
---@return moe.Tensor
function create.tensor(values, options)
  local o = check.options("tensor", OPTIONS, options)
  return finish(core.tensor(values, o.dtype, o.device), o)
end

local function filled(name, shape, value, options)
  local o = check.options(name, OPTIONS, options)
  return finish(core[name](shape, o.dtype or (type(value) == "boolean" and "bool" or "float32"), o.device, value), o)
end

---A tensor with one value throughout.
---@param shape integer[]
---@param value number|boolean
---@param options? moe.TensorOptions
---@return moe.Tensor
function create.full(shape, value, options) return filled("full", shape, value, options) end

---A tensor of zeros.
---@param shape integer[]
---@param options? moe.TensorOptions
---@return moe.Tensor
function create.zeros(shape, options) return filled("zeros", shape, 0, options) end

---A tensor of ones.
---@param shape integer[]
---@param options? moe.TensorOptions
---@return moe.Tensor
function create.ones(shape, options) return filled("ones", shape, 1, options) end

---A tensor whose elements are whatever its memory held.
---@param shape integer[]
---@param options? moe.TensorOptions
---@return moe.Tensor
function create.empty(shape, options) return filled("empty", shape, nil, options) end

local function like(name, tensor, options)
  check.value(name, "the argument", "tensor", tensor)
  local defaults = { dtype = { "string", tensor.dtype }, device = { "string", tensor.device } }
  return tensor:shape(), check.options(name, check.merge(OPTIONS, defaults), options)
end

---Zeros with the shape, type and device of another tensor.
---@param tensor moe.Tensor
---@param options? moe.TensorOptions
---@return moe.Tensor
function create.zeros_like(tensor, options) return create.zeros(like("zeros_like", tensor, options)) end

---Ones with the shape, type and device of another tensor.
---@param tensor moe.Tensor
---@param options? moe.TensorOptions
---@return moe.Tensor
function create.ones_like(tensor, options) return create.ones(like("ones_like", tensor, options)) end

---`arange(stop)` or `arange(start, stop [, step])`, without `stop` itself, and then the options. It gives int64 if all
---the numbers are whole.
---@param ... number|moe.TensorOptions
---@return moe.Tensor
function create.arange(...)
  local numbers = { ... }
  local o = check.options("arange", OPTIONS, type(numbers[#numbers]) == "table" and table.remove(numbers) or nil)
  if #numbers > 3 then check.fail("arange: expected no more arguments, got %s", check.describe(numbers[4])) end
  if #numbers < 2 then numbers = { 0, numbers[1] } end
  local start, stop, step = numbers[1], numbers[2], numbers[3] or 1
  for _, number in ipairs { start or false, stop or false, step } do
    check.value("arange", "a bound or step", "number", number)
  end
  if step == 0 then check.fail("arange: the step must not be 0") end
  local values = core.arange(math.max(0, math.ceil((stop - start) / step)), o.device)
  if step ~= 1 then values = values * step end
  if start ~= 0 then values = values + start end
  return finish(values:to(o.dtype or (stop % 1 ~= 0 and "float32" or values.dtype)), o)
end

---The identity matrix.
---@param size integer
---@param options? moe.TensorOptions
---@return moe.Tensor
function create.eye(size, options)
  local o = check.options("eye", OPTIONS, options)
  local ids = core.arange(size, o.device)
  return finish(ids:eq(ids:unsqueeze(2)):to(o.dtype or "float32"), o)
end

local function drawn(name, dtype, shape, options, limit)
  local o = check.options(name, RANDOM_OPTIONS, options)
  return finish(core[name](shape, o.dtype or dtype, o.device, o.seed or "shared", limit), o)
end

---Uniform in [0, 1).
---@param shape integer[]
---@param options? moe.RandomOptions
---@return moe.Tensor
function create.rand(shape, options) return drawn("rand", "float32", shape, options) end

---Standard normal.
---@param shape integer[]
---@param options? moe.RandomOptions
---@return moe.Tensor
function create.randn(shape, options) return drawn("randn", "float32", shape, options) end

---Integers from 0 to `high` - 1.
---@param high integer
---@param shape integer[]
---@param options? moe.RandomOptions
---@return moe.Tensor
function create.randint(high, shape, options) return drawn("randint", "int64", shape, options, high) end

---The ids 0 to `count` - 1 in random order.
---@param count integer
---@param options? moe.RandomOptions
---@return moe.Tensor
function create.randperm(count, options)
  local o = check.options("randperm", RANDOM_OPTIONS, options)
  check.value("randperm", "the count", "natural", count)
  local keys = core.randint({ count }, "int64", o.device, o.seed or "shared", 2 ^ 53)
  return finish(keys:argsort():to(o.dtype or "int64"), o)
end

return create
