local attributes = require "moe.tensor.attributes"
local check = require "moe.util.check"
local core = require "moe.core"
local dtypes = require "moe.tensor.dtypes"
local meshes = require "moe.distributed.mesh"
local schemas = require "moe.util.schemas"

local parameter = {}

---The options that every module with parameters takes.
---@type moe.Schema
parameter.PLACE = { dtype = { dtypes.floats, "float32" }, device = { "string" } }

local OPTIONS = check.merge(parameter.PLACE, {
  constant = { "number" },
  uniform = { "nonnegative" },
  normal = { "nonnegative" },
  slice = { "table" },
  replicas = { "any", "world" },
})
schemas.register(OPTIONS, "moe.nn.Parameter")

local SLICE = {
  dim = { "integer", required = true },
  first = { "integer", required = true },
  length = { "natural", required = true },
  blocks = { "count", 1 },
  rows = { "table" },
}

local ROWS = { first = { "integer", required = true }, length = { "count", required = true } }

---@class moe.ParameterOptions
---@field constant? number
---@field uniform? number Uniform between minus and plus this bound.
---@field normal? number Normal with this standard deviation.
---@field slice? { dim: integer, first: integer, length: integer, blocks: integer?, rows: table? } Hold only this part
---of each block, and with `rows = { first, length }` only that part of the first dimension.
---@field replicas? string|moe.Group The ranks that hold the same part: a group, or its name in the mesh.
---@field dtype? moe.DType
---@field device? string

local function group_of(replicas)
  if getmetatable(replicas) == "moe.Group" then return replicas end
  check.value("Parameter", "replicas, unless a group,", meshes.GROUPS, replicas)
  return replicas ~= "world" and meshes.required("Parameter")[replicas] or nil
end

---A parameter from a tensor, or from a shape and one way to fill it (zeros by default). The values depend only on the
---seed and on how many parameters came before, and are drawn when they are first read.
---@param shape integer[]|moe.Tensor
---@param options? moe.ParameterOptions
---@return moe.Tensor
function parameter.new(shape, options)
  if check.is_tensor(shape) then
    if options ~= nil then check.fail("Parameter: a tensor to start from takes no options") end
    return core.Parameter(shape)
  end
  local o = check.options("Parameter", OPTIONS, options)
  if (o.constant and 1 or 0) + (o.uniform and 1 or 0) + (o.normal and 1 or 0) > 1 then
    check.fail("Parameter: give only one of constant, uniform and normal")
  end
  local request = o.slice and check.options("Parameter: slice", SLICE, o.slice) or {}
  request.rows = request.rows and check.options("Parameter: slice.rows", ROWS, request.rows)
  request.whole, request.group, request.dtype, request.device = shape, group_of(o.replicas), o.dtype, o.device
  if o.uniform then
    request.kind, request.shift, request.scale = "uniform", -o.uniform, 2 * o.uniform
  elseif o.normal then
    request.kind, request.shift, request.scale = "normal", 0, o.normal
  else
    request.kind, request.shift, request.scale = "constant", o.constant or 0, 0
  end
  return core.Parameter(request)
end

local shapes_only = false

---Calls `build`, whose modules get placeholders that have the parameters' shapes, and take no memory and no random
---numbers. Such modules can be inspected but not run.
---@generic T
---@param build fun(...): T
---@param ... any
---@return T
function parameter.with_shapes_only(build, ...)
  local function restore() shapes_only = false end
  shapes_only = true
  return check.finally(restore, pcall(build, ...))
end

local deferred ---@type table<moe.Tensor, fun()>?

-- It takes the random number that the parameter would, so that later ones start as they would anyway.
local function placeholder(shape, fill)
  local random, held, slice = core.random_state(), { unpack(shape) }, fill.slice
  if slice then held[slice.dim] = slice.length * (slice.blocks or 1) end
  if slice and slice.rows then held[1] = slice.rows.length end
  local tensor = parameter.new({}, { dtype = fill.dtype, device = fill.device }):detach():expand(held)
  core.place(tensor, check.merge(slice or {}, { whole = shape, group = group_of(fill.replicas or "world") }))
  assert(deferred)[tensor] = function()
    local now = core.random_state()
    core.set_random_state(random)
    local made = check.finally(function() core.set_random_state(now) end, pcall(parameter.new, shape, fill))
    core.set_stored_rows(tensor, nil, made)
  end
  return tensor:requires_grad_()
end

---Calls `build`, whose modules' matrices take no memory yet. Each must then be given stored rows, or be allocated.
---@generic T
---@param build fun(...): T
---@param ... any
---@return T
---@return table<moe.Tensor, fun()> allocate For each such matrix, what makes it the parameter that it would have been.
function parameter.with_deferred_matrices(build, ...)
  local allocate = {}
  local function restore() deferred = nil end
  deferred = allocate
  return check.finally(restore, pcall(build, ...)), allocate
end

---A parameter with the type and the device of a module's options.
---@param place { dtype: moe.DType?, device: string? }
---@param shape integer[]
---@param fill moe.ParameterOptions
---@return moe.Tensor
function parameter.placed(place, shape, fill)
  if shapes_only then return core.zeros({}, place.dtype or "float32", place.device, 0):expand(shape) end
  fill.dtype, fill.device = place.dtype, place.device
  return deferred and #shape >= 2 and placeholder(shape, fill) or parameter.new(shape, fill)
end

---Tells optimizers what a parameter is.
---@param tensor moe.Tensor
---@param mark "is_stack"|"is_table"
---@return moe.Tensor tensor
function parameter.marked(tensor, mark)
  attributes.set(tensor, mark, true)
  return tensor
end

return parameter
