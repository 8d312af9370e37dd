-- The CPU back end, compiled for Arm and run under QEMU as processors with and without the dot products.
local support = require "spec.support"

local function succeeds(command)
  local output, status = support.shell(command)
  assert(status == 0, output)
  return output
end

local COMPILE = [[aarch64-linux-gnu-gcc -O1 -static -Wall -Werror -D_GNU_SOURCE -I runtime/include \
  -DCPU_ISA='"portable"' -DCPU_VECTOR_HEADER='"vector_portable.h"' \
  spec/integration/arm_products.c runtime/backends/cpu/*.c runtime/backends/cpu/simd/*.c -lm -o ]]

describe("on Arm", function()
  local program

  setup(function()
    program = support.quote(succeeds("mktemp"):match("[^\n]+"))
    succeeds(COMPILE .. program)
  end)

  teardown(function() support.shell("rm -f " .. program) end)

  for _, case in ipairs {
    { "cortex-a53", "bfloat16 0, bytes 0\n" },
    { "neoverse-n1", "bfloat16 0, bytes 1\n" },
    { "max", "bfloat16 1, bytes 1\n" },
  } do
    it(
      "the products are right with the instructions of " .. case[1],
      function() assert.equal(case[2], succeeds(("MOE_THREADS=2 qemu-aarch64 -cpu %s %s"):format(case[1], program))) end
    )
  end
end)
