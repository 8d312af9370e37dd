-- Gradients against finite differences, in float32.
--
-- No one step suits every function at this precision, and a step may cross a kink or change a route. So an element
-- passes if the central slope at any of a few steps agrees with it, or at the smaller ones the slope on either side.
local autograd = require "moe.autograd"
local check = require "moe.util.check"
local close = require "moe.testing.close"
local core = require "moe.core"
local create = require "moe.tensor.create"
local schemas = require "moe.util.schemas"
local tree = require "moe.nn.tree"

local STEPS, ROUNDING = { 2 ^ -7, 2 ^ -10, 2 ^ -12 }, 2 ^ -22

local function checked_leaves(fn, inputs, parameters)
  local leaves = {}
  local function add(name, value)
    for inner, parameter in tree.is_module(value) and value:named_parameters() or function() end do
      add(name == "" and inner or name .. "." .. inner, parameter)
    end
    if not (check.is_tensor(value) and value.requires_grad) then return end
    if value.dtype ~= "float32" or not value.is_leaf or not value:is_contiguous() then
      check.fail("gradcheck: %s must be a contiguous float32 leaf", name)
    end
    leaves[#leaves + 1] = { name = name, tensor = value, old_grad = value.grad }
  end
  for i = 1, table.maxn(inputs) do
    add("input " .. i, inputs[i])
  end
  add("", fn)
  for i, value in ipairs(parameters and (tree.is_module(parameters) and { parameters } or parameters) or {}) do
    add(tree.is_module(value) and "" or "parameter " .. i, value)
  end
  if #leaves == 0 then check.fail("gradcheck: no input or parameter requires a gradient") end
  return leaves
end

-- Every float result in one vector. Each call draws the same random numbers.
local function evaluator(fn, inputs)
  local streams = core.random_state()
  return function()
    core.set_random_state(streams)
    local results, parts = check.pack(fn(unpack(inputs, 1, table.maxn(inputs)))), {}
    for i = 1, results.n do
      local result = getmetatable(results[i]) == "moe.Plan" and results[i].loss or results[i]
      if check.is_tensor(result) and result:is_floating_point() then parts[#parts + 1] = result:float():flatten() end
    end
    if #parts == 0 then check.fail("gradcheck: the function returned no float tensor") end
    return core.cat(parts)
  end
end

-- The slope between two evaluations, and how far rounding may have moved it.
local function slope(weights, high, low, step)
  local terms = weights * (high - low)
  local noise = ROUNDING * (weights * high):where(terms:ne(0), 0):norm():item()
  return { value = terms:sum():item() / step, noise = noise / step }
end

-- Returns nil if a slope agrees with `claimed`, and else the most trustworthy one.
local function disagreement(probe, element, claimed, allowed)
  local start, first = element:item(), nil
  local function moved(by)
    element:fill_(start + by)
    return check.finally(function() element:fill_(start) end, pcall(autograd.no_grad, probe.evaluate)):clone()
  end
  for round, relative in ipairs(STEPS) do
    local step = relative * 2 ^ math.ceil(math.log(math.max(1, math.abs(start)), 2))
    local high, low = moved(step), moved(-step)
    local slopes = { slope(probe.weights, high, low, 2 * step) }
    if round > 1 then
      slopes[2], slopes[3] = slope(probe.weights, high, probe.base, step), slope(probe.weights, probe.base, low, step)
    end
    first = first or slopes[1]
    for _, candidate in ipairs(slopes) do
      -- A slope that is mostly rounding would agree with anything.
      local noise = math.min(candidate.noise, math.max(first.noise, allowed))
      if math.abs(candidate.value - claimed) <= allowed + noise then return nil end
    end
  end
  return first.value
end

local function check_leaf(probe, leaf, o)
  local elements = leaf.tensor:detach():view(-1)
  local grads = (leaf.tensor.grad or create.zeros_like(leaf.tensor)):flatten():clone()
  local largest = grads:where(grads:isfinite(), 0):abs():max():item()
  local ids = create.randperm(#elements, { seed = 1, device = "cpu" }):narrow(1, 1, math.min(#elements, o.samples))
  for _, id in ipairs(ids:sort():totable()) do
    local claimed = grads:at(id):item()
    local allowed = o.atol + o.rtol * math.min(largest, math.abs(claimed) + 0.1 * largest)
    local measured = disagreement(probe, elements:at(id), claimed, allowed)
    if measured then
      local text = "gradcheck: backward gives %.6g for %s%s, but finite differences give %.6g"
      check.fail(text, claimed, leaf.name, close.subscript(leaf.tensor:shape(), id), measured)
    end
  end
end

---@class moe.GradcheckOptions
---@field parameters? moe.Module|moe.Tensor[] More to check, which the function uses without being given them.
---@field rtol? number Relative to the gradient's element, plus a tenth of its largest.
---@field samples? integer The most elements to try in each tensor.

local OPTIONS =
  { parameters = { "any" }, rtol = { "nonnegative", 0.01 }, atol = { "nonnegative", 1e-4 }, samples = { "count", 64 } }
schemas.register(OPTIONS, "moe.testing.gradcheck")

---Raises an error that names the element unless `backward` agrees with finite differences. It checks the inputs that
---require a gradient, and a module's parameters. Values and gradients are left as they were.
---@param fn function|moe.Module
---@param inputs moe.Tensor|any[] Its arguments.
---@param options? moe.GradcheckOptions
---@return true
return function(fn, inputs, options)
  local o = check.options("gradcheck", OPTIONS, options)
  if not tree.is_module(o.parameters) then check.value("gradcheck", "parameters", "table", o.parameters or {}) end
  check.value("gradcheck", "the first argument", "callable", fn)
  inputs = check.is_tensor(inputs) and { inputs } or check.value("gradcheck", "the inputs", "table", inputs)
  local leaves, evaluate =
    checked_leaves(fn, inputs, check.is_tensor(o.parameters) and { o.parameters } or o.parameters),
    evaluator(fn, inputs)
  local function run()
    for _, leaf in ipairs(leaves) do
      leaf.tensor.grad = nil
    end
    local results = evaluate()
    local probe = { evaluate = evaluate, base = results:detach():clone() }
    probe.weights = 0.5 + create.rand(results:shape(), { seed = 1, device = results.device })
    if not probe.base:isfinite():all():item() then check.fail("gradcheck: the function's results are not finite") end
    if results.requires_grad then results:backward(probe.weights) end
    for _, leaf in ipairs(leaves) do
      if leaf.tensor:numel() > 0 then check_leaf(probe, leaf, o) end
    end
    return true
  end
  return (
    check.finally(function()
      for _, leaf in ipairs(leaves) do
        leaf.tensor.grad = leaf.old_grad
      end
    end, pcall(autograd.enable_grad, run))
  )
end
