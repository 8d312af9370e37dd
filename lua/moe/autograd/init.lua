-- Switching the tape off, and operations whose gradient is written in Lua.
local check = require "moe.util.check"
local core = require "moe.core"
local schemas = require "moe.util.schemas"

local autograd = { is_grad_enabled = core.grad_enabled }

local function with_recording(name, enabled, fn, ...)
  check.value(name, "the first argument", "callable", fn)
  local before
  local function restore() core.set_grad_enabled(before) end
  before = core.set_grad_enabled(enabled)
  return check.finally(restore, pcall(fn, ...))
end

---Calls `fn` without recording gradients.
---@param fn function|moe.Module
---@param ... any
---@return any ...
function autograd.no_grad(fn, ...) return with_recording("no_grad", false, fn, ...) end

---Calls `fn` with recording on, even inside `no_grad` or a backward function.
---@param fn function|moe.Module
---@param ... any
---@return any ...
function autograd.enable_grad(fn, ...) return with_recording("enable_grad", true, fn, ...) end

local function listed(name, value)
  if check.is_tensor(value) then return { value } end
  if type(value) ~= "table" or #value == 0 then
    check.fail("grad: %s must be a tensor or a list of them, not %s", name, check.describe(value))
  end
  return value
end

local GRAD = { grad_outputs = { "any" }, retain_graph = { "boolean", false }, allow_unused = { "boolean", false } }
schemas.register(GRAD, "moe.autograd.grad")

---The gradient of `outputs` for each of `inputs`, which need not be leaves. No leaf's `grad` changes. The results have
---no history, and among ranks they are this rank's own.
---@param outputs moe.Tensor|moe.Tensor[]
---@param inputs moe.Tensor|moe.Tensor[]
---@param options? { grad_outputs: moe.Tensor|moe.Tensor[]?, retain_graph: boolean?, allow_unused: boolean? }
---@return moe.Tensor[] grads With `allow_unused`, nil for an input that the outputs do not depend on.
function autograd.grad(outputs, inputs, options)
  local o = check.options("grad", GRAD, options)
  local roots, seeds = listed("the outputs", outputs), o.grad_outputs and listed("grad_outputs", o.grad_outputs)
  if seeds and #seeds ~= #roots then check.fail("grad: there are %d outputs, but %d grad_outputs", #roots, #seeds) end
  local wanted = listed("the inputs", inputs)
  local grads = core.gradients(roots, seeds or {}, o.retain_graph, wanted)
  for i = 1, o.allow_unused and 0 or #wanted do
    if not grads[i] then check.fail("grad: the outputs do not depend on input %d; allow_unused gives nil for it", i) end
  end
  return grads
end

---What a Function's forward leaves for its backward. Any other field may be set too.
---@class moe.FunctionContext
---@field needs_input_grad boolean[] By argument.
---@field package _saved { tensor: moe.Tensor, version: integer }[]
local FunctionContext = {}
FunctionContext.__index = FunctionContext

---@param ... moe.Tensor
function FunctionContext:save_for_backward(...)
  for i = 1, select("#", ...) do
    local tensor = check.value("save_for_backward", "each argument", "tensor", (select(i, ...)))
    self._saved[i] = { tensor = tensor:detach(), version = tensor:version() }
  end
end

---@return moe.Tensor ...
function FunctionContext:saved_tensors()
  local tensors = {}
  for i, saved in ipairs(self._saved) do
    if saved.tensor:version() ~= saved.version then check.fail("saved tensor %d has been changed in place since", i) end
    tensors[i] = saved.tensor
  end
  return unpack(tensors)
end

local function tensors_among(values)
  local tensors, places = {}, {}
  for place = 1, values.n do
    if check.is_tensor(values[place]) then
      tensors[#tensors + 1], places[#places + 1] = values[place], place
    end
  end
  return tensors, places
end

-- The tape's node keeps this closure. It must not have the results as upvalues, or that cycle would never be collected.
local function backward_of(definition, ctx, input_places)
  return function(grads)
    local ok, by_argument = pcall(function() return { definition.backward(ctx, unpack(grads)) } end)
    if not ok then error(("the backward of %s: %s"):format(definition.name, tostring(by_argument)), 0) end
    local by_input = {}
    for i, place in ipairs(input_places) do
      by_input[i] = by_argument[place]
    end
    return by_input
  end
end

local FUNCTION = {
  name = { "string", "a function" },
  forward = { "callable", required = true },
  backward = { "callable", required = true },
  always = { "boolean", false },
}
schemas.register(FUNCTION, "moe.autograd.Function")

---Defines an operation. `forward(ctx, ...)` runs without recording. `backward(ctx, ...)` gets a gradient for each
---tensor that forward returned, and returns a gradient or nil for each argument. With `always`, backward runs whether
---or not an argument needs a gradient.
---@param definition { name: string?, forward: function, backward: function, always: boolean? }
---@return fun(...): ...
function autograd.Function(definition)
  definition = check.options("Function", FUNCTION, definition)
  return function(...)
    local inputs, input_places = tensors_among(check.pack(...))
    local ctx = setmetatable({ needs_input_grad = {}, _saved = {} }, FunctionContext)
    for i, place in ipairs(input_places) do
      ctx.needs_input_grad[place] = inputs[i].requires_grad
    end
    local results = check.pack(autograd.no_grad(definition.forward, ctx, ...))
    local outputs, output_places = tensors_among(results)
    outputs = core.record(inputs, outputs, backward_of(definition, ctx, input_places), definition.always)
    for i, place in ipairs(output_places) do
      results[place] = outputs[i]
    end
    return unpack(results, 1, results.n)
  end
end

return autograd
