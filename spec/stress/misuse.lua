-- Calls every public function at random, in an empty folder:  misuse.lua SEED ROUNDS
-- Any error will do, but not a crash or a hang. The file `doing` names the call that is running.
jit.off() -- Compiled code calls no hook, and LuaJIT can crash if a finalizer raises as such code ends.
io.stdout:setvbuf("line") -- The error that ends it must come last.
local failing = require "spec.stress.failing"

local arguments = require "spec.stress.arguments"
local check = require "moe.util.check"
local core = require "moe.core"
local moe = require "moe"
local forward_context = require "moe.autograd.forward_context"
local objects = require "spec.stress.objects"
local parameter = require "moe.nn.parameter"
local topics = require "moe.cli.help.topics"

topics.set_library(moe)

local chance, pick = arguments.chance, arguments.pick
local seed, rounds = tonumber(arg[1]), tonumber(arg[2])
local is_rough = seed % 2 == 0 -- Also overwrites fields and passes a wrong `self`, after which errors are Lua's own.
local MAX_BYTES, MAX_INSTRUCTIONS, CALLS_PER_REFILL = 2 ^ 24, 300000, 150

-- ---- What can be called. An action returns a function and its arguments.

local actions = {}

local function call_of(topic)
  local class, method = topic.name:match("^(.*):(.*)$")
  return function()
    local object = class == "Tensor" and arguments.tensor() or class and arguments.kept("moe." .. class)
    if class == "optim.Optimizer" then object = moe.optim.Optimizer end
    arguments.receiver = object
    local list = arguments.for_topic(topic)
    if not class then return loadstring("local moe = ...; return " .. topic.name)(moe), list end
    return object[method],
      check.pack(is_rough and chance(0.03) and arguments.anything() or object, unpack(list, 1, list.n))
  end
end

for _, topic in pairs(topics.all()) do
  actions[topic.name] = topic.params and call_of(topic) or nil
end
actions["moe.repl.start"] = nil -- It waits for a person.
local public = check.sorted_keys(actions)

local function on(make_subject, fn)
  return function() return fn, check.pack(make_subject(), arguments.anything(), arguments.anything()) end
end

local function object() return arguments.kept("object") end
local function module() return arguments.kept("moe.Module") end

