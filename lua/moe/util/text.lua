-- Users' text and numbers on their way into a page, a file or a terminal.
local core = require "moe.core"

local text = {}

text.REPLACEMENT = "\239\191\189"

---Valid UTF-8: a stray byte, or a character that is cut short, becomes U+FFFD.
---@param bytes string
---@return string
function text.lossy(bytes) return core.repair_utf8(bytes) end

---Valid UTF-8 on one line: a stray byte becomes U+FFFD, and a control character a space.
---@param value any
---@return string
function text.printable(value) return text.lossy((tostring(value):gsub("[%z\1-\31\127]", " "))) end

local ENTITIES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ['"'] = "&quot;", ["'"] = "&#39;" }

---Safe in HTML, as content or as a quoted attribute.
---@param value any
---@return string
function text.html(value) return (text.printable(value):gsub("[&<>\"']", ENTITIES)) end

---In characters.
---@param utf8 string
---@return integer
function text.length(utf8) return select(2, utf8:gsub("[^\128-\191]", "")) end

---A number for an axis: whole ones in full, others to four digits.
---@param value number
---@return string
function text.number(value) return (value % 1 == 0 and math.abs(value) < 1e9 and "%d" or "%.4g"):format(value) end

return text
