-- What the machine code of attention is held to.
local machine_code = dofile("spec/integration/machine_code.lua")
local support = require "spec.support"

local count = machine_code.count

local SOURCES = { "attention/forward", "attention/backward_queries", "attention/backward_keys" }
local ARCHITECTURES = { "sm_80", "sm_90" }
local COPY, STORE = "^LDGSTS[%w.]*%.128", "^STG?%.E[%w.]*%.128"
local TENSOR_CORES = "^HMMA"

-- The loop over a kernel's stages: the last of the innermost loops that wait at a barrier.
local function stage_loop(kernel)
  local index_of, found, last_end = {}, nil, 0
  for i, instruction in ipairs(kernel) do
    -- After the last barrier ptxas puts the code for warps that have diverged, which jumps back but is no loop.
    if instruction.opcode == "EXIT" and found and count({ unpack(kernel, i) }, "^BAR") == 0 then break end
    index_of[instruction.address] = i
    local target = instruction.opcode:find("^BRA") and instruction.text:match("0x(%x+)$")
    local first = target and index_of[tonumber(target, 16)]
    if first and first > last_end and count({ unpack(kernel, first, i) }, "^BAR") >= 2 then
      found, last_end = { unpack(kernel, first, i) }, i
    end
  end
  return assert(found, "no loop over stages in " .. kernel.name)
end

-- Two things only look like divisions. Dropout's Philox keeps the high halves of products by its two constants, and
-- for sm_80 ptxas leaves a long loop by a call that jumps over one instruction.
local function divisions(instructions)
  local others = {}
  for _, instruction in ipairs(instructions) do
    local text = instruction.text
    local is_philox = text:find("-0x2daee0ad", 1, true) or text:find("-0x326172a9", 1, true)
    local is_exit = tonumber(text:match("CALL%S* 0x(%x+)$") or "0", 16) == instruction.address + 32
    others[#others + 1] = not (is_philox or is_exit) and instruction or nil
  end
  return machine_code.divisions(others)
end

-- Every instruction of the loop counts, also the masking that a visible tile jumps over.
local function instructions_per_product(kernel)
  local loop = stage_loop(kernel)
  assert.equal(count(kernel, TENSOR_CORES), count(loop, TENSOR_CORES))
  return #loop / count(loop, TENSOR_CORES)
end

-- Disassembly is slow.
local disassembled = {}
local function kernels_of(source, architecture)
  local key = source .. architecture
  disassembled[key] = disassembled[key] or machine_code.kernels(source, architecture, "_kernel")
  return disassembled[key]
end

local function forward_kernel(architecture, head_dim, value_dim, rows)
  local tiling = ("bfloat16Li%dELi%dELi%dE"):format(head_dim, value_dim, rows)
  for _, kernel in ipairs(kernels_of("attention/forward", architecture)) do
    if kernel.name:find(tiling, 1, true) then return kernel end
  end
  error("no forward kernel has the tiling " .. tiling)
end

for _, architecture in ipairs(ARCHITECTURES) do
  describe("attention for " .. architecture, function()
    for _, source in ipairs(SOURCES) do
      it("moves 16 bytes at a time, and divides no integer in a stage, in " .. source, function()
        for _, kernel in ipairs(kernels_of(source, architecture)) do
          local loop = stage_loop(kernel)
          assert(count(loop, COPY) > 0 and count(kernel, STORE) > 0, kernel.name)
          assert(count(loop, TENSOR_CORES, "^FFMA") >= 64, kernel.name)
          assert.equal(0, divisions(loop), kernel.name)
          assert.is_true(divisions(kernel) > 0) -- Finding its tile takes a block a few.
        end
      end)
    end

    it("takes at most 8 instructions for each tensor-core instruction in the forward stage", function()
      for _, dims in ipairs { { 128, 128 }, { 192, 128 } } do
        local ratio = instructions_per_product(forward_kernel(architecture, dims[1], dims[2], 128))
        assert(ratio <= 8, ("%.1f with a head_dim of %d"):format(ratio, dims[1]))
      end
    end)

    it(
      "is seen to take more where the loop also holds dense masks and dropout",
      function() assert.is_true(instructions_per_product(forward_kernel(architecture, 128, 128, 64)) > 8) end
    )
  end)
end

it("a division is seen when one is injected in the loads", function()
  local folder, backend, source = support.scratch_folder(finally), "runtime/backends/cuda", SOURCES[3]
  local header = support.read_file(backend .. "/attention/head_tile.cuh")
  local changed, places = header:gsub("int row = pass %+ thread_row%(%);", "int row = (pass + thread_row()) %% rows;")
  assert.equal(1, places)
  local quoted, nvcc = support.quote(folder), support.quote(machine_code.ask_run("find_nvcc"))
  machine_code.succeeds("mkdir %s/attention", quoted)
  support.write_file(folder .. "/attention/head_tile.cuh", changed)
  local command = "%s -c -std=c++17 -arch=sm_80 -I %s -I runtime/include -I %s -o %s/%s.cu.o %s/%s.cu"
  machine_code.succeeds(command, nvcc, quoted, backend, quoted, source, backend, source)

  local injected = dofile("spec/integration/machine_code.lua")
  injected.tree = folder
  for _, kernel in ipairs(injected.kernels(source, "sm_80", "_kernel")) do
    assert(divisions(stage_loop(kernel)) > 0, kernel.name)
  end
end)
