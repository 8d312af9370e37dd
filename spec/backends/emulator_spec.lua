-- The emulator must catch what it claims to.
local emulator = require "spec.support.emulator"
local support = require "spec.support"

if not emulator then return end

local ORDERS = { "forward", "reverse", "1" }
local BAD_POINTER, WRONG = "other than live memory of its device", "wrong result"

-- What each bug's report says. `only` names the one build that can see it; `order` one order that does, if not all do.
local INJECTED = {
  ["global-overrun"] = { "AddressSanitizer", only = "sanitized" },
  ["shared-overrun"] = { "AddressSanitizer", only = "sanitized" },
  ["pooled-block-overrun"] = { "AddressSanitizer", only = "sanitized" },
  ["misaligned-load"] = { "misaligned address", only = "sanitized" },
  ["misaligned-store"] = { "misaligned address", only = "sanitized" },
  ["global-store-to-shared"] = { "st.global needs device memory" },
  ["missing-barrier"] = support.sanitized and { WRONG, order = "reverse" } or { "race" },
  ["plain-add-by-threads"] = { "of its block wrote", only = "plain" },
  ["plain-add-by-blocks"] = { "of another block wrote", only = "plain" },
  ["missing-warp-barrier"] = { "race", only = "plain" },
  ["divergent-barrier"] = { "divergent barrier" },
  ["divergent-shuffle"] = { "divergent warp intrinsic" },
  ["missing-copy-wait"] = { WRONG },
  ["unwritten-global"] = { WRONG },
  ["unwritten-shared"] = { WRONG },
  ["unwritten-through-fmaxf"] = { "hides an unwritten value" },
  ["stale-pooled-block"] = { WRONG },
  ["host-reads-device"] = { "host code touched device memory" },
  ["host-pointer-argument"] = { BAD_POINTER },
  ["host-pointer-in-struct"] = { BAD_POINTER },
  ["use-after-free"] = { BAD_POINTER },
  ["memory-of-another-device"] = { BAD_POINTER },
  ["stream-of-another-device"] = { "invalid resource handle" },
  ["no-event-before-read"] = { WRONG, order = "forward" },
  ["no-event-before-overwrite"] = { WRONG, order = "reverse" },
  ["pinned-read-before-wait"] = { WRONG },
  ["hidden-host-wait"] = { "the host waited" },
  ["too-many-threads"] = { "invalid configuration" },
  ["beyond-launch-bounds"] = { "invalid argument" },
  ["empty-grid"] = { "invalid configuration" },
  ["grid-too-tall"] = { "invalid configuration" },
  ["shared-without-opt-in"] = { "invalid argument" },
  ["too-little-shared"] = { "bytes of shared memory, but was given" },
  ["wait-in-capture"] = { "previous error during capture" },
  ["free-in-capture"] = { "previous error during capture" },
  ["capture-taken-for-a-run"] = { WRONG },
  ["graph-after-free"] = { "a graph uses memory that has been freed" },
  ["shared-lowered-in-capture"] = { "invalid argument" },
  ["too-many-parameter-bytes"] = { "invalid argument" },
  ["event-of-another-device"] = { "invalid resource handle" },
  ["pinning-nothing"] = { "invalid argument" },
  ["pinning-twice"] = { "already mapped" },
  ["unpinning-a-part"] = { "does not correspond to a registered" },
  ["unpinning-in-use"] = { "pinned no more" },
  ["going-on-after-a-crash"] = { "illegal memory access" },
  ["conflict-in-ldmatrix"] = { "bank conflict" },
  ["conflict-in-copy"] = { "bank conflict" },
  ["conflict-in-store"] = { "bank conflict" },
  ["blas-short-leading-dimension"] = { "invalid value" },
  ["blas-overrun"] = { "invalid value" },
  ["blas-workspace-reset"] = { "not supported" },
  ["blas-long-batch"] = { "not supported" },
  ["blas-overlapping-results"] = { "may overlap" },
  ["blas-in-place"] = { "in place" },
  ["blas-after-an-untaken-error"] = { "failed to launch" },
  ["blas-handle-of-another-device"] = { "failed to launch" },
  ["blas-misaligned-listed-matrix"] = { "is misaligned" },
  ["blas-misaligned-list"] = { "not supported" },
  ["cutlass-no-depth"] = { "a k below 1" },
  ["cutlass-misaligned-matrix"] = { "misaligned rows" },
  ["cutlass-misaligned-rows"] = { "misaligned rows" },
  ["cutlass-overlapping-results"] = { "two results of CUTLASS overlap" },
  ["cutlass-for-another-gpu"] = { "Error Internal" },
  ["nccl-send-outside-a-group"] = { "invalid usage" },
  ["nccl-no-such-peer"] = { "invalid argument" },
  ["nccl-unmatched-send"] = { "invalid usage" },
  ["nccl-unequal-counts"] = { "has send of 252 bytes" },
  ["nccl-two-streams"] = { "two streams can deadlock" },
  ["nccl-aborts-in-turn"] = { "an abort waits for the transfer of another" },
  ["nccl-use-after-abort"] = { "after its abort" },
  ["nccl-wait-without-polling"] = { "never ends" },
  ["nccl-closed-after-cuda"] = { "after CUDA has shut down" },
}

