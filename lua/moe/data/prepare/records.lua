-- The text in a record of JSON Lines.
local check = require "moe.util.check"
local json = require "moe.formats.json"
local pieces = require "moe.data.prepare.pieces"

local records = {
  ---A longer line is never held whole. Only its text may be longer than this.
  MAX_BYTES = 2 ^ 23,
}

local BACKSLASH, ESCAPE_BYTES, MAX_TRIES = 92, 6, 64
local ADVICE = "JSON Lines has one object on each line"

---@param line string
---@param key string
---@return string? text Empty for null, a blank line or a comment.
---@return string? problem
function records.text_of(line, key)
  if not line:find("%S") or line:find("^%s*//") then return "" end
  if line:find("^%s*%[") then return nil, "the line starts an array; " .. ADVICE end
  local record, cause = json.decode(line, json.null)
  if cause then return nil, ("the line is not JSON: %s; %s"):format(cause, ADVICE) end
  if not line:find("^%s*{") then return nil, "the record is no object; " .. ADVICE end
  local text = record[key]
  if type(text) == "string" or text == json.null then return text == json.null and "" or text end
  if text ~= nil then return nil, ("the record's %s is no string"):format(check.describe(key)) end
  local keys = table.concat(check.sorted_keys(record), ", "):sub(1, 200)
  return nil, ("the record has no key %s, but {%s}; text_key names another"):format(check.describe(key), keys)
end

-- Where the text starts: the line up to there, with the string and the object closed, is a record with an empty text.
local function find_text(head, key)
  local tries = 0
  for at in head:gmatch(json.encode(key):gsub("%p", "%%%0") .. '%s*:%s*"()') do
    if records.text_of(head:sub(1, at - 1) .. '"}', key) == "" then return at end
    tries = tries + 1
    if tries == MAX_TRIES then break end
  end
end

local function is_escaped(text, at)
  local first = at
  while first > 1 and text:byte(first - 1) == BACKSLASH do
    first = first - 1
  end
  return (at - first) % 2 == 1
end

local function find_quote(text)
  local at = text:find('"', 1, true)
  while at and is_escaped(text, at) do
    at = text:find('"', at + 1, true)
  end
  return at
end

local function starts_escape(text, at) return at >= 1 and text:byte(at) == BACKSLASH and not is_escaped(text, at) end

-- Where the last escape starts if it may be incomplete, or the pair of surrogates that it belongs to.
local function find_incomplete(text)
  for at = #text, #text - ESCAPE_BYTES + 1, -1 do
    if starts_escape(text, at) then
      local before = at - ESCAPE_BYTES
      return starts_escape(text, before) and text:find("^u[dD][89abAB]", before + 1) and before or at
    end
  end
  return #text + 1
end

---Returns a function that takes a long line bit by bit, and a true with the last bit. The text starts in the first.
---@param key string
---@param place string For messages.
---@param add_text fun(text: string, is_last: boolean?)
---@return fun(bit: string, is_last: boolean?)
function records.reader(key, place, add_text)
  local others, rest, is_closed = nil, "", false
  local function fail_limit()
    local text = "%s: the line has over %d MiB besides a string %s; %s"
    check.fail(text, place, records.MAX_BYTES / 2 ^ 20, check.describe(key), ADVICE)
  end
  local function add(slice)
    rest = rest .. slice
    if not is_closed then
      local quote = find_quote(rest)
      local stop = quote or find_incomplete(rest)
      local text, cause = json.decode('"' .. rest:sub(1, stop - 1) .. '"')
      if cause then check.fail("%s: the line is not JSON: %s", place, (cause:gsub(" at column %d+$", ""))) end
      add_text(text)
      rest, is_closed = rest:sub(stop), quote ~= nil
    end
    if #others + #rest > records.MAX_BYTES then fail_limit() end
  end
  return function(bit, is_last)
    local at = others and 1 or find_text(bit, key) or fail_limit() --[[@as integer]]
    others = others or bit:sub(1, at - 1)
    -- Decoding makes several copies, and the first bit is long.
    pieces.each_slice(bit, at, add)
    if not is_last then return end
    local text, problem = records.text_of(others .. rest, key)
    if text ~= "" then
      check.fail("%s: %s", place, (problem or "the record has its text twice"):gsub(" at column %d+", ""))
    end
    add_text("", true)
  end
end

return records
