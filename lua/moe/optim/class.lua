-- The base of optimizers that are written in Lua.
local Optimizer = require "moe.optim.optimizer"
local check = require "moe.util.check"

---@class moe.optim.Optimizer
---@field class_name string
---@field defaults table<string, any> Its options with their defaults, `lr` among them.
---@field state table<string, number|fun(shape: integer[]): moe.Tensor> The first value of each tensor that it keeps.
---@field batched? boolean Whether `update` may get a stack of experts at once.
---@field elementwise? boolean Whether `update` may get any part of a parameter.
---@field [string] any
local Base = {}

local KINDS = { number = "number", boolean = "boolean", string = "string", table = "table" }

---The options that a class takes, apart from those of every optimizer.
---@param class moe.optim.Optimizer
---@return moe.Schema
local function schema_of(class)
  local schema = { lr = { "nonnegative", 1e-3 } }
  for name, default in pairs(check.value(class.class_name, "defaults", "table", class.defaults or {})) do
    schema[name] = { name == "lr" and "nonnegative" or KINDS[type(default)] or "any", default }
  end
  return schema
end

local function moments_of(class)
  local moments = {}
  for name, first in pairs(check.value(class.class_name, "state", "table", class.state or {})) do
    if type(name) ~= "string" or not name:find("^[%a_][%w_]*$") or name == "step" or name == "master" then
      check.fail(
        "%s: %s cannot name a tensor of state; write state = { momentum = 0 }",
        class.class_name,
        check.describe(name)
      )
    end
    if type(first) ~= "function" then
      check.value(class.class_name, "state." .. name .. ", unless a function,", "number", first)
    end
    moments["state." .. name] = { name, first }
  end
  return moments
end

local function rule_of(class)
  check.value(class.class_name, "update", "callable", class.update)
  local moments = moments_of(class)
  return {
    name = class.class_name,
    class = class,
    options = schema_of(class),
    moments = function() return moments end,
    settings = function(o)
      if class.check_options then class.check_options(o) end
      -- The runtime takes only the norm of its gradients, and reads none of the numbers.
      return { in_lua = true, beta1 = 0, beta2 = 0, eps = 0 }
    end,
    kernel = "SGD",
  }
end

local function construct(class, parameters, options, ...)
  if (...) ~= nil then check.fail("%s: expected no more arguments, got %s", class.class_name, check.describe((...))) end
  return Optimizer.new(rule_of(class), parameters, options)
end

---A new class of optimizers. Give it `defaults`, `state` and `update(self, weight, grad, state, options)`, and call it
---as `AdamW` is called.
---@param name string
---@return any class
function Base:extend(name)
  local class = { class_name = check.value("extend", "the name", "string", name) }
  return setmetatable(class, { __index = self, __call = construct })
end

return { Base = setmetatable(Base, { __index = Optimizer }), schema_of = schema_of }
