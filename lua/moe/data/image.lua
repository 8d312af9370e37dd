-- One PNG or JPEG file as a tensor.
local check = require "moe.util.check"
local core = require "moe.core"
local files = require "moe.formats.files"
local png = require "moe.formats.png"
local schemas = require "moe.util.schemas"

local image = {}

local BAND_PIXELS, MAX_SIDE = 2 ^ 20, 2 ^ 13
local LUMA = { 0.299, 0.587, 0.114 }

-- For each Exif orientation, the dimensions to flip. Above 4, height and width are swapped first.
local FLIPS = { [2] = { 2 }, [3] = { 1, 2 }, [4] = { 1 }, [6] = { 2 }, [7] = { 1, 2 }, [8] = { 1 } }

local function upright(pixels, orientation)
  if orientation > 4 then pixels = pixels:transpose(1, 2) end
  return FLIPS[orientation] and pixels:flip(unpack(FLIPS[orientation])) or pixels
end

-- The format is told by content, since extensions are often wrong. Gives uint8 [height, width, channels].
local function decode(path, min_side)
  local bytes = files.read(path)
  local format = bytes:sub(1, 4) == "\137PNG" and "png" or bytes:sub(1, 2) == "\255\216" and "jpeg"
  if not format then check.fail("%s is %s", path, bytes == "" and "empty" or "neither a PNG nor a JPEG file") end
  local pixels, height, width, channels, orientation = png.codecs()[format](bytes, min_side)
  if not pixels then check.fail("%s cannot be read as a %s file: %s", path, tostring(format):upper(), height) end
  return upright(core.decode(pixels, "U8", { height, width, channels }, "cpu"), orientation)
end

-- Float32 [channels, rows, width], with what is transparent laid over the background.
local function flattened(band, channels, background)
  local planes, has_alpha = band:permute(3, 1, 2):float(), band:size(3) % 2 == 0
  local colors = planes:narrow(1, 1, has_alpha and #planes - 1 or #planes)
  if has_alpha then colors = background + (colors - background) * planes[-1] / 255 end
  if channels == 1 and #colors == 3 then
    return (colors * core.tensor(LUMA, "float32", "cpu"):view(3, 1, 1)):sum(1, true)
  end
  return colors
end

-- The matrix [to, from] of a triangle filter that takes the middle `span` of `from` pixels to `to` pixels.
local function resampler(from, span, to)
  local centres = (core.arange(to, "cpu") + 0.5) * (span / to) + ((from - span) / 2 - 0.5)
  local weights = (1 - (core.arange(from, "cpu") - centres:unsqueeze(2)):abs() / math.max(1, span / to)):relu()
  return weights / weights:sum(2, true)
end

---@class moe.ImageOptions
---@field size? integer|integer[] The side of a square, or { height, width }.
---@field fit? string How another shape becomes that one: by cutting off the edges, or by stretching.
---@field channels? integer 1 for grey and 3 for colour. By default, as in the file.
---@field background? integer The grey, from 0 to 255, that shows through transparent pixels.

---@type moe.Schema
image.OPTIONS = {
  size = { "any" },
  fit = { { "crop", "stretch" }, "crop" },
  channels = { { 1, 3 } },
  background = { "natural", 255 },
}
schemas.register(image.OPTIONS, "moe.data.read_image")

local function size_of(o)
  local size = type(o.size) == "table" and o.size or { o.size, o.size }
  for d = 1, 2 do
    if check.value("read_image", "size", "count", size[d]) > MAX_SIDE then
      check.fail("read_image: size must be at most %d, not %d", MAX_SIDE, size[d])
    end
  end
  return size[1], size[2]
end

---Reads a PNG or JPEG file of any kind, and applies its Exif orientation.
---@param path string
---@param options? moe.ImageOptions
---@return moe.Tensor image uint8 [channels, height, width], on the CPU.
function image.read(path, options)
  local o = check.options("read_image", image.OPTIONS, options)
  if o.background > 255 then check.fail("read_image: background must be at most 255, not %d", o.background) end
  -- Twice the size, so that our filter rather than the decoder's does the last halving.
  local pixels = decode(check.value("read_image", "the path", "string", path), o.size and 2 * math.max(size_of(o)))
  local from_height, from_width = unpack(pixels:shape())
  local height, width = from_height, from_width
  if o.size then
    height, width = size_of(o)
  end
  local resized, scale =
    height ~= from_height or width ~= from_width, math.min(from_height / height, from_width / width)
  local columns = resized and resampler(from_width, o.fit == "crop" and scale * width or from_width, width):t()
  local bands = pixels:split(math.ceil(BAND_PIXELS / from_width)) -- A photograph in floats would take a gigabyte.
  for i, band in ipairs(bands) do
    bands[i] = flattened(band, o.channels, o.background)
    bands[i] = columns and bands[i]:matmul(columns) or bands[i]:round():to("uint8")
  end
  local planes = core.cat(bands, 2)
  if resized then
    planes = resampler(from_height, o.fit == "crop" and scale * height or from_height, height)
      :matmul(planes)
      :round()
      :clamp(0, 255)
  end
  return planes:to("uint8"):expand(o.channels or #planes, -1, -1):contiguous()
end

---Writes a PNG file.
---@param path string
---@param picture moe.Tensor uint8 [channels, height, width]: grey or RGB, with or without alpha.
function image.write_png(path, picture)
  check.value("write_png", "the path", "string", path)
  check.value("write_png", "the image", "tensor", picture)
  if picture.dtype ~= "uint8" or picture:dim() ~= 3 or #picture > 4 or picture:numel() == 0 then
    check.fail(
      "write_png: the image must be uint8 [1 to 4 channels, height, width], not %s %s",
      picture.dtype,
      check.shape_text(picture:shape())
    )
  end
  files.replace(path, png.encode(picture))
end

return image
