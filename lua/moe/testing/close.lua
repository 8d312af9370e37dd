-- Comparing tensors, and saying how they differ.
local check = require "moe.util.check"
local core = require "moe.core"
local dtypes = require "moe.tensor.dtypes"
local schemas = require "moe.util.schemas"

local close = {}

local SHOWN = 5

-- The rtol and atol that PyTorch has for a type. Below float32, rtol is about twice the type's epsilon.
local function tolerances(dtype)
  if dtypes.is_low_precision(dtype) then return 2.048 * dtypes.epsilon(dtype), 1e-5 end
  if dtype == "float32" then return 1.3e-6, 1e-5 end
  return 0, 0
end

---@class moe.CloseOptions
---@field rtol? number By default 1.3e-6 for float32, 0.016 if either side is bfloat16, and 0 for integers.
---@field atol? number By default 1e-5 for floats, and 0 for integers.
---@field equal_nan? boolean Whether NaN matches NaN.

---@type moe.Schema
close.OPTIONS = { rtol = { "nonnegative" }, atol = { "nonnegative" }, equal_nan = { "boolean", false } }
schemas.register(close.OPTIONS, "moe.testing.assert_close")

local function is_float(value) return check.is_tensor(value) and value:is_floating_point() end

-- Plain values that meet integers keep all their digits, if they are whole.
local function as_tensor(value, other)
  if check.is_tensor(value) then return value:detach():to("cpu") end
  if type(value) ~= "table" and type(value) ~= "number" and type(value) ~= "boolean" then
    check.fail("close: expected a tensor, a number or nested lists, got %s", check.describe(value))
  end
  local whole, integers = pcall(core.tensor, value, "int64", "cpu")
  return whole and not is_float(other) and integers or core.tensor(value, "float32", "cpu")
end

---The subscript of element `id` of a shape, as it would be typed.
---@param shape integer[]
---@param id integer
---@return string
function close.subscript(shape, id)
  local positions = {}
  for d = #shape, 1, -1 do
    positions[d], id = id % shape[d] + 1, math.floor(id / shape[d])
  end
  return #shape > 1 and "[{ " .. table.concat(positions, ", ") .. " }]" or check.shape_text(positions)
end

local function worst_lines(actual, expected, gaps, wrong, shape)
  local _, ids = gaps:where(wrong, -1):topk(math.min(SHOWN, wrong:sum():item()))
  local lines, pattern = {}, is_float(actual) and "%.9g" or "%.0f"
  for i, id in ipairs(ids:totable()) do
    local line = ("  %%s is %s, expected %s (off by %%.3g)"):format(pattern, pattern)
    lines[i] = line:format(close.subscript(shape, id), actual:at(id):item(), expected:at(id):item(), gaps:at(id):item())
  end
  return table.concat(lines, "\n")
end

---Says how two values differ, or returns nil if they are close.
---@param actual any
---@param expected any
---@param o moe.CloseOptions
---@return string?
function close.difference(actual, expected, o)
  actual, expected = as_tensor(actual, expected), as_tensor(expected, actual)
  local shape = actual:shape()
  if check.shape_text(shape) ~= check.shape_text(expected:shape()) then
    return ("the shape is %s, expected %s"):format(check.shape_text(shape), check.shape_text(expected:shape()))
  end
  local coarsest = (dtypes.is_low_precision(actual.dtype) or not is_float(expected)) and actual.dtype or expected.dtype
  local defaults, wide = { tolerances(coarsest) }, dtypes.traits[coarsest].kind == "float" and "float32" or "int64"
  local rtol, atol = o.rtol or defaults[1], o.atol or defaults[2]
  actual, expected = actual:to(wide):flatten(), expected:to(wide):flatten()
  local gaps = (actual - expected):abs():float()
  local right =
    gaps:le(atol + rtol * expected:float():abs()):logical_and(gaps:isfinite()):logical_or(actual:eq(expected))
  local wrong = (o.equal_nan and right:logical_or(actual:isnan():logical_and(expected:isnan())) or right):logical_not()
  if not wrong:any():item() then return nil end
  local text = "%d of %d elements differ by more than %g + %g * |expected|; the worst:\n%s"
  return text:format(wrong:sum():item(), #wrong, atol, rtol, worst_lines(actual, expected, gaps, wrong, shape))
end

return close
