// The shape of a launch, a thread's place in it, and the integer arithmetic of both.
#pragma once
#include <cuda_runtime.h>
#include <stddef.h>
#include <stdint.h>

#define INLINE __device__ __forceinline__
#define PORTABLE __host__ __device__ __forceinline__

constexpr int kThreads = 256, kWarp = 32;
constexpr unsigned kAllLanes = ~0u;
constexpr size_t kPortableSharedBytes = 99 << 10;  // What one block can have on every GPU from sm_80 on.

PORTABLE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
PORTABLE constexpr int64_t round_up(int64_t a, int64_t step) { return ceil_div(a, step) * step; }
PORTABLE constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
PORTABLE constexpr int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }

// The least power of two that is `wanted` or more, but no more than `limit`, which is one too.
constexpr int power_of_two(int64_t wanted, int limit) {
  int power = 1;
  while (power < wanted && power < limit) power *= 2;
  return power;
}

// The last i in [0, count) with value(i) <= target. The values never fall, and the first qualifies.
template <class Value>
INLINE int last_at_most(int count, int64_t target, Value value) {
  int low = 0;
  for (int high = count - 1; low < high;) {
    int middle = high - (high - low) / 2;
    if (value(middle) <= target)
      low = middle;
    else
      high = middle - 1;
  }
  return low;
}

// Grids have one dimension, whose 2^31 blocks cover more elements than any GPU holds.
struct Grid {
  int64_t blocks;
  size_t shared_bytes = 0;
  int threads = kThreads;
};

inline Grid one_thread_each(int64_t count) { return {ceil_div(count, kThreads)}; }

INLINE int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
INLINE int lane_index() { return threadIdx.x % kWarp; }
INLINE int warp_index() { return threadIdx.x / kWarp; }
