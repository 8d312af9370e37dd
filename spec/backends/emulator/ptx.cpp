// cp.async, ldmatrix and mma. In a fragment, lane = 4 * group + pair.
#include "emulator/ptx.h"

#include <vector>

#include "emulator/tf32.h"
#include "internal.h"
#include "layouts.h"

namespace emu {
namespace {

struct AsyncCopy {
  void *to;
  const void *from;
  int bytes, commits_since;
};
std::vector<AsyncCopy> copies_in_flight[kMaxThreads];

bool is_aligned(const void *pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

void require_shared_row(const void *pointer, const char *instruction) {
  if (!is_aligned(pointer) || !shared_range.contains(static_cast<const char *>(pointer) + 15))
    fail("%s needs 16 aligned bytes of shared memory", instruction);
}

// Lanes 8m to 8m + 7 name the rows of matrix m, which lands in register m.
template <bool kTranspose>
void load_matrices(uint32_t (&out)[4], const void *row) {
  struct Lane {
    uint32_t *out;
    const uint16_t *row;
  } mine{out, static_cast<const uint16_t *>(row)};
  auto load = [](void *const operands[32]) {
    auto lanes = reinterpret_cast<Lane *const *>(operands);
    for (int lane = 0; lane < 32; lane++)
      for (int m = 0; m < 4; m++) {
        int group = lane / 4, pair = lane % 4;
        auto element = [&](int i) -> uint32_t {
          return kTranspose ? lanes[8 * m + i]->row[group] : lanes[8 * m + group]->row[i];
        };
        lanes[lane]->out[m] = element(2 * pair) | element(2 * pair + 1) << 16;
      }
  };
  require_shared_row(row, "ldmatrix");
  note_access(row, 16, false, reinterpret_cast<const void *>(&load_matrices<kTranspose>));
  meet_warp(~0u, load, &mine);
}

struct MmaLane {
  float *c;
  const uint32_t *a;
  uint32_t b[2];
};

void multiply_fragments(void *const operands[32]) {
  auto lanes = reinterpret_cast<MmaLane *const *>(operands);
  auto half = [](uint32_t word, int i) { return __uint_as_float(word >> 16 * i << 16); };
  traffic.tensor_core_matmuls += watches_traffic;
  float a[16][16], b[16][8], product[16][8] = {};
  for (int lane = 0; lane < 32; lane++)
    for (int i = 0; i < 2; i++) {
      int group = lane / 4, k = lane % 4 * 2 + i;
      for (int r = 0; r < 4; r++) a[group + r % 2 * 8][k + r / 2 * 8] = half(lanes[lane]->a[r], i);
      for (int r = 0; r < 2; r++) b[k + r * 8][group] = half(lanes[lane]->b[r], i);
    }
  for (int m = 0; m < 16; m++)
    for (int k = 0; k < 16; k++)
      for (int n = 0; n < 8; n++) product[m][n] += a[m][k] * b[k][n];
  for (int lane = 0; lane < 32; lane++)
    for (int r = 0; r < 4; r++) lanes[lane]->c[r] += product[sum_row(lane, r)][sum_column(lane, r)];
}

void multiply_tf32_fragments(void *const operands[32]) {
  auto lanes = reinterpret_cast<MmaLane *const *>(operands);
  auto value = [](uint32_t bits) { return __uint_as_float(bits & ~0x1fffu); };
  traffic.tensor_core_matmuls += watches_traffic;
  float a[16][8], b[8][8];
  for (int lane = 0; lane < 32; lane++) {
    for (int r = 0; r < 4; r++) a[tf32_a_row(lane, r)][tf32_a_depth(lane, r)] = value(lanes[lane]->a[r]);
    for (int r = 0; r < 2; r++) b[tf32_b_column(lane)][tf32_b_depth(lane, r)] = value(lanes[lane]->b[r]);
  }
  for (int lane = 0; lane < 32; lane++)
    for (int r = 0; r < 4; r++)
      for (int k = 0; k < 8; k++) lanes[lane]->c[r] += a[sum_row(lane, r)][k] * b[sum_column(lane, r)][k];
}

}  // namespace

void require_global(const void *pointer) {
  if (!arena_range.contains(pointer) && !is_pinned(pointer)) fail("st.global needs device memory or pinned memory");
}

void forget_copies() {
  copies_in_flight[thread_rank].clear();
  end_thread_matmuls();
}

void wait_for_copies(int groups_left, SourceLine where) {
  if (is_omitted(where)) return;
  std::vector<AsyncCopy> &copies = copies_in_flight[thread_rank];
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->commits_since > groups_left; ++copy) {
    check_for_race(copy->from, copy->bytes, false);
    check_for_race(copy->to, 16, true);
    memset(copy->to, 0, 16);
    memcpy(copy->to, copy->from, copy->bytes);
    note_copy_landed(copy->to);
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace emu

using namespace emu;

// The target is unwritten from the issue to the wait, which exposes both early and late readers.
void cp_async_16(void *shared, const void *global, int bytes) {
  require_shared_row(shared, "cp.async");
  if (!is_aligned(global) || (bytes && !arena_range.contains(global)) || bytes < 0 || bytes > 16)
    fail("cp.async needs up to 16 aligned bytes of device memory");
  if (watches_traffic && bytes) traffic.reads[bytes]++;
  note_access(shared, 16, true, __builtin_return_address(0));
  fill_unwritten(shared, 16);
  note_copy_issued(shared);
  copies_in_flight[thread_rank].push_back({shared, global, bytes, 0});
}

void cp_async_commit() {
  for (AsyncCopy &copy : copies_in_flight[thread_rank]) copy.commits_since++;
}

void ldmatrix_x4(uint32_t (&out)[4], const void *row) { load_matrices<false>(out, row); }
void ldmatrix_x4_trans(uint32_t (&out)[4], const void *row) { load_matrices<true>(out, row); }

void mma_m16n8k16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  MmaLane mine{c, a, {b0, b1}};
  meet_warp(~0u, multiply_fragments, &mine);
}

void mma_m16n8k8_tf32(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  MmaLane mine{c, a, {b0, b1}};
  meet_warp(~0u, multiply_tf32_fragments, &mine);
}
