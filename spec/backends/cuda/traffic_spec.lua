-- How the kernels between a model's matmuls move their data, as the emulator counts it.
local emulator = require "spec.support.emulator"
local moe = require "moe"
local support = require "spec.support"

if not emulator then return end

-- Only the plain build sees every access.
if support.sanitized then return pending "the kernels' memory traffic #cuda" end

local function on_cuda(shape, dtype, requires_grad)
  return moe.randn(shape, { device = "cuda", dtype = dtype, requires_grad = requires_grad })
end

-- The accesses of under 16 bytes.
local function narrow(counts)
  local total = 0
  for width = 1, 15 do
    total = total + tonumber(counts[width])
  end
  return total
end

for dtype, chunk in pairs { float32 = 4, bfloat16 = 8 } do
  describe(("in %s #cuda"):format(dtype), function()
    it("rotary moves 16 bytes at a time, and reads the angles once for four heads", function()
      local x, angles = on_cuda({ 2, 3, 8, 64 }, dtype):transpose(2, 3), on_cuda { 3, 32 }
      local seen = emulator.traffic(function() moe.rotary(x, angles, angles) end)
      local chunks = x:numel() / chunk
      assert.same({ 0, 0 }, { narrow(seen.reads), narrow(seen.writes) })
      assert.same({ chunks + chunks / 4, chunks }, { tonumber(seen.reads[16]), tonumber(seen.writes[16]) })
    end)

    it("a norm moves single numbers only for its rows' statistics, in both passes", function()
      local rows, size = 32, 256
      local x, gain, y = on_cuda({ rows, size }, dtype, true), on_cuda({ size }, dtype, true), nil
      local forward = emulator.traffic(function() y = moe.rms_norm(x:view(rows, size), gain) end)
      assert.same({ 0, rows }, { narrow(forward.reads), narrow(forward.writes) })
      local backward = emulator.traffic(function() y:backward(x:detach()) end)
      -- A thread for every two chunks makes the input's gradient, and the gain's reads each chunk once.
      assert.same({ 1.5 * rows * size / chunk, 0 }, { narrow(backward.reads), narrow(backward.writes) })
    end)
  end)
end

describe("adding rows by index #cuda", function()
  it("moves them 16 bytes at a time", function()
    local table, rows = on_cuda { 5, 32 }, on_cuda { 100, 32 }
    local ids = moe.randint(5, { 100 }, { device = "cuda" })
    local seen = emulator.traffic(function() table:index_add(1, ids, rows) end)
    assert.same({ 0, 0 }, { tonumber(seen.reads[4]), tonumber(seen.writes[4]) })
    assert.is_true(seen.reads[16] >= 100 * 32 / 4)
  end)
end)

describe("a router on bfloat16 input #cuda", function()
  local function counts(tokens, counter)
    local gate = moe.Gate { d_model = 512, num_experts = 16, device = "cuda" }
    gate.weight:detach():sum() -- Draws it.
    local leaf = moe.empty({ tokens, 512 }, { device = "cuda", dtype = "bfloat16", requires_grad = true })
    local grad, logits = on_cuda { tokens, 16 }, nil
    return {
      emulator.count(counter, function() logits = gate(leaf) end),
      emulator.count(counter, function() logits:backward(grad) end) - (counter == "launches" and 1 or 0), -- The leaf's.
    }
  end

  it("is one launch for each matmul of a few tokens", function() assert.same({ 1, 2 }, counts(1, "launches")) end)

  it("is one call of cuBLAS for each matmul of many, and five launches beside them", function()
    assert.same({ 1, 2 }, counts(600, "blas_calls"))
    assert.same({ 3, 5 }, counts(600, "launches"))
  end)
end)
