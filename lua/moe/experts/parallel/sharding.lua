-- How one set of experts is sharded over the ranks: by experts (expert parallel), by their hidden units (tensor
-- parallel), or both.
local attributes = require "moe.tensor.attributes"
local check = require "moe.util.check"
local core = require "moe.core"
local forward_context = require "moe.autograd.forward_context"
local meshes = require "moe.distributed.mesh"
local propagate_errors = require "moe.distributed.propagate_errors"
local row_exchange = require "moe.experts.parallel.row_exchange"

---Its rows are experts. Their ids never change; the load balancer changes the order. `group` is that of expert
---parallelism and `tensor` that of tensor parallelism; either may be this rank alone.
---@class moe.Sharding: moe.RowOrder
---@field peers moe.Group The ranks that must run the layer together.
---@field replicas moe.Group Of a tensor that is cut in every way that the experts are.
---@field parallel? "expert"|"tensor" The option that it was built with.
---@field count integer All the experts.
---@field held integer Those of which this rank holds all or part.
---@field load? moe.Tensor The routes of this rank's tokens to each expert since the last rebalancing.
---@field name string For messages. Ranks that run different layers so get an error.
---@field modules moe.Module[] Those whose parameters have a row for each held expert, and move with them.
---@field overlap boolean|integer
---@field exchange string
---@field package _slots? moe.Tensor By expert id plus 1, so that -1 has the slot -1.
local Sharding = {}
Sharding.__index, Sharding.__fields_to_copy = Sharding, check.merge

local shardings = {}

---@type moe.Schema
shardings.OPTIONS = {
  parallel = { { "expert", "tensor", "none" } },
  overlap = { "any" },
  exchange = { { "auto", "ragged", "padded" } },
}

---The ranks over which the present mesh shards experts, if it does.
---@return moe.Group?
function shardings.group()
  local mesh = meshes.if_any()
  if not mesh or mesh.data.size == mesh.size then return nil end
  return mesh.tensor.size == 1 and mesh.expert
    or mesh.expert.size == 1 and mesh.tensor
    or mesh:group("expert", "tensor")
end

---The option `parallel` for so many experts: tensor parallel if the ranks cannot hold equal numbers of them.
---@param count integer
---@param like? moe.Sharding One to follow, in place of the mesh.
---@return "expert"|"tensor"|nil
function shardings.mode_for(count, like)
  local mesh = meshes.if_any()
  local group = like and like.group or mesh and mesh.expert
  return group and count % group.size ~= 0 and "tensor" or like and like.parallel
end

-- `parallel` gives all the ranks that hold one copy of the experts to one kind of parallelism.
local function groups_of(mesh, peers, parallel, are_whole)
  local group, tensor = mesh.expert, mesh.tensor
  if parallel then
    group, tensor = parallel == "expert" and peers or mesh.self, parallel == "tensor" and peers or mesh.self
  end
  local row_replicas = tensor.size == 1 and mesh.data or group.size == 1 and mesh.world or mesh:group("data", "tensor")
  return {
    peers = peers,
    group = group,
    tensor = are_whole and mesh.self or tensor,
    replicas = are_whole and row_replicas or mesh.data,
    row_replicas = row_replicas,
  }
end

local function new(owner, count, o, are_whole)
  local overlap, peers = o.overlap ~= nil and meshes.overlap(owner, o.overlap), shardings.group()
  if not peers or o.parallel == "none" then return nil end
  local mesh = meshes.required()
  local self = groups_of(mesh, peers, o.parallel, are_whole)
  if self.group.size * self.tensor.size == 1 then return nil end
  if count % self.group.size ~= 0 then
    local text = "%s: %d experts cannot be shared equally between %d ranks; parallel = 'tensor' slices them"
    check.fail(text, owner, count, self.group.size)
  end
  self.count, self.held, self.order, self.modules = count, count / self.group.size, {}, {}
  for slot = 1, count do
    self.order[slot] = slot - 1
  end
  mesh.layers_spread = mesh.layers_spread + 1
  self.name, self.parallel = ("MoE layer %d"):format(mesh.layers_spread), o.parallel
  self.overlap, self.exchange = o.overlap == nil and mesh._overlap or overlap, o.exchange or mesh.exchange
  return setmetatable(self, Sharding)
