-- The tensors that an optimizer keeps for a parameter. They are made when it is first trained.
local attributes = require "moe.tensor.attributes"
local capture = require "moe.cuda_graph.capture"
local check = require "moe.util.check"
local core = require "moe.core"
local dtypes = require "moe.tensor.dtypes"
local move_rows = require "moe.distributed.move_rows"
local shards = require "moe.optim.shards"
local slices = require "moe.distributed.slices"

local state = {}

---What follows a parameter's name in the names of the fused rules' saved tensors.
state.SAVED_NAMES = { "master", "exp_avg", "exp_avg_sq", "momentum_buffer", "sum" }

-- The fields of an entry that hold its state, in an order that is the same on every rank.
local function slots_of(entry)
  local slots = {}
  for _, key in ipairs(check.sorted_keys(entry)) do
    slots[#slots + 1] = key ~= "parameter" and key ~= "bounds" and check.is_tensor(entry[key]) and key or nil
  end
  return slots
end

---@param entry moe.ParameterState
---@return boolean
function state.exists(entry) return slots_of(entry)[1] ~= nil end

---Where the rows of a parameter have moved between ranks, moves those of its state too.
---@param entry moe.ParameterState
function state.follow_placement(entry)
  local rows = attributes.get(entry.parameter).row_order
  if not rows or entry.order == rows.order then return end
  local function move(whole) move_rows(whole, rows.group, entry.order, rows.order) end
  for _, slot in ipairs(slots_of(entry)) do
    shards.change_together(entry, entry[slot], move)
  end
  entry.order = rows.order
end

---The shape of the whole parameter, or for a stack that of one expert.
---@param parameter moe.Tensor
---@return integer[]
function state.unit_shape(parameter)
  local whole = parameter:placement() and parameter:placement().whole or parameter:shape()
  return { unpack(whole, attributes.get(parameter).is_stack and 2 or 1) }
end

---A moment's first value: a number, or a tensor for the whole parameter or one expert.
---@param moment moe.Moment
---@param parameter moe.Tensor
---@return moe.Operand
function state.initial(moment, parameter)
  local value = moment[2]
  if type(value) ~= "function" then return value end
  local made =
    check.value("state", ("the first value of %s"):format(moment[1]), "tensor", value(state.unit_shape(parameter)))
  return made:detach():to(parameter.device, "float32")
end

---Makes an entry act as one that has never been stepped.
---@param entry moe.ParameterState
---@param moments table<string, moe.Moment>
function state.reset(entry, moments)
  for slot, moment in pairs(moments) do
    if entry[slot] then entry[slot]:copy_(state.initial(moment, entry.parameter)) end
  end
  -- A master copy that does not round to the parameter is replaced before it is used.
  if entry.master then entry.master:fill_(0) end
  entry.version = nil
end

---Whether a rule keeps one number for each row of this parameter, and not one for each element.
---@param rule moe.Rule
---@param parameter moe.Tensor
---@return boolean
function state.is_rowwise(rule, parameter) return rule.rowwise == true and parameter:dim() == 2 end

-- A cached table's state is stored as the table is.
local function new_state(parameter, shape, value)
  capture.refuse("an optimizer's first step")
  if core.cache_device(parameter) then return core.new_table_state(parameter, shape[2], value) end
  return core.full(shape, "float32", parameter.device, value)
end

---Where someone else has written to a bfloat16 parameter, its new values replace the master copy's. For a cached table
---the step does that, row by row.
---@param entry moe.ParameterState
function state.refresh_master(entry)
  local parameter = entry.parameter
  if not dtypes.is_low_precision(parameter.dtype) then
    entry.master = nil
  elseif core.cache_device(parameter) then
    entry.master = entry.master or new_state(parameter, parameter:shape(), 0)
  elseif not entry.master then
    capture.refuse("an optimizer's first step")
    entry.master = shards.values(entry):float()
  elseif entry.version ~= parameter:version() then
    local values = shards.values(entry)
    entry.master:copy_(core.where(entry.master:to(parameter.dtype):eq(values), entry.master, values))
  end
  entry.version = parameter:version()
end

local function new_moment(entry, rule, moment)
  local parameter = entry.parameter
  local value = state.initial(moment, parameter)
  if not check.is_tensor(value) then
    local shape = state.is_rowwise(rule, parameter) and { #parameter, 1 } or parameter:shape()
    return new_state(parameter, shards.shape(entry, shape), value)
  end
  local shape = (value --[[@as moe.Tensor]]):shape()
  if attributes.get(parameter).is_stack then table.insert(shape, 1, #parameter) end
  return new_state(parameter, shards.shape(entry, shape), 0):copy_(value)
end

---@param entry moe.ParameterState
---@param rule moe.Rule
---@param moments table<string, moe.Moment>
function state.prepare(entry, rule, moments)
  for slot, moment in pairs(moments) do
    entry[slot] = entry[slot] or new_moment(entry, rule, moment)
  end
  state.refresh_master(entry)
end

---Gives a state tensor its parameter's sharding, so that a checkpoint can assemble the whole. Row-wise state is sharded
---only if the parameter's rows are.
---@param parameter moe.Tensor
---@param tensor? moe.Tensor
---@param rowwise? boolean
---@return moe.Tensor?
function state.placed_like(parameter, tensor, rowwise)
  local placement = tensor and parameter:placement()
  if not (tensor and placement) then return tensor end
  if not rowwise then return core.place(tensor, placement) end
  local rows = slices.of_rows(placement)
  local group = placement.rows and attributes.get(parameter).row_order
  return core.place(
    tensor,
    check.merge(rows or {}, { whole = { placement.whole[1], 1 }, group = group and group.row_replicas })
  )
end

---As `placed_like`, for a moment with a shape of its own. Only that of a stack of experts is sharded.
---@param parameter moe.Tensor
---@param tensor moe.Tensor
---@return moe.Tensor
function state.placed_beside(parameter, tensor)
  local placement, whole = parameter:placement(), tensor:shape()
  if not placement then return tensor end
  if not slices.is_part(placement) then return core.place(tensor, { whole = whole, group = placement.group }) end
  local rows = attributes.get(parameter).is_stack and slices.of_rows(placement)
  if not rows then return tensor end
  whole[1] = placement.whole[1]
  local group = placement.rows and attributes.get(parameter).row_order.row_replicas
  return core.place(tensor, check.merge(rows, { whole = whole, group = group }))
end

return state
