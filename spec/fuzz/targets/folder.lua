-- read_folder, and under it IDX files and CIFAR-10's. The first byte says which of the two the folder has.
local core = require "moe.core"
local fuzz = require "spec.fuzz.support"
local moe = require "moe"

local function idx(code, size, shape)
  local header, count = string.char(0, 0, code, #shape), 1
  for _, extent in ipairs(shape) do
    header, count = header .. fuzz.big_endian(extent), count * extent
  end
  return header .. (("\0"):rep(size - 1) .. "\1"):rep(count)
end

local seeds = { "\1" .. fuzz.joined { "a\nb\n", ("\1"):rep(3073), ("\0"):rep(3073) } }
for _, type in ipairs { { 8, 1 }, { 9, 1 }, { 11, 2 }, { 12, 4 }, { 13, 4 }, { 14, 8 } } do
  local images, labels = idx(type[1], type[2], { 2, 1, 3 }), idx(8, 1, { 2 })
  seeds[#seeds + 1] = "\0" .. fuzz.joined { images, labels, fuzz.gzipped(images), idx(12, 4, { 2 }) }
end

local LAYOUTS = {
  [0] = { "train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte" },
  [1] = { "batches.meta.txt", "data_batch_1.bin", "test_batch.bin" },
}

local function run(input)
  local layout = (input:byte() or 0) % 2
  local folder, parts = fuzz.folder .. "/" .. layout, fuzz.parts(input:sub(2), 4)
  core.make_folder(folder)
  for i, name in ipairs(LAYOUTS[layout]) do
    fuzz.write(folder .. "/" .. name, parts[i])
  end
  local train, test, classes = fuzz.try(moe.data.read_folder, folder)
  for _, part in ipairs(train and { train, test } or {}) do
    fuzz.expect(#part.images == #part.labels, "each image has a label")
    fuzz.expect(part.labels:min():item() >= 0 and part.labels:max():item() < classes, "each label is a class")
  end
  return train, test
end

return { seeds = seeds, run = run, words = { "\0\0\8\3", "\31\139\8", "\239\187\191", "\255\254" } }
