-- The Group userdata: the options of its collectives. The runtime works along the first dimension.
local arguments = require "moe.util.arguments"
local check = require "moe.util.check"
local core = require "moe.core"
local propagate_errors = require "moe.distributed.propagate_errors"
local schemas = require "moe.util.schemas"

---Some ranks that communicate. All of them must call the same collectives in the same order.
---@class moe.Group
---@field rank integer This rank's number in the group, from 0.
---@field size integer
---@field name string
---@field ranks integer[] Its members' ranks in the world.
local Group = {}

---A collective that has been started with `async = true`.
---@class moe.Handle
local Handle = {}

---Waits for the collective, and returns its result. On a GPU only later work waits, and not the host.
---@return moe.Tensor
function Handle:wait()
  local result, finish = propagate_errors(core.Handle.wait, self), rawget(debug.getfenv(self), "_finish")
  return finish and finish(result) or result
end

-- Applies `finish` to a collective's result: now, or for a handle when it is waited for.
local function finished(result, finish)
  if getmetatable(result) ~= "moe.Handle" then return finish(result) end
  return debug.setfenv(result, { _finish = finish })
end

local function swapped(tensor, dim) return dim == 1 and tensor or tensor:transpose(1, dim) end

local function along(collective, group, tensor, o)
  local dim = o.dim
  return finished(collective(group, swapped(tensor, dim), o), function(result) return swapped(result, dim) end)
end

local function integers(list) return core.tensor(list, "int64", "cpu") end

local COMMON = { async = { "boolean", false }, purpose = { "string" } }
schemas.register(COMMON, "Group:barrier")

local function run(name, schema, body, group, tensor, options)
  return propagate_errors(function()
    check.value(name, "the first argument", "tensor", tensor)
    return body(group, tensor, check.options(name, schema, options))
  end)
end

local ALL_REDUCE = check.merge(COMMON, { op = { { "sum", "mean", "min", "max" }, "sum" } })
schemas.register(ALL_REDUCE, "Group:all_reduce")

local function all_reduce(group, tensor, o)
  if o.op ~= "mean" then return core.all_reduce(group, tensor, o) end
  o.op = "sum"
  return finished(core.all_reduce(group, tensor, o), function(sum) return sum / group.size end)
end

---The sum of the ranks' tensors, or with `op` their mean, minimum or maximum. The last two carry no gradient.
---@param tensor moe.Tensor
---@param options? { op: string?, async: boolean?, purpose: string? }
---@return any result A tensor, or with `async` a handle.
function Group:all_reduce(tensor, options) return run("all_reduce", ALL_REDUCE, all_reduce, self, tensor, options) end

local BROADCAST = check.merge(COMMON, { root = { "natural", 0 } })
schemas.register(BROADCAST, "Group:broadcast")

---The tensor of the rank `root`. The others pass one of the same shape and type.
---@param tensor moe.Tensor
---@param options? { root: integer?, async: boolean?, purpose: string? }
---@return any result A tensor, or with `async` a handle.
function Group:broadcast(tensor, options) return run("broadcast", BROADCAST, core.broadcast, self, tensor, options) end

local ALL_GATHER = check.merge(COMMON, { dim = { "integer", 1 }, sizes = { "table" }, ragged = { "boolean", false } })
schemas.register(ALL_GATHER, "Group:all_gather")

local function all_gather(group, tensor, o)
  if tensor:dim() == 0 then tensor = tensor:unsqueeze(1) end
  o.receive_sizes = o.sizes
  if o.ragged and not o.sizes then
    o.receive_sizes = core.all_gather(group, integers { tensor:size(o.dim) }, { purpose = "the sizes" }):totable()
  end
  return along(core.all_gather, group, tensor, o)
end

---The ranks' tensors, joined along `dim`. If their sizes there differ, give them as `sizes`, or set `ragged` to have
---them found out.
---@param tensor moe.Tensor
---@param options? { dim: integer?, sizes: integer[]?, ragged: boolean?, async: boolean?, purpose: string? }
---@return any result A tensor, or with `async` a handle.
function Group:all_gather(tensor, options) return run("all_gather", ALL_GATHER, all_gather, self, tensor, options) end

local REDUCE_SCATTER = check.merge(COMMON, { dim = { "integer", 1 }, sizes = { "table" } })
schemas.register(REDUCE_SCATTER, "Group:reduce_scatter")

local function reduce_scatter(group, tensor, o)
  o.send_sizes = o.sizes
  return along(core.reduce_scatter, group, tensor, o)
end

---This rank's part along `dim` of the sum of the ranks' tensors. The parts are equal unless `sizes` is given.
---@param tensor moe.Tensor
---@param options? { dim: integer?, sizes: integer[]?, async: boolean?, purpose: string? }
---@return any result A tensor, or with `async` a handle.
function Group:reduce_scatter(tensor, options)
  return run("reduce_scatter", REDUCE_SCATTER, reduce_scatter, self, tensor, options)
end

local ALL_TO_ALL =
  check.merge(COMMON, { dim = { "integer", 1 }, send_sizes = { "table" }, receive_sizes = { "table" } })
schemas.register(ALL_TO_ALL, "Group:all_to_all")

local function all_to_all(group, tensor, o)
  if o.send_sizes and not o.receive_sizes and #o.send_sizes == group.size then
    o.receive_sizes = core.all_to_all(group, integers(o.send_sizes), { purpose = "the sizes" }):totable()
  end
  return along(core.all_to_all, group, tensor, o)
end

---Sends part r along `dim` to rank r, and joins what arrives. The parts are equal unless `send_sizes` is given;
---`receive_sizes` is then found out, if it is left out.
---@param tensor moe.Tensor
---@param options? { dim: integer?, send_sizes: integer[]?, receive_sizes: integer[]?, async: boolean? }
---@return any result A tensor, or with `async` a handle.
function Group:all_to_all(tensor, options) return run("all_to_all", ALL_TO_ALL, all_to_all, self, tensor, options) end

---Returns once every rank's host has called it. It does not wait for a GPU.
---@param options? { async: boolean?, purpose: string? }
---@return moe.Handle? handle With `async`.
function Group:barrier(options)
  return propagate_errors(function() return core.barrier(self, nil, check.options("barrier", COMMON, options)) end)
end

---Splits the group: the ranks that pass the same `color` form a new one, in the same order.
---@param color integer
---@param name? string For messages.
---@return moe.Group
function Group:split(color, name)
  return propagate_errors(function()
    local own = integers { check.value("split", "the color", "integer", color) }
    local colors = core.all_gather(self, own, { purpose = "a split" }):totable()
    return core.split_group(self, colors, check.value("split", "the name", "string", name or "part"))
  end)
end

---What carries tensors of a device: "mpi", "nccl", "mpi through host memory", or for one rank "none". All the ranks
---must call it.
---@param device? string
---@return string
function Group:transport(device) return propagate_errors(core.transport, self, device) end

arguments.limit(Group)
arguments.limit(Handle)

function core.Group_metatable.__index(group, key) return Group[key] or (core.Group[key] and core.Group[key](group)) end

function core.Group_metatable.__tostring(group)
  return ("Group(%s: rank %d of %d)"):format(group.name, group.rank, group.size)
end

core.Handle_metatable.__index = Handle

return Group
