-- The layout of the ranks.
local check = require "moe.util.check"
local core = require "moe.core"
local messages = require "moe.distributed.messages"
local propagate_errors = require "moe.distributed.propagate_errors"
local schemas = require "moe.util.schemas"
require "moe.distributed.group"

---The ranks form a grid with the axes data, expert and tensor, of which the last varies fastest.
---@class moe.Mesh
---@field rank integer
---@field size integer
---@field shape table<string, integer> The length of each axis.
---@field world moe.Group
---@field expert moe.Group The expert-parallel group: each of its ranks holds some of the experts.
---@field tensor moe.Group The tensor-parallel group: each of its ranks holds a part of the same experts' hidden units.
---@field data moe.Group The data-parallel group: its ranks hold the same experts, or the same parts of them.
---@field shared_batch moe.Group The ranks that are given the same batch.
---@field mp moe.Group Another name for `shared_batch`.
---@field self moe.Group This rank alone.
---@field batch_rank integer Which of the `batch_count` different batches this rank holds.
---@field batch_count integer
---@field overlap integer Into how many chunks a layer cuts its exchange; under `overlap = true`, at most.
---@field _overlap boolean|integer The option itself.
---@field exchange "auto"|"ragged"|"padded"
---@field bucket_bytes integer
---@field shard_optimizer boolean Whether the replicas of a parameter share out its optimizer's state and updates.
---@field reduce_dtype "float32"|"bfloat16" In which dense gradients travel.
---@field layers_spread integer How many sets of experts have been sharded under it.
local Mesh = {}
Mesh.__index = Mesh

-- Outermost first. The first takes the ranks that the others leave, and each of the others is an option of `init`.
local AXES = { "data", "expert", "tensor" }

function Mesh:__tostring()
  local lengths = {}
  for i, axis in ipairs(AXES) do
    lengths[i] = axis .. " " .. self.shape[axis]
  end
  local text = "Mesh(rank %d of %d: %s, shared_batch %d)"
  return text:format(self.rank, self.size, table.concat(lengths, ", "), self.shared_batch.size)
end

-- Groups are never freed, so a second layout uses those of the first where it can.
local groups = {}

-- The ranks for which `color_of` gives what it gives for this one.
local function split(world, name, color_of)
  local colors = {}
  for rank = 0, world.size - 1 do
    colors[rank + 1] = color_of(rank)
  end
  local key = name .. " " .. table.concat(colors, " ")
  groups[key] = groups[key] or core.split_group(world, colors, name)
  return groups[key]
end

