-- Gradients between ranks. Each becomes that of the mean of the ranks' losses: its sum over the replicas of its
-- parameter, divided by the number of all ranks.
local attributes = require "moe.tensor.attributes"
local check = require "moe.util.check"
local core = require "moe.core"
local dtypes = require "moe.tensor.dtypes"
local meshes = require "moe.distributed.mesh"
local messages = require "moe.distributed.messages"

local gradients = {}

---Where each leaf is cut into shards, by its position in a list. Such a leaf keeps only its shard of the gradient.
---@alias moe.Bounds table<integer, moe.Tensor>

---What the runtime needs for a reduction, less the scale.
---@param mesh moe.Mesh
---@param leaves moe.Tensor[]
---@param bounds? moe.Bounds
---@return table
function gradients.request(mesh, leaves, bounds)
  local as_bfloat16 = mesh.reduce_dtype == "bfloat16"
  return { leaves = leaves, bounds = bounds or {}, bucket_bytes = mesh.bucket_bytes, as_bfloat16 = as_bfloat16 }
end

---@param leaves moe.Tensor[]
---@param owner string
---@param bounds? moe.Bounds
function gradients.reduce(leaves, owner, bounds)
  local mesh = meshes.required(owner)
  if mesh.size > 1 then
    core.reduce_gradients(check.merge(gradients.request(mesh, leaves, bounds), { scale = 1 / mesh.size }))
  end
end

---Makes whole those gradients of which each replica holds a shard, and leaves the others as they are.
---@param leaves moe.Tensor[]
---@param owner string
function gradients.gather(leaves, owner)
  local sharded = {}
  for _, leaf in ipairs(leaves) do
    sharded[#sharded + 1] = core.unshard_grad(leaf) and leaf or nil
  end
  if sharded[1] then gradients.reduce(sharded, owner) end
end

-- Unlike processors may round the same draws differently. Within that, all take the first replica's values.
local function piece_agrees(own, name, group)
  local first = group:broadcast(own, { purpose = "the check of " .. name })
  if own:equal(first) then return true end
  local tolerance = math.max(dtypes.epsilon(own.dtype), 1e-5)
  if (own - first):abs():gt(tolerance * first:abs():max()):any():item() then return false end
  own:copy_(first)
  return true
end

local PIECE_ELEMENTS = 2 ^ 24

-- A piece at a time, since a table may be larger than memory.
local function agrees_with_first_replica(parameter, name, group)
  local own, agrees = parameter:detach(), true
  local pieces = own:numel() > PIECE_ELEMENTS and own:chunk(math.ceil(own:numel() / PIECE_ELEMENTS), 1) or { own }
  for _, piece in ipairs(pieces) do
    agrees = piece_agrees(piece, name, group) and agrees
  end
  return agrees
end

---Raises unless the replicas of each parameter are equal. It waits for the device.
---@param entries { name: string, parameter: moe.Tensor }[]
---@param owner string
function gradients.check_replicas(entries, owner)
  local mesh, mismatch = meshes.required(owner), nil
  for _, entry in ipairs(mesh.size > 1 and entries or {}) do
    local placement = entry.parameter:placement()
    local group = placement and placement.group or mesh.world
    local untrainable = attributes.get(entry.parameter).untrainable
    if untrainable then
      check.fail("%s: %s %s", owner, entry.name, untrainable)
    elseif group.size > 1 and not agrees_with_first_replica(entry.parameter, entry.name, group) then
      mismatch = mismatch or ("%s differs between ranks %d and %d"):format(entry.name, group.ranks[1], mesh.rank)
    end
  end
  for _, found in ipairs(messages.gather(mesh.world, mismatch or false, "the check of the replicas")) do
    if found then check.fail("%s: %s; give every rank the same seed or checkpoint", owner, found) end
  end
end

return gradients
