-- What the machine code of every CUDA kernel is held to.
local machine_code = dofile("spec/integration/machine_code.lua")
local support = require "spec.support"

local succeeds = machine_code.succeeds

-- The kernels of an object file that use local memory, to which registers spill. sinf and cosf have an array there.
local function with_local_memory(object)
  local SINE_BYTES = { map_kernel = 32, random_kernel = 32 }
  local count, spilling = 0, {}
  for kernel, bytes in machine_code.dump("-res-usage", object):gmatch("Function (%S+):\n[^\n]-STACK:(%d+)") do
    count = count + 1
    spilling[#spilling + 1] = tonumber(bytes) > (SINE_BYTES[kernel:match("%a+_kernel")] or 0) and kernel or nil
  end
  return spilling, count
end

describe("registers", function()
  it("spill in no kernel, for any architecture", function()
    local spilling, count = with_local_memory(machine_code.tree .. "/moe/libmoe_cuda.so")
    assert.same({}, spilling)
    assert.is_true(count > 200)
  end)

  it("are seen to spill when they are short", function()
    local object = support.scratch_folder(finally) .. "/optimizer.cubin"
    local command =
      "%s -cubin -std=c++17 -arch=sm_80 -maxrregcount=16 -I runtime/include -I %s -o %s %s/ops/optimizer.cu"
    local nvcc, backend = support.quote(machine_code.ask_run("find_nvcc")), "runtime/backends/cuda"
    succeeds(command, nvcc, backend, support.quote(object), backend)
    assert.is_true(#with_local_memory(object) > 0)
  end)
end)

-- The emulator shows that aligned rows take these paths. This shows that nvcc leaves them whole.
describe("16-byte accesses", function()
  local LOAD, STORE = "^LDG?%.E[%w.]*%.128", "^STG?%.E[%w.]*%.128"
  local WANTED = {
    { "ops/rotary", "rotary_kernel", LOAD, STORE },
    { "ops/causal_conv", "conv_kernelIfLi4", LOAD, STORE },
    { "ops/norm", "norm_kernel", LOAD, STORE },
    { "ops/norm", "norm_backward_kernel", LOAD, STORE },
    { "ops/norm", "ParameterGradients", LOAD, STORE },
    { "ops/index", "add_runs_kernelI4PackIfLi4", LOAD, STORE },
    { "ops/mixed_gemm", "split_kernel", LOAD, STORE },
    { "ops/select", "softmax_topk", LOAD },
    { "ops/optimizer", "update_kernel", LOAD, STORE },
  }
  for _, wanted in ipairs(WANTED) do
    it("are in the kernels of " .. wanted[1], function()
      for _, kernel in ipairs(machine_code.kernels(wanted[1], "sm_90", wanted[2])) do
        for i = 3, #wanted do
          assert(machine_code.count(kernel, wanted[i]) > 0, ("%s lacks %s"):format(kernel.name, wanted[i]))
        end
      end
    end)
  end
end)

describe("integer division", function()
  local WIDE_LOAD = "^LDG?%.E[%w.]*%.128"

  for _, wanted in ipairs {
    { "ops/rotary", "rotary_kernel" },
    { "ops/norm", "norm_kernel" },
    { "ops/norm", "norm_backward_kernel" },
    { "ops/norm", "ParameterGradients" },
    { "ops/index", "add_runs_kernelI4PackIfLi4" },
  } do
    it("is in no loop over the elements of " .. wanted[2], function()
      for _, kernel in ipairs(machine_code.kernels(wanted[1], "sm_90", wanted[2])) do
        local loops = machine_code.main_loops(kernel, WIDE_LOAD)
        assert(#loops > 0, kernel.name .. " has no such loop")
        for _, loop in ipairs(loops) do
          assert.equal(0, machine_code.divisions(loop), kernel.name)
        end
      end
    end)
  end
end)

describe("the gated delta rule", function()
  it("multiplies bfloat16 on the tensor cores, and float32 without them", function()
    local KERNELS = { prepare = "prepare", scan = "scan", outputs = "outputs", gradients = "pair_gradients" }
    for source, name in pairs(KERNELS) do
      for _, kernel in ipairs(machine_code.kernels("deltanet/" .. source, "sm_90", name .. "_kernel")) do
        assert.equal(kernel.name:find("bfloat16") ~= nil, machine_code.count(kernel, "^HMMA") > 0, kernel.name)
      end
    end
  end)
end)

describe("racecheck's filter in gpu-check", function()
  it("passes every kernel but CUTLASS's", function()
    local ours = machine_code.ask_run('source tools/commands/gpu-check.sh && echo "$OUR_KERNELS"')
    local library, left_out = machine_code.tree .. "/moe/libmoe_cuda.so", {}
    for kernel in machine_code.dump("-res-usage", library):gmatch("Function (%S+):") do
      local is_covered = kernel:find("^_ZN7cutlass") or kernel:find(ours, 1, true)
      left_out[#left_out + 1] = not is_covered and kernel or nil
    end
    assert.same({}, left_out)
  end)
end)
