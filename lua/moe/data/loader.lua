local arguments = require "moe.util.arguments"
local check = require "moe.util.check"
local core = require "moe.core"
local create = require "moe.tensor.create"
local meshes = require "moe.distributed.mesh"
local schemas = require "moe.util.schemas"

---Batches of the rows of some tensors. An epoch's order depends on the seed and the epoch alone, so a position in the
---data is just two numbers. Among ranks, each gets its share of every batch.
---@class moe.Loader
---@field num_batches integer In each epoch.
---@field batch_rows integer In the last batch, on all ranks together.
---@field epochs_done integer
---@field position integer The rows served in this epoch.
---@field package _tensors moe.Tensor[]
---@field package _rows integer
---@field package _options table
---@field package _mesh? moe.Mesh
---@field package _order? moe.Tensor
local Loader = {}
Loader.__index = Loader

local function next_ids(self, count)
  local o = self._options
  if not self._order then
    local epoch_seed = (o.seed * 1000003 + self.epochs_done) % 2 ^ 53
    self._order = o.shuffle and create.randperm(self._rows, { seed = epoch_seed, device = "cpu" })
      or core.arange(self._rows, "cpu")
  end
  return self._order:narrow(1, self.position + 1, count)
end

---The next batch of each tensor, on the loader's device. After an epoch's last batch comes the next epoch's first.
---@return moe.Tensor ...
function Loader:next()
  local o, batch = self._options, {}
  local ids = next_ids(self, math.min(o.batch_size, self._rows - self.position))
  local share = self._mesh and ids:narrow(1, meshes.part(#ids, self._mesh.batch_count, self._mesh.batch_rank)) or ids
  for i, tensor in ipairs(self._tensors) do
    batch[i] = tensor:index_select(1, share:to(tensor.device)):to(o.device)
  end
  self.position, self.batch_rows = self.position + #ids, #ids
  if self._rows - self.position < (o.drop_last and o.batch_size or 1) then
    self.epochs_done, self.position, self._order = self.epochs_done + 1, 0, nil
  end
  return unpack(batch)
end

---An iterator over what is left of the current epoch.
---@return function
function Loader:epoch()
  local current = self.epochs_done
  return function()
    if self.epochs_done == current then return self:next() end
  end
end

---@return table
function Loader:state_dict()
  return { rows = self._rows, seed = self._options.seed, epochs_done = self.epochs_done, position = self.position }
end

---@param state table
function Loader:check_state_dict(state)
  check.value("Loader", "the state", "table", state)
  for _, name in ipairs { "rows", "seed", "epochs_done", "position" } do
    check.value("Loader", "the state's " .. name, "natural", state[name])
  end
  if state.rows ~= self._rows or state.position >= self._rows then
    check.fail("Loader: the state is for data of %d rows, but this has %d", state.rows, self._rows)
  end
end

---@param state table
function Loader:load_state_dict(state)
  self:check_state_dict(state)
  self._options.seed, self.epochs_done, self.position, self._order = state.seed, state.epochs_done, state.position, nil
end

arguments.limit(Loader)

local OPTIONS = {
  batch_size = { "count", required = true },
  shuffle = { "boolean", false },
  drop_last = { "boolean", false },
  shard = { "boolean", true },
  seed = { "integer" },
  device = { "string" },
}
schemas.register(OPTIONS, "moe.data.Loader")

---@param tensors moe.Tensor[] With the same number of rows.
---@param options table `batch_size` is for all ranks together, unless `shard` is false: then each gets all of it.
---@return moe.Loader
return function(tensors, options)
  local o = check.options("Loader", OPTIONS, options)
  check.value("Loader", "the first argument", "table", tensors)
  local rows = #check.value("Loader", "the list's first entry", "tensor", tensors[1])
  for _, tensor in ipairs(tensors) do
    if #check.value("Loader", "each entry", "tensor", tensor) ~= rows then
      check.fail("Loader: the tensors have different numbers of rows, %d and %d", rows, #tensor)
    end
  end
  local batches = (o.drop_last and math.floor or math.ceil)(rows / o.batch_size)
  if batches == 0 then check.fail("Loader: %d rows make no batch of %d", rows, o.batch_size) end
  o.seed, o.device = (o.seed or core.random_state()[1]) % 2 ^ 32, core.device_name(o.device)
  local self =
    { num_batches = batches, epochs_done = 0, position = 0, _tensors = { unpack(tensors) }, _rows = rows, _options = o }
  self.batch_rows, self._mesh = 0, o.shard and meshes.required("Loader") or nil
  return setmetatable(self, Loader)
end
