-- moe.graph: when to call a function, when to capture it, and which capture to replay.
local capture = require "moe.cuda_graph.capture"
local captured_graph = require "moe.cuda_graph.captured_graph"
local check = require "moe.util.check"
local core = require "moe.core"
local fields = require "moe.util.fields"
local forward_context = require "moe.autograd.forward_context"
local schemas = require "moe.util.schemas"

-- Each graph holds the memory of a whole call, and takes far longer to make than a call does.
local MAX_GRAPHS, MAX_WASTED, MAX_SIGNATURES = 4, 4, 32

---What a call's work may depend on, apart from the values of its inputs.
---@class moe.CallShape
---@field words string[]
---@field inputs moe.Tensor[]
---@field device? string That of the first tensor on a GPU.
---@field seen table<table, integer>

local function describe(shape, value)
  local words = shape.words
  if check.is_tensor(value) and not shape.device and core.can_capture(value.device) then shape.device = value.device end
  if captured_graph.is_input(value) then
    table.insert(shape.inputs, value)
    words[#words + 1] = value.device .. value.dtype .. check.shape_text(value:shape())
  elseif type(value) == "table" and not getmetatable(value) then
    words[#words + 1] = "{" .. (shape.seen[value] or "")
    if shape.seen[value] then return end
    shape.seen[value] = #words
    for _, key in ipairs(check.sorted_keys(value)) do
      words[#words + 1] = tostring(key)
      describe(shape, value[key])
    end
    words[#words + 1] = "}"
  else
    local formats = { number = "%.17g", string = "%q", boolean = "%s" }
    words[#words + 1] = (formats[type(value)] or "%p"):format(value)
  end
end

-- The graphs are kept with the last used first.
local function find_fitting(state, signature)
  local graphs, i = state.graphs, 1
  while graphs[i] do
    local fit = graphs[i].signature == signature and graphs[i]:fit()
    if fit == "fits" then
      table.insert(graphs, 1, table.remove(graphs, i))
      return graphs[1]
    elseif fit == "stale" or i > MAX_GRAPHS then
      state.wasted = state.wasted + (table.remove(graphs, i).replays > 1 and 0 or 1)
    else
      i = i + 1
    end
  end
end

-- Counts a call that nothing fits, and says whether it is time for a capture.
local function is_due(state, signature)
  local misses = state.misses[signature]
  if state.wasted >= MAX_WASTED or (not misses and state.signatures >= MAX_SIGNATURES) then
    check.warn("graph: the function runs uncaptured, as its plain arguments, its settings or its modules keep changing")
    return false
  end
  if not misses then state.signatures = state.signatures + 1 end
  state.misses[signature] = (misses or 0) + 1
  return state.misses[signature] > state.warmup
end

local OPTIONS = { warmup = { "count", 1 } }
schemas.register(OPTIONS, "moe.graph")

---A function that does what `fn` does. On a GPU it captures the work of a call as a CUDA graph, and from then on
---replays that in one launch, with the new call's tensors, fresh random numbers and the learning rate of the moment.
---A replay does not run `fn`, so its other effects in Lua are not repeated. On the CPU it just calls `fn`.
---@generic F
---@param fn F A function or a module, such as a whole training step.
---@param options? { warmup: integer? } The ordinary calls before a capture, for each shape of the arguments.
---@return F
return function(fn, options)
  check.value("graph", "the first argument", "callable", fn)
  local state = check.options("graph", OPTIONS, options)
  state.graphs, state.misses, state.signatures, state.wasted = {}, {}, 0, 0

  return function(...)
    -- An enclosing `collect` wants to see the plans, and an enclosing capture takes this call in.
    if capture.current or forward_context.current then return fn(...) end
    local arguments = check.pack(...)
    ---@type moe.CallShape
    local shape = { words = { tostring(core.grad_enabled()), core.device_name() }, inputs = {}, seen = {} }
    describe(shape, arguments)
    local device, signature = shape.device or core.device_name(), table.concat(shape.words, " ")
    if not core.can_capture(device) then return fn(...) end

    local found = find_fitting(state, signature)
    if not found and not is_due(state, signature) then return fn(...) end
    if not found then
      local modules = fields.snapshot(true)
      modules:add_modules_in { fn, arguments }
      found = captured_graph.new(fn, arguments, signature, device, modules)
      table.insert(state.graphs, 1, found)
      state.misses[signature] = 0
    end
    return found:replay(shape.inputs)
  end
end
