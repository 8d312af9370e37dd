-- Putting saved states into live objects, so that a failure on the way leaves them as they were.
local check = require "moe.util.check"
local core = require "moe.core"
local propagate_errors = require "moe.distributed.propagate_errors"
local safetensors = require "moe.formats.safetensors"
local state = require "moe.formats.state"

local restoring = {}

---@class moe.Restoration What a load does to one object.
---@field name string
---@field object any
---@field source moe.StateSource
---@field layout_changes? moe.LayoutChange[]

---Lays a module's tensors out as they were when it was saved, or back as they were before. All ranks run it.
---@alias moe.LayoutChange { apply: fun(), undo: fun() }

---@class moe.StateSource
---@field fill fun(self, targets: table<string, moe.Tensor>)
---@field state fun(self, targets: table<string, moe.Tensor>): any

---An object's live tensors by name, and the text of its state.
---@param name string
---@param object any
---@return table<string, moe.Tensor>
---@return string
function restoring.targets(name, object)
  local text, tensors = state.encode("load: " .. name, object:state_dict())
  return tensors, text
end

local function bytes_of(tensors)
  local bytes = 0
  for _, tensor in pairs(tensors) do
    bytes = bytes + tensor:numel() * select(2, safetensors.stored_type(tensor.dtype))
  end
  return bytes
end

-- The restoration that undoes another. It has no `copies` if they would take more than `room` bytes.
local function backup_of(restoration, room)
  local name, object = restoration.name, restoration.object
  local tensors, text = restoring.targets(name, object)
  local bytes, source = bytes_of(tensors), {}
  source.copies = bytes <= room and {} or nil
  for key, tensor in pairs(source.copies and tensors or {}) do
    source.copies[key] = core.empty(tensor:shape(), tensor.dtype, "cpu"):copy_(tensor:detach())
  end
  function source:fill(targets)
    for key, copy in pairs(self.copies or {}) do
      targets[key]:detach():copy_(copy)
    end
  end
  function source.state(_, targets)
    return state.decode(name, text, function(key) return targets[key] end)
  end
  return { name = name, object = object, source = source }, source.copies and bytes or 0
end

local function change_layouts(restorations, action)
  for _, restoration in ipairs(restorations) do
    for _, change in ipairs(restoration.layout_changes or {}) do
      change[action]()
    end
  end
end

local function undo_layouts(restorations) change_layouts(restorations, "undo") end

-- The live tensors are fetched again here, as that makes an optimizer move its state to the experts' new placement.
local function restore(restoration)
  local targets = restoring.targets(restoration.name, restoration.object)
  restoration.source:fill(targets)
  restoration.object:load_state_dict(restoration.source:state(targets))
end

-- Calls `fn`, and returns whether it has succeeded on all ranks.
local function attempt(fn, argument)
  return pcall(propagate_errors, function()
    fn(argument)
    core.world():barrier { purpose = "undoing moe.load" }
  end)
end

-- Returns the names of the objects that stay changed. Every rank restores every backup, even of objects that it had not
-- reached, since restoring may be a collective.
local function undo(restorations, backups, reached)
  local laid_out, changed = attempt(undo_layouts, restorations), {}
  for i, backup in ipairs(backups) do
    local restored = attempt(restore, backup) and backup.source.copies
    if not laid_out or (i <= reached and not restored) then changed[#changed + 1] = backup.name end
  end
  return changed
end

---Runs the restorations in order, and then `finish`. If any rank fails, all go back. All ranks call it.
---@param restorations moe.Restoration[] An early one has the first claim to a backup.
---@param backup_bytes number
---@param finish fun() May change the random streams, and nothing else.
function restoring.run(restorations, backup_bytes, finish)
  local world, backups, reached = core.world(), {}, 0
  for i, restoration in ipairs(restorations) do
    local backup, bytes = backup_of(restoration, backup_bytes)
    backups[i], backup_bytes = backup, backup_bytes - bytes
  end
  world:barrier { purpose = "the check of a checkpoint" }
  local random = core.random_state()
  local restored, problem = pcall(propagate_errors, function()
    change_layouts(restorations, "apply")
    for i, restoration in ipairs(restorations) do
      reached = i
      restore(restoration)
    end
    finish()
    world:barrier { purpose = "the end of moe.load" }
  end)
  local changed = restored and {} or undo(restorations, backups, reached)
  for _, backup in ipairs(backups) do
    for _, copy in pairs(backup.source.copies or {}) do
      copy:free()
    end
  end
  if restored then return end
  core.set_random_state(random)
  if #changed == 0 then error(problem, 0) end
  local text = "load: %s could not be put back, and may be partly loaded, after this error: %s"
  check.fail(text, table.concat(changed, " and "), tostring(problem))
end

return restoring
