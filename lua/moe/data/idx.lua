-- Labelled images in IDX files, as MNIST and its relatives come.
local check = require "moe.util.check"
local core = require "moe.core"

local idx = { read = core.read_idx }

-- A name may have a dot or a dash before "idx", and some archives put each file in a folder of the same name.
local function find(folder, stem, ending)
  local name = stem .. "-" .. ending
  for _, candidate in ipairs {
    name,
    name .. ".gz",
    stem .. "." .. ending,
    stem .. "." .. ending .. ".gz",
    name .. "/" .. name,
  } do
    if core.path_kind(folder .. "/" .. candidate) == "file" then return folder .. "/" .. candidate end
  end
  check.fail("read_idx_folder: %s has no file %s or %s.gz", folder, name, name)
end

---One part of a data set, on the CPU.
---@class moe.data.LabelledImages
---@field images moe.Tensor [count, channels, height, width]; uint8, unless an IDX file has another type.
---@field labels moe.Tensor int64 [count]
---@field classes? string[] The name of label 0, of label 1, and so on. IDX files have none.
---@field paths? string[] Each image's file, in a folder of images.

---@return moe.data.LabelledImages
local function read_part(folder, part)
  local images_path, labels_path =
    find(folder, part .. "-images", "idx3-ubyte"), find(folder, part .. "-labels", "idx1-ubyte")
  local images, labels = idx.read(images_path), idx.read(labels_path)
  if images:dim() ~= 3 or images:numel() == 0 then
    check.fail("read_idx_folder: %s holds no images: its shape is %s", images_path, check.shape_text(images:shape()))
  end
  if labels:dim() ~= 1 or labels:is_floating_point() then
    check.fail(
      "read_idx_folder: %s holds no labels: it is %s %s",
      labels_path,
      labels.dtype,
      check.shape_text(labels:shape())
    )
  end
  if #images ~= #labels then
    check.fail("read_idx_folder: %s has %d images, but %s has %d labels", images_path, #images, labels_path, #labels)
  end
  if labels:min():item() < 0 then
    check.fail("read_idx_folder: %s has the negative label %d", labels_path, labels:min():item())
  end
  return { images = images:unsqueeze(2), labels = labels:long() }
end

---Reads train-images-idx3-ubyte, train-labels-idx1-ubyte and the two t10k files, each gzipped or not.
---@param folder string
---@return moe.data.LabelledImages train
---@return moe.data.LabelledImages test
---@return integer num_classes
function idx.folder(folder)
  if core.path_kind(check.value("read_idx_folder", "the path", "string", folder)) ~= "folder" then
    check.fail("read_idx_folder: there is no folder %s", folder)
  end
  local train, test = read_part(folder, "train"), read_part(folder, "t10k")
  local sizes = { check.shape_text(train.images[1]:shape()), check.shape_text(test.images[1]:shape()) }
  if sizes[1] ~= sizes[2] then
    check.fail("read_idx_folder: the training images in %s are %s, but the test images %s", folder, unpack(sizes))
  end
  return train, test, math.max(train.labels:max():item(), test.labels:max():item()) + 1
end

return idx
