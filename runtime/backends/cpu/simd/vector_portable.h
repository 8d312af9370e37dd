// The primitives of vector.h without intrinsics. They compile to NEON on Arm and to SSE2 on x86.
//
// Arm's dot products are written as assembly, so that the compiler uses them nowhere else, and the same code runs on
// processors without them. `volatile` keeps them behind the tests that guard them.
#pragma once

#define cpu_install cpu_install_portable

#ifdef __aarch64__
enum { LANES = 4, REGISTERS = 32, MAY_HAVE_BYTE_DOT = 1, SIGNED_CODES = 1 };
#else
enum { LANES = 4, REGISTERS = 16, MAY_HAVE_BYTE_DOT = 0, SIGNED_CODES = 1 };
#endif
#include "vector_types.h"

typedef uint16_t half_vec __attribute__((vector_size(LANES * sizeof(uint16_t))));

CPU_INLINE vec vec_load_part(const float *from, int count) {
  return (vec){from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}

CPU_INLINE void vec_store_part(float *to, vec v, int count) {
  to[0] = v[0];
  if (count > 1) to[1] = v[1];
  if (count > 2) to[2] = v[2];
}

CPU_INLINE uvec uvec_load_halves(const uint16_t *from) {
  half_vec halves;
  memcpy(&halves, from, sizeof halves);
  return __builtin_convertvector(halves, uvec);
}

CPU_INLINE void uvec_store_halves(uint16_t *to, uvec v) {
  half_vec halves = __builtin_convertvector(v, half_vec);
  memcpy(to, &halves, sizeof halves);
}

CPU_INLINE uvec uvec_load_some_halves(const uint16_t *from, int count) {
  return (uvec){from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}

CPU_INLINE void uvec_store_some_halves(uint16_t *to, uvec v, int count) {
  to[0] = (uint16_t)v[0];
  if (count > 1) to[1] = (uint16_t)v[1];
  if (count > 2) to[2] = (uint16_t)v[2];
}

CPU_INLINE ivec ivec_load_bytes(const uint8_t *from) { return (ivec){from[0], from[1], from[2], from[3]}; }
CPU_INLINE ivec ivec_load_signed_bytes(const uint8_t *from) { return (ivec_load_bytes(from) ^ 128) - 128; }

CPU_INLINE void ivec_store_signed_bytes(int8_t *to, ivec v) {
  UNROLL for (int lane = 0; lane < LANES; lane++) to[lane] = (int8_t)v[lane];
}

CPU_INLINE ivec ivec_dot_bytes(ivec sums, uvec codes, ivec bytes, bool native) {
#ifdef __aarch64__
  if (native) {
    __asm__ volatile(".arch armv8.6-a\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(bytes));
    return sums;
  }
#endif
  UNROLL for (int bit = 0; bit < 32; bit += 8) sums +=
      ((ivec)(codes << bit) >> 24) * ((ivec)((uvec)bytes << bit) >> 24);
  return sums;
}

#ifdef __aarch64__
#define HAS_DOT_PAIRS

CPU_INLINE vec vec_dot_pairs(vec sums, uvec a, uvec b) {
  __asm__ volatile(".arch armv8.6-a\n bfdot %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(a), "w"(b));
  return sums;
}
#endif

CPU_INLINE vec vec_permute(vec table, ivec indices) {
  return (vec){table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

CPU_INLINE vec vec_max(vec a, vec b) { return vec_select(a > b, a, b); }
CPU_INLINE vec vec_min(vec a, vec b) { return vec_select(a < b, a, b); }
CPU_INLINE vec vec_sqrt(vec v) { return (vec){sqrtf(v[0]), sqrtf(v[1]), sqrtf(v[2]), sqrtf(v[3])}; }
CPU_INLINE vec vec_ldexp(vec v, vec exponent) { return vec_ldexp_by_bits(v, exponent); }
CPU_INLINE float vec_sum(vec v) { return (v[0] + v[2]) + (v[1] + v[3]); }

CPU_INLINE float vec_largest(vec v) {
  vec two = vec_max(v, (vec){v[2], v[3], v[0], v[1]});
  return two[0] > two[1] ? two[0] : two[1];
}

CPU_INLINE wide_vec wide_multiply(wide_vec a, wide_vec b) { return (a & UINT32_MAX) * (b & UINT32_MAX); }

CPU_INLINE void vec_transpose(vec *rows) {
  UNROLL for (int round = 0; round < 2; round++) {
    vec a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    rows[0] = (vec){a[0], c[0], a[1], c[1]};
    rows[1] = (vec){a[2], c[2], a[3], c[3]};
    rows[2] = (vec){b[0], d[0], b[1], d[1]};
    rows[3] = (vec){b[2], d[2], b[3], d[3]};
  }
}
