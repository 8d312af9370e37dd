-- Functions that see a tensor's gradient during backward, and may replace it.
local arguments = require "moe.util.arguments"
local attributes = require "moe.tensor.attributes"
local check = require "moe.util.check"
local core = require "moe.core"

---@class moe.Tensor
local Tensor = core.Tensor

---What `register_hook` returns.
---@class moe.GradHook
---@field package _tensor moe.Tensor
---@field package _entry { fn: function }
local GradHook = {}
GradHook.__index = GradHook

-- The runtime keeps this closure. It must not have the tensor as an upvalue, or that cycle would never be collected.
local function in_turn(entries)
  return function(grad)
    for _, entry in ipairs(entries) do
      local changed = entry.fn(grad)
      if changed ~= nil then grad = check.value("a gradient hook", "its result, unless nil,", "tensor", changed) end
    end
    return grad
  end
end

local function relist(tensor, gone, added)
  local entries = {}
  for _, entry in ipairs(attributes.get(tensor).grad_hooks or {}) do
    entries[#entries + 1] = entry ~= gone and entry or nil
  end
  entries[#entries + 1] = added
  core.set_grad_hook(tensor, entries[1] and in_turn(entries))
  attributes.set(tensor, "grad_hooks", entries)
end

---Takes the hook off its tensor.
function GradHook:remove() relist(self._tensor, self._entry) end

arguments.limit(GradHook)

---Has `hook(grad)` called with the tensor's whole gradient from each backward pass. A tensor that it returns takes the
---gradient's place. It must not change `grad` in place.
---@param hook fun(grad: moe.Tensor): moe.Tensor?
---@return moe.GradHook
function Tensor:register_hook(hook)
  local entry = { fn = check.value("register_hook", "the hook", "callable", hook) }
  relist(check.value("register_hook", "the first argument", "tensor", self), nil, entry)
  return setmetatable({ _tensor = self, _entry = entry }, GradHook)
end
