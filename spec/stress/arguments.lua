-- Random arguments for misuse.lua: most are of the annotated type, so that calls get deep, and the rest are anything.
local moe = require "moe"
local topics = require "moe.cli.help.topics"

topics.set_library(moe)

local arguments = {}

local function chance(share) return math.random() < share end
local function pick(list) return list[math.random(#list)] end
arguments.chance, arguments.pick = chance, pick

-- ---- What earlier calls have made, by class. Tensors are reused, so they get changed in place and freed after use.

local made, classes = {}, {}

local function class_names(object)
  if type(object) == "userdata" and object.class_name then object = debug.getfenv(object) end
  local key = getmetatable(object)
  if not classes[key] then
    local topic = topics.of_value(object)
    local names, class = { type(key) == "string" and key or nil }, topic and topic.class
    while class do
      names[#names + 1], class = class.name, require("moe.cli.help.annotations").classes()[class.parent]
    end
    classes[key] = names
  end
  return classes[key]
end

arguments.pointers = {} -- From to_dlpack, used or not.

function arguments.keep(value)
  if type(value) == "userdata" and not getmetatable(value) then table.insert(arguments.pointers, value) end
  if (type(value) ~= "table" and type(value) ~= "userdata") or not getmetatable(value) then return end
  local known, names = pcall(class_names, value)
  for _, name in ipairs { "object", unpack(known and names or {}) } do
    made[name] = made[name] or {}
    made[name][#made[name] < 12 and #made[name] + 1 or math.random(12)] = value
  end
end

function arguments.forget() made = {} end
function arguments.kept(class) return made[class] and pick(made[class]) end

-- ---- Values

local HOSTILE_NUMBERS =
  { 0, -1, -2, 0.5, 7, 255, 2 ^ 31 - 1, 2 ^ 31, 2 ^ 32 + 2, 2 ^ 47, 2 ^ 53, 2 ^ 63, 1e300, 1e-300 }
for _, number in ipairs { -2 ^ 31, -2 ^ 53, -2 ^ 63, 0 / 0, math.huge, -math.huge } do
  table.insert(HOSTILE_NUMBERS, number)
end
local DTYPES = { "float32", "float32", "bfloat16", "int64", "int32", "uint8", "bool" }

-- These name files too, so none leads out of the current folder.
local STRINGS = { "a", "b", "c.npy", "%s%n", "a\0b", "\255", ("x"):rep(300), "cpu", "cuda", "cpu:9999", "float32" }

arguments.FILES = { "a", "b", "image.png", "texts.csv", "ids.idx", "saved", "model" }

local function small() return pick { 1, 2, 2, 2, 2, 2, 3 } end
local function integer() return chance(0.08) and pick(HOSTILE_NUMBERS) or pick { small(), small(), 1, -1, 0 } end
local function device() return pick { moe.default_device(), moe.default_device(), "cpu", "reference" } end

local function list_of(make, length)
  local list = {}
  for i = 1, length or pick { 0, 1, 2, 2, 2, 3 } do
    list[i] = make()
  end
  return list
end

local function size() return chance(0.05) and integer() or small() end

local VIEWS = {
  function(t) return t:transpose(1, -1) end,
  function(t) return t:narrow(-1, 1, 0) end,
  function(t) return t:narrow(1, 1, 1):expand(t:shape()) end,
  function(t) return moe.stack({ t, t }, -1):select(-1, 2) end,
  function(t) return t:unsqueeze(1):expand { 2 ^ 33, unpack(t:shape()) } end,
  function(t) return t:flatten():narrow(1, 1, 0):view(0, 1):expand(0, 2 ^ 40) end,
  function(t) return t:flatten():narrow(1, 1, 0):view(1, 0):expand(2 ^ 40, 0) end,
  function(t) return t:view(1, 1, 1, 1, 1, 1, 1, -1) end,
  function(t) return t:to(device()) end,
  function(t) return (t:detach():float() * pick(HOSTILE_NUMBERS)):to(t.dtype) end,
  function(t) return t, t:free() end,
}

function arguments.tensor(dtype, dims)
  local tensor = chance(0.25) and arguments.kept("moe.Tensor")
  if not tensor then
    dtype = chance(0.9) and dtype or pick { "float32", "float32", "float32", "int64", pick(DTYPES) }
    local shape = list_of(
      function() return chance(0.95) and 2 or small() end,
      dims or pick { 0, 1, 1, 2, 2, 2, 2, 3, 4 }
    )
    local is_float = dtype:find("float") ~= nil
    tensor = (is_float and moe.randn(shape) or moe.randint(2, shape)):to(dtype):requires_grad_(is_float and chance(0.5))
  end
  if chance(0.15) then tensor = pick(VIEWS)(tensor) end
  arguments.keep(tensor)
  return tensor
end

local ring = {}
ring[1], ring.params = ring, ring

function arguments.anything()
  local makers = {
    function() return nil end,
    function() return pick(HOSTILE_NUMBERS) end,
    function() return pick(STRINGS) end,
    function()
      return pick { true, false, ring, io.stdin, coroutine.create(print), newproxy(true), loadstring("return 8LL")() }
    end,
    function() return list_of(arguments.anything) end,
    function() return arguments.kept("object") end,
    arguments.tensor,
    arguments.callback,
    integer,
  }
  return pick(makers)()
end

local function number() return pick { 0.5, 0.25, 1, 2, integer() } end
local function boolean() return chance(0.5) end

local BY_TYPE = {
  ["integer"] = integer,
  ["number"] = number,
  ["boolean"] = boolean,
  ["string"] = function() return STRINGS[math.random(chance(0.8) and 3 or #STRINGS)] end,
  ["integer[]"] = function() return list_of(size) end,
  ["moe.Tensor"] = arguments.tensor,
  ["moe.Operand"] = function() return pick { arguments.tensor, number }() end,
  ["moe.Dims"] = function() return chance(0.5) and integer() or list_of(integer) end,
  ["moe.Parameters"] = function() return arguments.kept("moe.Module") end,
  ["moe.Policy"] = function() return chance(0.7) and moe.policy.topk {} or arguments.callback() end,
  ["function"] = function() return arguments.callback() end,
  ["table"] = function() return pick { {}, { a = arguments.kept("object") }, { a = arguments.tensor() } } end,
  ["an integer"] = size,
  ["a number"] = number,
  ["a finite number"] = number,
  ["true or false"] = boolean,
  ["a tensor"] = arguments.tensor,
  ["a function or"] = function() return chance(0.5) and arguments.kept("moe.Module") or arguments.callback() end,
  ["at least 0"] = function() return pick { 0, 0.5 } end,
  ["from 0 to"] = function() return pick { 0, 0.5, 1 } end,
}
BY_TYPE["a string"], BY_TYPE["a table"] = BY_TYPE.string, BY_TYPE["integer[]"]

local function ids() return arguments.tensor("int64") end
local function mask() return arguments.tensor("bool") end
local function heads() return arguments.tensor("float32", 4) end
local function matrix() return arguments.tensor("float32", 2) end
local function halves() return matrix():narrow(2, 1, 1) end

-- stylua: ignore
local BY_NAME = {
  device = device, dtype = function() return pick(DTYPES) end, policy = BY_TYPE["moe.Policy"],
  index = ids, ids = ids, indices = ids, labels = ids, experts = ids, offsets = ids, mask = mask, condition = mask,
  managed = function() return pick(arguments.pointers) end, ctx = function() return arguments.kept("moe.Context") end,
  path = function() return pick(arguments.FILES) end, folder = function() return pick(arguments.FILES) end,
  grad = function() return arguments.receiver:detach() end, cos = halves, sin = halves, input_ids = ids,
  q = heads, v = heads, logits = matrix, probs = matrix, weights = matrix,
}

local function of_type(text)
  if text:find("^fun") then return arguments.callback() end
  local choices = {}
  for choice in text:gsub("%b<>", ""):gsub("%b()", "any"):gmatch("[^|]+") do
    choices[#choices + 1] = choice
  end
  local choice = pick(choices)
  local element = choice:match("^(.*)%[%]$")
  if BY_TYPE[choice] then return BY_TYPE[choice]() end
  if element then
    return list_of(function() return of_type(element) end)
  end
  return choice:match('^"(.*)"$') or arguments.kept(choice) or pick { arguments.tensor, arguments.anything }()
end

local function option_value(option)
  if chance(0.04) then return arguments.anything() end
  if BY_NAME[option.name] then return BY_NAME[option.name]() end
  local choices = {}
  for choice in option.wanted:gmatch("'(.-)'") do
    choices[#choices + 1] = tonumber(choice) or choice
  end
  if #choices > 0 then return pick(choices) end
  local words = option.wanted
  return (BY_TYPE[words:match("^%S+ %S+ ?%S*")] or BY_TYPE[words:match("^%S+ %S+")] or arguments.anything)()
end

local function options_for(topic)
  local options = {}
  for _, option in ipairs(topic.options) do
    local is_wanted = option.default == "required" or option.name:find("^d_") or option.name:find("^num_")
    if chance(is_wanted and 0.98 or 1.5 / #topic.options) then options[option.name] = option_value(option) end
  end
  return options
end

local function argument(topic, param)
  if chance(0.08) then return arguments.anything() end
  if param.optional and chance(0.4) then return nil end
  if topic.options and param.type == "table" then return options_for(topic) end
  if param.name == "..." and param.type == "string" then return pick { BY_NAME.device, BY_NAME.dtype }() end
  if param.name == "x" and topic.name == "moe.rotary" then return heads() end
  if param.name == "state" and chance(0.7) then return arguments.receiver:state_dict() end
  local by_name = BY_NAME[param.name == "k" and param.type == "moe.Tensor" and "q" or param.name]
  return by_name and by_name() or of_type(param.type)
end

-- Returns a list with its length in `n`.
function arguments.for_topic(topic)
  local list = { n = 0 }
  for _, param in ipairs(topic.params) do
    for _ = 1, param.name == "..." and math.random(0, 2) or 1 do
      list.n = list.n + 1
      list[list.n] = argument(topic, param)
    end
  end
  return list
end

return arguments
