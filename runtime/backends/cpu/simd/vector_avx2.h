// The primitives of vector.h for AVX2 with FMA.
#pragma once
#include <immintrin.h>

#define cpu_install cpu_install_avx2

enum { LANES = 8, REGISTERS = 16, MAY_HAVE_BYTE_DOT = 0, SIGNED_CODES = 0 };
#include "vector_types.h"

#define HAS_INTEGER_TILES  // integer_tiles.c is written for this set alone.

CPU_INLINE __m256i first_lanes(int count) { return (__m256i)((ivec){0, 1, 2, 3, 4, 5, 6, 7} < count); }
CPU_INLINE vec vec_load_part(const float *from, int count) { return _mm256_maskload_ps(from, first_lanes(count)); }
CPU_INLINE void vec_store_part(float *to, vec v, int count) { _mm256_maskstore_ps(to, first_lanes(count), v); }

CPU_INLINE uvec uvec_load_halves(const uint16_t *from) {
  return (uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from));
}

CPU_INLINE void uvec_store_halves(uint16_t *to, uvec v) {
  __m128i low = _mm256_castsi256_si128((__m256i)v), high = _mm256_extracti128_si256((__m256i)v, 1);
  _mm_storeu_si128((__m128i *)to, _mm_packus_epi32(low, high));
}

// Masks work on pairs of halves, so an odd one moves alone.
CPU_INLINE uvec uvec_load_some_halves(const uint16_t *from, int count) {
  __m128i pairs = _mm_maskload_epi32((const int *)from, _mm256_castsi256_si128(first_lanes(count / 2)));
  return (uvec)_mm256_cvtepu16_epi32(pairs) | (uvec)(((ivec){0, 1, 2, 3, 4, 5, 6, 7} == count - 1) & from[count - 1]);
}

CPU_INLINE void uvec_store_some_halves(uint16_t *to, uvec v, int count) {
  __m128i low = _mm256_castsi256_si128((__m256i)v), high = _mm256_extracti128_si256((__m256i)v, 1);
  _mm_maskstore_epi32((int *)to, _mm256_castsi256_si128(first_lanes(count / 2)), _mm_packus_epi32(low, high));
  to[count - 1] = (uint16_t)_mm256_cvtsi256_si32(_mm256_permutevar8x32_epi32((__m256i)v, _mm256_set1_epi32(count - 1)));
}

CPU_INLINE ivec ivec_load_bytes(const uint8_t *from) {
  return (ivec)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)from));
}
CPU_INLINE ivec ivec_load_signed_bytes(const uint8_t *from) {
  return (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from));
}

CPU_INLINE void ivec_store_signed_bytes(int8_t *to, ivec v) {
  __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
  _mm_storel_epi64((__m128i *)to, _mm_packs_epi16(halves, halves));
}

CPU_INLINE ivec ivec_dot_bytes(ivec sums, uvec codes, ivec bytes, bool native) {
  return sums + (ivec)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)codes, (__m256i)bytes), _mm256_set1_epi16(1));
}

CPU_INLINE vec vec_permute(vec table, ivec indices) { return _mm256_permutevar8x32_ps(table, (__m256i)indices); }

CPU_INLINE vec vec_max(vec a, vec b) { return _mm256_max_ps(a, b); }
CPU_INLINE vec vec_min(vec a, vec b) { return _mm256_min_ps(a, b); }
CPU_INLINE vec vec_sqrt(vec v) { return _mm256_sqrt_ps(v); }
CPU_INLINE vec vec_ldexp(vec v, vec exponent) { return vec_ldexp_by_bits(v, exponent); }

CPU_INLINE float vec_sum(vec v) {
  __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1), two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

CPU_INLINE float vec_largest(vec v) {
  __m128 four = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
  __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
  return two[0] > two[1] ? two[0] : two[1];
}

CPU_INLINE wide_vec wide_multiply(wide_vec a, wide_vec b) { return (wide_vec)_mm256_mul_epu32((__m256i)a, (__m256i)b); }

// Trades the halves of rows r and r + 4, which leaves a 4 x 4 transposition inside each half.
CPU_INLINE void vec_transpose(vec *rows) {
  vec traded[LANES];
  UNROLL for (int r = 0; r < 4; r++) {
    traded[r] = _mm256_permute2f128_ps(rows[r], rows[r + 4], 0x20);
    traded[r + 4] = _mm256_permute2f128_ps(rows[r], rows[r + 4], 0x31);
  }
  UNROLL for (int r = 0; r < LANES; r += 4) {
    vec even_low = _mm256_unpacklo_ps(traded[r], traded[r + 2]),
        odd_low = _mm256_unpacklo_ps(traded[r + 1], traded[r + 3]);
    vec even_high = _mm256_unpackhi_ps(traded[r], traded[r + 2]),
        odd_high = _mm256_unpackhi_ps(traded[r + 1], traded[r + 3]);
    rows[r] = _mm256_unpacklo_ps(even_low, odd_low);
    rows[r + 1] = _mm256_unpackhi_ps(even_low, odd_low);
    rows[r + 2] = _mm256_unpacklo_ps(even_high, odd_high);
    rows[r + 3] = _mm256_unpackhi_ps(even_high, odd_high);
  }
}
