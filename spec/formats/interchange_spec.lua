-- Tensors to and from other libraries. spec/integration/peers.py tries the same against NumPy itself.
local ffi = require "ffi"
local moe = require "moe"
local support = require "spec.support"

local each, equal, raises = support.on_each_device(it), support.equal, support.raises

describe("an .npy file", function()
  local MATRIX = { { 1, 2, 3 }, { 4, 5, 120 } }

  it("is read as NumPy wrote it, and written as NumPy does", function()
    for name, dtype in pairs { float32 = "float32", ["fortran-big-endian"] = "float32", ["version-2"] = "int32" } do
      local tensor = moe.npy.load(("spec/fixtures/samples/%s.npy"):format(name))
      equal(tensor, MATRIX)
      assert.equal(dtype, tensor.dtype)
    end
    local path = support.scratch_folder(finally) .. "/x.npy"
    moe.npy.save(path, moe.tensor(MATRIX, { dtype = "bfloat16" }))
    assert.equal(support.read_file("spec/fixtures/samples/float32.npy"), support.read_file(path))
  end)

  each("keeps every type and shape", function()
    local path = support.scratch_folder(finally) .. "/x.npy"
    for _, dtype in ipairs { "float32", "int64", "int32", "uint8", "bool" } do
      for _, tensor in ipairs {
        moe.tensor(1),
        moe.zeros { 0, 3 },
        moe.arange(5),
        moe.arange(24):view(2, 3, 4):permute(3, 1, 2),
      } do
        moe.npy.save(path, tensor:to(dtype))
        equal(moe.npy.load(path), tensor:to(dtype))
        assert.equal(dtype, moe.npy.load(path).dtype)
      end
    end
  end)

  it("passes through in pieces", function()
    local path, large =
      support.scratch_folder(finally) .. "/x.npy", moe.randint(256, { 1100, 1000 }, { dtype = "uint8" })
    moe.npy.save(path, large)
    assert.is_true(moe.npy.load(path):equal(large))
  end)

  it("that is damaged or foreign is refused by name and cause", function()
    local path, good =
      support.scratch_folder(finally) .. "/x.npy", support.read_file("spec/fixtures/samples/float32.npy")
    for content, cause in pairs {
      [""] = "truncated",
      [good:sub(1, 40)] = "truncated",
      [good:sub(1, -2)] = "truncated",
      [good:gsub("%(2, 3%), }          ", "(2, 99999999999), }")] = "truncated",
      [good:gsub("<f4", "<c8")] = "the type '<c8'",
      [good:gsub("'<f4',", "'|O', ")] = "the type '|O'",
      [good:gsub("shape", "shake")] = "header is damaged",
      ["PK\3\4 and so on"] = ".npz archive",
      ["1,2,3\n4,5,6\n"] = "not an .npy file",
    } do
      support.write_file(path, content)
      raises({ path, cause }, moe.npy.load, path)
    end
    raises({ "cannot write", path }, moe.npy.save, path .. "/y.npy", moe.ones { 1 })
  end)
end)

