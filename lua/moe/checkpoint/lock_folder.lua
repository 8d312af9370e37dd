-- Keeping a second run out of a run's folder.
local atomic = require "moe.formats.atomic"
local check = require "moe.util.check"
local core = require "moe.core"
local folders = require "moe.formats.folders"
local propagate_errors = require "moe.distributed.propagate_errors"

-- A file that is collected gives up its lock.
local held = {}

-- The lock is on the folder itself, so a killed run leaves nothing behind.
local function lock(path)
  folders.make(path)
  local mode = "re" ---@type any With `e`, a program that we start does not inherit the lock.
  local file = atomic.succeed(path, io.open(path, mode))
  local locked, cause = core.lock_file(file, true)
  if locked == nil then check.warn(("cannot lock %s, so a second run would not be noticed: %s"):format(path, cause)) end
  if locked == false then
    file:close()
    check.fail("%s is in use by another run", path)
  end
  held[file] = true
  return file
end

local function lock_on_rank_0(path)
  if check.value("lock_folder", "the path", "string", path) == "" then check.fail("lock_folder: the path is empty") end
  local world = core.world()
  local file = world.rank == 0 and lock(path) or nil
  world:barrier { purpose = "moe.lock_folder" }
  return file
end

---Makes a folder if need be, and locks it until the process ends. Raises if it is locked already. All ranks call it.
---@param path string
---@return fun() unlock
return function(path)
  local file = propagate_errors(lock_on_rank_0, path)
  return function()
    if not (file and held[file]) then return end
    held[file] = nil
    file:close()
  end
end
