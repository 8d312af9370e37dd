-- Writing PNG files, through libpng.
local check = require "moe.util.check"
local core = require "moe.core"

local png = {}

---Whether the libraries for images are there.
---@return boolean
function png.is_available() return (pcall(require, "moe.codecs")) end

---@return moe.codecs
function png.codecs()
  if not png.is_available() then
    check.fail("images need libpng, libjpeg and libexif; `moe doctor` says what is missing")
  end
  return (require "moe.codecs")
end

---@param image moe.Tensor uint8 [channels, height, width]
---@return string
function png.encode(image)
  local channels, height, width = unpack(image:shape())
  local bytes, cause = png.codecs().encode_png((core.encode(image:permute(2, 3, 1))), height, width, channels)
  return bytes or check.fail("the image cannot be written as a PNG file: %s", cause) --[[@as string]]
end

return png
