// Remembers the largest grid among the kernels that use shared memory.
#include <algorithm>
#include <utility>

#include "emulator/ptx.h"

static long largest_grid;

void emu::note_grid() { largest_grid = std::max<long>(largest_grid, gridDim.x); }

// The blocks of the largest such grid that has run since the last call.
extern "C" __attribute__((visibility("default"))) long cuda_emu_take_largest_grid(void) {
  return std::exchange(largest_grid, 0);
}
