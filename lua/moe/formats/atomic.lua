-- Atomic writes: a file or folder is written under a temporary name beside its target, under a lock, and then renamed.
local check = require "moe.util.check"
local core = require "moe.core"

local atomic = {}

local MAX_LINKS = 40

---Takes the results of a call to the system, and raises if it has failed.
---@generic T
---@param path string What the user has asked to have written.
---@param result T?
---@param message? string
---@return T
function atomic.succeed(path, result, message)
  if not result then check.fail("cannot write %s: %s", path, tostring(message):match("([^:]*)$"):match("%S.*")) end
  return result
end

---False only if the path is known not to exist. One that cannot be examined must not be overwritten.
---@param path string
---@return boolean
function atomic.may_exist(path)
  local kind, failure = core.path_kind(path)
  return kind ~= nil or failure ~= nil
end

---@param path string
---@return string
function atomic.parent_of(path) return path:match("^(.+)/[^/]*$") or (path:sub(1, 1) == "/" and "/" or ".") end

---Follows links, also to what is not there, so that the work is done beside the real file.
---@param path string
---@return string
function atomic.resolve(path)
  for _ = 1, MAX_LINKS do
    path = core.real_path(path) or path:gsub("([^/])/+$", "%1")
    local target = core.link_target(path)
    if not target then break end
    path = target:sub(1, 1) == "/" and target or atomic.parent_of(path) .. "/" .. target
  end
  return path
end

-- The format fixes these, since a later save must find what a killed one has left.
local SUFFIXES = { temporary = "draft", previous = "previous", lock = "lock" }

---The hidden file or folder beside `path` that has this role while `path` is replaced.
---@param path string Resolved.
---@param role "temporary"|"previous"|"lock"
---@return string
function atomic.beside(path, role)
  return ("%s/.%s.%s"):format(atomic.parent_of(path), path:match("[^/]*$"), SUFFIXES[role])
end

---Locks an open file until it is closed, and waits while another process has it.
---@param file file*
---@param before_wait? fun()
---@return boolean? locked
---@return string? cause
function atomic.lock(file, before_wait)
  local locked, cause = core.lock_file(file, true)
  if locked ~= false then return locked, cause end
  collectgarbage() -- The holder may be a file that an interrupted call of our own has left open.
  if before_wait then before_wait() end
  return core.lock_file(file)
end

-- The holder of a lock file removes it when done. If that happened while we waited, we lock a new one.
local function take_lock(path)
  local mode = "abe" ---@type any With `e`, a program that we start does not inherit the lock.
  local file = atomic.succeed(path, io.open(atomic.beside(path, "lock"), mode))
  local locked, cause = atomic.lock(file)
  if not locked then check.warn(("cannot lock %s: %s"):format(path, cause)) end
  if not locked or core.has_name(file) then return file end
  file:close()
  return take_lock(path)
end

local locks = setmetatable({}, { __mode = "v" })

---Calls `write` once no other process is replacing `path`. A rename would ignore its being read-only, so this
---refuses that.
---@param path string Resolved.
---@param write fun()
function atomic.exclusively(path, write)
  if locks[path] then check.fail("cannot write %s while it is being written", path) end
  if core.path_kind(path) then atomic.succeed(path, core.may_write(path)) end
  local lock = take_lock(path)
  locks[path] = lock
  check.finally(function()
    locks[path] = nil
    os.remove(atomic.beside(path, "lock"))
    lock:close()
  end, pcall(write))
end

return atomic
