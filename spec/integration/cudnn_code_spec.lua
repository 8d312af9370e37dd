-- The real plug-in for cuDNN. Without a GPU its front end can still validate graphs, and the library can choose an
-- engine and compile its kernels.
local cudnn = require "spec.support.cudnn"
local emulator = require "spec.support.emulator"
local ffi = require "ffi"
local machine_code = dofile("spec/integration/machine_code.lua")
local support = require "spec.support"

local function library_path(name) return ("%s/moe/libmoe_%s.so"):format(machine_code.tree, name) end

local library = ffi.load(library_path("cudnn"))
local real, stand_in = cudnn.plugin(library), cudnn.plugin(emulator.library)

local SELF_CHECKS = 8

local function refusal(plugin, spec, capability)
  local text = plugin.validate(spec, capability)
  return text ~= nil and ffi.string(text) or nil
end

-- The specs that the back end has the stand-in build for the self-checks, and then for the problems of the tests.
local function specs_of_back_end(finally)
  local log = support.scratch_folder(finally) .. "/specs"
  local script = [[
    local cudnn = require "spec.support.cudnn"
    moe.set_default_device "cuda"
    moe.fast_paths()
    for _, is_deterministic in ipairs { true, false } do
      moe.use_deterministic_algorithms(is_deterministic)
      for _, problem in ipairs(cudnn.PROBLEMS) do cudnn.both_passes(problem) end
    end
  ]]
  local output, status =
    emulator.in_new_process("CUDA_EMU_DEVICES=90 CUDA_EMU_CUDNN_LOG=" .. support.quote(log), script)
  assert(status == 0, output)
  local bytes, size, specs = support.read_file(log), ffi.sizeof("moe_cudnn_spec"), {}
  for first = 1, #bytes, size do
    specs[#specs + 1] = ffi.new("moe_cudnn_spec")
    ffi.copy(specs[#specs], bytes:sub(first, first + size - 1), size)
  end
  return specs
end

-- With each tensor contiguous, but for `gap` elements after each row of q.
local function make_spec(fields, gap)
  local spec = ffi.new("moe_cudnn_spec", fields)
  for tensor = 0, library.MOE_CUDNN_LOGSUMEXP - 1 do
    local like = ({ "q", "k", "v", "out" })[tensor % 4 + 1]
    local has_keys = like == "k" or like == "v"
    local row = ((like == "q" or like == "k") and spec.head_dim or spec.value_dim) + (tensor == 0 and gap or 0)
    local head = row * (has_keys and spec.keys or spec.queries)
    spec.strides[tensor] = { head * (has_keys and spec.kv_heads or spec.heads), head, row }
  end
  return spec
end

describe("cuDNN's front end", function()
  it("accepts every graph that the back end asks for, on Hopper and Blackwell", function()
    local specs = specs_of_back_end(finally)
    assert.is_true(#specs > 3 * #cudnn.PROBLEMS)
    for i, spec in ipairs(specs) do
      assert.same({ i }, { i, refusal(real, spec, 90), refusal(real, spec, 100) })
    end
  end)

  it("gives the verdicts of the emulator's stand-in", function()
    math.randomseed(1)
    local function one_of(...) return (select(math.random(select("#", ...)), ...)) end
    local verdicts = { [true] = 0, [false] = 0 }
    for trial = 1, 2000 do
      local fields = { batch = 2, heads = one_of(4, 4, 4, 3), kv_heads = one_of(1, 2), scale = 0.1 }
      fields.queries, fields.keys = one_of(1, 70, 4096), one_of(1, 70, 4096, 4096)
      fields.head_dim, fields.value_dim = one_of(64, 128, 192, 256, 264, 20), one_of(64, 128, 128, 256)
      fields.causal, fields.is_backward, fields.is_deterministic =
        one_of(true, false), one_of(true, false), one_of(true, false)
      fields.window, fields.has_sinks =
        fields.causal and one_of(0, 33) or 0, not fields.is_backward and one_of(true, false)
      local spec, capability = make_spec(fields, one_of(0, 0, 0, 8, 4)), one_of(90, 100)
      local wanted, got = refusal(real, spec, capability), refusal(stand_in, spec, capability)
      assert(not wanted == not got, ("trial %d: '%s' but '%s'"):format(trial, wanted, got))
      verdicts[not wanted] = verdicts[not wanted] + 1
    end
    assert.is_true(verdicts[true] > 400 and verdicts[false] > 400)
  end)
end)

describe("cuDNN itself", function()
  local H100 = [[{
    "deviceName": "H100", "deviceVer": 900, "driverVer": 13000, "cudaDeviceId": 0, "pciDeviceId": 0, "isTccDriver": 0,
    "multiProcessorCount": 132, "warpSize": 32, "maxGridSize": [2147483647, 65535, 65535],
    "maxBlockSize": [1024, 1024, 64], "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "maxCtasPerSM": 32,
    "regsPerBlock": 65536, "maxRegistersPerSM": 65536, "maxSharedMemoryPerBlock": 49152,
    "maxSharedMemoryPerBlockOptin": 232448, "reservedSharedMemoryPerBlock": 1024, "l2CacheSize": 52428800,
    "totalGlobalMem": 85029158912, "smClockRateKHz": 1980000, "memClockRateKHz": 2619000, "supportCoopLaunch": 1
  }]]

  -- cuDNN wants a driver's library to be there. With the toolkit's stub, all works until a kernel is loaded.
  local has_driver, driver = pcall(ffi.load, "libcuda.so.1")
  if not has_driver then
    local toolkit = support.quote(machine_code.ask_run("cuda_toolkit"))
    driver = ffi.load(machine_code.succeeds("find -L %s -path '*/stubs/libcuda.so'", toolkit):match("[^\n]+"))
  end

  package.loaded.cuda_driver = driver -- Or it would be unloaded when Lua collects.

  local function refusal_of(device, spec)
    local text = real.build_for(device, 90, spec, ffi.new("int64_t[1]"))
    text = text ~= nil and ffi.string(text) or nil
    return text and (has_driver or not text:find("cuLibraryLoadData", 1, true)) and text or nil
  end

  local function training_spec(fields)
    fields.batch, fields.heads, fields.kv_heads, fields.queries, fields.keys = 1, 32, 4, 4096, 4096
    fields.head_dim, fields.value_dim, fields.scale, fields.causal = 128, 128, 0.1, true
    return make_spec(fields, 0)
  end

  it("compiles an H100's kernels for the self-checks and for training", function()
    local specs = { unpack(specs_of_back_end(finally), 1, SELF_CHECKS) }
    specs[#specs + 1] = training_spec { is_deterministic = true }
    specs[#specs + 1] = training_spec { is_backward = true, is_deterministic = true }
    specs[#specs + 1] = training_spec { is_backward = true }
    for i, spec in ipairs(specs) do
      assert.same({ i }, { i, refusal_of(H100, spec) })
    end
  end)

  it("is seen to find no engine for a GPU that is too old", function()
    local old = H100:gsub('"deviceVer": 900', '"deviceVer": 750')
    assert.matches("engine", refusal_of(old, training_spec {}))
  end)
end)

describe("the CUDA back end", function()
  it("leaves it to the plug-in to link cuDNN", function()
    local function links_cudnn(name)
      return machine_code.succeeds("readelf -d %s", support.quote(library_path(name))):find("NEEDED[^\n]*libcudnn")
        ~= nil
    end
    assert.same({ false, true }, { links_cudnn("cuda"), links_cudnn("cudnn") })
  end)

  it("builds without the front end's headers, and knows that it lacks them", function()
    local tree, nvcc = support.scratch_folder(finally), machine_code.ask_run("find_nvcc")
    local command = "CUDACXX=%s cmake -G Ninja -B %s -DMOE_DETECT=OFF -DMOE_CUDA=ON -DMOE_CUDNN_FRONTEND_INCLUDE="
    machine_code.succeeds(command, support.quote(nvcc), support.quote(tree))
    local targets = machine_code.succeeds("ninja -C %s -t targets all", support.quote(tree))
    assert.is_nil(targets:find("libmoe_cudnn", 1, true))
    local object = targets:match("([^\n]*/cudnn/library%.cu%.o):")
    machine_code.succeeds("ninja -C %s %s", support.quote(tree), support.quote(object))
    assert.is_truthy(support.read_file(tree .. "/" .. object):find("the headers of nvidia-cudnn-frontend", 1, true))
  end)
end)
