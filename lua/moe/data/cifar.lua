-- CIFAR-10's binary files, in which a record is a label and then 32 x 32 bytes of red, of green and of blue.
local check = require "moe.util.check"
local core = require "moe.core"
local files = require "moe.formats.files"

local cifar = {}

local RECORD_BYTES, BATCHES = 1 + 3 * 32 * 32, 5
local CLASSES = { "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck" }

---The folder that has the files: this one, or the one that the archive unpacks to in it.
---@param folder string
---@return string?
function cifar.find(folder)
  for _, path in ipairs { folder, folder .. "/cifar-10-batches-bin" } do
    if core.path_kind(path .. "/data_batch_1.bin") or core.path_kind(path .. "/test_batch.bin") then return path end
  end
  for _, path in ipairs { folder .. "/data_batch_1", folder .. "/cifar-10-batches-py" } do
    if core.path_kind(path) then check.fail("%s is of CIFAR-10's Python version; get the binary version", path) end
  end
end

local function read_classes(path)
  local names = {}
  for line in (core.path_kind(path) and files.read_text(path) or ""):gmatch("[^\n]+") do
    names[#names + 1] = line:match("^.*%S", (line:find("%S")))
  end
  return #names > 0 and names or { unpack(CLASSES) }
end

local function read_part(paths, classes)
  local batches = {}
  for i, path in ipairs(paths) do
    local bytes = files.read(path)
    if #bytes == 0 or #bytes % RECORD_BYTES ~= 0 then
      check.fail(
        "read_cifar10: %s is truncated or of another kind: its %d bytes are no whole records of %d",
        path,
        #bytes,
        RECORD_BYTES
      )
    end
    batches[i] = core.decode(bytes, "U8", { #bytes / RECORD_BYTES, RECORD_BYTES }, "cpu")
    local largest = batches[i]:select(2, 1):max():item()
    if largest >= #classes then
      check.fail("read_cifar10: %s has the label %d, but there are %d classes", path, largest, #classes)
    end
  end
  local records = core.cat(batches)
  local images = records:narrow(2, 2, RECORD_BYTES - 1):reshape(#records, 3, 32, 32)
  return { images = images, labels = records:select(2, 1):long(), classes = classes }
end

---Reads data_batch_1.bin to data_batch_5.bin, test_batch.bin and the names in batches.meta.txt.
---@param folder string
---@return moe.data.LabelledImages train
---@return moe.data.LabelledImages test
---@return integer num_classes
function cifar.read(folder)
  local found = cifar.find(check.value("read_cifar10", "the path", "string", folder))
  if not found then check.fail("read_cifar10: %s has no file data_batch_1.bin", folder) end
  local paths, classes = { found .. "/data_batch_1.bin" }, read_classes(found .. "/batches.meta.txt")
  for batch = 2, BATCHES do
    local path = ("%s/data_batch_%d.bin"):format(found, batch)
    paths[#paths + 1] = core.path_kind(path) and path or nil
  end
  local train, test = read_part(paths, classes), read_part({ found .. "/test_batch.bin" }, classes)
  if #paths < BATCHES then
    check.warn(("%s has only %d of CIFAR-10's %d training files"):format(found, #paths, BATCHES))
  end
  return train, test, #classes
end

return cifar