end

---Nil where every rank holds all the experts whole.
---@param owner string
---@param count integer
---@param o { parallel: string?, overlap: any, exchange: string? }
---@return moe.Sharding?
function shardings.new(owner, count, o) return new(owner, count, o, false) end

---As `new`, for experts that cannot be tensor parallel: the ranks of a tensor-parallel group are replicas of them.
---@param owner string
---@param count integer
---@param o { parallel: string?, overlap: any, exchange: string? }
---@return moe.Sharding?
function shardings.of_whole_experts(owner, count, o) return new(owner, count, o, true) end

---This rank's part of a stacked parameter, as the options `slice` and `replicas` that make it.
---@param hidden? { dim: integer, units: integer, blocks: integer } The dimension of its hidden units, if it has one.
---@return table? slice
---@return moe.Group? replicas
function Sharding:part(hidden)
  local rows = self.group.size > 1 and { first = self.group.rank * self.held + 1, length = self.held } or nil
  if not hidden or self.tensor.size == 1 then
    return rows and check.merge(rows, { dim = 1 }), rows and self.row_replicas
  end
  local first, length = meshes.part(hidden.units, self.tensor.size, self.tensor.rank)
  return { dim = hidden.dim, first = first, length = length, blocks = hidden.blocks, rows = rows }, self.replicas
end

---As in "expert parallel over 4 ranks".
---@return string
function Sharding:describe()
  local kinds = {}
  kinds[1] = self.group.size > 1 and ("expert parallel over %d ranks"):format(self.group.size) or nil
  kinds[#kinds + 1] = self.tensor.size > 1 and ("tensor parallel over %d ranks"):format(self.tensor.size) or nil
  return table.concat(kinds, ", ")
end

---Has a module's stacked parameters follow this placement of the experts.
---@param module moe.Module
---@param parameters moe.Tensor[]
function Sharding:add_module(module, parameters)
  table.insert(self.modules, module)
  for _, parameter in ipairs(parameters) do
    attributes.set(parameter, "row_order", self)
  end
end

---Adds a training call's routes to the load that the balancer evens out.
---@param plan moe.Plan
function Sharding:add_load(plan)
  if self.group.size == 1 or forward_context.is_recomputing() then return end
  local demand = plan.demand
  self.load = self.load and self.load:to(demand.device) + demand or demand
end

---@param plan moe.Plan
---@return moe.RowExchange
function Sharding:row_exchange(plan) return row_exchange.new(self, plan) end

---`moe.grouped_linear` with a weight of this sharding, for a plan whose rows are still on their tokens' rank.
---@param ... any Its arguments.
---@return moe.Tensor
function Sharding:linear_on_owners(...) return propagate_errors(row_exchange.linear_on_owners, self, ...) end

---The ids of this rank's experts, by position.
---@return integer[]
function Sharding:held_ids()
  return { unpack(self.order, self.group.rank * self.held + 1, (self.group.rank + 1) * self.held) }
end

---Changes the placement map alone; rebalance.lua moves the weights.
---@param order integer[]
function Sharding:set_order(order)
  self.order, self._slots = order, nil
end

---@param experts moe.Tensor Ids, or -1.
---@return moe.Tensor
function Sharding:slots_of(experts)
  if not self._slots or self._slots.device ~= experts.device then
    local slots = { -1 }
    for slot, id in ipairs(self.order) do
      slots[id + 2] = slot - 1
    end
    self._slots = core.tensor(slots, "int64", experts.device)
  end
  return self._slots:index_select(1, (experts + 1):flatten()):view(experts:shape())
end

return shardings
