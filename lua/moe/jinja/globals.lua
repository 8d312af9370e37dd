-- The functions that transformers gives every template.
local check = require "moe.util.check"
local format = require "moe.jinja.format"
local limits = require "moe.jinja.limits"
local values = require "moe.jinja.values"

local expect, signature = values.expect, values.signature

local MAX_RANGE, MAX_MESSAGE, MAX_DATE_FORMAT = 100000, 1000, 1000

local function dict(_, positional, named)
  if #positional > 1 then limits.fail("dict takes one argument without a name") end
  local result = values.dict()
  for _, source in ipairs { positional[1] or values.dict(), named } do
    for _, pair in ipairs(values.kind(source) == "dict" and values.pairs(source) or values.items(source)) do
      local parts = values.items(pair)
      if #parts ~= 2 then limits.fail("dict takes pairs of a key and a value") end
      values.put(result, parts[1], parts[2])
    end
  end
  return result
end

local function range(_, start, stop, step)
  if stop == nil then
    start, stop = 0, start
  end
  start, stop, step = expect(start, "integer"), expect(stop, "integer"), expect(step, "integer", 1)
  if step == 0 then limits.fail("the step of a range is 0") end
  local count, items = math.ceil((stop - start) / step), {}
  if count > MAX_RANGE then limits.fail("a range is longer than the limit of %d", MAX_RANGE) end
  for i = 1, count do
    items[i] = start + (i - 1) * step
  end
  return values.list(items)
end

local function strftime_now(_, pattern)
  if #expect(pattern, "string") > MAX_DATE_FORMAT then limits.fail("the format of a date is too long") end
  limits.spend(4 * #pattern)
  local now = os.time()
  return (
    pattern:gsub("%%(%-?)(.?)", function(unpadded, letter)
      -- Python's time has no zone here.
      if letter == "z" or letter == "Z" then return "" end
      if not letter:find("[aAbBcCdDeFGHIjmMnpRStTuUVwWxXyY%%]") then
        limits.fail("the date format %s is not supported", check.describe("%" .. letter))
      end
      local field = tostring(os.date("%" .. letter, now))
      return unpadded == "" and field or (field:gsub("^[0 ]+(.)", "%1"))
    end)
  )
end

local function raise_exception(_, message) limits.fail("%s", format.str(message or ""):sub(1, MAX_MESSAGE)) end

return {
  dict = { kind = "function", call = dict },
  namespace = { kind = "function", call = function(...) return { kind = "namespace", map = dict(...).map } end },
  range = { kind = "function", call = signature("start stop step", range) },
  strftime_now = { kind = "function", call = signature("format", strftime_now) },
  raise_exception = { kind = "function", call = signature("message", raise_exception) },
}
