-- One capture of a function for one kind of arguments, and its replays.
local capture = require "moe.cuda_graph.capture"
local check = require "moe.util.check"
local core = require "moe.core"
local nested = require "moe.util.nested"

---@class moe.CapturedGraph
---@field signature string
---@field replays integer
---@field package _graph userdata
---@field package _hooks moe.Capture
---@field package _expected any[] What each condition gave.
---@field package _arguments table As the function got them. It keeps alive whatever the signature names by address.
---@field package _inputs moe.Tensor[] The graph's own copies of the tensors among them.
---@field package _results table
local CapturedGraph = {}
CapturedGraph.__index = CapturedGraph

local captured_graph = {}

---Whether an argument is copied into the graph. One that requires a gradient is not, or it would never get it.
---@param value any
---@return boolean
function captured_graph.is_input(value) return check.is_tensor(value) and not value.requires_grad end

local function result_of(value)
  if check.is_tensor(value) then return value:detach() end
  if getmetatable(value) == "moe.Plan" then
    check.fail("graph: a plan would be overwritten by the next replay; return its tensors, such as plan.counts")
  end
  return value
end

local function capture_call(self, fn)
  self._results = nested.map(check.pack(fn(unpack(self._arguments, 1, self._arguments.n))), result_of)
end

-- Collects until no more memory is freed. The runtime takes a tensor that only the graph still holds to have been
-- replaced, so no garbage may hold one.
local function collect_all(device)
  local used
  repeat
    used = core.memory(device).used
    collectgarbage()
    collectgarbage()
  until core.memory(device).used == used
end

---Captures a call. Nothing has run when it returns or raises.
---@param fn function|moe.Module
---@param arguments table Packed.
---@param signature string
---@param device string
---@param fields? moe.FieldSnapshot The modules that are called get added, and a replay fits only if none has changed.
---@return moe.CapturedGraph
function captured_graph.new(fn, arguments, signature, device, fields)
  local hooks = capture.new(core.zeros({ capture.MAX_NUMBERS }, "float32", device, 0))
  local self =
    setmetatable({ signature = signature, replays = 0, _hooks = hooks, _inputs = {}, _expected = {} }, CapturedGraph)
  self._arguments = nested.map(arguments, function(value)
    if not captured_graph.is_input(value) then return value end
    table.insert(self._inputs, value:clone())
    return self._inputs[#self._inputs]
  end)

  -- The CPU captures only the library's own step of generation, which replaces no tensor and is too short to repay
  -- the collections.
  local on_host = device == "cpu"
  if on_host then
    core.begin_host_capture(device)
  else
    collect_all(device)
    core.begin_capture(device)
  end
  capture.current, hooks.fields = hooks, fields
  local ok, result = pcall(capture_call, self, fn)
  capture.current = nil
  if ok then
    if fields then fields:ignore_side_effects() end
    if not on_host then collect_all(device) end
    ok, result = pcall(core.graph)
  end
  core.cancel_capture()
  for _, ending in ipairs(hooks.endings) do
    local accepts, objection = pcall(ending, ok)
    if ok and not accepts then
      ok, result = false, objection
    end
  end
  if not ok then error(result, 0) end

  self._graph = result --[[@as userdata]]
  for i, condition in ipairs(hooks.conditions) do
    self._expected[i] = condition()
  end
  return self
end

---Whether a replay would do what a call would.
---@return "fits"|"differs"|"stale" fit A stale graph will never fit again.
function CapturedGraph:fit()
  local fit = core.check_graph(self._graph)
  for i, condition in ipairs(self._hooks.conditions) do
    if fit == "fits" and condition() ~= self._expected[i] then return "differs" end
  end
  local fields = self._hooks.fields
  return fit == "fits" and fields and not fields:is_unchanged() and "differs" or fit
end

local function run_all(actions)
  for _, action in ipairs(actions) do
    action()
  end
end

---@param inputs moe.Tensor[] The tensors among the arguments, in order.
---@return any ...
function CapturedGraph:replay(inputs)
  local hooks, versions = self._hooks, {}
  for i, input in ipairs(self._inputs) do
    versions[i] = input:copy_(inputs[i]):version()
  end
  run_all(hooks.before)
  core.replay(self._graph)
  run_all(hooks.after)
  for i, input in ipairs(self._inputs) do
    if input:version() ~= versions[i] then inputs[i]:copy_(input) end
  end
  self.replays = self.replays + 1
  return unpack(nested.map_tensors(self._results, function(result) return result:clone() end), 1, self._results.n)
end

return captured_graph
