-- The folder of a corpus that is being prepared: who has it, and whether what it holds can be gone on from.
local atomic = require "moe.formats.atomic"
local check = require "moe.util.check"
local core = require "moe.core"
local files = require "moe.formats.files"
local folders = require "moe.formats.folders"
local index = require "moe.data.corpus.index"
local jobs = require "moe.data.prepare.jobs"
local shards = require "moe.data.corpus.shards"

local folder = {}

local POSITION = { files = "natural", files_crc32 = "natural", parts = "natural", parts_crc32 = "natural" }
POSITION.tokens, POSITION.tokens_crc32 = "natural", "natural"

---Makes the folder, and waits until no other process is preparing it. Closing the result unlocks it.
---@param path string
---@return file*
function folder.lock(path)
  folders.make(path)
  local mode = "re" ---@type any With `e`, a program that we start does not inherit the lock.
  local file = atomic.succeed(path, io.open(path, mode))
  local locked, cause = atomic.lock(file, function()
    if core.job().size == 1 then check.warn(("waiting for another process, which is using %s"):format(path)) end
  end)
  if not locked then check.warn(("cannot lock %s, so a second run would not be noticed: %s"):format(path, cause)) end
  return file
end

local function difference(listed, wanted, inputs)
  if listed.tokenizer ~= wanted.tokenizer then return "another tokenizer" end
  for _, name in ipairs(check.sorted_keys(check.merge(listed.settings, wanted.settings))) do
    if listed.settings[name] ~= wanted.settings[name] then
      local text = "%s = %s, not %s"
      return text:format(name, check.describe(listed.settings[name]), check.describe(wanted.settings[name]))
    end
  end
  local done = listed.position.files
  local has_same_count = done == #inputs or done < #inputs and not listed.finished
  if not has_same_count or jobs.position_after(inputs, done).files_crc32 ~= listed.position.files_crc32 then
    return "other inputs, or ones that have changed since"
  end
end

-- Raises unless the preparation that the folder holds is this one.
local function read_earlier(path, wanted, inputs)
  local listed = index.read(path)
  index.check_fields(path .. "/" .. index.NAME, "the position", listed.position, POSITION)
  local cause = difference(listed, wanted, inputs)
  if cause then check.fail("%s was prepared with %s; `overwrite` replaces it", path, cause) end
  for i, entry in ipairs(listed.shards) do
    shards.check_length(index.shard_path(path, i), entry, listed.tokenizer)
  end
  return listed
end

-- The index comes first. So a killed start leaves a folder that is known for a corpus, and that lists no old shard.
local function start(path, wanted, tokenizer)
  index.write(path, wanted)
  for _, name in ipairs(files.list(path)) do
    if name:find("^shard%-%d+%.safetensors$") then atomic.succeed(path, os.remove(path .. "/" .. name)) end
  end
  local tokenizer_folder = path .. "/" .. index.TOKENIZER_FOLDER
  folders.make(tokenizer_folder)
  for _, name in ipairs(files.list(tokenizer_folder)) do
    os.remove(tokenizer_folder .. "/" .. name)
  end
  for name, text in pairs(tokenizer:_files_alone()) do
    folders.make(atomic.parent_of(tokenizer_folder .. "/" .. name))
    files.replace(tokenizer_folder .. "/" .. name, text)
  end
  return wanted
end

---The index to go on from, which is `wanted` for a fresh start.
---@param path string
---@param wanted moe.CorpusIndex
---@param inputs moe.CorpusInput[]
---@param o { tokenizer: moe.Tokenizer, overwrite: boolean }
---@return moe.CorpusIndex
function folder.open(path, wanted, inputs, o)
  if not atomic.may_exist(path .. "/" .. index.NAME) then
    if files.list(path)[1] then check.fail("%s is neither empty nor a corpus, so it is left alone", path) end
    return start(path, wanted, o.tokenizer)
  end
  local is_same, listed = pcall(read_earlier, path, wanted, inputs)
  if is_same and (listed.finished or listed.shards[1] and not o.overwrite) then return listed end
  local is_corpus, values = pcall(index.read, path)
  local is_unused = is_corpus and not values.finished and not values.shards[1]
  local is_ours = is_corpus or files.read(path .. "/" .. index.NAME):find(index.FORMAT, 1, true)
  if not (is_unused or o.overwrite and is_ours) then error(listed, 0) end
  return start(path, wanted, o.tokenizer)
end

return folder
