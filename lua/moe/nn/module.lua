-- Modules: callable tables whose fields are parameters, other modules, or lists of those.
local autograd = require "moe.autograd"
local callers = require "moe.nn.callers"
local check = require "moe.util.check"
local clone = require "moe.nn.clone"
local core = require "moe.core"
local hooks = require "moe.nn.hooks"
local schemas = require "moe.util.schemas"
local tree = require "moe.nn.tree"

---The base of every layer and model.
---@class moe.Module
---@field class_name string
---@field training boolean
---@field keeps_float32? boolean Whether `to` leaves the type of the tensors within it alone.
---@field saved_names? table<string, string> Other names for members, or for paths through them.
---@field init fun(self, ...)
---@field forward fun(self, ...): ...
---@field summary? fun(self): string Its settings, for printing.
---@field _prepare_load? fun(self, path: string, own: table, given: table): fun()? A hook of `load_state_dict`. It may
---take entries out of both states. What it returns is called once they are known to fit, before any tensor is copied.
---@field _save_layout? fun(self, world: moe.Group): table? A hook of `moe.save`, on all ranks: its entry in the index.
---@field _load_layout? fun(self, world: moe.Group, saved: table): moe.LayoutChange? The hook of `moe.load` for that.
---@field _remake? fun(self, tensors: table): userdata, table? For `clone` of a userdata: a new one over these tensors,
---and the tensors that it has made itself.
---@field [string|integer] any
---@overload fun(...): ...
local Module = { class_name = "Module", training = true }

local call = callers.call

local function construct(class, ...)
  local module = class._allocate and class:_allocate() or setmetatable({}, class)
  module:init(...)
  return module
end

local function prepare(class, parent)
  class.__index, class.__newindex, class.__call, class.__tostring = class, tree.add_field, call, tree.format
  class.is_module_class = true
  return setmetatable(class, { __index = parent, __call = construct })
end

prepare(Module)

function Module.init() end

function Module:forward() check.fail("%s has no forward method", self.class_name) end

---A new class of modules. Calling it makes a module and runs `init`; calling a module runs `forward`.
---@param name string
---@return any class
function Module:extend(name)
  check.value("extend", "the name", "string", name)
  return prepare({ class_name = name }, self)
end

---Lets a userdata type act as modules of this class. Returns a function that gives a new userdata its Lua fields.
---@nodoc
---@param metatable table
---@return fun(userdata: userdata, fields: [string, any][], subclass: table?): any
function Module:adopt(metatable)
  local class, fixed = self, {}
  function metatable.__index(userdata, key) return debug.getfenv(userdata)[key] end
  function metatable.__newindex(userdata, key, value)
    if fixed[key] then check.fail("%s: '%s' cannot be replaced; change a tensor with copy_", class.class_name, key) end
    debug.getfenv(userdata)[key] = value
  end
  metatable.__call, metatable.__tostring, metatable.is_module_type = call, tree.format, true
  return function(userdata, fields, subclass)
    local body = setmetatable({}, subclass or class)
    for _, field in ipairs(fields) do
      body[field[1]], fixed[field[1]] = field[2], true
    end
    return debug.setfenv(userdata, body)
  end
end

---Adds a tensor that is state but no parameter. It moves with the module and, unless `persistent` is false, is saved.
---@param name string
---@param tensor moe.Tensor
---@param persistent? boolean
function Module:register_buffer(name, tensor, persistent)
  self[check.value("register_buffer", "the name", "string", name)] =
    check.value("register_buffer", "the buffer", "tensor", tensor)
  tree.mark_buffer(self, name, persistent == nil or check.value("register_buffer", "persistent", "boolean", persistent))
end

---Has `hook(module, arguments, results...)` called after each call of the module, a repeat under recompute included.
---Values that it returns replace the first results.
---@param hook fun(module: moe.Module, arguments: any[], ...): ...
---@return moe.Hook
function Module:register_forward_hook(hook) return hooks.add(self, hook, false) end

---Has `hook(module, arguments)` called before each call of the module. Values that it returns replace the first
---arguments.
---@param hook fun(module: moe.Module, arguments: any[]): ...
---@return moe.Hook
function Module:register_forward_pre_hook(hook) return hooks.add(self, hook, true) end

