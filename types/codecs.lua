---@meta moe.codecs
-- What bindings/codecs builds. It is private to lua/moe.

---Gives the pixels, height, width, channels and Exif orientation (0 for none), or nil and the cause.
---@alias moe.Decoder fun(bytes: string, min_side: integer?): string?, any, integer, integer, integer

---@class moe.codecs
---@field png moe.Decoder
---@field jpeg moe.Decoder
---@field encode_png fun(pixels: string, height: integer, width: integer, channels: integer): string?, string?
local codecs = {}

return codecs