-- The public fields of an object, and so the tensors that it works with.
local function field_of(subject)
  local fields = { "grad", "requires_grad", "loss", "lr", "weights", "experts", "counts", "dispatch", "combine" }
  for _, key in ipairs(check.sorted_keys(type(subject) == "table" and subject or debug.getfenv(subject))) do
    fields[#fields + 1] = debug.getfenv(subject) ~= _G and tostring(key):match("^%a.*") or nil
  end
  return pick(fields)
end

local habits = {
  print = on(object, tostring),
  call = on(
    object,
    function(callee, ...) return callee(arguments.tensor("float32", 2), chance(0.2) and ... or nil) end
  ),
  subscript = on(arguments.tensor, function(t, key) return t[key] end),
  assign = on(arguments.tensor, function(t, key, value) t[key] = value end),
  read_field = on(object, function(subject) return subject[field_of(subject)] end),
  write_field = on(object, function(subject, value)
    if subject ~= moe.parallel.mesh() and is_rough then subject[field_of(subject)] = value end
  end),
  take_parameter = on(module, function(owner) return pick(owner:parameters()) end),
  move_parameter = on(module, function(owner)
    local moved = pick(owner:parameters())
    moved:requires_grad_(chance(0.5)):to_(pick { "reference", "cpu", "bfloat16", "float32", "int32" })
  end),
  backward = on(arguments.tensor, function(t) t:sum():backward(nil, { retain_graph = chance(0.5) }) end),
  train = on(object, objects.train),
  free = on(arguments.tensor, moe.free),
}
habits.through_function = on(arguments.tensor, function(t)
  local operation = moe.autograd.Function { forward = function(_, x) return x + 1 end, backward = arguments.callback() }
  return operation(t):sum():backward()
end)

-- The private module too, but for what changes the whole process or trusts the FFI.
local UNSAFE = {
  set_library_source = true,
  limit_arguments = true,
  catch_interrupts = true,
  set_memory_limit = true,
  from_dlpack = true,
  fork_worker = true,
  exit_worker = true,
}
for name, fn in pairs(core) do
  if type(fn) == "function" and not UNSAFE[name] then
    local stub = topics.of_value(fn)
    actions["core." .. name] = function() return fn, arguments.for_topic(stub) end
  end
end
for name, fn in pairs(core.ops) do
  local wrapper = topics.of_value(moe[name] or moe.bincount)
  actions["core.ops." .. name] = function() return fn, arguments.for_topic(wrapper) end
end
for name, habit in pairs(habits) do
  for copy = 1, 12 do
    actions[name .. copy] = habit
  end
end
local names = check.sorted_keys(actions)

-- ---- Running them

local log, depth, calls, successes, raw_errors = assert(io.open("doing", "w")), 0, {}, {}, {}

local function note(name, ok, ...)
  calls[name], successes[name] = true, successes[name] or ok
  local raw = not ok and type((...)) == "string" and (...):match("lua/moe/([%w_/]+%.lua:%d+: .*)")
  if raw and not is_rough and not (raw:find("too long") or raw:find("yield") or raw:find("finalizer")) then
    raw_errors[raw:match("^[^ ]*") .. name] = raw
  end
  for i = 1, ok and math.min(select("#", ...), 4) or 0 do
    arguments.keep((select(i, ...)))
  end
end

local function perform(name)
  local ready, fn, list = pcall(actions[name])
  if not ready then return end
  log:seek("set")
  log:write(("%-60s"):format(name))
  log:flush()
  depth = depth + 1
  note(name, pcall(fn, unpack(list, 1, list.n)))
  depth = depth - 1
end

local function meddle(...)
  if depth < 4 then perform(pick(names)) end
  return ...
end

local CALLBACKS = {
  function(...) return ... end,
  function(_, ...) return ... end,
  function() return arguments.tensor(), arguments.anything() end,
  function() error(chance(0.5) and "on purpose" or arguments.anything()) end,
  function(...) return coroutine.yield(...) end,
  function(x) return moe.policy.topk {}(x) end,
  function(_, ...) return meddle(...) end,
  function(...) return meddle(meddle(...)) end,
  function(_, ...) return pcall(moe.free, arguments.kept("moe.Tensor")) and ... end,
}
function arguments.callback() return pick(CALLBACKS) end

-- A finalizer runs wherever Lua allocates, which may be inside a call.
local function leave_finalizer()
  getmetatable(newproxy(true)).__gc = function()
    if depth > 0 then pick { meddle, error }("on purpose") end
  end
end

local suspended = {}

local function perform_somehow(name)
  if chance(0.05) then leave_finalizer() end
  if chance(0.9) then return perform(name) end
  suspended[math.random(4)] = coroutine.create(perform)
  coroutine.resume(suspended[math.random(4)] or coroutine.create(perform), name)
end

-- A size of 2^53 can ask Lua for a loop without end.
local function stop_long_call()
  if depth > 0 then error("too long") end
end

-- What a call that was cut short, or a coroutine that is never resumed, has left switched on.
local function switch_back(device)
  depth, forward_context.current, require("moe.cuda_graph.capture").current = 0, nil, nil
  for _, reset in ipairs {
    core.cancel_capture,
    core.stop_profile,
    core.end_snapshots,
    core.end_accumulation,
    parameter.with_shapes_only, -- These two end their mode when they fail to call their argument.
    parameter.with_deferred_matrices,
  } do
    pcall(reset, 1)
  end
  pcall(moe.synchronize) -- Takes a fault that the device still holds.
  core.set_grad_enabled(true)
  moe.set_default_device(device)
  for _, each in ipairs { device, "cpu", "reference" } do
    moe.set_memory_limit(4 * MAX_BYTES, each)
  end
end

failing.refuse_above(MAX_BYTES)
math.randomseed(seed)
local device, report, count = moe.default_device(), assert(io.open("report", "w")), 0
for _ = 1, rounds do
  for _ = 1, #names do
    if count % CALLS_PER_REFILL == 0 then objects.fill() end
    count = count + 1
    debug.sethook(stop_long_call, "", MAX_INSTRUCTIONS)
    pcall(perform_somehow, pick(names))
    debug.sethook()
    switch_back(device)
  end
end

-- A last round makes sure of each name, and a fresh model shows that the process is still well.
for _, name in ipairs(public) do
  for _ = 1, calls[name] and 0 or 20 do
    objects.fill()
    pcall(perform, name)
    switch_back(device)
    if calls[name] then break end
  end
  assert(calls[name], name .. " was never called")
end
for _, pointer in ipairs(arguments.pointers) do
  pcall(moe.from_dlpack, pointer)
end
objects.fill()
assert(objects.train():isfinite():item())

local succeeded = 0
for _, name in ipairs(public) do
  succeeded = succeeded + (successes[name] and 1 or 0)
  if not successes[name] then report:write("never succeeded: ", name, "\n") end
end
for _, key in ipairs(check.sorted_keys(raw_errors)) do
  report:write("unclear: ", key:match(":%d+:(.*)"), " ", raw_errors[key], "\n")
end
report:write(("%d calls; %d of %d public functions succeeded\n"):format(count, succeeded, #public))
report:close()