local function iterate(module, kind)
  local members, i = tree.members(module, { [kind] = true }), 0
  return function()
    i = i + 1
    if members[i] then return members[i].name, members[i].value end
  end
end

---In the order of creation. A shared parameter comes once, under its first name.
---@return fun(): string, moe.Tensor
function Module:named_parameters() return iterate(self, "parameter") end

---The module itself, named "", and all those within it.
---@return fun(): string, moe.Module
function Module:named_modules() return iterate(self, "module") end

---Each parameter once, in the order of creation.
---@return moe.Tensor[]
function Module:parameters()
  local parameters = {}
  for _, parameter in self:named_parameters() do
    parameters[#parameters + 1] = parameter
  end
  return parameters
end

---The number of elements in its parameters, with the slices that other ranks hold.
---@return integer
function Module:num_parameters()
  local count = 0
  for _, parameter in self:named_parameters() do
    local elements = 1
    for _, size in ipairs(parameter:placement() and parameter:placement().whole or parameter:shape()) do
      elements = elements * size
    end
    count = count + elements
  end
  return count
end

---The parameters and saved buffers by name. They are the module's own, not copies.
---@return table<string, moe.Tensor>
function Module:state_dict()
  local state = {}
  for _, member in ipairs(tree.members(self, { parameter = true, buffer = true })) do
    state[member.name] = member.value
  end
  return state
end

local LOAD = { strict = { "boolean", true } }
schemas.register(LOAD, "Module:load_state_dict")

---Copies tensors in by name, once all of them have been found to fit. Unless `strict` is false, the names must match.
---@param state table<string, moe.Tensor>
---@param options? { strict: boolean? }
function Module:load_state_dict(state, options)
  local own, strict = self:state_dict(), check.options("load_state_dict", LOAD, options).strict
  state = check.merge(check.value("load_state_dict", "the state", "table", state))
  local preparations = {}
  for name, module in self:named_modules() do
    preparations[#preparations + 1] = module._prepare_load and module:_prepare_load(name, own, state) or nil
  end
  tree.check_fit("load_state_dict", own, state, strict)
  for _, prepare_module in ipairs(preparations) do
    prepare_module()
  end
  autograd.no_grad(function()
    for name, tensor in pairs(own) do
      if state[name] and state[name] ~= tensor then tensor:copy_(state[name]) end
    end
  end)
end

---A copy with tensors of its own, which has no gradients and is sharded in the same way. What the original's parts
---share, the copy's share too. Functions, with their upvalues, and objects other than modules are not copied.
---@return self
function Module:clone() return clone(self) end

---Clears the gradients of its parameters.
function Module:zero_grad()
  for _, parameter in self:named_parameters() do
    core.set_grad(parameter, nil)
  end
end

---@param required? boolean False freezes the module.
---@return self
function Module:requires_grad_(required)
  for _, parameter in self:named_parameters() do
    parameter:requires_grad_(required)
  end
  return self
end

---Puts it and all within it in training, or with false in evaluation.
---@param training? boolean
---@return self
function Module:train(training)
  if training ~= nil then check.value("train", "the argument", "boolean", training) end
  for _, module in self:named_modules() do
    module.training = training ~= false
  end
  return self
end

---Switches off dropout, routing noise and the counting of load.
---@return self
function Module:eval() return self:train(false) end

---Moves the module to a device or a float type, in place. Gates and policies stay float32.
---@param ... string
---@return self
function Module:to(...)
  for _, target in ipairs { ... } do
    local probe = core.empty({ 0 }, "float32", "cpu"):to(target)
    if not probe:is_floating_point() then check.fail("to: a module must be float32 or bfloat16, not %s", target) end
    local is_dtype = probe.dtype == target
    for _, member in ipairs(tree.members(self, { parameter = true, buffer = true, transient = true })) do
      local converts = member.value:is_floating_point() and not member.keeps_float32
      if (converts or not is_dtype) and not core.cache_device(member.value) then member.value:to_(target) end
    end
    for _, module in self:named_modules() do
      if module._follow then module:_follow(target, is_dtype) end
    end
  end
  return self
end

return Module
