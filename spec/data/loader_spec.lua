local moe = require "moe"
local image_files = require "spec.support.image_files"
local support = require "spec.support"

local equal, raises, write_file = support.equal, support.raises, support.write_file

describe("a loader", function()
  local function epoch(loader)
    local seen, sizes = {}, {}
    for ids, doubled in loader:epoch() do
      equal(doubled, 2 * ids)
      seen[#seen + 1], sizes[#sizes + 1] = ids, #ids
    end
    return moe.cat(seen), sizes
  end

  local function loader_of(options)
    local ids = moe.arange(10, { device = "cpu" })
    return moe.data.Loader({ ids, 2 * ids }, options)
  end

  support.on_each_device(it)("serves each row once an epoch, in a new order", function()
    local loader = loader_of { batch_size = 4, shuffle = true }
    local first, sizes = epoch(loader)
    assert.same({ 4, 4, 2 }, sizes)
    assert.equal(moe.default_device(), first.device)
    equal(first:sort(), moe.arange(10))
    assert.is_false(first:equal((epoch(loader))))
    equal(epoch(loader_of { batch_size = 3, shuffle = true }), first)
    assert.is_false(first:equal((epoch(loader_of { batch_size = 4, shuffle = true, seed = 2 }))))
    equal(epoch(loader_of { batch_size = 4, drop_last = true }), moe.arange(8))
  end)

  it("refuses data that makes no batches", function()
    raises(
      "different numbers of rows, 2 and 3",
      moe.data.Loader,
      { moe.ones { 2 }, moe.ones { 3 } },
      { batch_size = 1 }
    )
    raises("10 rows make no batch of 11", loader_of, { batch_size = 11, drop_last = true })
  end)
end)

describe("an IDX file", function()
  it("reads the same gzipped or not, in any type", function()
    local path = support.scratch_folder(finally) .. "/data"
    for content, want in pairs {
      [image_files.idx(8, { 2, 2 }, "\1\2\3\255")] = { { 1, 2 }, { 3, 255 } },
      [image_files.idx(11, { 2 }, "\1\0\255\254")] = { 256, -2 },
      [image_files.idx(13, { 1 }, "\192\32\0\0")] = { -2.5 },
    } do
      write_file(path, content)
      equal(moe.data.read_idx(path), want)
      support.shell("gzip -f " .. path)
      equal(moe.data.read_idx(path .. ".gz"), want)
    end
  end)

  it("that is missing, truncated, foreign or damaged is refused by name and cause", function()
    local path = support.scratch_folder(finally) .. "/data"
    local good = image_files.idx(8, { 300 }, ("abc"):rep(100))
    raises({ path, "No such file" }, moe.data.read_idx, path)
    write_file(path, good)
    local packed = support.shell("gzip -c " .. path)
    for content, cause in pairs {
      [""] = "truncated",
      [good:sub(1, 6)] = "truncated",
      [good:sub(1, -2)] = "truncated",
      [good .. "x"] = "longer than its header says",
      [image_files.idx(8, { 2 ^ 20, 2 ^ 20 }, "")] = "cannot hold shape",
      ["<html>Not found</html>"] = "not an IDX file",
      [packed:sub(1, -12)] = "truncated",
      [packed:sub(1, -4)] = "truncated",
      [packed:sub(1, -9) .. "1234" .. packed:sub(-4)] = "damaged",
    } do
      write_file(path, content)
      raises({ path, cause }, moe.data.read_idx, path)
    end
  end)

  it("is found in a folder, whose files must agree", function()
    local folder = support.scratch_folder(finally)
    raises("there is no folder", moe.data.read_idx_folder, folder .. "/none")
    raises("has no file train-images-idx3-ubyte", moe.data.read_idx_folder, folder)
    image_files.write_folder(folder, 6)
    assert(os.rename(folder .. "/t10k-images-idx3-ubyte", folder .. "/t10k-images.idx3-ubyte"))
    local train, test, classes = moe.data.read_idx_folder(folder)
    assert.same({ { 6, 1, 7, 14 }, { 6 }, 2 }, { train.images:shape(), test.labels:shape(), classes })
    write_file(folder .. "/train-labels-idx1-ubyte", image_files.idx(8, { 1 }, "\0"))
    raises({ "has 6 images", "has 1 labels" }, moe.data.read_idx_folder, folder)
  end)
end)
