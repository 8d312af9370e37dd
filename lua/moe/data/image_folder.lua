-- Labelled images in a folder with one subfolder for each class.
local check = require "moe.util.check"
local core = require "moe.core"
local files = require "moe.formats.files"
local image = require "moe.data.image"
local schemas = require "moe.util.schemas"

local READABLE, UNREADABLE = check.set "png jpg jpeg jpe jfif", check.set "avif bmp gif heic heif pgm ppm tif tiff webp"
local LITTER = check.set "__MACOSX __pycache__ @eaDir $RECYCLE.BIN lost+found"
local TRAIN_NAMES, TEST_NAMES = { "train", "training" }, { "test", "testing", "val", "valid", "validation" }

local image_folder = {}

---The PNG and JPEG files in a folder and below it, in order. It warns of images in other formats.
---@param folder string
---@return string[]
function image_folder.list(folder)
  local paths, others = {}, {}
  for _, path in ipairs(files.below(check.value("list_images", "the path", "string", folder), LITTER)) do
    local extension = (path:match("%.(%w+)$") or ""):lower()
    paths[#paths + 1] = READABLE[extension] and path or nil
    others[#others + 1] = UNREADABLE[extension] and path or nil
  end
  if #others > 0 then
    check.warn(("%s and %d more are left out: only PNG and JPEG files are read"):format(others[1], #others - 1))
  end
  return paths
end

local function subfolders(folder)
  local names = {}
  for _, name in ipairs(files.list(folder)) do
    if core.path_kind(folder .. "/" .. name) == "folder" and not LITTER[name] then names[#names + 1] = name end
  end
  return names
end

local function subfolder_among(folder, wanted)
  for _, choice in ipairs(wanted) do
    for _, name in ipairs(subfolders(folder)) do
      if name:lower() == choice then return folder .. "/" .. name end
    end
  end
end

-- The names of the classes that have images, and each one's paths by name.
local function classes_in(folder)
  local names, paths = {}, {}
  for _, name in ipairs(subfolders(folder)) do
    paths[name] = image_folder.list(folder .. "/" .. name)
    names[#names + 1] = #paths[name] > 0 and name or nil
  end
  if #names == 0 then
    check.fail("read_image_folder: %s has no subfolder with PNG or JPEG files; each class needs one", folder)
  end
  for _, name in ipairs(check.sorted_keys(paths)) do
    if #paths[name] == 0 then check.warn(("%s/%s has no images, so it is no class"):format(folder, name)) end
  end
  return names, paths
end

local function add(part, path, label)
  part.paths[#part.paths + 1], part.labels[#part.paths + 1] = path, label
end

-- Evenly spaced images of each class are held out: one at least, but never the only one.
local function hold_out(paths, label, share, train, test)
  local count = math.min(#paths - 1, math.ceil(share * #paths - 1e-9))
  for i, path in ipairs(paths) do
    add(math.floor(i * count / #paths) > math.floor((i - 1) * count / #paths) and test or train, path, label)
  end
end

local function sort_into_parts(folder, share)
  local train, test = { paths = {}, labels = {} }, { paths = {}, labels = {} }
  local train_folder = subfolder_among(folder, TRAIN_NAMES)
  if train_folder and #subfolders(train_folder) == 0 then train_folder = nil end -- A class of trains.
  local test_folder = train_folder and subfolder_among(folder, TEST_NAMES)
  local classes, paths = classes_in(train_folder or folder)
  local label_of = {}
  for i, name in ipairs(classes) do
    label_of[name] = i - 1
    hold_out(paths[name], i - 1, test_folder and 0 or share, train, test)
  end
  if test_folder then
    local names, test_paths = classes_in(test_folder)
    for _, name in ipairs(names) do
      if not label_of[name] then
        check.fail("read_image_folder: %s has the class '%s', but %s does not", test_folder, name, train_folder)
      end
      hold_out(test_paths[name], label_of[name], 0, test)
    end
  end
  return train, test, classes
end

---@class moe.ImageFolderOptions: moe.ImageOptions
---@field channels? integer 1 for grey and 3 for colour. By default 1 only if every image is grey.
---@field test_share? number Of each class, when there is no folder of test images.

local OPTIONS = check.merge(image.OPTIONS, { size = { "any", 32 }, test_share = { "rate", 0.1 } })
schemas.register(OPTIONS, "moe.data.read_image_folder")

---Reads FOLDER/CLASS/*, or FOLDER/train/CLASS/* with FOLDER/test or FOLDER/val beside it. Classes are numbered in the
---order of their names. Hidden files and files of other kinds are skipped.
---@param folder string
---@param options? moe.ImageFolderOptions
---@return moe.data.LabelledImages train
---@return moe.data.LabelledImages test
---@return integer num_classes
function image_folder.read(folder, options)
  local o = check.options("read_image_folder", OPTIONS, options)
  if core.path_kind(check.value("read_image_folder", "the path", "string", folder)) ~= "folder" then
    check.fail("read_image_folder: there is no folder %s", folder)
  end
  local train, test, classes = sort_into_parts((folder:gsub("(.)/+$", "%1")), o.test_share)
  o.test_share = nil
  local size, channels = { unpack(image.read(train.paths[1], o):shape(), 2) }, 1
  for _, part in ipairs { train, test } do
    part.images = core.empty({ #part.paths, o.channels or 3, size[1], size[2] }, "uint8", "cpu")
    for i, path in ipairs(part.paths) do
      local pixels = image.read(path, o)
      part.images[i], channels = pixels, math.max(channels, #pixels)
    end
    part.labels, part.classes = core.tensor(part.labels, "int64", "cpu"), classes
  end
  for _, part in ipairs { train, test } do
    part.images = part.images:narrow(2, 1, channels):contiguous()
  end
  return train, test, #classes
end

return image_folder