describe("DLPack", function()
  ffi.cdef [[
    typedef struct managed_tensor {
      void *data; int32_t device_type, device_id, ndim; uint8_t code, bits; uint16_t lanes;
      int64_t *shape, *strides; uint64_t byte_offset; void *context; void (*deleter)(struct managed_tensor *);
    } managed_tensor;
    typedef struct versioned_tensor {
      uint32_t major, minor; void *context; void (*deleter)(struct versioned_tensor *); uint64_t flags;
      void *data; int32_t device_type, device_id, ndim; uint8_t code, bits; uint16_t lanes;
      int64_t *shape, *strides; uint64_t byte_offset;
    } versioned_tensor;
  ]]

  each("exports a view's memory until the deleter is called", function(device)
    local before = support.memory_at_rest()
    local function export()
      return ffi.cast("managed_tensor *", moe.arange(6):float():view(2, 3):t()[{ { 2, 3 } }]:to_dlpack())
    end
    local m = export()
    assert.is_true(support.memory_at_rest() > before)
    assert.same({ device == "cpu" and 1 or 2, 2, 2, 32 }, { m.device_type, m.ndim, m.code, m.bits })
    assert.same(
      { 2, 2, 1, 3 },
      { tonumber(m.shape[0]), tonumber(m.shape[1]), tonumber(m.strides[0]), tonumber(m.strides[1]) }
    )
    if device == "cpu" then assert.equal(4, ffi.cast("float *", m.data)[3]) end
    m.deleter(m)
    assert.equal(before, support.memory_at_rest())
  end)

  each("comes back as the same memory, in every type", function()
    for _, dtype in ipairs { "float32", "bfloat16", "int64", "int32", "uint8", "bool" } do
      local x = moe.zeros({ 2, 3 }, { dtype = dtype })
      moe.from_dlpack(x:t():to_dlpack())[3]:fill_(1)
      equal(x, { { 0, 0, 1 }, { 0, 0, 1 } })
    end
  end)

  each("exports the versioned struct", function()
    local x = moe.zeros { 2, 3 }
    local pointer = x:t():to_dlpack_versioned()
    moe.from_dlpack(pointer)[3]:fill_(1)
    equal(x, { { 0, 0, 1 }, { 0, 0, 1 } })
    raises("used already", moe.from_dlpack, pointer)
    local before = support.memory_at_rest()
    local m = ffi.cast("versioned_tensor *", moe.ones({ 5 }):to_dlpack_versioned())
    assert.same({ 1, 0, 1, 5 }, { m.major, tonumber(m.flags), m.ndim, tonumber(m.shape[0]) })
    assert.is_true(support.memory_at_rest() > before)
    m.deleter(m)
    assert.equal(before, support.memory_at_rest())
  end)

  it("imports the versioned struct, and copies memory that is read-only", function()
    local values, shape, deleted = ffi.new("float[2]", 1, 2), ffi.new("int64_t[1]", 2), 0
    local deleter = ffi.cast("void (*)(versioned_tensor *)", function() deleted = deleted + 1 end)
    local m = ffi.new("versioned_tensor", 1, 3, nil, deleter, 0, values, 1, 0, 1, 2, 32, 1, shape, nil, 0)
    local shared = moe.from_dlpack(m)
    equal(shared:mul_(2), { 2, 4 })
    assert.same({ 4, 0 }, { values[1], deleted })
    shared:free()
    support.memory_at_rest()
    m.flags = 1
    equal(moe.from_dlpack(m):mul_(2), { 4, 8 })
    support.memory_at_rest()
    m.major = 2
    raises("DLPack 2.3", moe.from_dlpack, m)
    assert.same({ 4, 2, 2 }, { values[1], deleted, tonumber(shape[0]) })
    deleter:free()
  end)

  it("refuses a pointer of ours the second time, and a number", function()
    local pointer = moe.ones({ 2 }):to_dlpack()
    equal(moe.from_dlpack(pointer), { 1, 1 })
    raises("used already", moe.from_dlpack, pointer)
    raises("expected a pointer", moe.from_dlpack, ffi.new("int64_t", 8))
  end)

  it("imports another library's memory, and calls its deleter once", function()
    local values, shape, deleted = ffi.new("float[7]", 0, 1, 2, 3, 4, 5, 6), ffi.new("int64_t[2]", 2, 3), 0
    local deleter = ffi.cast("void (*)(managed_tensor *)", function() deleted = deleted + 1 end)
    local m = ffi.new("managed_tensor", values, 1, 0, 2, 2, 32, 1, shape, nil, 4, nil, deleter)
    local tensor = moe.from_dlpack(m)
    local row = tensor[2]
    tensor:free()
    equal(row:mul_(2), { 8, 10, 12 })
    assert.same({ 12, 0 }, { values[6], deleted })
    row:free()
    support.memory_at_rest()
    assert.equal(1, deleted)

    local backwards = ffi.new("int64_t[2]", 3, -1)
    m.strides = backwards
    raises("stride -1", moe.from_dlpack, m)
    m.bits = 64
    raises("type 2 of 64 bits", moe.from_dlpack, m)
    m.device_type = 10
    raises("device type 10", moe.from_dlpack, m)
    raises("expected a pointer", moe.from_dlpack, moe.ones { 1 })
    assert.same({ 1, 2, -1 }, { deleted, tonumber(shape[0]), tonumber(backwards[1]) })
    deleter:free()
  end)
end)
