-- Small IDX data sets for the specs.
local support = require "spec.support"

local image_files = {}

function image_files.idx(type_code, shape, data)
  local header = string.char(0, 0, type_code, #shape)
  for _, size in ipairs(shape) do
    for shift = 24, 0, -8 do
      header = header .. string.char(math.floor(size / 2 ^ shift) % 256)
    end
  end
  return header .. data
end

-- Images of 7 x 14 pixels in two classes, of which one has a bright half.
function image_files.write_folder(folder, count)
  for _, part in ipairs { "train", "t10k" } do
    local images, labels = {}, {}
    for i = 1, count do
      local bright, dark = string.char(150 + i % 100):rep(7), string.char(i % 50):rep(7)
      images[i], labels[i] = (i % 2 == 0 and bright .. dark or dark .. dark):rep(7), string.char(i % 2)
    end
    support.write_file(
      ("%s/%s-images-idx3-ubyte"):format(folder, part),
      image_files.idx(8, { count, 7, 14 }, table.concat(images))
    )
    support.write_file(
      ("%s/%s-labels-idx1-ubyte"):format(folder, part),
      image_files.idx(8, { count }, table.concat(labels))
    )
  end
end

return image_files
