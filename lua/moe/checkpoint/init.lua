-- Checkpoints. docs/checkpoints.md gives the format.
local SavedObject = require "moe.checkpoint.saved_object"
local atomic = require "moe.formats.atomic"
local check = require "moe.util.check"
local check_index = require "moe.checkpoint.check_index"
local core = require "moe.core"
local folders = require "moe.formats.folders"
local messages = require "moe.distributed.messages"
local propagate_errors = require "moe.distributed.propagate_errors"
local restoring = require "moe.checkpoint.restoring"
local safetensors = require "moe.formats.safetensors"
local schemas = require "moe.util.schemas"
local shards = require "moe.checkpoint.shards"
local state = require "moe.formats.state"
local tree = require "moe.nn.tree"

local checkpoint = {}

local FORMAT, VERSION, INDEX, VALUES = "luamoe-checkpoint", 1, "_index", "_values"
local NAME = "^[A-Za-z0-9][A-Za-z0-9_-]*$"

local may_exist = atomic.may_exist

local function file_in(folder, name) return ("%s/%s.safetensors"):format(folder, name) end

local function has_state(value)
  local kind = type(value)
  return (kind == "table" or (kind == "userdata" and type(getmetatable(value)) == "string")) and value.state_dict ~= nil
end

local function check_objects(owner, path, objects)
  if check.value(owner, "the path", "string", path) == "" then check.fail("%s: the path is empty", owner) end
  if has_state(objects) then check.fail("%s: put it in a table under a name, as in { model = model }", owner) end
  local taken = {}
  for _, name in ipairs(check.sorted_keys(check.value(owner, "the second argument", "table", objects))) do
    if has_state(objects[name]) then
      if not (type(name) == "string" and name:match(NAME)) then
        check.fail("%s: %s cannot name a file; use letters, digits, _ and -", owner, check.describe(name))
      end
      local twin = taken[name:lower()]
      if twin then check.fail("%s: '%s' and '%s' are one file on some file systems", owner, twin, name) end
      taken[name:lower()] = name
    end
  end
end

local function read_index(folder)
  local index = safetensors.open(file_in(folder, INDEX))
  index:close()
  local metadata = index.metadata
  if metadata.format ~= FORMAT then check.fail("%s is not a luamoe checkpoint", folder) end
  if metadata.version ~= tostring(VERSION) then
    check.fail("%s has format version %s; this luamoe reads up to %d", folder, tostring(metadata.version), VERSION)
  end
  if tostring(core.crc32(0, tostring(metadata.state))) ~= metadata.crc32 then
    check.fail("%s is damaged: its checksum is wrong", index.path)
  end
  return check_index(index.path, state.decode(index.path, metadata.state, function() end))
end

-- A save replaces the whole folder, so it must hold nothing but an earlier checkpoint.
local function check_replaceable(path)
  if core.path_kind(path) == "file" then check.fail("save: %s is a file, but a checkpoint is a folder", path) end
  if not may_exist(path) then return end
  local readable, index = pcall(read_index, path)
  local indexed = core.path_kind(file_in(path, INDEX)) ~= nil
  for _, entry in ipairs(atomic.succeed(path, core.list_folder(path))) do
    local name = entry:match("^(.*)%.safetensors$")
    if not (indexed and name and (name == INDEX or not readable or index.files[name])) then
      check.fail("save: %s holds %s, which is no part of a checkpoint and would be lost", path, entry)
    end
  end
end

-- What the modules' hooks add to the index, by object and by the module's path in it.
local function save_layouts(world, objects)
  local by_object = {}
  for _, name in ipairs(check.sorted_keys(objects)) do
    local layouts = {}
    for _, member in ipairs(tree.is_module(objects[name]) and tree.members(objects[name], { module = true }) or {}) do
      layouts[member.name] = member.value._save_layout and member.value:_save_layout(world) or nil
    end
    by_object[name] = next(layouts) and layouts or nil
  end
  return by_object
end

