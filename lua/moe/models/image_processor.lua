-- What the image processors of transformers do to an image: resize, crop, rescale, normalize and pad.
local check = require "moe.util.check"
local core = require "moe.core"
local image = require "moe.data.image"
local resample = require "moe.data.resample"

local image_processor = {}

local OWNER, MAX_PIXELS, MAX_SIDE = "preprocessor_config", 2 ^ 26, 2 ^ 16

local OPTIONS = {
  do_resize = { "boolean", true },
  size = { "any" },
  default_to_square = { "boolean", true },
  resample = { resample.FILTERS, 2 },
  do_center_crop = { "boolean", false },
  crop_size = { "any" },
  do_rescale = { "boolean", true },
  rescale_factor = { "number", 1 / 255 },
  do_normalize = { "boolean", true },
  image_mean = { "any", 0.5 },
  image_std = { "any", 0.5 },
  do_pad = { "boolean", false },
  pad_size = { "any" },
}

local CLIP = {
  resample = 3,
  size = { shortest_edge = 224 },
  default_to_square = false,
  do_center_crop = true,
  crop_size = 224,
  image_mean = { 0.48145466, 0.4578275, 0.40821073 },
  image_std = { 0.26862954, 0.26130258, 0.27577711 },
}

-- The classes that differ in little but their defaults.
local CLASSES = {
  ViT = { size = 224 },
  DeiT = { resample = 3, size = 256, do_center_crop = true, crop_size = 224 },
  Beit = { resample = 3, size = 224, crop_size = 224 },
  Bit = CLIP,
  CLIP = CLIP,
}

-- Images are always read with the model's number of channels, whatever do_convert_rgb says.
local OTHER_KEYS = check.set [[
  image_processor_type feature_extractor_type processor_class _processor_class _valid_processor_keys use_square_size
  do_convert_rgb do_reduce_labels reduce_labels data_format input_data_format device return_tensors disable_grouping
  image_seq_length transformers_version
]]

---Warns of the keys that transformers does not read either.
---@param owner string
---@param settings table
function image_processor.warn_of_unknown(owner, settings)
  for _, key in ipairs(check.sorted_keys(settings)) do
    if not (OPTIONS[key] or OTHER_KEYS[key]) then
      check.warn(("%s: the unknown key %s has no effect"):format(owner, check.describe(key)))
    end
  end
end

local function class_of(settings)
  local key = settings.image_processor_type and "image_processor_type" or "feature_extractor_type"
  local name = check.value(OWNER, key, "string", settings[key] or "ViTImageProcessor")
  local class = name:gsub("Fast$", ""):gsub("Pil$", ""):gsub("ImageProcessor$", ""):gsub("FeatureExtractor$", "")
  if CLASSES[class] then return class end
  local known = table.concat(check.sorted_keys(CLASSES), ", ")
  return check.fail("%s: %s = %s is not supported; those of %s are", OWNER, key, check.describe(name), known)
end

---The settings with the model's own size, where they give none and nothing is cropped.
---@param settings table
---@param height integer
---@param width integer
---@return table
function image_processor.with_size(settings, height, width)
  if settings.size or settings.do_center_crop or class_of(settings) ~= "ViT" then return settings end
  return check.merge(settings, { size = { height = height, width = width } })
end

-- False stands for null, which switches a step off, and takes away the default of the class.
local function options_of(settings)
  local class = class_of(settings)
  local given = check.merge(CLASSES[class])
  for name in pairs(OPTIONS) do
    if settings[name] ~= nil then given[name] = settings[name] end
    if given[name] == false and OPTIONS[name][1] ~= "boolean" then given[name] = nil end
  end
  if class == "CLIP" and settings.use_square_size then
    given.size = { height = CLIP.size.shortest_edge, width = CLIP.size.shortest_edge }
  end
  if class == "Beit" then given.do_pad = false end -- Its processor has no such step.
  return check.options(OWNER, OPTIONS, given)
end

