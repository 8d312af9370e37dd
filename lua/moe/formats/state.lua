-- A state as text and tensors. A state is any nesting of tables, numbers, strings, booleans and tensors.
--
-- JSON would round numbers, mangle bytes and turn keys into strings, so a value is a tagged string ("n:0.1", "s:text",
-- "x:" and hexadecimal bytes, "t:" and a tensor's name), a boolean, or for a table a list of keys and values in turn.
local attributes = require "moe.tensor.attributes"
local check = require "moe.util.check"
local json = require "moe.formats.json"

local state = {}

local MAX_DEPTH = 100
local SPECIAL_NUMBERS = { inf = math.huge, ["-inf"] = -math.huge, nan = 0 / 0 }

local function is_plain_text(text) return not text:find("[^ -~]") end

local function hexadecimal(text)
  return (text:gsub(".", function(byte) return ("%02x"):format(byte:byte()) end))
end

local function encode_leaf(value)
  if type(value) == "number" then return ("n:%.17g"):format(value) end
  if type(value) == "string" then return is_plain_text(value) and "s:" .. value or "x:" .. hexadecimal(value) end
  if type(value) == "boolean" then return value end
end

local function path_to(path, key)
  local name = type(key) == "number" and tostring(key - 1) or tostring(key)
  name = name:gsub("[^ -~]", function(byte) return "%" .. hexadecimal(byte) end)
  return path == "" and name or path .. "." .. name
end

---Splits a state into JSON and its tensors, which are named by their paths.
---@param owner string For error messages.
---@param root any
---@return string text
---@return table<string, moe.Tensor> tensors
function state.encode(owner, root)
  local tensors = {}
  local function encode(value, path, depth)
    if check.is_tensor(value) then
      if tensors[path] then check.fail("%s: two tensors would both be named %s", owner, path) end
      tensors[path] = value
      return "t:" .. path
    end
    local leaf = encode_leaf(value)
    if leaf ~= nil then return leaf end
    if type(value) ~= "table" or getmetatable(value) then
      local text = "%s: %s, %s, is no plain value; an object with a state_dict needs a name of its own at the top"
      check.fail(text, owner, path, check.describe(value))
    end
    if depth > MAX_DEPTH then
      check.fail("%s: %s... contains itself, or nests over %d deep", owner, path:sub(1, 40), MAX_DEPTH)
    end
    local list = {}
    for _, key in ipairs(check.sorted_keys(value)) do
      if encode_leaf(key) == nil then check.fail("%s: a key in %s is %s", owner, path, check.describe(key)) end
      if not (check.is_tensor(value[key]) and attributes.get(value[key]).is_layout) then
        list[#list + 1] = encode_leaf(key)
        list[#list + 1] = encode(value[key], path_to(path, key), depth + 1)
      end
    end
    return list
  end
  return json.encode { encode(root, "", 1) }, tensors
end

local function from_hexadecimal(text)
  return (text:gsub("%x%x", function(pair) return string.char(tonumber(pair, 16)) end))
end

---Puts a state together again. Nothing in the text is run.
---@param owner string
---@param text any
---@param tensor_named fun(name: string): any
---@return any
function state.decode(owner, text, tensor_named)
  local readers = { s = tostring, x = from_hexadecimal, t = tensor_named }
  function readers.n(digits) return SPECIAL_NUMBERS[digits] or tonumber(digits) end
  local function decode(item)
    local value
    if type(item) == "table" then
      value = {}
      for i = 1, #item, 2 do
        local key = decode(item[i])
        if key ~= key then check.fail("%s: the saved state has NaN as a key", owner) end
        value[key] = decode(item[i + 1])
      end
    elseif type(item) == "string" then
      value = item:sub(2, 2) == ":" and readers[item:sub(1, 1)] and readers[item:sub(1, 1)](item:sub(3)) or nil
    elseif type(item) == "boolean" then
      value = item
    end
    if value == nil then check.fail("%s: the saved state is damaged at %s", owner, check.describe(item)) end
    return value
  end
  local list = json.decode(text)
  if type(list) ~= "table" then check.fail("%s: the saved state is missing or damaged", owner) end
  return decode(list[1])
end

return state