---The ranks whose place in the grid differs from this one's only along these axes. All ranks must ask for it.
---@param ... "data"|"expert"|"tensor"
---@return moe.Group
function Mesh:group(...)
  local varies, names = {}, {}
  for _, axis in ipairs { ... } do
    varies[check.value("group", "an axis", AXES, axis)] = true
  end
  for _, axis in ipairs(AXES) do
    names[#names + 1] = varies[axis] and axis or nil
  end
  return split(self.world, names[1] and table.concat(names, "+") or "self", function(rank)
    local first, stride = rank, 1
    for i = #AXES, 1, -1 do
      local length = self.shape[AXES[i]]
      if varies[AXES[i]] then first = first - math.floor(rank / stride) % length * stride end
      stride = stride * length
    end
    return first
  end)
end

local meshes = {}

---The fields of a mesh that are groups.
meshes.GROUPS = { "world", "shared_batch", "mp", "self", unpack(AXES) }

local OPTIONS = {
  shared_batch = { "count" },
  mp = { "count", 1 },
  overlap = { "any", false },
  exchange = { { "auto", "ragged", "padded" }, "auto" },
  bucket_bytes = { "count", 25 * 2 ^ 20 },
  shard_optimizer = { "boolean", false },
  reduce_dtype = { { "float32", "bfloat16" }, "float32" },
  timeout = { "positive" },
}
for i = 2, #AXES do
  OPTIONS[AXES[i]] = { "count", 1 }
end
schemas.register(OPTIONS, "moe.parallel.init")

---The most chunks that `overlap = true` cuts an exchange into.
meshes.DEFAULT_CHUNKS = 4

---The option `overlap`, checked. One chunk is no overlap.
---@param owner string
---@param overlap boolean|integer
---@return boolean|integer
function meshes.overlap(owner, overlap)
  if type(overlap) == "boolean" then return overlap end
  return check.value(owner, "overlap, unless true or false,", "count", overlap) > 1 and overlap
end

local function check_layout(o, size)
  for _, name in ipairs { "mp", "shared_batch", unpack(AXES, 2) } do
    if size % o[name] ~= 0 then
      local ranks = size == 1 and "the 1 rank that is running; start more with ./run -n" or size .. " ranks"
      check.fail("init: %s = %d does not divide %s", name, o[name], ranks)
    end
  end
  if size % (o.expert * o.tensor) ~= 0 then
    check.fail("init: expert = %d times tensor = %d does not divide %d ranks", o.expert, o.tensor, size)
  end
end

local function check_agreement(world, o)
  local layouts = messages.gather(world, check.merge(o, { timeout = 0 }), "moe.parallel.init")
  for rank, theirs in ipairs(layouts) do
    for _, name in ipairs(check.sorted_keys(theirs)) do
      if theirs[name] ~= layouts[1][name] then
        check.fail("init: rank 0 has %s = %s, but rank %d has %s", name, layouts[1][name], rank - 1, theirs[name])
      end
    end
  end
end

local function set_timeout(seconds)
  local setting = os.getenv("MOE_TIMEOUT")
  if not seconds and setting and setting ~= "" then
    seconds = check.value("init", "MOE_TIMEOUT", "positive", tonumber(setting) or setting)
  end
  if seconds then core.set_timeout(seconds) end
end

local function build(options)
  local o = check.options("init", OPTIONS, options)
  o.overlap = meshes.overlap("init", o.overlap)
  o.shared_batch = o.shared_batch or o.mp
  if o.mp > 1 and o.mp ~= o.shared_batch then check.fail("init: mp is another name for shared_batch; give one") end
  check_layout(o, core.job().size)
  set_timeout(o.timeout)
  local world = core.world()
  check_agreement(world, o)
  local shape = { data = world.size }
  for i = 2, #AXES do
    shape[AXES[i]], shape.data = o[AXES[i]], shape.data / o[AXES[i]]
  end
  local mesh = setmetatable({ rank = world.rank, size = world.size, shape = shape, world = world }, Mesh)
  for _, axis in ipairs(AXES) do
    mesh[axis] = mesh:group(axis)
  end
  -- Made here, where all ranks are present, so that building a layer is no collective.
  if o.expert > 1 and o.tensor > 1 then
    mesh:group("expert", "tensor")
    mesh:group("data", "tensor")
  end
  local function batch_of(rank) return math.floor(rank / o.shared_batch) end
  mesh.self, mesh.shared_batch = mesh:group(), split(world, "shared_batch", batch_of)
  mesh.mp, mesh.layers_spread = mesh.shared_batch, 0
  mesh.batch_rank, mesh.batch_count = batch_of(world.rank), world.size / o.shared_batch
  mesh._overlap, mesh.overlap = o.overlap, o.overlap == true and meshes.DEFAULT_CHUNKS or tonumber(o.overlap) or 1
  mesh.exchange, mesh.bucket_bytes = o.exchange, o.bucket_bytes
  mesh.shard_optimizer, mesh.reduce_dtype = o.shard_optimizer, o.reduce_dtype
  return mesh
end

---@type moe.Mesh?
local current

---Sets the layout of the ranks for all that is built afterwards. What `expert` and `tensor` leave is data parallel.
---@param options? table
---@return moe.Mesh
function meshes.init(options)
  current = propagate_errors(build, options)
  local random = core.random_state()
  random[#random] = current.batch_rank
  core.set_random_state(random)
  return current
end

---The mesh that `init` has made, or that of a process that runs alone. Among several ranks it is nil before `init`.
---@return moe.Mesh?
function meshes.if_any()
  if not current and core.job().size == 1 then current = build() end
  return current
end

---The mesh. Among several ranks it is an error to need it before `init`.
---@param owner? string What needs it.
---@return moe.Mesh
function meshes.required(owner)
  local text = "%s: this is one of %d ranks, so call moe.parallel.init before building the model"
  return meshes.if_any() or check.fail(text, owner or "mesh", core.job().size) --[[@as moe.Mesh]]
end

---Part `index`, from 0, of `total` items in `parts` runs whose lengths differ by at most 1.
---@param total integer
---@param parts integer
---@param index integer
---@return integer first Counted from 1.
---@return integer length
function meshes.part(total, parts, index)
  local least, longer = math.floor(total / parts), total % parts
  return index * least + math.min(index, longer) + 1, least + (index < longer and 1 or 0)
end

---The lengths of all those parts.
---@param total integer
---@param parts integer
---@return integer[]
function meshes.lengths(total, parts)
  local lengths = {}
  for i = 1, parts do
    lengths[i] = select(2, meshes.part(total, parts, i - 1))
  end
  return lengths
end

return meshes
