-- Changing which rank holds which of a set of stacked experts, and saving and loading that placement.
local attributes = require "moe.tensor.attributes"
local check = require "moe.util.check"
local core = require "moe.core"
local gradients = require "moe.distributed.gradients"
local is_readable = require("moe.tensor.stored_weights").is_readable
local move_rows = require "moe.distributed.move_rows"
local propagate_errors = require "moe.distributed.propagate_errors"

local placement = {}

---@param sharding moe.Sharding
---@return moe.Tensor load int64 [experts] on the CPU: the routes of this rank's tokens since the last rebalancing.
function placement.own_load(sharding)
  return (sharding.load or core.zeros({ sharding.count }, "int64", "cpu", 0)):to("cpu")
end

local function sharded_parameters(module, sharding)
  local found = {}
  for _, parameter in module:named_parameters() do
    found[#found + 1] = attributes.get(parameter).row_order == sharding and parameter or nil
  end
  return found
end

---Moves the weights and their gradients. From then on the state_dict has the order too, as `seated`.
---@param sharding moe.Sharding
---@param order integer[] The expert for each slot.
function placement.change(sharding, order)
  local before = sharding.order
  if table.concat(order, " ") == table.concat(before, " ") then return end
  for _, module in ipairs(sharding.modules) do
    for _, parameter in ipairs(sharded_parameters(module, sharding)) do
      if not is_readable(parameter) then check.fail("quantized or cached experts cannot move between ranks") end
    end
  end
  sharding:set_order(order)
  for _, module in ipairs(sharding.modules) do
    for _, parameter in ipairs(sharded_parameters(module, sharding)) do
      move_rows(parameter, sharding.group, before, order)
      gradients.gather({ parameter }, "moving experts")
      if parameter.grad then move_rows(parameter.grad, sharding.group, before, order) end
      local place = assert(parameter:placement())
      local rows = place.rows or place
      rows.ids = sharding:held_ids()
      core.place(parameter, place)
    end
    local buffer = core.tensor(order, "int64", "cpu")
    attributes.set(buffer, "is_layout", true)
    module:register_buffer("seated", buffer)
  end
end

---What a run needs beyond the weights to go on bit for bit under the same layout. The balancer needs only the sum of
---the ranks' loads, so the index does not grow with ranks times experts.
---@param sharding moe.Sharding
---@param world moe.Group
---@return { seated: integer[], load: integer[], ranks: integer }
function placement.save(sharding, world)
  local load = world:all_reduce(placement.own_load(sharding), { purpose = "saving the experts' load" })
  return { seated = sharding.order, load = load:totable(), ranks = sharding.group.size }
end

---Rank 0 carries the summed load on. A placement for another number of ranks is ignored.
---@param sharding moe.Sharding
---@param world moe.Group
---@param saved { seated: integer[], load: integer[], ranks: integer }
---@return moe.LayoutChange?
function placement.load(sharding, world, saved)
  if saved.ranks ~= sharding.group.size then return nil end
  local old_order, old_load = sharding.order, placement.own_load(sharding)
  local function apply()
    placement.change(sharding, saved.seated)
    local load = core.tensor(saved.load, "int64", "cpu")
    sharding.load = world.rank == 0 and load or load:zero_()
  end
  local function undo()
    placement.change(sharding, old_order)
    sharding.load = old_load
  end
  return { apply = apply, undo = undo }
end

local function name_in(state, tensor)
  for name, value in pairs(state) do
    if value == tensor then return name end
  end
end

---Takes the order out of a model's own state and of one that it is given. If the given one has other weights for the
---experts, returns the function that places them as those rows are.
---@param experts moe.Module
---@param sharding moe.Sharding
---@param path string Of the experts, in the model.
---@param own table<string, moe.Tensor>
---@param given table<string, moe.Tensor>
---@return fun()?
function placement.take_from_state(experts, sharding, path, own, given)
  local present = sharded_parameters(experts, sharding)[1]
  local key, weights = path == "" and "seated" or path .. ".seated", given[name_in(own, present)]
  local natural = core.arange(sharding.count, "cpu")
  local order = given[key] and check.value("load_state_dict", key, "tensor", given[key]):to("cpu") or natural
  if not order:sort():equal(natural) then check.fail("load_state_dict: %s must hold each expert's id once", key) end
  own[key], given[key] = nil, nil
  if not weights or weights == present then return nil end
  return function() propagate_errors(placement.change, sharding, order:totable()) end
end

---The sharding of a module whose experts the balancer may move. A list of a user's own modules may all differ, so those
---stay where they are.
---@param module moe.Module
---@return moe.Sharding?
function placement.movable(module)
  local sharding = module._sharding
  return sharding and sharding.modules[1] and sharding or nil
end

---Gives a class of modules the hooks with which a model's state carries the placement of their experts.
---@param class table
function placement.add_hooks(class)
  function class:_prepare_load(path, own, given)
    local sharding = placement.movable(self)
    return sharding and placement.take_from_state(self, sharding, path, own, given)
  end
  function class:_save_layout(world)
    local sharding = placement.movable(self)
    return sharding and placement.save(sharding, world)
  end
  function class:_load_layout(world, saved)
    local sharding = placement.movable(self)
    return sharding and placement.load(sharding, world, saved)
  end
end

return placement
