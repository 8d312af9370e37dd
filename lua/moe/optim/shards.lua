-- Between a tensor that goes with a parameter and this rank's shard of it. For an entry that is not sharded, the two
-- are the same. "Whole" means what the rank would hold without `shard_optimizer`.
local attributes = require "moe.tensor.attributes"
local check = require "moe.util.check"
local core = require "moe.core"
local meshes = require "moe.distributed.mesh"

local shards = {}

local function unit_count(shard)
  local count = 0
  for _, length in ipairs(shard.lengths) do
    count = count + length
  end
  return count
end

---The shape of the shard of a whole.
---@param entry moe.ParameterState
---@param whole integer[]
---@return integer[]
function shards.shape(entry, whole)
  local shard = entry.shard
  if not shard then return whole end
  if shard.unit == "element" then return { shard.length } end
  return { shard.length, unpack(whole, shard.unit == "row" and 2 or 1) }
end

local function whole_shape(entry, own)
  local shard, shape = entry.shard, own:shape()
  if shard.unit == "element" then return entry.parameter:shape() end
  return shard.unit == "row" and { unit_count(shard), unpack(shape, 2) } or { unpack(shape, 2) }
end

local function run_of(tensor, first, length) return tensor:narrow(1, length > 0 and first + 1 or 1, length) end

---A view of this rank's shard.
---@param entry moe.ParameterState
---@param whole moe.Tensor
---@return moe.Tensor
function shards.own(entry, whole)
  local shard = entry.shard
  if not shard then return whole end
  local units = shard.unit == "element" and whole:view(-1) or shard.unit == "tensor" and whole:unsqueeze(1) or whole
  return run_of(units, shard.first, shard.length)
end

---This rank's shard of the parameter's values.
---@param entry moe.ParameterState
---@return moe.Tensor
function shards.values(entry) return shards.own(entry, entry.parameter:detach()) end

---This rank's shard of the reduced gradient, which is dense.
---@param entry moe.ParameterState
---@return moe.Tensor
function shards.gradient(entry)
  if not entry.shard then return entry.parameter.grad end
  return core.own_shard(entry).grad:view(shards.shape(entry, entry.parameter:shape()))
end

local function change_through(entry, own, whole, change)
  change(whole)
  own:copy_(shards.own(entry, whole))
  whole:free()
end

---Has `change` work in place on the whole of a tensor of state. All the replicas call it.
---@param entry moe.ParameterState
---@param own moe.Tensor
---@param change fun(whole: moe.Tensor)
function shards.change_together(entry, own, change)
  if not entry.shard then return change(own) end
  local units = entry.shard.group:all_gather(own, { sizes = entry.shard.lengths, purpose = "an optimizer's state" })
  change_through(entry, own, units:view(whole_shape(entry, own)), change)
  units:free()
end

---The same without the other replicas, whose shards are zeros.
---@param entry moe.ParameterState
---@param own moe.Tensor
---@param change fun(whole: moe.Tensor)
function shards.change_alone(entry, own, change)
  if not entry.shard then return change(own) end
  local whole = core.zeros(whole_shape(entry, own), own.dtype, own.device, 0)
  shards.own(entry, whole):copy_(own)
  change_through(entry, own, whole, change)
end

---Gives the parameters the values of the other replicas' shards. All ranks call it.
---@param entries moe.ParameterState[]
---@param after_step? boolean Of a table with a sparse gradient, only those rows then travel.
function shards.gather_parameters(entries, after_step)
  local sharded = {}
  for _, entry in ipairs(entries) do
    sharded[#sharded + 1] = entry.shard and entry or nil
  end
  if sharded[1] then core.gather_shards(sharded, meshes.required().bucket_bytes, after_step) end
end

-- ---- In a state_dict

---Notes on a tensor of state where it lies in the whole model, for checkpoints.
---@param entry moe.ParameterState
---@param own? moe.Tensor
---@param place fun(parameter: moe.Tensor, whole: moe.Tensor, ...): moe.Tensor? Does so for a whole.
---@param ... any
---@return moe.Tensor?
function shards.placed(entry, own, place, ...)
  if not own then return nil end
  if not entry.shard then return place(entry.parameter, own, ...) end
  local whole = core.zeros({}, own.dtype, "cpu", 0):expand(whole_shape(entry, own))
  local first = entry.shard.first * whole:numel() / math.max(1, unit_count(entry.shard))
  attributes.set(own, "shard", { of = place(entry.parameter, whole, ...), first = first })
  return own
end

---What tells these shards from those of another rank or layout. Nil if there are none.
---@param entries moe.ParameterState[]
---@return moe.Tensor?
function shards.layout(entries)
  local runs = {}
  for _, entry in ipairs(entries) do
    runs[#runs + 1] = entry.shard and { entry.shard.first, entry.shard.length } or nil
  end
  local layout = runs[1] and core.tensor(runs, "int64", "cpu")
  if layout then attributes.set(layout, "is_layout", true) end
  return layout
end

---The tensors of a given state, with this rank's shards in the place of any that are whole.
---@param owner string
---@param own { tensors: table<string, moe.Tensor>, shards: moe.Tensor? }
---@param given { tensors: table<string, moe.Tensor>?, shards: moe.Tensor? }
---@return table<string, moe.Tensor>
function shards.taken_from(owner, own, given)
  local layout = given.shards and check.value(owner, "the state's shards", "tensor", given.shards):to("cpu")
  if layout and not (own.shards and own.shards:equal(layout)) then
    check.fail("%s: the state has the shards of another rank or layout; moe.save and moe.load convert it", owner)
  end
  local taken = check.merge(given.tensors or {})
  for name, tensor in pairs(own.tensors) do
    local shard, value = attributes.get(tensor).shard, taken[name]
    local is_other = shard and value ~= tensor and check.is_tensor(value)
    if shard and is_other and check.shape_text(value:shape()) == check.shape_text(shard.of:shape()) then
      taken[name] = run_of(value:reshape(-1), shard.first, tensor:numel()):reshape(tensor:shape())
    end
  end
  return taken
end

return shards
