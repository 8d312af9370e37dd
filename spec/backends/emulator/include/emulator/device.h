// What kernel code sees: qualifiers, built-in variables, barriers, warp intrinsics and atomics.
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <type_traits>

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
// Puts one no-op instruction for each thread allowed just before the kernel's entry, where a launch counts them.
// Without the sums, g++ 12 crashes on a named constant.
#define __launch_bounds__(threads, ...) __attribute__((patchable_function_entry((threads) + 0, (threads) + 0)))

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned width = 1, unsigned height = 1, unsigned depth = 1) : x(width), y(height), z(depth) {}
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

namespace emu {

inline unsigned thread_rank;  // The running thread's linear index in its block.

// Every two bytes of memory that nobody has written: NaN as float or bfloat16, and huge as an index. Arithmetic never
// makes this NaN, but passes it on.
constexpr uint16_t kUnwritten = 0x7ffd;

float require_written(float value);  // For the functions that would hide a NaN.

// CUDA_EMU_AS_GPU=1 gives up the checks that a GPU lacks, for the ways in which a GPU differs from a CPU.
inline const bool acts_as_gpu = getenv("CUDA_EMU_AS_GPU") && strcmp(getenv("CUDA_EMU_AS_GPU"), "1") == 0;

// A function's result, which with that variable may be off by one unit in the last place.
float approximate(float exact);

struct SourceLine {
  const char *file;
  int line;
  SourceLine(const char *in = __builtin_FILE(), int at = __builtin_LINE()) : file(in), line(at) {}
};

// Parks a lane until all 32 have arrived. `operation` then runs once, on the operands of them all.
using WarpOperation = void (*)(void *const operands[32]);
void meet_warp(unsigned mask, WarpOperation operation, void *operand);

template <class T>
T shuffle(unsigned mask, T value, unsigned source_lane) {
  struct Lane {
    T value, result;
    unsigned source;
  } mine{value, value, source_lane};
  auto exchange = [](void *const operands[32]) {
    auto lanes = reinterpret_cast<Lane *const *>(operands);
    for (int i = 0; i < 32; i++)
      if (lanes[i]->source < 32) lanes[i]->result = lanes[lanes[i]->source]->value;
  };
  meet_warp(mask, exchange, &mine);
  return mine.result;
}

}  // namespace emu

void __syncthreads(emu::SourceLine where = {});
void __syncwarp(unsigned mask = ~0u, emu::SourceLine where = {});
unsigned __match_any_sync(unsigned mask, int value);
unsigned __ballot_sync(unsigned mask, bool holds);
inline bool __all_sync(unsigned mask, bool holds) { return __ballot_sync(mask, holds) == mask; }
inline bool __any_sync(unsigned mask, bool holds) { return __ballot_sync(mask, holds) != 0; }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  return emu::shuffle(mask, value, lane % 32);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
  return emu::shuffle(mask, value, emu::thread_rank % 32 - distance);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return emu::shuffle(mask, value, emu::thread_rank % 32 ^ bits);
}

// Threads take turns only at barriers and warp intrinsics, so plain updates are atomic. There are none for floats,
// whose sums would depend on the schedule.
template <class T, class = std::enable_if_t<std::is_integral_v<T>>>
__attribute__((no_sanitize_thread)) T atomicAdd(T *at, T value) {
  return (*at += value) - value;
}
__attribute__((no_sanitize_thread)) inline int atomicCAS(int *at, int expected, int value) {
  int old = *at;
  if (old == expected) *at = value;
  return old;
}
inline void __threadfence_system() {}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float rsqrtf(float value) { return emu::approximate(1 / sqrtf(value)); }
#define __expf(value) expf(value)  // glibc has the name.
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * 0 : emu::approximate(a / b); }
#define fmaxf(a, b) fmaxf(emu::require_written(a), emu::require_written(b))
#define fminf(a, b) fminf(emu::require_written(a), emu::require_written(b))

// A GPU rounds its arithmetic and square roots correctly, but not these.
#define expf(value) emu::approximate(expf(value))
#define exp2f(value) emu::approximate(exp2f(value))
#define expm1f(value) emu::approximate(expm1f(value))
#define logf(value) emu::approximate(logf(value))
#define log2f(value) emu::approximate(log2f(value))
#define log1pf(value) emu::approximate(log1pf(value))
#define sinf(value) emu::approximate(sinf(value))
#define cosf(value) emu::approximate(cosf(value))
#define tanhf(value) emu::approximate(tanhf(value))
#define erff(value) emu::approximate(erff(value))
#define erfcf(value) emu::approximate(erfcf(value))
#define powf(base, power) emu::approximate(powf(base, power))
