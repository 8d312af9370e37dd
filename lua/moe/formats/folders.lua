-- Replacing a folder of files so that, whenever the process dies, the old one or the new one is there whole.
local atomic = require "moe.formats.atomic"
local check = require "moe.util.check"
local core = require "moe.core"

local folders = {}

local succeed = atomic.succeed

---Waits until a file, or a folder's list of names, is on the disk.
---@param path string
function folders.sync(path) succeed(path, core.sync_path(path)) end

---Makes a folder and those above it, unless they are there.
---@param path string
function folders.make(path)
  local parent = atomic.parent_of(path)
  if core.path_kind(path) == "folder" then return end
  if parent ~= path then folders.make(parent) end
  local made, message = core.make_folder(path)
  succeed(path, made or core.path_kind(path) == "folder", message)
  folders.sync(parent)
end

local function remove(folder)
  local names, cause = core.list_folder(folder)
  for _, name in ipairs(names or {}) do
    cause = select(2, os.remove(folder .. "/" .. name)) or cause
  end
  local removed, message = os.remove(folder)
  return removed, cause or message
end

-- Returns the names of the files, once they are on the disk.
local function write_temporary(temporary, fill)
  if core.path_kind(temporary) then succeed(temporary, remove(temporary)) end
  succeed(temporary, core.make_folder(temporary))
  fill(temporary)
  local names = succeed(temporary, core.list_folder(temporary))
  for _, name in ipairs(names) do
    folders.sync(temporary .. "/" .. name)
  end
  return names
end

---Where the last whole version of a folder is: at `path`, unless `replace` died between its two renames.
---@param path string
---@return string
function folders.latest(path)
  local previous = atomic.beside(atomic.resolve(path), "previous")
  return not atomic.may_exist(path) and atomic.may_exist(previous) and previous or path
end

-- Returns the function that undoes the move.
local function move_into_place(temporary, path)
  local previous = atomic.beside(path, "previous")
  if core.path_kind(path) then
    succeed(path, core.copy_permissions(path, temporary))
    if core.exchange_paths(temporary, path) then
      return function() core.exchange_paths(temporary, path) end
    end
    remove(previous)
    succeed(path, os.rename(path, previous))
  end
  local moved, message = os.rename(temporary, path)
  if not moved then os.rename(previous, path) end
  succeed(path, moved, message)
  return function() return os.rename(path, temporary) and os.rename(previous, path) end
end

---The folder that `replace` has its `fill` write.
---@param path string
---@return string
function folders.temporary(path) return atomic.beside(atomic.resolve(path), "temporary") end

---Has `fill` write a new folder beside `path`, syncs it, and puts it in the place of the old one.
---@param path string
---@param fill fun(folder: string)
function folders.replace(path, fill)
  path = atomic.resolve(path)
  local temporary, parent = atomic.beside(path, "temporary"), atomic.parent_of(path)
  local function write()
    write_temporary(temporary, fill)
    folders.sync(temporary)
    local take_back = move_into_place(temporary, path)
    local synced, message = core.sync_path(parent)
    if not synced then take_back() end
    succeed(path, synced, message)
    remove(atomic.beside(path, "previous"))
  end
  folders.make(parent)
  atomic.exclusively(path, function()
    check.finally(function() remove(temporary) end, pcall(write))
  end)
end

-- Moves files from one folder to another, and removes the stale ones that they do not replace.
local function move_files(names, from, to, is_stale)
  local is_new = {}
  for _, name in ipairs(names) do
    succeed(to .. "/" .. name, os.rename(from .. "/" .. name, to .. "/" .. name))
    is_new[name] = true
  end
  folders.sync(to)
  for _, name in ipairs(succeed(to, core.list_folder(to))) do
    if is_stale(name) and not is_new[name] then succeed(to .. "/" .. name, os.remove(to .. "/" .. name)) end
  end
  folders.sync(to)
end

local function update_subfolder(temporary, path, subfolder, is_stale)
  local from, to = temporary .. "/" .. subfolder, path .. "/" .. subfolder
  local names = core.list_folder(from) or {}
  if #names == 0 and core.path_kind(to) ~= "folder" then return end
  folders.make(to)
  move_files(names, from, to, function(name) return is_stale(subfolder .. "/" .. name) end)
end

---Has `fill` write files out of sight, and moves them into a folder once all are on the disk. Of the folder's other
---files, those that `is_stale` names go and the rest stay.
---@param path string
---@param is_stale fun(name: string): boolean
---@param fill fun(folder: string)
---@param subfolder? string One that `fill` may make, with synced files. They are updated in the same way.
function folders.update(path, is_stale, fill, subfolder)
  local inside = path .. "/luamoe"
  local temporary = atomic.beside(inside, "temporary")
  local function clean_up()
    if subfolder then remove(temporary .. "/" .. subfolder) end
    remove(temporary)
  end
  local function write()
    local names = {}
    clean_up()
    for _, name in ipairs(write_temporary(temporary, fill)) do
      if name ~= subfolder then names[#names + 1] = name end
    end
    move_files(names, temporary, path, is_stale)
    if subfolder then update_subfolder(temporary, path, subfolder, is_stale) end
  end
  folders.make(path)
  succeed(path, core.may_write(path))
  atomic.exclusively(inside, function() check.finally(clean_up, pcall(write)) end)
end

return folders
