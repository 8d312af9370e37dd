// The tensor cores' matmul of TF32, which is float32 with 10 bits of mantissa.
#pragma once
#include "common/ptx.cuh"

#ifdef CUDA_EMULATED
#include <emulator/tf32.h>
#else

// To nearest, with ties away from zero.
__device__ __forceinline__ uint32_t round_to_tf32(float value) {
  uint32_t rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  return rounded;
}

// c [16, 8] += a [16, 8] * b [8, 8]. Lane 4 * g + t has rows g and g + 8 of `a` at depth t, then the same at t + 4, and
// column g of `b` at those two depths.
__device__ __forceinline__ void mma_m16n8k8_tf32(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#endif
