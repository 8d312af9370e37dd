-- The patterns of tokenizer.json, through Oniguruma, as in the `tokenizers` package.
local check = require "moe.util.check"

local patterns = {}

local MAX_BYTES = 2 ^ 15

---Gives the first and last byte of each match, in one list. The last byte of an empty match comes before its first.
---@alias moe.Finder fun(text: string): integer[]

---@return moe.unicode
function patterns.unicode()
  local loaded, module = pcall(require, "moe.unicode")
  if not loaded then check.fail("a tokenizer needs Oniguruma; `moe doctor` says what is missing") end
  return module
end

---@param source string
---@return userdata
function patterns.compiled(source)
  if #source > MAX_BYTES then check.fail("the pattern %s... has over 32 KiB", check.describe(source)) end
  local pattern, cause = patterns.unicode().compile(source)
  if not pattern then check.fail("the pattern %s is not supported: %s", check.describe(source), cause) end
  return pattern --[[@as userdata]]
end

---@param source string
---@param cause? string
function patterns.fail(source, cause)
  local text = "the pattern %s fails on this text: %s"
  check.fail(text, check.describe(source), cause)
end

---@param source string
---@return moe.Finder
function patterns.regex(source)
  local pattern, find_all = patterns.compiled(source), patterns.unicode().find_all
  return function(text)
    local bounds, failure = find_all(pattern, text)
    if not bounds then patterns.fail(source, failure) end
    return bounds --[[@as table]]
  end
end

---@param pattern { Regex: string?, String: string? }
---@return string source
function patterns.source_of(pattern)
  check.value("a pattern", "its definition", "table", pattern)
  local source = check.value("a pattern", "its text", "string", pattern.Regex or pattern.String) --[[@as string]]
  return pattern.Regex or (source:gsub("%p", "\\%0"))
end

---@param pattern { Regex: string?, String: string? }
---@return moe.Finder
function patterns.compile(pattern) return patterns.regex(patterns.source_of(pattern)) end

---@param find moe.Finder
---@param text string
---@param replacement string
---@return string
function patterns.replace(find, text, replacement)
  local bounds, kept, from = find(text), {}, 1
  for i = 1, #bounds, 2 do
    kept[#kept + 1], from = text:sub(from, bounds[i] - 1), bounds[i + 1] + 1
  end
  kept[#kept + 1] = text:sub(from)
  return table.concat(kept, replacement)
end

---@param left? boolean
---@param right? boolean
---@return fun(text: string): string strip Takes the white space off those ends.
function patterns.stripper(left, right)
  local sides = { left and [[\A\s+]] or "(*FAIL)", right and [[(?<!\s)\s++\z]] or "(*FAIL)" }
  local find = patterns.regex(table.concat(sides, "|"))
  return function(text) return patterns.replace(find, text, "") end
end

return patterns
