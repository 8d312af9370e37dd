-- Modules with no parameters of their own.
local Module = require "moe.nn.module"
local check = require "moe.util.check"
local core = require "moe.core"

local simple = {}

for name, method in pairs { ReLU = "relu", GELU = "gelu", SiLU = "silu", Tanh = "tanh", Sigmoid = "sigmoid" } do
  simple[name] = Module:extend(name)
  simple[name].init = function(_, setting)
    if setting ~= nil then check.fail("%s takes no arguments", name) end
  end
  simple[name].forward = function(_, x) return core.Tensor[method](x) end
end

---In training, zeroes each element with this chance and scales the rest up.
---@class moe.nn.Dropout: moe.Module
---@field rate number
---@overload fun(x: moe.Tensor): moe.Tensor
local Dropout = Module:extend("Dropout")
simple.Dropout = Dropout --[[@as fun(rate: number?): moe.nn.Dropout]]

function Dropout:init(rate) self.rate = check.value(self.class_name, "the rate", "rate", rate or 0.5) end

---@param x moe.Tensor
---@return moe.Tensor
function Dropout:forward(x) return core.dropout(x, self.training and self.rate or 0) end

function Dropout:summary() return tostring(self.rate) end

---Stochastic depth: dropout of whole samples, which lie along the first dimension.
---@class moe.nn.DropPath: moe.nn.Dropout
---@overload fun(x: moe.Tensor): moe.Tensor
local DropPath = Dropout:extend("DropPath")
simple.DropPath = DropPath --[[@as fun(rate: number?): moe.nn.DropPath]]

---@param x moe.Tensor
---@return moe.Tensor
function DropPath:forward(x)
  if not self.training or self.rate == 0 then return x end
  local shape = check.value("DropPath", "the input", "tensor", x):shape()
  for d = 2, #shape do
    shape[d] = 1
  end
  return x * core.dropout(core.ones(shape, x.dtype, x.device, 1), self.rate)
end

---Calls its modules or functions in turn, each on the first result of the one before. They are its entries 1, 2, ...
---@class moe.nn.Sequential: moe.Module
---@overload fun(x: any): any
local Sequential = Module:extend("Sequential")
simple.Sequential = Sequential --[[@as fun(layers: (moe.Module|function)[]): moe.nn.Sequential]]

function Sequential:init(...)
  local layers = type((...)) == "table" and not getmetatable((...)) and ... or { ... }
  if layers == (...) and select(2, ...) ~= nil then
    check.fail("Sequential: expected no more arguments, got %s", check.describe((select(2, ...))))
  end
  for i, key in ipairs(check.sorted_keys(layers)) do
    if key ~= i then
      check.fail("Sequential: the layers must be a list without gaps, but one has the key %s", check.describe(key))
    end
  end
  for i, layer in ipairs(layers) do
    self[i] = check.value("Sequential", "each layer", "callable", layer)
  end
end

---@param x any
---@return any
function Sequential:forward(x)
  for _, layer in ipairs(self) do
    x = layer(x)
  end
  return x
end

return simple