local function plan_layouts(world, model, layouts)
  local changes = {}
  for path, module in model:named_modules() do
    changes[#changes + 1] = layouts[path] and module._load_layout and module:_load_layout(world, layouts[path]) or nil
  end
  return changes
end

-- Returns the index, once all the files are on the disk.
local function write_files(world, folder, objects)
  local states, own = { [VALUES] = {} }, { random = { unpack(core.random_state(), 1, 4) }, files = {} }
  for _, name in ipairs(check.sorted_keys(objects)) do
    if has_state(objects[name]) then
      states[name] = objects[name]:state_dict()
    else
      states[VALUES][name] = objects[name]
    end
  end
  for _, name in ipairs(check.sorted_keys(states)) do
    local stem = shards.stem(name, world.rank)
    own.files[stem] = shards.write(world, file_in(folder, stem), name, states[name])
    if own.files[stem] then folders.sync(file_in(folder, stem)) end
  end
  local index = { files = {}, ranks = {}, balance = save_layouts(world, objects) }
  for i, of_rank in ipairs(messages.gather(world, own, "the list of a checkpoint's files")) do
    index.ranks[i] = { random = of_rank.random }
    for stem, file in pairs(of_rank.files) do
      index.files[stem] = file
    end
  end
  return index
end

local function write_index(folder, index)
  local text = state.encode("save", index)
  local metadata = { format = FORMAT, version = tostring(VERSION), state = text, crc32 = tostring(core.crc32(0, text)) }
  safetensors.write(file_in(folder, INDEX), {}, metadata)
end

-- The caller removes the folder after a failure, so this raises only once every rank has stopped writing.
local function write_shares(world, folder, objects)
  world:barrier { purpose = "a checkpoint's folder" }
  local written, result = pcall(propagate_errors, function()
    local index = write_files(world, folder, objects)
    world:barrier { purpose = "a checkpoint's files" }
    return index
  end)
  if written then return result end
  pcall(world.barrier, world, { purpose = "giving up a save" })
  error(result, 0)
end

-- Rank 0 alone makes the folder and puts it in its place.
local function save(path, objects)
  check_objects("save", path, objects)
  local world = core.world()
  world:barrier { purpose = ("moe.save to %s"):format(path:match("([^/]*)/*$")) }
  if world.rank == 0 then
    folders.replace(path, function(folder)
      check_replaceable(path)
      write_index(folder, write_shares(world, folder, objects))
    end)
  else
    write_shares(world, folders.temporary(path), objects)
  end
  world:barrier { purpose = "the end of moe.save" }
end

---Saves objects that have a `state_dict`, plain values and the random streams to the folder `path`. If the save fails
---or the process dies, the checkpoint that was there stays whole. All ranks call it, and each writes a share.
---@param path string
---@param things table<string, any>
function checkpoint.save(path, things) propagate_errors(save, path, things) end

---@class moe.Reading
---@field folder string
---@field index table
---@field world moe.Group
---@field same_ranks boolean Whether as many have saved, so that each gets back what was its own.
---@field opened moe.SafetensorsFile[]

-- Every rank checks the file's size, and one rank its checksum.
local function open_verified(reading, stem)
  local path, expected, world = file_in(reading.folder, stem), reading.index.files[stem], reading.world
  if not may_exist(path) then check.fail("load: %s is missing from the checkpoint", path) end
  local file = safetensors.open(path)
  table.insert(reading.opened, file)
  if
    file.bytes ~= expected.bytes or (#reading.opened % world.size == world.rank and file:crc32() ~= expected.crc32)
  then
    check.fail("load: %s is damaged, or comes from another checkpoint: its checksum is wrong", path)
  end
  return file
end

-- Returns its size in bytes too. The barrier makes every rank fail if any has found a wrong checksum.
local function open_object(reading, name)
  local index, files, bytes = reading.index, {}, 0
  if not index.files[name] then
    local others = {}
    for _, stem in ipairs(check.sorted_keys(index.files)) do
      if stem:match(NAME) then others[#others + 1] = stem end
    end
    local held = #others > 0 and table.concat(others, " ") or "only plain values"
    check.fail("load: %s holds no '%s'; it has: %s", reading.folder, name, held)
  end
  for rank = 0, #index.ranks - 1 do
    local stem, is_own = shards.stem(name, rank), reading.same_ranks and rank == reading.world.rank
    if index.files[stem] then
      table.insert(files, is_own and 1 or #files + 1, open_verified(reading, stem))
      bytes = bytes + index.files[stem].bytes
    end
  end
  reading.world:barrier { purpose = "the checksums of " .. name }
  return SavedObject(files, file_in(reading.folder, name)), bytes
end

---What an object has loaded in its place, if the tensors that it needs depend on what was saved.
---@class moe.LoadTarget
---@field state_dict fun(): table
---@field load_state_dict fun(self, state: table)
---@field _finish_load fun() For changes that cannot be undone. It runs once the whole load has succeeded.

-- Checks that the files suit an object. Their tensors are to go straight into those of its own state_dict.
local function plan_loading(reading, name, stateful)
  if stateful.load_state_dict == nil then check.fail("load: %s has a state_dict, but no load_state_dict", name) end
  local object, bytes = open_object(reading, name)
  if stateful._load_target then
    stateful = stateful:_load_target(object:state({}, true), function(key) return object:has(key) end)
  end
  local wanted = restoring.targets(name, stateful)
  if stateful.check_state_dict then stateful:check_state_dict(object:state(wanted)) end
  object:check_targets(name, wanted)
  object:check_all_wanted(name, wanted, reading.world)
  local layouts = reading.same_ranks and tree.is_module(stateful) and reading.index.balance[name]
  local changes = layouts and plan_layouts(reading.world, stateful, layouts) or nil
  return { name = name, object = stateful, source = object, layout_changes = changes, bytes = bytes }
end

-- The tensors among the plain values are filled as those of an object are.
local function plan_values(reading, plain)
  local stateful = { state_dict = function() return plain end, load_state_dict = function() end }
  local object, bytes = open_object(reading, VALUES)
  local wanted = restoring.targets(VALUES, stateful)
  object:check_targets("program", wanted)
  return { name = "the bare tensors", object = stateful, source = object, bytes = bytes }, object:values(wanted)
end

local function read(reading, objects, o)
  local restorations, plain = {}, {}
  for _, name in ipairs(check.sorted_keys(objects)) do
    if has_state(objects[name]) then
      restorations[#restorations + 1] = plan_loading(reading, name, objects[name])
    else
      plain[name] = objects[name]
    end
  end
  local rest, values = plan_values(reading, plain)
  restorations[#restorations + 1] = rest
  -- The small ones first: if one of them fails, those that are too large to back up have not been touched.
  table.sort(restorations, function(a, b) return a.bytes < b.bytes or (a.bytes == b.bytes and a.name < b.name) end)
  restoring.run(restorations, o.backup_bytes, function()
    local of_rank = reading.index.ranks[reading.same_ranks and reading.world.rank + 1 or 1]
    if o.random then core.set_random_state(of_rank.random) end
  end)
  for _, restoration in ipairs(restorations) do
    if restoration.object._finish_load then restoration.object._finish_load() end
  end
  return values
end

local function find(path, missing_ok)
  local folder = folders.latest(path)
  if may_exist(file_in(folder, INDEX)) then return folder end
  local names = core.list_folder(folder)
  if may_exist(folder) and not (names and #names == 0) then
    check.fail("load: %s is not a luamoe checkpoint, which is a folder with %s.safetensors in it", path, INDEX)
  end
  if not missing_ok then check.fail("load: there is no checkpoint at %s", path) end
end

local LOAD =
  { random = { "boolean", true }, missing_ok = { "boolean", false }, backup_bytes = { "natural", 256 * 2 ^ 20 } }
schemas.register(LOAD, "moe.load")

local function load(path, objects, options)
  local o, world = check.options("load", LOAD, options), core.world()
  check_objects("load", path, objects)
  world:barrier { purpose = "moe.load" }
  local folder = find(path, o.missing_ok)
  if not folder then
    world:barrier { purpose = "finding no checkpoint" }
    return {}
  end
  local index = read_index(folder)
  local reading =
    { folder = folder, index = index, world = world, opened = {}, same_ranks = #index.ranks == world.size }
  local function close_all()
    for _, file in ipairs(reading.opened) do
      file:close()
    end
  end
  return (check.finally(close_all, pcall(read, reading, objects, o)))
end

---@class moe.LoadOptions
---@field random? boolean Whether to restore the random streams.
---@field missing_ok? boolean Return no values where nothing has been saved yet. Damage is still an error.
---@field backup_bytes? integer The most host memory for the copies with which a failure midway is undone.

---Fills the objects and tensors given, which may be fewer than were saved, and returns the plain values. Every file is
---verified and every shape compared before anything changes. All ranks call it, under any layout.
---@param path string
---@param things? table<string, any>
---@param options? moe.LoadOptions
---@return table<string, any>
function checkpoint.load(path, things, options) return (propagate_errors(load, path, things or {}, options)) end

return checkpoint
