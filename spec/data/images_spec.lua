-- Images from files and folders. spec/fixtures/samples/make.py says what the samples show.
local moe = require "moe"
local image_files = require "spec.support.image_files"
local support = require "spec.support"

local equal, raises, read_file, write_file = support.equal, support.raises, support.read_file, support.write_file
local data = moe.data

local COLOR = { { { 255, 0 }, { 0, 100 } }, { { 0, 255 }, { 0, 100 } }, { { 0, 0 }, { 255, 100 } } }
local ON_WHITE = { { { 255, 0 }, { 0, 255 } }, { { 0, 255 }, { 0, 255 } }, { { 0, 0 }, { 255, 255 } } }
local GREY = { { { 76, 150 }, { 29, 100 } } }

local function sample(name) return "spec/fixtures/samples/" .. name end

local function corners(image)
  local function ends(size) return moe.tensor({ 0, size - 1 }, { dtype = "int64", device = "cpu" }) end
  return image:index_select(2, ends(image:size(2))):index_select(3, ends(image:size(3)))
end

describe("an image", function()
  for name, want in pairs {
    ["rgb.png"] = COLOR,
    ["palette.png"] = COLOR,
    ["grey.png"] = GREY,
    ["sixteen-bit.png"] = GREY,
    ["one-bit.png"] = { { { 0, 255 }, { 0, 255 } } },
    ["rgb-alpha.png"] = ON_WHITE,
    ["interlaced-sixteen-bit.png"] = ON_WHITE,
    ["palette-alpha.png"] = ON_WHITE,
    ["grey-alpha.png"] = { { { 76, 150 }, { 29, 255 } } },
    ["rgb.jpg"] = COLOR,
    ["grey.jpg"] = GREY,
    ["cmyk.jpg"] = COLOR,
    ["large-progressive.jpg"] = COLOR,
  } do
    it("is read from " .. name, function()
      for _, options in ipairs { {}, { size = 8 }, { size = { 40, 50 }, fit = "stretch" } } do
        assert.close(want, corners(data.read_image(sample(name), options)), { atol = name:find("jpg") and 2 or 0 })
      end
    end)
  end

  it("is turned upright", function()
    for orientation = 2, 8 do
      local image = data.read_image(sample(("turned-%d.jpg"):format(orientation)))
      assert.same({ 3, 16, 32 }, image:shape())
      assert.close(COLOR, corners(image), { atol = 2 })
    end
  end)

  it("takes the channels and the background asked for", function()
    equal(corners(data.read_image(sample "rgb.png", { channels = 1 })), GREY)
    equal(corners(data.read_image(sample "grey.png", { channels = 3 })), { GREY[1], GREY[1], GREY[1] })
    equal(corners(data.read_image(sample "rgb-alpha.png", { background = 100 })), COLOR)
  end)

  it("shrinks without aliasing, and loses its edges unless it is stretched", function()
    local path = support.scratch_folder(finally) .. "/image.png"
    local stripes = (moe.arange(64, { device = "cpu" }) % 2 * 200):to("uint8"):expand(1, 64, 64)
    data.write_png(path, stripes)
    equal(data.read_image(path), stripes)
    equal(data.read_image(path, { size = 4 })[{ 1, 2 }], { 98, 100, 100, 102 }) -- As Pillow's bilinear filter gives.
    data.write_png(path, moe.tensor({ { { 9, 1, 2, 9 }, { 9, 3, 4, 9 } } }, { dtype = "uint8" }))
    equal(data.read_image(path, { size = 2 }), { { { 1, 2 }, { 3, 4 } } })
    assert.is_true(data.read_image(path, { size = 2, fit = "stretch" }):min():item() > 3)
  end)

  it("that is broken is refused by name and cause", function()
    local path = support.scratch_folder(finally) .. "/my image.png"
    local png, jpeg = read_file(sample "rgb.png"), read_file(sample "rgb.jpg")
    local sizes = jpeg:find("\255\192", 1, true) + 4
    raises({ path, "No such file" }, data.read_image, path)
    for content, cause in pairs {
      [""] = "is empty",
      ["<html>Not found</html>"] = "neither a PNG nor a JPEG",
      [png:sub(1, -30)] = "truncated",
      [png:sub(1, 20) .. "x" .. png:sub(22)] = "CRC error",
      [jpeg:sub(1, -20)] = "Premature end",
      [jpeg:sub(1, sizes) .. "\240\0\240\0" .. jpeg:sub(sizes + 5)] = "the limit is 2^27",
    } do
      write_file(path, content)
      raises({ path, cause }, data.read_image, path)
    end
  end)
end)

