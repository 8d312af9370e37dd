-- safetensors files, and the checkpoints and embedding tables that are kept in them. An input is one file of a
-- checkpoint: a byte that says which, and then its header, its state and its data. Past the last file, the rest is a
-- whole file, which may be a table.
local core = require "moe.core"
local dkjson = require "dkjson"
local files = require "moe.formats.files"
local fuzz = require "spec.fuzz.support"
local moe = require "moe"

-- Or every change would end at a checksum.
function core.crc32() return 0 end

local FOLDER, INDEX = fuzz.folder .. "/checkpoint", "_index.safetensors"

local function new_run()
  local model = moe.nn.Linear(2, 2)
  local loader = moe.data.Loader({ moe.ones { 4, 2 } }, { batch_size = 2, shuffle = true })
  return { model = model, optimizer = moe.optim.AdamW(model, { lr = 0.1 }), loader = loader }
end

local function take_step(run)
  run.model((run.loader:next())):sum():backward()
  run.optimizer:step()
end

local saved = new_run()
take_step(saved)
saved.step, saved.notes = 1, { "é", true, [0.5] = { -math.huge, moe.arange(2):long() } }
moe.save(FOLDER, saved)

local names, originals, seeds = files.list(FOLDER), {}, {}
for i, name in ipairs(names) do
  originals[name] = fuzz.read(FOLDER .. "/" .. name)
  local header, after = dkjson.decode(originals[name], 9)
  local state = header.__metadata__.state
  header.__metadata__.state = "STATE"
  seeds[i] = string.char(i - 1) .. fuzz.joined { dkjson.encode(header), state, originals[name]:match("^ *(.*)", after) }
end
seeds[#seeds + 1] = string.char(#names) .. originals["model.safetensors"]

local function as_table(path) return moe.nn.CachedEmbeddingBag(3, 2, { cache_rows = 2, path = path, reuse = true }) end

as_table(fuzz.folder .. "/table")
seeds[#seeds + 1] = string.char(#names) .. fuzz.read(fuzz.folder .. "/table")

-- A table holds a lock on its file until it is collected.
local function new_file(content)
  os.remove(fuzz.folder .. "/alone")
  return fuzz.file("alone", content)
end

local function file_of(header, data) return fuzz.little_endian(#header, 8) .. header .. data end

local function replace_file(name, parts)
  local header = parts[1]:gsub('"STATE"', function() return dkjson.quotestring(parts[2]) end, 1)
  local content = file_of(header, parts[3])
  local index = originals[INDEX]:sub(9):gsub("n:" .. #originals[name] .. "%f[%D]", "n:" .. #content)
  for other, original in pairs(originals) do
    fuzz.write(FOLDER .. "/" .. other, other == name and content or other == INDEX and file_of(index, "") or original)
  end
  return FOLDER .. "/" .. name
end

local function resume()
  local run = new_run()
  moe.load(FOLDER, run)
  take_step(run)
  return true
end

local function run(input)
  local name = names[(input:byte() or 0) % (#names + 1) + 1]
  local path = name and replace_file(name, fuzz.parts(input:sub(2), 3)) or new_file(input:sub(2))
  local tensors, refusal = fuzz.try(moe.safetensors.load, path)
  if not name and input:find("luamoe%-t") then
    local opened, cause = fuzz.try(as_table, path)
    if not opened then return nil, cause end
  end
  if not (tensors and name) then return tensors, refusal end
  return pcall(resume) -- An object that refuses a state names itself, and not the file.
end

local WORDS = { "F16", "F64", "BF16", "BOOL", "I8", "U32", "__metadata__", "s:ranks", "s:balance", "s:files" }

return { seeds = seeds, run = run, sources = { "moe.formats.safetensors" }, words = WORDS, is_json = true }
