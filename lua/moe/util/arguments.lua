-- Lua drops the arguments that a function does not declare. This makes the public functions refuse them.
local check = require "moe.util.check"
local core = require "moe.core"
local home = require "moe.util.home"

local arguments = {}

-- Elsewhere these take one more tensor, which changes the result: sample weights or a mask.
local TAKES_NO_MORE_TENSORS = { roc_auc = true, token_mean = true, z_loss = true }

local function are_values_and_ids(values, ids)
  return check.is_tensor(values)
    and ids.dtype == "int64"
    and check.shape_text(values:shape()) == check.shape_text(ids:shape())
end

-- A model passes these to whatever module stands in the place of an MoE layer. They do not concern a dense one.
local function is_routing_options(value)
  if type(value) ~= "table" or getmetatable(value) then return false end
  for key in pairs(value) do
    if key ~= "mask" and key ~= "token_ids" and key ~= "extra" then return false end
  end
  return true
end

-- In f(g(x)), all the results of g reach f. So an extra value is an error only if it cannot be one of those, such as
-- the plan of a layer, the ids of `max`, the routing loss of a model or the count of `gsub`.
local function check_extra(name, is_forward, count, ...)
  -- `for batch in loader.next, loader do` passes the last batch back in.
  if name == "next" and check.is_tensor((select(2, ...))) and select(3, ...) == nil then return end
  local last = count > 0 and select(count, ...) or nil
  local follows_result = check.is_tensor(last) or getmetatable(last) == "moe.Plan" or type(last) == "table" and last[1]
  for i = count + 1, select("#", ...) do
    local value = select(i, ...)
    local is_result = check.is_tensor(value) and follows_result and not TAKES_NO_MORE_TENSORS[name]
    if is_result or (type(value) == "number" and type(last) == "string") then
      if not (is_result and are_values_and_ids(last, value)) then
        local text = "%s ignores an extra %s; if it is another result of a call, put that call in brackets"
        check.warn(text:format(name, is_result and "tensor" or "number"))
      end
    elseif type(value) == "string" and not value:find("^[%w_:]*$") then
      -- `assert(x, message)` returns both. A single word is more likely a type, a device or a mode.
      check.warn(
        ("%s ignores an extra string; if it is another result of a call, put that call in brackets"):format(name)
      )
    elseif is_forward and is_routing_options(value) then
      if name == "Sequential" and next(value) then
        check.warn("Sequential passes no mask or token_ids to its layers")
      end
    elseif value ~= nil and getmetatable(value) ~= "moe.Plan" then
      check.fail("%s: expected no more arguments, got %s", name, check.describe(value))
    end
  end
end

-- A vararg function costs several times as much to call, so a wrapper names its parameters, and eight more.
local WRAPPER = [[
  local fn, on_more = ...
  return function(DECLARED_AND a, b, c, d, e, f, g, h)
    if a ~= nil or b ~= nil or c ~= nil or d ~= nil or e ~= nil or f ~= nil or g ~= nil or h ~= nil then
      on_more(DECLARED_AND a, b, c, d, e, f, g, h)
    end
    return fn(DECLARED)
  end]]

local wrappers = {}

-- The chunk takes this file's name, so that errors skip its frames as they do the library's others.
local function wrapper_for(count)
  if wrappers[count] then return wrappers[count] end
  local names = {}
  for i = 1, count do
    names[i] = "p" .. i
  end
  local declared = table.concat(names, ", ")
  local code =
    WRAPPER:gsub("DECLARED[_%u]*", { DECLARED = declared, DECLARED_AND = count > 0 and declared .. "," or "" })
  wrappers[count] = assert(loadstring(code, debug.getinfo(1, "S").source))
  jit.off(wrappers[count], true)
  return wrappers[count]
end

local checked, unchecked = {}, {}

local function limit_function(name, is_forward, fn, count_in_c)
  if checked[fn] or unchecked[fn] then return checked[fn] or fn end
  local info = debug.getinfo(fn, "Su")
  if info.what == "C" and count_in_c then
    core.limit_arguments(fn, count_in_c, function(...) check_extra(name, false, count_in_c, ...) end)
  end
  if info.isvararg or not home.owns(info.source) then return fn end
  local count = info.nparams
  checked[fn] = wrapper_for(count)(fn, function(...) check_extra(name, is_forward, count, ...) end)
  unchecked[checked[fn]] = fn
  return checked[fn]
end

local function is_module_class(value) return type(value) == "table" and rawget(value, "is_module_class") end

local function limit_table(functions, counts, seen)
  if seen[functions] then return end
  seen[functions] = true
  local parent = is_module_class(functions) and getmetatable(functions).__index
  if parent then limit_table(parent, counts, seen) end
  for _, key in ipairs(check.sorted_keys(functions)) do
    local value = functions[key]
    -- The base class's `init` and `forward` stand in for those of any subclass.
    local is_default = is_module_class(functions) and not parent and (key == "init" or key == "forward")
    if type(key) == "string" and key:find("^%a") and not is_default then
      local name = (key == "init" or key == "forward") and rawget(functions, "class_name") or key
      if type(value) == "function" then functions[key] = limit_function(name, key == "forward", value, counts[key]) end
      if type(value) == "table" then limit_table(value, counts, seen) end
    end
  end
end

---Makes the functions of a class or a namespace, and of those within it, refuse arguments beyond their parameters.
---@param functions table
---@param counts? table<string, integer> The parameters of those written in C, `self` included.
function arguments.limit(functions, counts) limit_table(functions, counts or {}, {}) end

---A function as it was written, without the check.
---@param fn function
---@return function
function arguments.unwrap(fn) return unchecked[fn] or fn end

return arguments
