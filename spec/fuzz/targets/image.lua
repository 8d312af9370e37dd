-- PNG and JPEG files, with their Exif data.
local core = require "moe.core"
local fuzz = require "spec.fuzz.support"
local moe = require "moe"

-- Or nearly every change to a PNG file would end at a checksum.
local function with_checksums(png)
  local parts, at = { png:sub(1, 8) }, 9
  while at + 11 <= #png do
    local a, b, c, d = png:byte(at, at + 3)
    local last = at + 7 + ((a * 256 + b) * 256 + c) * 256 + d
    if last + 4 > #png then break end
    parts[#parts + 1] = png:sub(at, last) .. fuzz.big_endian(core.crc32(0, png:sub(at + 4, last)))
    at = last + 5
  end
  return table.concat(parts) .. png:sub(at)
end

local OPTIONS = { {}, { size = 4 }, { size = { 3, 32 }, fit = "stretch", channels = 1 } }

local function run(input)
  local options = OPTIONS[#input % #OPTIONS + 1]
  local path = fuzz.file("image", input:find("^\137PNG") and with_checksums(input) or input)
  local image, refusal = fuzz.try(moe.data.read_image, path, options)
  fuzz.expect(not image or #image == 1 or #image == 3, "an image is grey or has three colours")
  return image, refusal
end

local WORDS = { "IHDR", "PLTE", "tRNS", "IDAT", "zTXt", "iCCP", "Exif\0\0", "II*\0", "MM\0*", "\1\18", "Adobe" }
for marker in ("\192\193\194\201\202\196\208\218\219\221\225\238"):gmatch(".") do
  WORDS[#WORDS + 1] = "\255" .. marker
end

return { seeds = fuzz.samples("spec/fixtures/samples", "%.[pj][np]g$"), run = run, words = WORDS }
