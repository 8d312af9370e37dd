-- What any released luamoe has written stays readable. spec/formats has a folder of samples for each format version.
local lfs = require "lfs"
local moe = require "moe"
local ranks = require "spec.support.ranks"
local sample = require "spec.formats.sample"
local support = require "spec.support"

local quote, raises, read_file, write_file = support.quote, support.raises, support.read_file, support.write_file

-- A bundle has no MPI.
local on_ranks = lfs.attributes("BUNDLE") and pending or it

local VERSIONS = 1

local function copy_of(version)
  local folder = support.scratch_folder(finally)
  assert.same({ "", 0 }, { support.shell(("cp -R spec/formats/%d/. %s"):format(version, quote(folder))) })
  return folder
end

local function files_in(folder)
  local names = {}
  for name in lfs.dir(folder) do
    names[#names + 1] = name:find("%.safetensors$") and name or nil
  end
  table.sort(names)
  return names
end

-- What the files mean, whatever the order and the spacing of their headers.
local function contents(folder)
  local all = {}
  for _, name in ipairs(files_in(folder)) do
    local tensors, metadata = moe.safetensors.load(folder .. "/" .. name)
    for key, tensor in pairs(tensors) do
      tensors[key] = { tensor.dtype, tensor:totable() }
    end
    if name == "_index.safetensors" then
      metadata.crc32, metadata.state = nil, metadata.state:gsub('"s:bytes","n:%d+","s:crc32","n:%d+"', "")
    end
    all[name] = { tensors, metadata }
  end
  return all
end

for version = 1, VERSIONS do
  describe("format version " .. version, function()
    it("loads on one rank", function()
      local folder = copy_of(version)
      sample.check(folder .. "/one-rank", 1)
      sample.check(folder .. "/two-ranks", 2)
      sample.check_table(folder .. "/one-rank")
    end)

    on_ranks("loads on two ranks, which write the newest version as its sample is", function()
      local folder = copy_of(version)
      ranks.pass(2, "formats", quote(folder))
      assert.same(
        contents(("spec/formats/%d/two-ranks/checkpoint"):format(VERSIONS)),
        contents(folder .. "/today/checkpoint")
      )
    end)
  end)
end

describe("one rank", function()
  it("writes the newest version as its sample is", function()
    local folder, newest = support.scratch_folder(finally), ("spec/formats/%d/one-rank"):format(VERSIONS)
    sample.save(folder)
    assert.same(contents(newest .. "/checkpoint"), contents(folder .. "/checkpoint"))
    assert.equal(read_file(newest .. "/table"), read_file(folder .. "/table"))
  end)
end)

describe("a flipped bit", function()
  -- The index guards the other files with checksums, so it gets the most attention.
  local function bits_to_flip(name, count)
    local bits, stride = {}, support.thorough and 1 or name == "_index.safetensors" and 11 or math.ceil(count / 12)
    for position = count - 1, 0, -stride do
      bits[#bits + 1] = position
    end
    return bits
  end

  for _, savers in ipairs { "one-rank", "two-ranks" } do
    it("anywhere in a checkpoint is refused by the name of its file: " .. savers, function()
      local folder, run, flips = copy_of(VERSIONS) .. "/" .. savers .. "/checkpoint", sample.new(), 0
      local before = run.model.layer.experts.w_up:detach():clone()
      for _, name in ipairs(files_in(folder)) do
        local path, owner = folder .. "/" .. name, name:match("^[^.]*")
        local good = read_file(path)
        for _, position in ipairs(bits_to_flip(name, 8 * #good)) do
          local at = math.floor(position / 8) + 1
          write_file(
            path,
            good:sub(1, at - 1) .. string.char(bit.bxor(good:byte(at), 2 ^ (position % 8))) .. good:sub(at + 1)
          )
          raises(owner == "_index" and folder or path, moe.load, folder, { [owner] = run[owner] })
          flips = flips + 1
        end
        write_file(path, good)
      end
      support.equal(run.model.layer.experts.w_up, before)
      moe.load(folder, run)
      if support.thorough then print(("\n%s: %d bits flipped"):format(savers, flips)) end
    end)
  end
end)

describe("a table's file", function()
  local function reuse(path, rows, width, dtype)
    support.memory_at_rest()
    return moe.nn.CachedEmbeddingBag(rows, width, { path = path, reuse = true, dtype = dtype or "bfloat16" })
  end

  it("is a safetensors file", function()
    local path = copy_of(VERSIONS) .. "/one-rank/table"
    local tensors, metadata = moe.safetensors.load(path, { device = "cpu" })
    assert.same({ format = "luamoe-table", version = "1", first_column = "0", whole_width = "4" }, metadata)
    support.equal(tensors.weight, reuse(path, 6, 4).weight)
  end)

  it("is refused by cause, and left alone, unless it is this very table", function()
    local folder = copy_of(VERSIONS)
    local path = folder .. "/one-rank/table"
    local good = read_file(path)
    raises("holds BF16 [6, 4], but this table is BF16 [4, 6]", reuse, path, 4, 6)
    raises("holds BF16 [6, 4], but this table is F32 [6, 2]", reuse, path, 6, 2, "float32")
    raises("holds BF16 [6, 2], from column 2 of 4, but", reuse, folder .. "/two-ranks/table.1-of-2", 6, 2)
    assert.equal(good, read_file(path))
    for content, cause in pairs {
      [good:sub(1, -2)] = "has 4143 bytes, and should have 4144",
      [good:gsub('"version":"1"', '"version":"2"')] = "another format version",
      [good:gsub("data_offsets", "data_offsetz")] = "header is damaged",
      [("\0"):rep(4096) .. good:sub(4097)] = "its making was cut short",
      [""] = "its making was cut short",
      [good:sub(4097)] = "not a luamoe table",
    } do
      write_file(path, content)
      raises({ path, cause }, reuse, path, 6, 4)
      assert.equal(content, read_file(path))
    end
  end)
end)
