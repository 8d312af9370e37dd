// Hopper's asynchronous matmul of a warpgroup, which is four warps. Only a file that is compiled for sm_90a may use it.
#pragma once
#include "common/ptx.cuh"

#ifdef CUDA_EMULATED
#include <emulator/wgmma.h>
#else

// A thread's share of 64 x 256 sums. Each warp has 16 rows, as blocks of 16 x 8 that lie in its lanes as mma's do.
using WgmmaSums = float[4][8][4];

// Lets wgmma see what this thread has written to shared memory, by cp.async too once that has been waited for.
__device__ __forceinline__ void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }

// Keeps the compiler from moving any use of the sums across this point.
__device__ __forceinline__ void pin_sums(WgmmaSums &sums) {
#pragma unroll
  for (int i = 0; i < 128; i++) asm volatile("" : "+f"(sums[i / 32][i / 4 % 8][i % 4]) : : "memory");
}

// Must come between any other use of the sums and a wgmma.
__device__ __forceinline__ void wgmma_fence(WgmmaSums &sums) {
  pin_sums(sums);
  asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
}

// Closes a group of the warpgroup's matmuls.
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory"); }

// Waits for all groups but the newest kGroupsLeft. The sums may be used only once none is left.
template <int kGroupsLeft>
__device__ __forceinline__ void wgmma_wait(WgmmaSums &sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kGroupsLeft) : "memory");
  pin_sums(sums);
}

#define TEN_OPERANDS(p) "%" #p "0,%" #p "1,%" #p "2,%" #p "3,%" #p "4,%" #p "5,%" #p "6,%" #p "7,%" #p "8,%" #p "9,"
#define FOUR_SUMS(i, j) "+f"(sums[i][j][0]), "+f"(sums[i][j][1]), "+f"(sums[i][j][2]), "+f"(sums[i][j][3])
#define ROW_OF_SUMS(i)                                                                                  \
  FOUR_SUMS(i, 0), FOUR_SUMS(i, 1), FOUR_SUMS(i, 2), FOUR_SUMS(i, 3), FOUR_SUMS(i, 4), FOUR_SUMS(i, 5), \
      FOUR_SUMS(i, 6), FOUR_SUMS(i, 7)

// Starts sums [64, 256] += a [64, 16] * b [256, 16]^T, on bfloat16 in shared memory, given by descriptors. A transposed
// operand is stored with its depth first.
template <bool kTransposeA, bool kTransposeB>
__device__ __forceinline__ void wgmma_m64n256k16(WgmmaSums &sums, uint64_t a, uint64_t b) {
  // clang-format off
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {"
               TEN_OPERANDS() TEN_OPERANDS(1) TEN_OPERANDS(2) TEN_OPERANDS(3) TEN_OPERANDS(4) TEN_OPERANDS(5)
               TEN_OPERANDS(6) TEN_OPERANDS(7) TEN_OPERANDS(8) TEN_OPERANDS(9) TEN_OPERANDS(10) TEN_OPERANDS(11)
               "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, 1, 1, 1, %130, %131;"
               : ROW_OF_SUMS(0), ROW_OF_SUMS(1), ROW_OF_SUMS(2), ROW_OF_SUMS(3)
               : "l"(a), "l"(b), "n"(int{kTransposeA}), "n"(int{kTransposeB})
               : "memory");
  // clang-format on
}

#undef TEN_OPERANDS
#undef FOUR_SUMS
#undef ROW_OF_SUMS

#endif
