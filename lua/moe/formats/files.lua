-- Whole files and lists of files. A failure is an error that names the path.
local check = require "moe.util.check"
local core = require "moe.core"
local atomic = require "moe.formats.atomic"
local schemas = require "moe.util.schemas"

local files = {}

local MAX_BYTES = 2 ^ 30 -- Of a file that is read whole.

---@param path string
---@param mode openmode
---@return file*
function files.open(path, mode)
  local file, message = io.open(path, mode)
  return file or check.fail("cannot %s %s", mode:find("r") and "read" or "write", message) --[[@as file*]]
end

---@param path string
---@return string
function files.read(path)
  local file = files.open(path, "rb")
  local is_too_large = file:read(0) and (file:seek("end") or 0) > MAX_BYTES -- A folder too has an end to seek.
  if is_too_large then
    file:close()
    check.fail("%s is larger than the limit of %d MiB", path, MAX_BYTES / 2 ^ 20)
  end
  file:seek("set")
  local content, cause = file:read("*a")
  file:close()
  return content or check.fail("cannot read %s: %s", path, cause) --[[@as string]]
end

local TEXT_OPTIONS = { encoding = { "string" } }
schemas.register(TEXT_OPTIONS, "moe.data.read_text")

---A text file, compressed or not, in UTF-8 with "\n" after each line.
---@param path string
---@param options? { encoding: string? } Needed unless the file is UTF-8, UTF-16, UTF-32 or Windows-1252.
---@return string
function files.read_text(path, options)
  return core.read_text(path, MAX_BYTES, check.options("read_text", TEXT_OPTIONS, options).encoding)
end

---@alias moe.Content string|fun(write: fun(bytes: string))

-- Some file systems report a full disk only when the file is closed.
local function write_to(path, name, mode, content)
  local file = atomic.succeed(name, io.open(path, mode))
  local function write(bytes) atomic.succeed(name, file:write(bytes)) end
  local written, problem = pcall(type(content) == "function" and content or function() write(content) end, write)
  local closed, cause = file:close()
  if not written then error(problem, 0) end
  atomic.succeed(name, closed, cause)
end

---Writes a file in its place, which is for one that holds nothing to lose.
---@param path string
---@param content moe.Content
function files.write(path, content) write_to(path, path, "wb", content) end

---Writes a file beside its place, syncs it and then renames it, so that a failure leaves the old one whole.
---@param path string
---@param content moe.Content
function files.replace(path, content)
  if core.is_special_file(path) then return files.write(path, content) end
  local place = atomic.resolve(path)
  local temporary = atomic.beside(place, "temporary")
  local function replace()
    os.remove(temporary)
    write_to(temporary, path, "wb", content)
    atomic.succeed(path, core.sync_path(temporary))
    if core.path_kind(place) then atomic.succeed(path, core.copy_permissions(place, temporary)) end
    atomic.succeed(path, os.rename(temporary, place))
    atomic.succeed(path, core.sync_path(atomic.parent_of(place)))
  end
  atomic.exclusively(place, function()
    check.finally(function() os.remove(temporary) end, pcall(replace))
  end)
end

---@param path string
---@param content string
function files.append(path, content) write_to(path, path, "ab", content) end

---The names in a folder, sorted, without those that start with a dot.
---@param folder string
---@return string[]
function files.list(folder)
  local all, message = core.list_folder(folder)
  local names = {}
  for _, name in ipairs(all or check.fail("cannot read %s", message) or {}) do
    if name:sub(1, 1) ~= "." then names[#names + 1] = name end
  end
  table.sort(names)
  return names
end

---The paths of the files in a folder and in those below it. A link back to a folder above is skipped.
---@param folder string
---@param unwanted? table<string, true> Names to skip.
---@return string[]
function files.below(folder, unwanted)
  local paths, seen = {}, {}
  local function visit(path)
    if core.path_kind(path) ~= "folder" then return table.insert(paths, path) end
    local real = core.real_path(path) or path
    if seen[real] then return end
    seen[real] = true
    for _, name in ipairs(files.list(path)) do
      if not (unwanted and unwanted[name]) then visit(path .. "/" .. name) end
    end
  end
  visit(folder)
  return paths
end

return files
