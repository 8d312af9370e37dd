-- Resizing an image as Pillow does, which is what pretrained vision models were trained on.
local core = require "moe.core"

local resample = {}

local BAND_ELEMENTS = 2 ^ 20
local ONE = 2 ^ 22 -- Weights are fixed-point, so that each pixel rounds as in Pillow.

local function sinc(x) return x == 0 and 1 or math.sin(math.pi * x) / (math.pi * x) end

local function cubic(x)
  x = math.abs(x)
  return x < 1 and (1.5 * x - 2.5) * x * x + 1 or x < 2 and ((2.5 - 0.5 * x) * x - 4) * x + 2 or 0
end

local function hamming(x) return math.abs(x) < 1 and sinc(x) * (0.54 + 0.46 * math.cos(math.pi * x)) or 0 end

local NEAREST = 0

-- By their numbers in Pillow: Lanczos, bilinear, bicubic, box and Hamming.
local FILTERS = {
  { radius = 3, weight = function(x) return math.abs(x) < 3 and sinc(x) * sinc(x / 3) or 0 end },
  { radius = 1, weight = function(x) return math.max(0, 1 - math.abs(x)) end },
  { radius = 2, weight = cubic },
  { radius = 0.5, weight = function(x) return x > -0.5 and x <= 0.5 and 1 or 0 end },
  { radius = 1, weight = hamming },
}

---The values that `filter` may have.
resample.FILTERS = { NEAREST, 1, 2, 3, 4, 5 }

-- The position advances by repeated addition, whose rounding decides between two pixels that are equally near.
local function nearest_pixels(from, to)
  local ids, position = {}, from / to / 2
  for i = 1, to do
    ids[i], position = math.min(from - 1, math.floor(position)), position + from / to
  end
  return core.tensor(ids, "int64", "cpu")
end

local function fixed_point(weights)
  local total = 0
  for _, weight in ipairs(weights) do
    total = total + weight
  end
  for i, weight in ipairs(weights) do
    weights[i] = math.modf(weight / total * ONE + (weight < 0 and -0.5 or 0.5))
  end
end

-- The source pixels of each new pixel, and their weights: both [to, taps]. Shrinking widens the filter.
local function taps_of(filter, from, to)
  local stretch = math.max(1, from / to)
  local reach, step, ids, weights = filter.radius * stretch, 1 / stretch, {}, {}
  for i = 1, to do
    local centre = (i - 0.5) * (from / to)
    local first, after = math.max(0, math.floor(centre - reach + 0.5)), math.min(from, math.floor(centre + reach + 0.5))
    ids[i], weights[i] = {}, {}
    for tap = 1, math.min(from, 2 * math.ceil(reach) + 1) do
      local id = first + tap - 1
      ids[i][tap] = math.min(id, from - 1)
      weights[i][tap] = id < after and filter.weight((id - centre + 0.5) * step) or 0
    end
    fixed_point(weights[i])
  end
  return core.tensor(ids, "int64", "cpu"), core.tensor(weights, "int32", "cpu")
end

-- Resizes the last dimension, in bands of rows so that a photograph is never widened all at once.
local function resize_rows(pixels, to, filter)
  if pixels:size(3) == to then return pixels end
  if filter == NEAREST then return pixels:index_select(3, nearest_pixels(pixels:size(3), to)) end
  local ids, weights = taps_of(FILTERS[filter], pixels:size(3), to)
  local bands = pixels:split(math.ceil(BAND_ELEMENTS / ids:numel()), 2)
  for i, band in ipairs(bands) do
    local taps = band:index_select(3, ids:flatten()):to("int32"):view(#band, band:size(2), to, -1)
    bands[i] = ((taps * weights):sum(4) + ONE / 2):floor_divide(ONE):clamp(0, 255):to("uint8")
  end
  return core.cat(bands, 2)
end

local function resize_columns(pixels, to, filter)
  local turned = pixels:transpose(2, 3)
  return resize_rows(turned, to, filter):transpose(2, 3)
end

---Each of the two passes rounds and clips to bytes, so their order matters. As in Pillow 13, the width changes first
---unless the height shrinks by more than twice as many pixels.
---@param pixels moe.Tensor uint8 [channels, height, width], on the CPU.
---@param height integer
---@param width integer
---@param filter integer One of `resample.FILTERS`.
---@return moe.Tensor
function resample.resize(pixels, height, width, filter)
  if pixels:size(2) - height > 2 * math.max(0, pixels:size(3) - width) then
    return resize_rows(resize_columns(pixels, height, filter), width, filter)
  end
  return resize_columns(resize_rows(pixels, width, filter), height, filter)
end

return resample
