-- The methods of Python's types, by the kind of value. As in Jinja's immutable sandbox, none changes its object.
local format = require "moe.jinja.format"
local limits = require "moe.jinja.limits"
local strings = require "moe.jinja.strings"
local values = require "moe.jinja.values"

local expect, list, signature = values.expect, values.list, values.signature

local function stripper(left, right)
  return signature(
    "chars",
    function(text, chars) return strings.strip(text, left, right, expect(chars, "string", nil)) end
  )
end

local function affix_test(cut)
  return signature("affix", function(text, affix)
    for _, part in ipairs(type(affix) == "table" and expect(affix, "tuple") or { expect(affix, "string") }) do
      limits.spend_bytes(#expect(part, "string"))
      if cut(text, #part) == part then return true end
    end
    return false
  end)
end

local function only(class)
  return signature("", function(text) return text ~= "" and not strings.has(text, "[^" .. class .. "]") end)
end

local string_methods = {
  strip = stripper(true, true),
  lstrip = stripper(true, false),
  rstrip = stripper(false, true),
  startswith = affix_test(function(text, bytes) return text:sub(1, bytes) end),
  endswith = affix_test(function(text, bytes) return text:sub(math.max(1, #text - bytes + 1)) end),
  lower = signature("", strings.lower),
  upper = signature("", strings.upper),
  capitalize = signature("", strings.capitalize),
  title = signature("", function(text) return strings.title(text, "[%a\128-\255]+") end),
  splitlines = signature("", function(text) return list(strings.lines(text)) end),
  isdigit = only [[\p{Nd}]],
  isalpha = only [[\p{L}]],
  isspace = signature("", function(text) return text ~= "" and strings.strip(text, true, false) == "" end),
  format = format.braces,
  split = signature(
    "sep maxsplit",
    function(text, separator, most)
      return list(strings.split(text, expect(separator, "string", nil), expect(most, "integer", -1)))
    end
  ),
  rsplit = signature("sep maxsplit", function(text, separator, most)
    local parts, result =
      strings.split(text:reverse(), expect(separator, "string"):reverse(), expect(most, "integer", -1)), {}
    for i, part in ipairs(parts) do
      result[#parts + 1 - i] = part:reverse()
    end
    return list(result)
  end),
  replace = signature(
    "old new count",
    function(text, old, new, most)
      return strings.replace(text, expect(old, "string"), expect(new, "string"), expect(most, "integer", -1))
    end
  ),
  find = signature("sub", function(text, part)
    local byte = strings.find(text, expect(part, "string"))
    return byte and strings.length(text:sub(1, byte - 1)) or -1
  end),
  count = signature("sub", function(text, part) return #strings.split(text, expect(part, "string"), -1) - 1 end),
  join = signature("iterable", function(separator, iterable)
    local parts = values.items(iterable or values.NONE)
    for _, part in ipairs(parts) do
      expect(part, "string")
    end
    return limits.concat(parts, separator)
  end),
}

local dict_methods = {
  items = signature("", function(dict) return list(values.pairs(dict), "view") end),
  keys = signature("", function(dict) return list(values.items(dict), "view") end),
  values = signature("", function(dict)
    local items = values.items(dict)
    for i, key in ipairs(items) do
      items[i] = dict.map[key]
    end
    return list(items, "view")
  end),
  get = signature("key default", function(dict, key, default)
    if dict.map[key] ~= nil then return dict.map[key] end
    return default == nil and values.NONE or default
  end),
}

local list_methods = {
  index = signature("value", function(items, wanted)
    for i, item in ipairs(items) do
      if wanted ~= nil and values.equal(item, wanted) then return i - 1 end
    end
    limits.fail("the value is not in the list")
  end),
}

local loop_methods = {
  cycle = function(loop, choices)
    if #choices == 0 then limits.fail("cycle has no items") end
    return choices[loop.map.index0 % #choices + 1]
  end,
}

return { string = string_methods, list = list_methods, tuple = list_methods, dict = dict_methods, loop = loop_methods }
