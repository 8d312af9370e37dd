// The emulated side of the back end's ptx.cuh, which says what each function does.
#pragma once
#include "emulator/device.h"

// The compiler would report an aggregate's members one by one, so these functions report it themselves.
#define EMU_UNSEEN __attribute__((no_sanitize_thread, noinline))

namespace emu {
void *shared_memory(size_t bytes);
void note_grid();
void require_global(const void *pointer);
void wait_for_copies(int groups_left, SourceLine where);
void note_access(const void *pointer, size_t bytes, bool writes, const void *instruction);
}  // namespace emu

template <class Layout>
Layout &shared_memory() {
  emu::note_grid();
  return *static_cast<Layout *>(emu::shared_memory(sizeof(Layout)));
}

template <class T>
EMU_UNSEEN T load_whole(const T *from) {
  emu::note_access(from, sizeof(T), false, __builtin_return_address(0));
  return *from;
}
template <class T>
EMU_UNSEEN void store_whole(T *to, const T &value) {
  emu::note_access(to, sizeof(T), true, __builtin_return_address(0));
  *to = value;
}
inline void __stwb(uint4 *to, uint4 value) {
  emu::require_global(to);
  store_whole(to, value);
}

inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

inline int warp_min(int value) {
  auto reduce = [](void *const operands[32]) {
    auto lanes = reinterpret_cast<int *const *>(operands);
    int min = *lanes[0];
    for (int i = 1; i < 32; i++) min = *lanes[i] < min ? *lanes[i] : min;
    for (int i = 0; i < 32; i++) *lanes[i] = min;
  };
  emu::meet_warp(~0u, reduce, &value);
  return value;
}
inline int warp_max(int value) { return ~warp_min(~value); }

void cp_async_16(void *shared, const void *global, int bytes);
void cp_async_commit();
template <int kGroupsLeft>
void cp_async_wait(emu::SourceLine where = {}) {
  emu::wait_for_copies(kGroupsLeft, where);
}

void ldmatrix_x4(uint32_t (&out)[4], const void *row);
void ldmatrix_x4_trans(uint32_t (&out)[4], const void *row);
void mma_m16n8k16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
