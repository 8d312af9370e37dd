// The primitives of vector.h for AVX-512 (F, BW, DQ and VL).
#pragma once
#include <immintrin.h>

#define cpu_install cpu_install_avx512

enum { LANES = 16, REGISTERS = 32, MAY_HAVE_BYTE_DOT = 1, SIGNED_CODES = 0 };
#include "vector_types.h"

CPU_INLINE __mmask16 first_lanes(int count) { return (__mmask16)((1u << count) - 1); }
CPU_INLINE vec vec_load_part(const float *from, int count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
CPU_INLINE void vec_store_part(float *to, vec v, int count) { _mm512_mask_storeu_ps(to, first_lanes(count), v); }

CPU_INLINE uvec uvec_load_halves(const uint16_t *from) {
  return (uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from));
}

CPU_INLINE void uvec_store_halves(uint16_t *to, uvec v) {
  _mm256_storeu_si256((__m256i *)to, _mm512_cvtepi32_epi16((__m512i)v));
}

CPU_INLINE uvec uvec_load_some_halves(const uint16_t *from, int count) {
  return (uvec)_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(first_lanes(count), from));
}

CPU_INLINE void uvec_store_some_halves(uint16_t *to, uvec v, int count) {
  _mm512_mask_cvtepi32_storeu_epi16(to, first_lanes(count), (__m512i)v);
}

CPU_INLINE ivec ivec_load_bytes(const uint8_t *from) {
  return (ivec)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)from));
}
CPU_INLINE ivec ivec_load_signed_bytes(const uint8_t *from) {
  return (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from));
}

CPU_INLINE void ivec_store_signed_bytes(int8_t *to, ivec v) {
  _mm_storeu_si128((__m128i *)to, _mm512_cvtepi32_epi8((__m512i)v));
}

#define HAS_16_LANES
CPU_INLINE vec vec_permute(vec table, ivec indices) { return _mm512_permutexvar_ps((__m512i)indices, table); }
// VNNI and BF16 are written as assembly, so that the compiler uses them nowhere else, and the same code runs on
// processors without them. `volatile` keeps them behind the tests that guard them.

CPU_INLINE ivec ivec_dot_bytes(ivec sums, uvec codes, ivec bytes, bool native) {
  if (!native)
    return sums + (ivec)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)codes, (__m512i)bytes), _mm512_set1_epi16(1));
  __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "vm"(bytes));
  return sums;
}

// The primitives of pairs.h.
#define HAS_DOT_PAIRS
#define HAS_ROUND_PAIRS

CPU_INLINE vec vec_dot_pairs(vec sums, uvec a, uvec b) {
  __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

CPU_INLINE uvec round_along(vec first, vec second) {
  uvec pairs;
  __asm__ volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "vm"(first), "v"(second));
  return pairs;
}

CPU_INLINE uvec round_across(vec low, vec high) {
  const uvec lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (uvec)_mm512_permutexvar_epi16((__m512i)(lanes | (lanes + LANES) << 16), (__m512i)round_along(low, high));
}

CPU_INLINE vec vec_max(vec a, vec b) { return _mm512_max_ps(a, b); }
CPU_INLINE vec vec_min(vec a, vec b) { return _mm512_min_ps(a, b); }
CPU_INLINE vec vec_sqrt(vec v) { return _mm512_sqrt_ps(v); }
CPU_INLINE vec vec_ldexp(vec v, vec exponent) { return _mm512_scalef_ps(v, exponent); }
CPU_INLINE float vec_sum(vec v) { return _mm512_reduce_add_ps(v); }
CPU_INLINE float vec_largest(vec v) { return _mm512_reduce_max_ps(v); }
CPU_INLINE wide_vec wide_multiply(wide_vec a, wide_vec b) { return (wide_vec)_mm512_mul_epu32((__m512i)a, (__m512i)b); }

// Each round pairs the rows and trades ever larger parts between them: elements within quads, and then quads.
CPU_INLINE void vec_transpose(vec *rows) {
  vec half_done[LANES];
  UNROLL for (int r = 0; r < LANES; r += 4) {
    vec even_low = _mm512_unpacklo_ps(rows[r], rows[r + 2]), odd_low = _mm512_unpacklo_ps(rows[r + 1], rows[r + 3]);
    vec even_high = _mm512_unpackhi_ps(rows[r], rows[r + 2]), odd_high = _mm512_unpackhi_ps(rows[r + 1], rows[r + 3]);
    half_done[r] = _mm512_unpacklo_ps(even_low, odd_low);
    half_done[r + 1] = _mm512_unpackhi_ps(even_low, odd_low);
    half_done[r + 2] = _mm512_unpacklo_ps(even_high, odd_high);
    half_done[r + 3] = _mm512_unpackhi_ps(even_high, odd_high);
  }
  enum { EVEN_QUADS = 0x88, ODD_QUADS = 0xdd };
  UNROLL for (int r = 0; r < 4; r++) {
    vec top_even = _mm512_shuffle_f32x4(half_done[r], half_done[r + 4], EVEN_QUADS);
    vec top_odd = _mm512_shuffle_f32x4(half_done[r], half_done[r + 4], ODD_QUADS);
    vec bottom_even = _mm512_shuffle_f32x4(half_done[r + 8], half_done[r + 12], EVEN_QUADS);
    vec bottom_odd = _mm512_shuffle_f32x4(half_done[r + 8], half_done[r + 12], ODD_QUADS);
    rows[r] = _mm512_shuffle_f32x4(top_even, bottom_even, EVEN_QUADS);
    rows[r + 4] = _mm512_shuffle_f32x4(top_odd, bottom_odd, EVEN_QUADS);
    rows[r + 8] = _mm512_shuffle_f32x4(top_even, bottom_even, ODD_QUADS);
    rows[r + 12] = _mm512_shuffle_f32x4(top_odd, bottom_odd, ODD_QUADS);
  }
}