-- A size as a table of named edges, and those names in order. Older files have a number or a pair.
local function edges_of(name, size, is_square)
  if type(size) ~= "table" then
    check.value(OWNER, name, "count", size)
    size = is_square and { height = size, width = size } or { shortest_edge = size }
  elseif size[1] then
    size = { height = size[1], width = size[2] }
  end
  local names = {}
  for _, edge in ipairs(check.sorted_keys(size)) do
    names[#names + 1] = size[edge] and check.value(OWNER, ("%s.%s"):format(name, edge), "count", size[edge]) and edge
      or nil
  end
  return size, table.concat(names, " and ")
end

local function within_limits(name, height, width)
  if math.min(height, width) < 1 or math.max(height, width) > MAX_SIDE or height * width > MAX_PIXELS then
    local text = "%s: %s gives %.0f by %.0f pixels, but a side must be from 1 to %d and the area at most %d"
    check.fail(text, OWNER, name, height, width, MAX_SIDE, MAX_PIXELS)
  end
  return height, width
end

local function height_and_width(name, value)
  local size, form = edges_of(name, value, true)
  if form ~= "height and width" then check.fail("%s: %s must have a height and a width", OWNER, name) end
  return within_limits(name, size.height, size.width)
end

local function round_half_to_even(x) return x % 2 == 0.5 and math.floor(x) or math.floor(x + 0.5) end

-- The new lengths of the short side and the long one.
local function by_shortest_edge(size, short, long)
  local exact = size.shortest_edge
  if long / short * exact > (size.longest_edge or math.huge) then exact = size.longest_edge * short / long end
  local new_short = round_half_to_even(exact)
  return new_short, new_short == short and long or math.floor(exact * long / short)
end

local function resized_shape(o, height, width)
  local size, form = edges_of("size", o.size, o.default_to_square)
  if form == "height and width" then return size.height, size.width end
  if form == "max_height and max_width" then
    local scale = math.min(size.max_height / height, size.max_width / width)
    return math.floor(height * scale), math.floor(width * scale)
  end
  if form ~= "shortest_edge" and form ~= "longest_edge and shortest_edge" then
    check.fail("%s: a size with %s is not supported", OWNER, form == "" and "no edge" or form)
  end
  local short, long = by_shortest_edge(size, math.min(height, width), math.max(height, width))
  if width < height then return long, short end
  return short, long
end

-- The `length` positions along `dim` from `first`, which counts from 0. Those outside the image are zeros.
local function window(pixels, dim, first, length)
  local shape, from, after = pixels:shape(), math.max(first, 0), math.min(first + length, pixels:size(dim))
  shape[dim] = length
  local result = core.zeros(shape, pixels.dtype, pixels.device, 0)
  result:narrow(dim, from - first + 1, after - from):copy_(pixels:narrow(dim, from + 1, after - from))
  return result
end

local function center_crop(pixels, ...)
  for i, length in ipairs { ... } do
    pixels = window(pixels, i + 1, math.floor((pixels:size(i + 1) - length) / 2), length)
  end
  return pixels
end

local function pad(pixels, height, width)
  if height < pixels:size(2) or width < pixels:size(3) then
    check.fail("%s: pad_size is smaller than the image of %d by %d", OWNER, pixels:size(2), pixels:size(3))
  end
  return window(window(pixels, 2, 0, height), 3, 0, width)
end

local function by_channel(name, values, channels)
  values = type(values) == "table" and values or { values }
  if #values ~= 1 and #values ~= channels then
    check.fail("%s: %s has %d values, but the image has %d channels", OWNER, name, #values, channels)
  end
  for _, value in ipairs(values) do
    check.value(OWNER, name, "number", value)
  end
  return core.tensor(values, "float32", "cpu"):view(-1, 1, 1)
end

---@param settings table As in preprocessor_config.json.
---@param path string
---@param channels integer
---@return moe.Tensor pixels float32 [channels, height, width], on the CPU.
function image_processor.apply(settings, path, channels)
  local o, pixels = options_of(settings), image.read(path, { channels = channels })
  if o.do_resize then
    local height, width = within_limits("size", resized_shape(o, pixels:size(2), pixels:size(3)))
    pixels = resample.resize(pixels, height, width, o.resample)
  end
  if o.do_center_crop then pixels = center_crop(pixels, height_and_width("crop_size", o.crop_size)) end
  pixels = pixels:float()
  if o.do_rescale then pixels = pixels * o.rescale_factor end
  if o.do_normalize then
    pixels = (pixels - by_channel("image_mean", o.image_mean, channels))
      / by_channel("image_std", o.image_std, channels)
  end
  return o.do_pad and o.pad_size and pad(pixels, height_and_width("pad_size", o.pad_size)) or pixels
end

return image_processor
