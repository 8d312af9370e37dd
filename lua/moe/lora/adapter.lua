-- The low-rank update of one frozen weight, or of a gate and an up projection that read the same input.
local Module = require "moe.nn.module"
local attributes = require "moe.tensor.attributes"
local check = require "moe.util.check"
local core = require "moe.core"
local parameter = require "moe.nn.parameter"
local slices = require "moe.distributed.slices"

---Gives (alpha / rank) B A x. For stacked weights, each factor has the experts as its first dimension.
---@class moe.lora.Adapter: moe.Module
---@field A moe.Tensor [rank, inputs]
---@field B moe.Tensor [outputs, rank]
---@field B_gate? moe.Tensor The same for the gate projection.
---@field rank integer
---@field alpha number
---@field dropout number
local Adapter = Module:extend("LoRA")

---@param weight moe.Tensor
---@return integer[] shape On all ranks together.
function Adapter.whole_shape(weight)
  return check.merge(weight:placement() and weight:placement().whole or weight:shape())
end

-- The weight's shape with the rank in one dimension. It is sharded as the weight is, but for a cut of this dimension.
local function new_factor(weight, from_end, rank, fill)
  local shape, place, order = Adapter.whole_shape(weight), weight:placement(), attributes.get(weight).row_order
  local dim = #shape - from_end
  shape[dim] = rank
  if place and place.dim == dim then
    place = place.rows and check.merge(slices.of_rows(place), { group = assert(order).row_replicas })
  end
  if place and slices.is_part(place) then
    local rows = place.rows and { first = place.rows.first, length = place.rows.length }
    fill.slice = { dim = place.dim, first = place.first, length = place.length, blocks = place.blocks, rows = rows }
    fill.replicas = place.group
  end
  local factor = parameter.placed(weight, shape, fill)
  if place and (place.rows or place).ids then core.place(factor, check.merge(place, { whole = shape })) end
  if order then attributes.set(factor, "row_order", order) end
  return #shape == 3 and parameter.marked(factor, "is_stack") or factor
end

-- As in peft, A starts as a Linear's weight does, and B as zeros.
function Adapter:init(weight, gate_weight, settings, shared_A)
  self.rank, self.alpha, self.dropout = settings.rank, settings.alpha, settings.dropout
  local shape = Adapter.whole_shape(weight)
  self.A = shared_A or new_factor(weight, 1, self.rank, { uniform = shape[#shape] ^ -0.5 })
  self.B_gate = gate_weight and new_factor(gate_weight, 0, self.rank, { constant = 0 })
  self.B = new_factor(weight, 0, self.rank, { constant = 0 })
end

local function dense_linear(x, weight) return core.linear(x, weight) end

---@nodoc
---@param x moe.Tensor
---@param plan? any The plan, for rows in expert order.
---@param linear? function In place of the grouped kernel, where the rows may have to go to other ranks.
---@return moe.Tensor update
---@return moe.Tensor? gate_update
function Adapter:forward(x, plan, linear)
  linear = linear or plan and core.grouped_linear or dense_linear
  local low = linear(self.training and self.dropout > 0 and core.dropout(x, self.dropout) or x, self.A, plan)
  if self.alpha ~= self.rank then low = low * (self.alpha / self.rank) end
  return linear(low, self.B, plan), self.B_gate and linear(low, self.B_gate, plan)
end

function Adapter:summary() return ("rank %d, alpha %g"):format(self.rank, self.alpha) end

return Adapter --[[@as any]]
