-- A template's source as tokens, with Jinja's `trim_blocks` and `lstrip_blocks`.
local check = require "moe.util.check"
local limits = require "moe.jinja.limits"
local strings = require "moe.jinja.strings"
local values = require "moe.jinja.values"

local fail = limits.fail

---@class moe.jinja.Token
---@field kind "text"|"name"|"literal"|"symbol"|"end"
---@field value any
---@field line integer

local ESCAPES = { a = "\a", b = "\b", f = "\f", n = "\n", r = "\r", t = "\t", v = "\v", ["\n"] = "" }
local HEX_DIGITS = { x = 2, u = 4, U = 8 }
local PAIRS = check.set "== != <= >= // **"
local CLOSERS = { ["{"] = "}}", ["%"] = "%}" }

-- Each reader takes the position of what it reads, and returns the value and the position after it.
local function read_escape(source, at)
  local letter, octal = source:sub(at + 1, at + 1), source:match("^[0-7][0-7]?[0-7]?", at + 1)
  if octal then return strings.of_point(tonumber(octal, 8)), at + 1 + #octal end
  if HEX_DIGITS[letter] then
    local digits = source:match("^" .. ("%x"):rep(HEX_DIGITS[letter]), at + 2) or fail("\\%s lacks digits", letter)
    return strings.of_point(tonumber(digits, 16)), at + 2 + #digits
  end
  if letter == "N" then fail("the escape \\N is not supported") end
  return ESCAPES[letter] or letter:match("[\\'\"]") or "\\" .. letter, at + 2
end

local function read_string(source, at)
  local parts, stops = {}, "[\\" .. source:sub(at, at) .. "]"
  at = at + 1
  while true do
    local stop = source:find(stops, at) or fail("a string is not closed")
    parts[#parts + 1] = source:sub(at, stop - 1)
    if source:sub(stop, stop) ~= "\\" then return table.concat(parts), stop + 1 end
    parts[#parts + 1], at = read_escape(source, stop)
  end
end

local function read_number(source, at)
  local whole = source:match("^[%d_]+", at)
  local after = at + #whole
  -- In `a.0.1`, both are subscripts.
  if source:sub(at - 1, at - 1) ~= "." then
    after = source:match("^%.%d+()", after) or after
    after = source:match("^[eE][-+]?%d+()", after) or after
  end
  local number = tonumber((source:sub(at, after - 1):gsub("_", ""))) or fail("a number is malformed")
  return after == at + #whole and values.integer(number) or values.float(number), after
end

local function read_token(source, at)
  local name = source:match("^[%a_][%w_]*", at)
  if name then return "name", name, at + #name end
  if source:find("^%d", at) then return "literal", read_number(source, at) end
  if source:find("^['\"]", at) then return "literal", read_string(source, at) end
  local symbol = PAIRS[source:sub(at, at + 1)] and source:sub(at, at + 1) or source:match("^[][(){}<>=.,:|~%%*/+-]", at)
  if not symbol then
    fail(
      "%s",
      at > #source and "a tag is not closed" or "unexpected " .. check.describe(source:match("^.[\128-\191]*", at))
    )
  end
  return "symbol", symbol, at + #symbol
end

---@param source string
---@return moe.jinja.Token[]
return function(source)
  source = source:gsub("\r\n?", "\n"):gsub("\n$", "")
  local tokens, at, next_newline = {}, 1, source:find("\n", 1, true)
  local closer_sign, is_after_block = "", false

  local function add(kind, value)
    while next_newline and next_newline < at do
      limits.line, next_newline = limits.line + 1, source:find("\n", next_newline + 1, true)
    end
    tokens[#tokens + 1] = { kind = kind, value = value, line = limits.line }
  end

  -- The text up to a tag, without the white space that the tags on either side take.
  local function add_text(stop, sign, is_before_block)
    local text, starts_line = source:sub(at, stop - 1), at == 1
    if is_after_block and closer_sign == "" and text:find("^\n") then
      text, starts_line = text:sub(2), true
    end
    text = strings.strip(text, closer_sign == "-", sign == "-")
    if is_before_block and sign == "" then
      local line_start = text:match("^.*\n()") or starts_line and 1
      if line_start and strings.strip(text:sub(line_start), true, false) == "" then
        text = text:sub(1, line_start - 1)
      end
    end
    if text ~= "" then add("text", text) end
  end

  local function add_tag(opener)
    local closer, open_braces = CLOSERS[opener], 0
    add("symbol", "{" .. opener)
    while true do
      at = source:match("^%s*()", at)
      local sign = source:match(opener == "%" and "^[-+]?" or "^%-?", at)
      if open_braces == 0 and source:sub(at + #sign, at + #sign + 1) == closer then
        add("symbol", closer)
        return sign, at + #sign + 2
      end
      local kind, value, after = read_token(source, at)
      if kind == "symbol" then open_braces = open_braces + (value == "{" and 1 or value == "}" and -1 or 0) end
      add(kind, value)
      at = after
    end
  end

  local function add_raw()
    local stop, sign, last_sign, after = source:match("(){%%([-+]?)%s*endraw%s*([-+]?)%%}()", at)
    add_text(stop or fail("raw is not closed"), sign, true)
    return last_sign, after
  end

  while true do
    local stop, opener, sign, inside = source:match("(){([{%%#])([-+]?)()", at)
    add_text(stop or #source + 1, sign, stop and opener ~= "{")
    if not stop then break end
    local raw_sign, raw_start = source:match("^%s*raw%s*(%-?)%%}()", inside)
    at = inside
    if opener == "#" then
      closer_sign, at = source:match("([-+]?)#}()", at)
      if not at then fail("a comment is not closed") end
    elseif opener == "%" and raw_start then
      closer_sign, at, is_after_block = raw_sign, raw_start, false
      closer_sign, at = add_raw()
    else
      closer_sign, at = add_tag(opener)
    end
    is_after_block = opener ~= "{"
  end
  add("end", "the end")
  return tokens
end
