-- Python's strings, held as UTF-8.
local limits = require "moe.jinja.limits"

local strings = {}

local CHARACTER = "[^\128-\191][\128-\191]*"

---@param point integer
---@return string
function strings.of_point(point)
  if point > 0x10FFFF or (point >= 0xD800 and point < 0xE000) then limits.fail("U+%X is not a character", point) end
  if point < 0x80 then return string.char(point) end
  local tail, room = "", 0x40
  repeat
    tail, point, room = string.char(0x80 + point % 0x40) .. tail, math.floor(point / 0x40), room / 2
  until point < room
  return string.char(0x100 - 2 * room + point) .. tail
end

---@param character string
---@return integer
function strings.point_of(character)
  local point = character:byte() % (#character == 1 and 0x80 or 2 ^ (7 - #character))
  for i = 2, #character do
    point = point * 0x40 + character:byte(i) % 0x40
  end
  return point
end

local IS_SPACE = {}
for _, range in ipairs { { 9, 13 }, { 28, 32 }, { 0x2000, 0x200A }, { 0x2028, 0x2029 } } do
  for point = range[1], range[2] do
    IS_SPACE[strings.of_point(point)] = true
  end
end
for _, point in ipairs { 0x85, 0xA0, 0x1680, 0x202F, 0x205F, 0x3000 } do
  IS_SPACE[strings.of_point(point)] = true
end

---@param text string
---@return boolean
function strings.is_ascii(text)
  limits.spend_bytes(#text)
  return not text:find("[\128-\255]")
end

---@param text string
---@return integer
function strings.length(text)
  if strings.is_ascii(text) then return #text end
  limits.spend(#text / 8)
  return #text:gsub("[\128-\191]+", "")
end

---@param text string
---@return string[]
function strings.characters(text)
  limits.spend(#text / 2)
  local characters = {}
  for character in text:gmatch(CHARACTER) do
    characters[#characters + 1] = character
  end
  return characters
end

---@param text string
---@param left boolean
---@param right boolean
---@param characters? string What to take off, if not white space.
---@return string
function strings.strip(text, left, right, characters)
  local is_stripped, first, last = characters and {} or IS_SPACE, 1, #text
  for _, character in ipairs(strings.characters(characters or "")) do
    is_stripped[character] = true
  end
  while left and first <= last do
    local character = text:match("^.[\128-\191]*", first)
    if not is_stripped[character] then break end
    first = first + #character
  end
  while right and first <= last do
    local character = text:sub(math.max(first, last - 3), last):match(CHARACTER .. "$")
    if not is_stripped[character] then break end
    last = last - #character
  end
  limits.spend(#text - (last - first + 1))
  limits.spend_bytes(#text)
  return text:sub(first, last)
end

-- At worst, a search compares all of `part` at each byte.
local function pay_for_search(text, part) limits.spend(#text / 32 + #text * #part / 4096) end

---@param text string
---@param part string
---@return integer? byte
function strings.find(text, part)
  pay_for_search(text, part)
  return (text:find(part, 1, true))
end

local function split_at_spaces(text, most)
  local characters, words, first = strings.characters(text), {}, nil
  for i = 1, #characters + 1 do
    local ends_word = i > #characters or (IS_SPACE[characters[i]] and not (first and #words == most))
    if ends_word and first then words[#words + 1] = table.concat(characters, "", first, i - 1) end
    first = not ends_word and (first or i) or nil
  end
  return words
end

---@param text string
---@param separator? string Without one, any run of white space.
---@param most integer The most cuts, or -1.
---@return string[]
function strings.split(text, separator, most)
  if not separator then return split_at_spaces(text, most) end
  if separator == "" then limits.fail("the separator is empty") end
  pay_for_search(text, separator)
  local parts, from = {}, 1
  while #parts ~= most do
    local first, last = text:find(separator, from, true)
    if not first then break end
    limits.spend(1)
    parts[#parts + 1], from = text:sub(from, first - 1), last + 1
  end
  parts[#parts + 1] = text:sub(from)
  return parts
end

---@param text string
---@param old string
---@param new string
---@param most integer The most replacements, or -1.
---@return string
function strings.replace(text, old, new, most)
  if old ~= "" then return limits.concat(strings.split(text, old, most), new) end
  local parts = strings.characters(text)
  for i = 1, most < 0 and #parts + 1 or math.min(most, #parts + 1) do
    limits.spend_bytes(#new)
    parts[i] = new .. (parts[i] or "")
  end
  return limits.concat(parts)
end

---@param text string
---@return string[]
function strings.lines(text)
  for _, ending in ipairs { "\r\n", "\r", "\v", "\f", "\28", "\29", "\30", "\u{85}", "\u{2028}", "\u{2029}" } do
    text = strings.replace(text, ending, "\n", -1)
  end
  local lines = strings.split(text, "\n", -1)
  if lines[#lines] == "" then lines[#lines] = nil end
  return lines
end

local compiled = {}

---Whether an Oniguruma pattern matches somewhere.
---@param text string
---@param pattern string One of ours, never a template's.
---@return boolean
function strings.has(text, pattern)
  local unicode = require "moe.unicode"
  limits.spend(1 + #text)
  compiled[pattern] = compiled[pattern] or assert(unicode.compile(pattern))
  return #assert(unicode.find_all(compiled[pattern], text)) > 0
end

---@param text string
---@return string
function strings.lower(text)
  if strings.is_ascii(text) then return text:lower() end
  limits.spend(#text / 4)
  return require("moe.unicode").lower(text)
end

---@param text string
---@return string
function strings.upper(text)
  local upper = text:upper()
  if not strings.is_ascii(upper) and strings.has(upper, [[\p{Ll}]]) then
    limits.fail("upper case is not supported for letters outside ASCII")
  end
  return upper
end

---@param text string
---@return string
function strings.capitalize(text)
  local first = text:match("^" .. CHARACTER) or ""
  return strings.upper(first) .. strings.lower(text:sub(#first + 1))
end

---@param text string
---@param word string The Lua pattern of a word.
---@return string
function strings.title(text, word)
  limits.spend(#text)
  return (text:gsub(word, strings.capitalize))
end

---@param text string
---@param count integer
---@return string
function strings.rep(text, count)
  if text == "" or count < 1 then return "" end
  limits.spend_bytes(#text * count)
  return text:rep(count)
end

local ENTITIES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ['"'] = "&#34;", ["'"] = "&#39;" }

---@param text string
---@return string
function strings.escape_html(text)
  limits.spend(#text / 4)
  return (text:gsub("[&<>\"']", ENTITIES))
end

return strings
