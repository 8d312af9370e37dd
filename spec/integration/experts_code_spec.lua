-- What the machine code of the experts is held to.
local machine_code = dofile("spec/integration/machine_code.lua")
local support = require "spec.support"

local count, kernels, quote = machine_code.count, machine_code.kernels, support.quote

local LOAD, STORE, COPY = "^LDG?%.E[%w.]*%.128", "^STG?%.E[%w.]*%.128", "^LDGSTS[%w.]*%.128"

local function main_loop(kernel, opcode)
  return assert(machine_code.main_loops(kernel, opcode)[1], kernel.name .. " has no loop with " .. opcode)
end

describe("the wgmma kernels", function()
  local all = kernels("experts/hopper", "sm_90a", "grouped_gemm")

  it("make every matmul of both passes", function()
    for _, problem in ipairs { "Up", "Down", "HiddenGradient", "InputGradient", "Weight" } do
      kernels("experts/hopper", "sm_90a", problem .. "Problem")
    end
  end)

  -- ptxas waits after each HGMMA if it cannot prove that the sums are left alone.
  it("issue a stage's four HGMMA together, and leave them running", function()
    for _, kernel in ipairs(all) do
      local loop, waits = main_loop(kernel, "^HGMMA"), {}
      for _, instruction in ipairs(loop) do
        waits[#waits + 1] = instruction.text:match("^WARPGROUP%.DEPBAR%.LE gsb0, 0x(%x+)")
      end
      assert.same({ 4, 12, { "1" } }, { count(loop, "^HGMMA%.64x256x16"), count(loop, COPY), waits }, kernel.name)
    end
  end)

  it("divide in no main loop, and store 16 bytes at a time", function()
    for _, kernel in ipairs(all) do
      assert.equal(0, machine_code.divisions(main_loop(kernel, "^HGMMA")), kernel.name)
      assert.is_true(count(kernel, STORE) > 0, kernel.name)
    end
  end)
end)

describe("the portable kernels", function()
  for _, architecture in ipairs { "sm_80", "sm_90" } do
    it("divide in no main loop, and move 16 bytes at a time, for " .. architecture, function()
      for _, kernel in ipairs(kernels("experts/portable", architecture, "grouped_gemm")) do
        assert.equal(0, machine_code.divisions(main_loop(kernel, "^BAR")), kernel.name)
        assert.is_true(count(main_loop(kernel, "^BAR"), "^HMMA") > 0 and count(kernel, COPY) > 0, kernel.name)
        assert.is_true(count(kernel, STORE) > 0, kernel.name)
      end
    end)
  end

  it(
    "are seen to divide between tiles",
    function() assert.is_true(machine_code.divisions(kernels("experts/portable", "sm_80", "WeightProblem")[1]) > 0) end
  )
end)

describe("the kernels that only move rows", function()
  for source, name in pairs { sums = "job_kernel", unfused = "_kernel", gemv = "gemv_kernel" } do
    it("move 16 bytes at a time in " .. source, function()
      for _, kernel in ipairs(kernels("experts/" .. source, "sm_90", name)) do
        assert.is_true(count(kernel, LOAD) > 0 and count(kernel, STORE) > 0, kernel.name)
      end
    end)
  end
end)

describe("CUTLASS", function()
  for architecture, opcode in pairs { sm_90a = "^HGMMA", sm_100a = "^UTCHMMA" } do
    it("has three kernels on the tensor cores and TMA for " .. architecture, function()
      local all = kernels(("cutlass_sm%s.dir/experts/cutlass/gemm"):format(architecture:match("%d+")), architecture)
      assert.equal(3, #all)
      for _, kernel in ipairs(all) do
        assert.is_true(count(kernel, opcode) > 0 and count(kernel, "^UTMALDG") > 0, kernel.name)
      end
    end)
  end

  it("is linked in, with no need of the driver", function()
    local library = quote(machine_code.tree .. "/moe/libmoe_cuda.so")
    local symbols = machine_code.succeeds("nm %s", library)
    assert.matches(" [dDrRV] kCutlassSm90\n", symbols)
    assert.matches(" [dDrRV] kCutlassSm100\n", symbols)
    assert.is_nil(symbols:match(" U (cu%u%w+)"))
  end)
end)

describe("CuTe", function()
  it("agrees with the emulator's layouts and with our descriptors", function()
    local program = quote(support.scratch_folder(finally) .. "/check")
    local output = machine_code.succeeds(
      "%s -std=c++17 -w --expt-relaxed-constexpr -arch=sm_80 -isystem %s %s"
        .. " spec/integration/cute_check.cu -L%s/lib -o %s && %s",
      quote(machine_code.ask_run("find_nvcc")),
      quote(machine_code.ask_run("cutlass_headers")),
      "-I runtime/include -I runtime/backends/cuda -I spec/backends/emulator",
      quote(machine_code.ask_run("cuda_toolkit")),
      program,
      program
    )
    assert.equal("16808 checked, 0 wrong; 128 corrupted descriptors, 0 unnoticed\n", output)
  end)
end)
