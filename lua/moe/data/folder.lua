local check = require "moe.util.check"
local cifar = require "moe.data.cifar"
local core = require "moe.core"
local files = require "moe.formats.files"
local idx = require "moe.data.idx"
local image_folder = require "moe.data.image_folder"

---Reads labelled images in whichever form the folder has them: IDX files, CIFAR-10's, or a subfolder for each class.
---@param folder string
---@param options? table Those of `read_image_folder`. Images in the other two forms are taken as they are.
---@return moe.data.LabelledImages train
---@return moe.data.LabelledImages test
---@return integer num_classes
return function(folder, options)
  if core.path_kind(check.value("read_folder", "the path", "string", folder)) ~= "folder" then
    check.fail("read_folder: there is no folder %s", folder)
  end
  for _, name in ipairs(files.list(folder)) do
    if name:find("idx%d%-ubyte") then return idx.folder(folder) end
  end
  if cifar.find(folder) then return cifar.read(folder) end
  return image_folder.read(folder, options)
end
