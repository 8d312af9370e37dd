-- JSON as Python reads and writes it. Unlike moe.formats.json, it keeps the order of keys, and tells 1.0 from 1.
local core = require "moe.core"
local format = require "moe.jinja.format"
local limits = require "moe.jinja.limits"
local strings = require "moe.jinja.strings"
local values = require "moe.jinja.values"

local json = {}

local ESCAPES =
  { ['"'] = '\\"', ["\\"] = "\\\\", ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t", ["\b"] = "\\b", ["\f"] = "\\f" }

local function escape(character)
  limits.spend(1)
  local point = strings.point_of(character)
  if point < 0x10000 then return ESCAPES[character] or ("\\u%04x"):format(point) end
  return ("\\u%04x\\u%04x"):format(0xD800 + math.floor((point - 0x10000) / 0x400), 0xDC00 + point % 0x400)
end

local WORDS = { None = "null", True = "true", False = "false", nan = "NaN", inf = "Infinity", ["-inf"] = "-Infinity" }

local function scalar(value, style)
  if type(value) == "string" then
    limits.spend_bytes(#value)
    local special = style.ensure_ascii and '[%z\1-\31"\\\127\194-\244][\128-\191]*' or '[%z\1-\31"\\]'
    return '"' .. value:gsub(special, escape) .. '"'
  end
  if value ~= values.NONE and not values.number(value) then values.refuse(value, "be written as JSON") end
  local text = format.repr(value)
  return WORDS[text] or text
end

local function encode(value, style, level)
  local kind = values.kind(value)
  if kind ~= "dict" and kind ~= "list" and kind ~= "tuple" then return scalar(value, style) end
  limits.enter()
  local parts, open, close = values.items(value), kind == "dict" and "{" or "[", kind == "dict" and "}" or "]"
  if kind == "dict" and style.sort_keys then table.sort(parts, values.less) end
  for i, item in ipairs(parts) do
    if kind == "dict" then
      local key = scalar(type(item) == "string" and item or scalar(item, style), style)
      parts[i] = limits.concat { key, style.colon, encode(value.map[item], style, level + 1) }
    else
      parts[i] = encode(item, style, level + 1)
    end
  end
  local inner, outer = "", ""
  if style.indent and #parts > 0 then
    inner, outer = "\n" .. strings.rep(style.indent, level + 1), "\n" .. strings.rep(style.indent, level)
  end
  return limits.leave(limits.concat { open, inner, limits.concat(parts, style.comma .. inner), outer, close })
end

---@param value any
---@param style { comma: string, colon: string, indent: string?, ensure_ascii: boolean, sort_keys: boolean }
---@return string
function json.encode(value, style) return encode(value, style, 0) end

local LITERALS = { null = values.NONE, ["true"] = true, ["false"] = false }

local function decode_scalar(text, at)
  if text:sub(at, at) == '"' then
    local last = text:find('["\\]', at + 1)
    while text:sub(last, last) == "\\" do
      last = text:find('["\\]', last + 2)
    end
    return core.decode_json(text:sub(at, last)), last + 1
  end
  local word = text:match("^[-+.%w]*", at):lower()
  if LITERALS[word] ~= nil then return LITERALS[word], at + #word end
  local number = tonumber(word) or limits.fail("it is not JSON: byte %d is unexpected", at)
  local is_whole = word:find("^-?%d+$")
  if is_whole and math.abs(number) < 2 ^ 53 then return values.integer(number), at + #word end
  -- Schemas bound their integers by 2^63, which a double cannot spell.
  local value = values.float(number)
  value.spelling = is_whole and word or nil
  return value, at + #word
end

-- The text has been checked, so its commas and colons say no more than its comments and byte order marks.
local function skip(text, at)
  at = text:match("^[%s,:\u{FEFF}]*()", at)
  local after_comment = text:match("^//[^\r\n]*()", at) or text:match("^/%*.-%*/()", at)
  if not after_comment then return at end
  return skip(text, after_comment)
end

local function decode(text, at)
  limits.enter()
  local open = text:match("^[[{]", at)
  if not open then return limits.leave(decode_scalar(text, at)) end
  local items = {}
  at = skip(text, at + 1)
  while not text:find("^[]}]", at) do
    items[#items + 1], at = decode(text, at)
    at = skip(text, at)
  end
  if open == "[" then return limits.leave(values.list(items), at + 1) end
  local dict = values.dict()
  for i = 1, #items, 2 do
    values.put(dict, items[i], items[i + 1])
  end
  return limits.leave(dict, at + 1)
end

---@param text string
---@return any
function json.decode(text)
  limits.spend_bytes(#text)
  local is_valid, cause = core.check_json(text)
  if not is_valid then limits.fail("it is not JSON: %s", cause) end
  return (decode(text, skip(text, 1)))
end

return json