describe("a folder of images", function()
  local folder

  before_each(function() folder = support.shell("mktemp -d"):match("[^\n]+") end)
  after_each(function() support.shell("rm -rf " .. support.quote(folder)) end)

  local function put(contents)
    for path, name in pairs(contents) do
      support.shell("mkdir -p " .. support.quote(folder .. "/" .. (path:match("(.*)/") or "")))
      write_file(folder .. "/" .. path, name == "junk" and "\0\5\22\7" or read_file(sample(name)))
    end
  end

  it("reads every kind, size and name, and skips stray files", function()
    put {
      ["crème brûlée/a b.PNG"] = "palette.png",
      ["crème brûlée/deeper/é.JPEG"] = "large-progressive.jpg",
      ["crème brûlée/really a jpeg.png"] = "rgb.jpg",
      ["crème brûlée/._a b.PNG"] = "junk",
      ["crème brûlée/.DS_Store"] = "junk",
      ['<b>&"/1.png'] = "sixteen-bit.png",
      ['<b>&"/2.Jpg'] = "grey.jpg",
      ['<b>&"/Thumbs.db'] = "junk",
      ["__MACOSX/x/1.png"] = "junk",
      [".ipynb_checkpoints/1.png"] = "junk",
      ["notes.txt"] = "junk",
    }
    support.shell(("ln -s .. %s"):format(support.quote(folder .. "/crème brûlée/deeper/loop")))
    local train, test, count = data.read_folder(folder, { size = 8 })
    assert.same({ 2, { '<b>&"', "crème brûlée" }, { 3, 3, 8, 8 } }, { count, train.classes, train.images:shape() })
    assert.same({ { 0, 1, 1 }, { 0, 1 } }, { train.labels:totable(), test.labels:totable() })
    assert.equal(folder .. "/crème brûlée/really a jpeg.png", test.paths[2])
    equal(corners(train.images[1]), { GREY[1], GREY[1], GREY[1] })
    assert.close(COLOR, corners(train.images[3]), { atol = 2 })
    put { ["crème brûlée/broken one.png"] = "junk" }
    raises(folder .. "/crème brûlée/broken one.png", data.read_folder, folder)
  end)

  it("has one channel if all are grey, and keeps a split that it is given", function()
    put { ["train/a/1.png"] = "grey.png", ["train/b/1.png"] = "grey-alpha.png", ["Val/b/1.png"] = "one-bit.png" }
    local train, test = data.read_folder(folder)
    assert.same({ { 2, 1, 32, 32 }, { 1 } }, { train.images:shape(), test.labels:totable() })
    put { ["Val/c/1.png"] = "grey.png" }
    raises("has the class 'c'", data.read_folder, folder)
  end)

  it("may have classes called train and test", function()
    put { ["train/1.png"] = "grey.png", ["test/1.png"] = "grey.png" }
    local train, test = data.read_folder(folder)
    assert.same({ { "test", "train" }, 2, 0 }, { train.classes, #train.images, #test.images })
  end)

  it("needs subfolders", function()
    put { ["1.png"] = "grey.png" }
    raises({ folder, "no subfolder with PNG or JPEG files" }, data.read_folder, folder)
  end)

  it("may be IDX files", function()
    image_files.write_folder(folder, 4)
    assert.same({ 4, 1, 7, 14 }, data.read_folder(folder).images:shape())
  end)

  it("may be CIFAR-10's binary files", function()
    local inner = folder .. "/cifar-10-batches-bin"
    local function record(label) return string.char(label, 7) .. ("rgb"):gsub(".", ("%0"):rep(1024)):sub(2) end
    support.shell("mkdir " .. inner)
    for batch = 1, 5 do
      write_file(("%s/data_batch_%d.bin"):format(inner, batch), record(batch) .. record(0))
    end
    write_file(inner .. "/test_batch.bin", record(9))
    local train, test, count = data.read_folder(folder)
    assert.same(
      { { 10, 3, 32, 32 }, 10, "truck" },
      { train.images:shape(), count, test.classes[test.labels:item() + 1] }
    )
    equal(train.labels, { 1, 0, 2, 0, 3, 0, 4, 0, 5, 0 })
    equal(corners(train.images[3]):flatten(2), { { 7, 114, 114, 114 }, { 103, 103, 103, 103 }, { 98, 98, 98, 98 } })
    write_file(inner .. "/batches.meta.txt", "\239\187\191a\r\nb c \r\nc\nd\ne\nf\ng\nh\ni\nj\n\n")
    assert.same({ "a", "b c", "c" }, { unpack(data.read_cifar10(inner).classes, 1, 3) })
    write_file(inner .. "/test_batch.bin", record(10))
    raises({ "test_batch.bin", "label 10" }, data.read_cifar10, inner)
    write_file(inner .. "/data_batch_2.bin", record(1):sub(2))
    raises({ "data_batch_2.bin", "truncated" }, data.read_cifar10, inner)
  end)
end)
