// Runs a grid: one block at a time, and one warp at a time for as far as it can go alone, since warps far apart are
// what exposes a missing barrier. A thread that has to wait passes control straight to the next.
#include <vector>

#include "emulator/ptx.h"
#include "fiber.h"
#include "internal.h"

namespace emu {
namespace {

// What a thread waits for: a warp intrinsic if `operation` is set, or else a barrier. The exit is a barrier too.
struct Stop {
  WarpOperation operation = nullptr;
  SourceLine where{"the exit", 0};

  bool is_exit() const { return !operation && !where.line; }
  bool operator==(const Stop &other) const { return operation == other.operation && where.line == other.where.line; }
};

struct Thread {
  Fiber fiber;
  dim3 index;
  Stop stop;
};

Thread threads[kMaxThreads];
void *operands[kMaxThreads];
Fiber host;
const std::function<void()> *kernel_body;

unsigned block_size;
unsigned turns[kMaxThreads];  // The ranks in running order; each warp's are together.
unsigned turn, first_turn_of_warp;

alignas(1024) char shared[kMaxSharedBytes];

dim3 unflatten(unsigned i, dim3 size) { return {i % size.x, i / size.x % size.y, i / size.x / size.y}; }

void draw_turns() {
  unsigned warps[kMaxThreads / 32], lanes[32], warp_count = (block_size + 31) / 32, *next = turns;
  arrange(warps, warp_count);
  arrange(lanes, 32);
  for (unsigned i = 0; i < warp_count; i++)
    for (unsigned lane : lanes)
      if (warps[i] * 32 + lane < block_size) *next++ = warps[i] * 32 + lane;
  turn = first_turn_of_warp = 0;
}

Fiber &begin_turn() {
  thread_rank = turns[turn];
  threadIdx = threads[thread_rank].index;
  return threads[thread_rank].fiber;
}

void require_same_stop(unsigned first, unsigned second) {
  const Stop &a = threads[first].stop, &b = threads[second].stop;
  if (a == b) return;
  if (a.operation || b.operation) fail("divergent warp intrinsic: threads %u and %u part ways", first, second);
  fail("divergent barrier: thread %u is at %s:%d, thread %u at %s:%d", first, a.where.file, a.where.line, second,
       b.where.file, b.where.line);
}

// Chooses who runs after the running thread, which has reached `stop`.
Fiber &successor(const Stop &stop) {
  require_same_stop(thread_rank, turns[first_turn_of_warp]);
  turn++;
  if (turn < block_size && turns[turn] / 32 == thread_rank / 32) return begin_turn();

  if (watches_traffic) note_warp_meeting();
  if (stop.operation) {
    if (turn - first_turn_of_warp < 32) fail("a warp intrinsic needs a whole warp");
    stop.operation(operands + thread_rank / 32 * 32);
    turn = first_turn_of_warp;
    return begin_turn();
  }

  require_same_stop(thread_rank, turns[0]);
  first_turn_of_warp = turn;
  if (turn < block_size) return begin_turn();
  if (stop.is_exit()) return host;
  note_barrier();
  clock_ms++;
  draw_turns();
  return begin_turn();
}

void wait_at(const Stop &stop) {
  Thread &self = threads[thread_rank];
  self.stop = stop;
  self.fiber.switch_to(successor(stop));
}

// A fiber serves the same rank in every block.
void thread_main() {
  for (;;) {
    (*kernel_body)();
    forget_copies();
    wait_at({});
  }
}

}  // namespace

Range shared_range = {shared, 0};

void run_grid(const cudaLaunchConfig_t &config, const std::function<void()> &thread) {
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  block_size = blockDim.x * blockDim.y * blockDim.z;
  kernel_body = &thread;
  for (unsigned rank = 0; rank < block_size; rank++) {
    if (!threads[rank].fiber.is_started()) threads[rank].fiber.start(thread_main);
    threads[rank].index = unflatten(rank, blockDim);
  }

  shared_range.bytes = config.dynamicSmemBytes;
  set_guarded(shared, sizeof shared, true);
  set_guarded(shared, shared_range.bytes, false);

  size_t count = size_t{gridDim.x} * gridDim.y * gridDim.z, skipped = skips_bulk && count > 1 << 16 ? count - 128 : 0;
  std::vector<unsigned> blocks(count - skipped);
  arrange(blocks.data(), blocks.size());
  note_launch();
  is_running = true;
  for (unsigned block : blocks) {
    blockIdx = unflatten(skipped + block, gridDim);
    fill_unwritten(shared, shared_range.bytes);
    note_block();
    draw_turns();
    host.switch_to(begin_turn());
  }
  is_running = false;
}

void meet_warp(unsigned mask, WarpOperation operation, void *operand) {
  if (mask != ~0u) fail("a warp intrinsic has the mask %08x, but only whole warps are emulated", mask);
  operands[thread_rank] = operand;
  wait_at({operation});
}

void *shared_memory(size_t bytes) {
  if (bytes > shared_range.bytes)
    fail("a kernel uses %zu bytes of shared memory, but was given %zu", bytes, shared_range.bytes);
  return shared;
}

}  // namespace emu

void __syncthreads(emu::SourceLine where) {
  if (!emu::is_omitted(where)) emu::wait_at({nullptr, where});
}

void __syncwarp(unsigned mask, emu::SourceLine where) {
  auto note = [](void *const *) { emu::note_warp_barrier(); };
  if (!emu::is_omitted(where)) emu::meet_warp(mask, note, nullptr);
}

unsigned __match_any_sync(unsigned mask, int value) {
  struct Lane {
    int value;
    unsigned peers;
  } mine{value, 0};
  auto match = [](void *const operands[32]) {
    auto lanes = reinterpret_cast<Lane *const *>(operands);
    for (int i = 0; i < 32; i++)
      for (int j = 0; j < 32; j++) lanes[i]->peers |= unsigned{lanes[i]->value == lanes[j]->value} << j;
  };
  emu::meet_warp(mask, match, &mine);
  return mine.peers;
}

unsigned __ballot_sync(unsigned mask, bool holds) {
  unsigned votes = holds;
  auto count = [](void *const operands[32]) {
    auto lanes = reinterpret_cast<unsigned *const *>(operands);
    unsigned all = 0;
    for (int i = 0; i < 32; i++) all |= *lanes[i] << i;
    for (int i = 0; i < 32; i++) *lanes[i] = all;
  };
  emu::meet_warp(mask, count, &votes);
  return votes;
}
