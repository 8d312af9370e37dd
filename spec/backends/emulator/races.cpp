// Finds two threads of one launch that touch the same bytes, one of them writing, with no barrier between them.
//
// Kernels are compiled with -fsanitize=thread, which reports each load and store to a function, but are linked with
// the functions here instead of ThreadSanitizer's. For each word, one write and one read are remembered. Forgetting
// the rest can hide a race, but never invents one.
#include <algorithm>

#include "emulator/ptx.h"
#include "internal.h"

namespace emu {
namespace {

constexpr uintptr_t kWordBytes = 4;

// Packed by hand: the compiler writes bit-fields in pieces and reads them whole, which stalls the processor.
struct Access {
  uint64_t packed = 0;

  Access() = default;
  Access(unsigned bytes, unsigned thread, uint64_t time) : packed(time << 14 | thread << 4 | bytes) {}
  unsigned bytes() const { return packed & 15; }  // A mask within the word.
  unsigned thread() const { return packed >> 4 & 1023; }
  uint64_t time() const { return packed >> 14; }
};

struct History {
  uintptr_t word;
  Access write, read;
};

// Words of device memory share the places of a table, where the newest evicts the last.
constexpr size_t kDevicePlaces = 1 << 18, kSharedPlaces = 1 << 16;
static_assert(kSharedPlaces * kWordBytes >= kMaxSharedBytes);
History device_words[kDevicePlaces], shared_words[kSharedPlaces];

// The time moves on at each point where threads are brought into order.
uint64_t now, launch_began, block_began, block_met, warp_met[kMaxThreads / 32];

// Whether an earlier access could have come after the running thread's. Shared memory is new to each block.
__attribute__((always_inline)) inline bool is_unordered(Access earlier, bool in_shared) {
  if (earlier.time() < block_began) return !in_shared && earlier.time() >= launch_began;
  if (earlier.time() < block_met || earlier.thread() == thread_rank) return false;
  return earlier.thread() / 32 != thread_rank / 32 || earlier.time() >= warp_met[thread_rank / 32];
}

void check_word(History &history, unsigned bytes, bool writes, bool in_shared) {
  auto check = [&](Access earlier, const char *did) {
    if (!(earlier.bytes() & bytes) || !is_unordered(earlier, in_shared)) return;
    fail("race: thread %u of block %u %s %s memory that thread %u of %s block %s", thread_rank, blockIdx.x,
         writes ? "writes" : "reads", in_shared ? "shared" : "device", earlier.thread(),
         earlier.time() < block_began ? "another" : "its", did);
  };
  check(history.write, "wrote");
  Access mine = {bytes, thread_rank, now};
  if (writes) {
    check(history.read, "read");
    history.write = mine;
  } else if (!is_unordered(history.read, in_shared)) {
    history.read = mine;
  }
}

// Most accesses read a tile of shared memory that has been read, and not written, since the last barrier.
bool is_repeated_read(uintptr_t at) {
  const History &history = shared_words[at / kWordBytes % kSharedPlaces];
  return history.read.time() >= block_met && history.write.time() < block_met;
}

__attribute__((noinline)) void check_range(uintptr_t start, uintptr_t end, bool writes, bool in_shared) {
  for (uintptr_t at = start, next; at < end; at = next) {
    uintptr_t word = at / kWordBytes;
    next = std::min(end, (word + 1) * kWordBytes);
    History &history = in_shared ? shared_words[word % kSharedPlaces] : device_words[word % kDevicePlaces];
    if (history.word != word) history = {word, {}, {}};
    check_word(history, ((1u << (next - at)) - 1) << at % kWordBytes, writes, in_shared);
  }
}

}  // namespace

void note_launch() { launch_began = ++now; }
void note_block() { block_began = block_met = ++now; }
void note_barrier() { block_met = ++now; }
void note_warp_barrier() { warp_met[thread_rank / 32] = ++now; }

void check_for_race(const void *pointer, size_t bytes, bool writes) {
  bool in_shared = shared_range.contains(pointer);
  auto start = reinterpret_cast<uintptr_t>(pointer);
  if (in_shared ? writes || !is_repeated_read(start) : arena_range.contains(pointer) && is_running)
    check_range(start, start + bytes, writes, in_shared);
}

void note_access(const void *pointer, size_t bytes, bool writes, const void *instruction) {
  if (watches_traffic) note_traffic(pointer, bytes, writes, instruction);
  check_for_race(pointer, bytes, writes);
}

}  // namespace emu

// NOLINTBEGIN(bugprone-reserved-identifier): the compiler chooses these names.
#define CALLER __builtin_return_address(0)
#define ACCESS_HOOKS(bytes)                                                                    \
  extern "C" void __tsan_read##bytes(void *at) { emu::note_access(at, bytes, false, CALLER); } \
  extern "C" void __tsan_write##bytes(void *at) { emu::note_access(at, bytes, true, CALLER); }
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)

extern "C" {
void __tsan_read_range(void *at, size_t bytes) { emu::note_access(at, bytes, false, CALLER); }
void __tsan_write_range(void *at, size_t bytes) { emu::note_access(at, bytes, true, CALLER); }

// Host code in the same files needs these.
void __tsan_init() {}
void __tsan_atomic_thread_fence(int) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
uint8_t __tsan_atomic8_load(const volatile void *at, int) {
  return __atomic_load_n(static_cast<const volatile uint8_t *>(at), __ATOMIC_SEQ_CST);
}
}
// NOLINTEND(bugprone-reserved-identifier)