local run, assert_failed = emulator.run, emulator.assert_failed

describe("the emulator #cuda", function()
  local program = support.quote(os.getenv("MOE_BUILD") .. "/spec/emulated/injected_bugs")
  local function inject(name, order, twin)
    local devices = name:find("^cutlass") and "90" or "80 80"
    return run("CUDA_EMU_DEVICES='%s' CUDA_EMU_ORDER=%s %s %s %s", devices, order, program, name, twin)
  end

  local names = run("%s", program)
  it("injects every bug that is listed", function()
    for name in pairs(INJECTED) do
      assert.truthy(names:find(name .. "\n", 1, true), name)
    end
  end)

  for name in names:gmatch("%S+") do
    local bug = assert(INJECTED[name], name)
    if bug.only == (support.sanitized and "plain" or "sanitized") then
      pending(("catches %s, which takes the %s build"):format(name, bug.only))
    else
      it("catches " .. name, function()
        for _, order in ipairs(ORDERS) do
          assert.same({ "", 0 }, { inject(name, order, "correct") })
          if (bug.order or order) == order then assert_failed(bug[1], inject(name, order, "buggy")) end
        end
      end)
    end
  end

  it("refuses an unknown order", function() assert_failed("must be forward", inject("empty-grid", "up", "correct")) end)
end)

-- Only the plain build looks for races, without which some of these would do no visible harm.
describe("a real kernel #cuda", function()
  if support.sanitized then return pending "fails without any one of its barriers" end

  -- A self-check would notice the fault first, and hide it.
  local function omit(file, line)
    local variables = file:find("wgmma") and "CUDA_EMU_DEVICES=90 MOE_FAST_PATHS=all=off,wgmma_experts=on" or ""
    return run("%s luajit spec/backends/emulator/omit_barrier.lua %s %d", variables, file, line)
  end
  local STATEMENTS = "__syncthreads|__syncwarp|cp_async_wait<|fence_proxy_async|wgmma_(fence|commit|wait)"
  local barriers = run("cd runtime/backends/cuda && grep -rnE '^ *(%s)' *", STATEMENTS)
  assert(barriers:find("mma_sync.cuh") and barriers:find("wgmma_wait"), barriers)

  local seen = {}
  for file, line in barriers:gmatch("([%w_./]+):(%d+):") do
    if not seen[file] then
      it(("of %s passes when whole"):format(file), function() assert.same({ "", 0 }, { omit(file, 0) }) end)
    end
    seen[file] = true
    it(("fails without the barrier or wait at %s:%d"):format(file, line), function()
      local output, status = omit(file, line)
      local crashed = status > 128 -- By the emulator's report, or by an index that was never written.
      assert(crashed or output:find("but should be"), "nothing was noticed: " .. output)
    end)
  end
end)
