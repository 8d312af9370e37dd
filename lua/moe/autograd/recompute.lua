-- Activation checkpointing: a block keeps only its inputs, and runs again during backward.
local autograd = require "moe.autograd"
local check = require "moe.util.check"
local core = require "moe.core"
local fields = require "moe.util.fields"
local forward_context = require "moe.autograd.forward_context"
local nested = require "moe.util.nested"

local map, map_tensors = nested.map, nested.map_tensors

-- Applies `change` to all that a call gives out: the tensors among its results, and those within the objects that it
-- made or returned. An object such as a plan takes part by `__map_outputs(object, change)` in its metatable.
local function map_outputs(results, made, change)
  local seen = {}
  local function visit(value)
    if check.is_tensor(value) then return change(value) end
    local metatable = debug.getmetatable(value)
    local map_within = metatable and rawget(metatable, "__map_outputs")
    if map_within and not seen[value] then
      seen[value] = true
      map_within(value, change)
    end
    return value
  end
  map(made, visit)
  return map(results, visit)
end

local function outputs_of(results, made)
  local outputs = {}
  map_outputs(results, made, function(tensor)
    outputs[#outputs + 1] = tensor
    return tensor
  end)
  return outputs
end

-- Notes the version of each parameter of the modules that were called, and whether it was frozen.
local function note_parameters(call, called, first)
  for i = first, #called do
    local module = called[i]
    for _, value in pairs(type(module) == "userdata" and debug.getfenv(module) or module) do
      if check.is_tensor(value) and value:placement() then
        call.versions[value], call.before.trainable[value] = value:version(), value.requires_grad
      end
    end
  end
end

-- By index. A loop such as `h = recompute(function() return block(h) end)` assigns to them before backward.
local function tensor_upvalues(fn)
  local tensors = {}
  for index = 1, type(fn) == "function" and debug.getinfo(fn, "u").nups or 0 do
    local _, value = debug.getupvalue(fn, index)
    tensors[index] = check.is_tensor(value) and value or nil
  end
  return tensors
end

-- The present values of all that `call.before` holds from the time of the first call.
local function present_state(call)
  local state = { random = core.random_state(), fields = call.before.fields:retake(), trainable = {}, upvalues = {} }
  for parameter in pairs(call.before.trainable) do
    state.trainable[parameter] = parameter.requires_grad
  end
  for index in pairs(call.before.upvalues) do
    state.upvalues[index] = select(2, debug.getupvalue(call.fn, index))
  end
  return state
end

local function set_state(call, state)
  core.set_random_state(state.random)
  state.fields:restore()
  for parameter, trainable in pairs(state.trainable) do
    parameter:requires_grad_(trainable)
  end
  for index in pairs(call.before.upvalues) do
    debug.setupvalue(call.fn, index, state.upvalues[index])
  end
end

local function run_again(call, arguments)
  local context, used = { plans = {}, called = {}, noise = call.noise, recomputing = true }, 0
  function context.next_cached()
    used = used + 1
    return call.recompute_cache[used]
  end
  local now = present_state(call)
  local function restore() set_state(call, now) end
  local function run()
    set_state(call, call.before)
    return forward_context.run(context, call.fn, unpack(arguments, 1, arguments.n))
  end
  return outputs_of(check.pack(check.finally(restore, pcall(run))), context.plans)
end

local function input_gradients(call, grads)
  core.restore_snapshots(call.snapshots)
  local leaves, roots, root_grads = {}, {}, {}
  local arguments = map_tensors(call.arguments, function(saved)
    leaves[#leaves + 1] = saved:detach():requires_grad_(call.wanted[#leaves + 1])
    return leaves[#leaves]
  end)
  local outputs = autograd.enable_grad(run_again, call, arguments)
  if #outputs ~= #grads then check.fail("recompute: the function gave other results when it ran again") end
  for i, output in ipairs(outputs) do
    if output.requires_grad then
      roots[#roots + 1], root_grads[#root_grads + 1] = output, grads[i]
    end
  end
  core.backward_recomputed(roots, root_grads)
  local input_grads = {}
  for i, leaf in ipairs(leaves) do
    input_grads[i] = leaf.grad
  end
  return input_grads
end

-- Buffers keep their old contents until the gradients are done, since the new tape may have saved them.
local function backward(call, grads)
  local now = core.retake_snapshots(call.snapshots)
  for tensor, version in pairs(call.versions) do
    now = tensor:version() == version and now or nil
  end
  if not now then return check.fail("recompute: an argument or a parameter has been changed in place") end
  local function restore() core.restore_snapshots(now) end
  return check.finally(restore, pcall(input_gradients, call, grads))
end

-- The tape's node keeps this closure. It must not have the results as upvalues, or that cycle would never be collected.
local function backward_of(call)
  return function(grads) return backward(call, grads) end
end

---Calls `fn` without saving its activations: backward calls it again, with the random numbers, buffers and
---module fields of the first call. Nothing is counted twice. Gradients reach every tensor that it uses, from its
---results and its plans. Arguments and results may lie in plain tables.
---@param fn function|moe.Module
---@param ... any
---@return any ...
return function(fn, ...)
  check.value("recompute", "the first argument", "callable", fn)
  if not core.grad_enabled() then return fn(...) end
  local context, inputs = forward_context.nested(), {}
  local call = { fn = fn, noise = context.noise, recompute_cache = {}, wanted = {}, versions = {} }
  context.recompute_cache, context.fields = call.recompute_cache, fields.snapshot()
  call.before =
    { random = core.random_state(), fields = context.fields, trainable = {}, upvalues = tensor_upvalues(fn) }
  call.arguments = map_tensors(check.pack(...), function(input)
    local saved = input:detach()
    inputs[#inputs + 1], call.wanted[#inputs + 1], call.versions[saved] = input, input.requires_grad, saved:version()
    return saved
  end)
  local first_called = #context.called + 1
  -- A module's methods may be used without a call of the module itself.
  context.fields:add_modules_in { fn, ... }
  call.snapshots = core.begin_snapshots()
  local results =
    check.pack(check.finally(core.end_snapshots, pcall(autograd.no_grad, forward_context.run, context, fn, ...)))
  note_parameters(call, context.called, first_called)

  local recorded, taken = core.record(inputs, outputs_of(results, context.plans), backward_of(call), true), 0
  results = map_outputs(results, context.plans, function()
    taken = taken + 1
    return recorded[taken]
  end)
  return unpack(results, 1, results.n)
end
