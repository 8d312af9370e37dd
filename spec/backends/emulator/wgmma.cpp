// wgmma, on one set of sums for each thread. A matmul is made as late as it may be, and the sums are unwritten
// meanwhile. Its operands must be ready when it is issued, and still intact when it is waited for.
//
// Each warp reads shared memory for its own 16 rows, so the warps of a warpgroup need not meet.
#include "emulator/wgmma.h"

#include <deque>
#include <vector>

#include "internal.h"
#include "layouts.h"

namespace emu {
namespace {

constexpr int kColumns = 256, kDepth = 16, kWarpRows = 16, kSums = sizeof(WgmmaSums) / sizeof(float);

struct Issued {
  WgmmaOperand a, b;
  int commits_since;
};

struct ThreadState {
  std::deque<Issued> in_flight;
  float sums[kSums];
  bool is_fenced;                       // Whether wgmma.fence has come since the thread last had its sums.
  std::vector<uint32_t> landed_copies;  // Their shared addresses, since the last proxy fence.
};
ThreadState states[kMaxThreads];

// For each 16 bytes of shared memory: whether a copy wrote them last, and has been waited for and fenced.
bool is_visible[kMaxSharedBytes / 16];

// Calls visit(outer, k, elements) for each run of eight elements of an operand, which goes along the depth, or across
// if the operand is transposed.
template <class Visit>
void for_each_run(WgmmaOperand operand, int first, int count, Visit visit) {
  constexpr uint64_t kUsedBits = 0xc000'3fff'3fff'3fff;
  if (operand.descriptor & ~kUsedBits) fail("a descriptor of wgmma has reserved bits set, or a base offset");
  for (int outer = 0; outer < count; outer += operand.transposed ? 8 : 1)
    for (int k = 0; k < kDepth; k += operand.transposed ? 1 : 8) {
      uint32_t at = wgmma_address(operand.descriptor, operand.transposed, first + outer, k);
      if (at + 16 > shared_range.bytes) fail("wgmma reads outside shared memory");
      if (!is_visible[at / 16]) fail("wgmma reads what has not been copied, waited for and fenced");
      check_for_race(shared_range.start + at, 16, false);
      visit(outer, k, reinterpret_cast<const uint16_t *>(shared_range.start + at));
    }
}

template <int kCount>
void read_operand(WgmmaOperand operand, int first, float (&values)[kDepth][kCount]) {
  for_each_run(operand, first, kCount, [&](int outer, int k, const uint16_t *run) {
    for (int i = 0; i < 8; i++)
      (operand.transposed ? values[k][outer + i] : values[k + i][outer]) = __uint_as_float(uint32_t{run[i]} << 16);
  });
}

int first_row_of_warp() { return sum_row(thread_rank % 128 / 32 * 32, 0); }

void check_newest(void *const lanes[32]) {
  const Issued &issued = static_cast<ThreadState *>(lanes[0])->in_flight.back();
  for (int lane = 0; lane < 32; lane++) {
    const Issued &own = static_cast<ThreadState *>(lanes[lane])->in_flight.back();
    if (own.a.descriptor != issued.a.descriptor || own.b.descriptor != issued.b.descriptor)
      fail("wgmma's descriptors differ within a warp");
  }
  auto ignore = [](int, int, const uint16_t *) {};
  for_each_run(issued.a, first_row_of_warp(), kWarpRows, ignore);
  for_each_run(issued.b, 0, kColumns, ignore);
}

void multiply_oldest(void *const lanes[32]) {
  const Issued &issued = static_cast<ThreadState *>(lanes[0])->in_flight.front();
  float a[kDepth][kWarpRows], b[kDepth][kColumns], product[kWarpRows][kColumns] = {};
  read_operand(issued.a, first_row_of_warp(), a);
  read_operand(issued.b, 0, b);
  int depth = is_broken("wgmma") ? kDepth - 1 : kDepth;
  for (int m = 0; m < kWarpRows; m++)
    for (int k = 0; k < depth; k++)
      for (int n = 0; n < kColumns; n++) product[m][n] += a[k][m] * b[k][n];
  for (int lane = 0; lane < 32; lane++)
    for (int i = 0; i < kSums; i++)
      static_cast<ThreadState *>(lanes[lane])->sums[i] += product[sum_row(lane, i)][sum_column(lane, i)];
}

}  // namespace

void note_copy_issued(const void *shared) { is_visible[shared_address(shared) / 16] = false; }
void note_copy_landed(const void *shared) { states[thread_rank].landed_copies.push_back(shared_address(shared)); }

void end_thread_matmuls() {
  ThreadState &state = states[thread_rank];
  if (!state.in_flight.empty()) fail("a thread ends while its wgmma is in flight");
  state.landed_copies.clear();
  state.is_fenced = false;
}

void issue_wgmma(WgmmaSums &sums, WgmmaOperand a, WgmmaOperand b) {
  ThreadState &state = states[thread_rank];
  if (blockDim.x % 128) fail("wgmma needs whole warpgroups");
  if (!state.is_fenced) fail("wgmma needs wgmma.fence after its sums were used");
  if (state.in_flight.empty()) {
    memcpy(state.sums, sums, sizeof sums);
    fill_unwritten(sums, sizeof sums);
  }
  state.in_flight.push_back({a, b, 0});
  meet_warp(~0u, check_newest, &state);
}

void wait_for_wgmma(WgmmaSums &sums, int groups_left, SourceLine where) {
  ThreadState &state = states[thread_rank];
  while (!is_omitted(where) && !state.in_flight.empty() && state.in_flight.front().commits_since > groups_left) {
    meet_warp(~0u, multiply_oldest, &state);
    state.in_flight.pop_front();
    if (!state.in_flight.empty()) continue;
    memcpy(sums, state.sums, sizeof sums);
    state.is_fenced = false;
  }
}

}  // namespace emu

using namespace emu;

uint32_t shared_address(const void *pointer) { return static_cast<const char *>(pointer) - shared_range.start; }

void fence_proxy_async(SourceLine where) {
  if (is_omitted(where)) return;
  for (uint32_t at : states[thread_rank].landed_copies) is_visible[at / 16] = true;
  states[thread_rank].landed_copies.clear();
}

void wgmma_fence(WgmmaSums &, SourceLine where) { states[thread_rank].is_fenced |= !is_omitted(where); }

void wgmma_commit(SourceLine where) {
  for (Issued &issued : states[thread_rank].in_flight) issued.commits_since += !is_omitted(where);
}
