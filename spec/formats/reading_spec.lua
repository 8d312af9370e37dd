-- Tensors that need no conversion are read straight into their memory, by several threads.
local moe = require "moe"
local support = require "spec.support"

local equal, raises = support.equal, support.raises

describe("reading a safetensors file in place", function()
  local path
  before_each(function() path = os.tmpname() end)
  after_each(function() os.remove(path) end)

  -- Over a megabyte, and no multiple of any block.
  local function large(dtype) return moe.randn({ 733, 1021 }, { device = "cpu" }):to(dtype) end

  it("gives every element, and the tensor is unaffected when the file is overwritten", function()
    local saved = { odd = moe.arange(3):to("uint8"), narrow = large("bfloat16"), wide = large("float32") }
    moe.safetensors.save(path, saved)
    local loaded = moe.safetensors.load(path, { device = "cpu" })
    assert(io.open(path, "wb")):close()
    for name, tensor in pairs(saved) do
      equal(loaded[name], tensor)
    end
  end)

  it("fills only the view that it is given, whether contiguous or not, and counts as a change", function()
    local values = large("bfloat16")
    moe.safetensors.save(path, { values = values })
    local file = moe.safetensors.open(path)
    finally(function() file:close() end)
    for dim = 1, 3, 2 do
      local shape = values:shape()
      table.insert(shape, dim, 3)
      local whole = moe.ones(shape, { dtype = "bfloat16", device = "cpu" })
      local version = whole:version()
      equal(file:read_into("values", whole:select(dim, 2)), values)
      assert.is_true(whole:select(dim, 1):eq(1):all():item() and whole:select(dim, 3):eq(1):all():item())
      assert.is_true(whole:version() > version)
    end
  end)

  it("names a file that was cut short after it was opened", function()
    moe.safetensors.save(path, { values = large("float32") })
    local file = moe.safetensors.open(path)
    finally(function() file:close() end)
    assert(io.open(path, "wb")):close()
    raises(path .. ": the file is truncated", file.read, file, "values", "cpu")
  end)
end)
