// The emulated side of the back end's ptx_wgmma.cuh, which says what each function does.
#pragma once
#include "emulator/device.h"

using WgmmaSums = float[4][8][4];

namespace emu {
struct WgmmaOperand {
  uint64_t descriptor;
  bool transposed;
};
void issue_wgmma(WgmmaSums &sums, WgmmaOperand a, WgmmaOperand b);
void wait_for_wgmma(WgmmaSums &sums, int groups_left, SourceLine where);
}  // namespace emu

uint32_t shared_address(const void *pointer);
void fence_proxy_async(emu::SourceLine where = {});
void wgmma_fence(WgmmaSums &sums, emu::SourceLine where = {});
void wgmma_commit(emu::SourceLine where = {});

template <int kGroupsLeft>
void wgmma_wait(WgmmaSums &sums, emu::SourceLine where = {}) {
  emu::wait_for_wgmma(sums, kGroupsLeft, where);
}

template <bool kTransposeA, bool kTransposeB>
void wgmma_m64n256k16(WgmmaSums &sums, uint64_t a, uint64_t b) {
  emu::issue_wgmma(sums, {a, kTransposeA}, {b, kTransposeB});
}
