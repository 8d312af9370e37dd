-- Values as the REPL shows them. Tables are spelt out, and large ones abridged.
local check = require "moe.util.check"

local MAX_ENTRIES, MAX_DEPTH, MAX_TEXT, LINE_WIDTH = 40, 3, 200, 100

local function prints_itself(value)
  local class = debug.getmetatable(value)
  return type(value) ~= "table" or (class and class.__tostring)
end

-- Inside a table, what would take several lines shrinks to the one that says what it is.
local function brief(value)
  if type(value) == "function" then return "function" end
  if type(value) == "string" then
    return (("%q"):format(value:sub(1, MAX_TEXT)):gsub("\\\n", "\\n")) .. (#value > MAX_TEXT and "..." or "")
  end
  local text = tostring(value)
  if not text:find("\n") then return text end
  return check.is_tensor(value) and "tensor " .. text:match("[^\n]*$") or text:match("[^\n]*") .. " ..."
end

local function key_text(key)
  return (type(key) == "string" and key:match("^[%a_][%w_]*$") or "[" .. brief(key) .. "]") .. " = "
end

local function spell(value, indent, open)
  if prints_itself(value) then return brief(value) end
  if next(value) == nil then return "{}" end
  if open[value] or #indent >= 2 * MAX_DEPTH then return "{ ... }" end
  open[value] = true
  local keys, entries, inner = check.sorted_keys(value), {}, indent .. "  "
  local short = true
  for i = 1, math.min(#keys, MAX_ENTRIES) do
    entries[i] = (keys[i] == i and "" or key_text(keys[i])) .. spell(rawget(value, keys[i]), inner, open)
    short = short and keys[i] == i and type(value[i]) == "number"
  end
  if #keys > MAX_ENTRIES then entries[#entries + 1] = ("... %d more"):format(#keys - MAX_ENTRIES) end
  open[value] = nil
  local line = "{ " .. table.concat(entries, ", ") .. " }"
  if short or (#indent + #line <= LINE_WIDTH and not line:find("\n")) then return line end
  return ("{\n%s%s,\n%s}"):format(inner, table.concat(entries, ",\n" .. inner), indent)
end

---@param values { n: integer, [integer]: any }
---@return string
return function(values)
  local texts, separator = {}, "\t"
  for i = 1, values.n do
    texts[i] = prints_itself(values[i]) and tostring(values[i]) or spell(values[i], "", {})
    if texts[i]:find("\n") or (values.n > 1 and #texts[i] > LINE_WIDTH / 2) then separator = "\n" end
  end
  return table.concat(texts, separator)
end
