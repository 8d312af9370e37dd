// The vector type of the instruction set being compiled for, and loads and stores of both float types.
//
// vector_NAME.h gives LANES, REGISTERS, MAY_HAVE_BYTE_DOT, SIGNED_CODES and these primitives:
//   vec_load_part, vec_store_part        the first `count` lanes, 0 < count < LANES; the rest load as 0
//   uvec_load_halves, uvec_store_halves  16 bits in memory for each lane; the _some_ forms take a count as above
//   ivec_load_bytes, ivec_load_signed_bytes  8 bits in memory for each lane
//   ivec_store_signed_bytes              the same the other way, for lanes that fit
//   vec_max, vec_min                     the second argument where either is NaN
//   vec_sqrt, vec_ldexp                  the latter for whole exponents from -252 to 254
//   vec_sum, vec_largest                 over the lanes
//   wide_multiply                        the 64-bit products of the lanes' low words
//   vec_transpose                        of LANES vectors, in place
//   ivec_dot_bytes                       adds to each lane the products of its four codes and four signed bytes.
//                                        `native` takes the instruction for it, where MAY_HAVE_BYTE_DOT. Without
//                                        SIGNED_CODES the codes are unsigned, and at most 128 unless `native`.
//   vec_permute                          lanes by their numbers. With HAS_16_LANES only a number's low 4 bits count.
#pragma once
#include "../cpu.h"
#include CPU_VECTOR_HEADER

// Follows a declaration. The function keeps its name in the source, and the linker sees NAME_avx2 and so on.
#define PER_ISA(name) __asm__(#name "_" CPU_ISA)

CPU_INLINE vec vec_of(float value) { return value - (vec){0}; }
CPU_INLINE ivec vec_is_nan(vec v) { return v != v; }  // NOLINT(misc-redundant-expression)
CPU_INLINE vec vec_abs(vec v) { return (vec)((ivec)v & INT32_MAX); }
CPU_INLINE vec vec_with_sign(vec magnitude, vec sign) { return (vec)((ivec)magnitude | ((ivec)sign & INT32_MIN)); }

CPU_INLINE ivec lane_numbers(void) {
  ivec numbers = {0};
  UNROLL for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
  return numbers;
}

// Lanes from `left` on become `filler`.
CPU_INLINE vec vec_pad(vec v, int64_t left, float filler) {
  return left >= LANES ? v : vec_select(lane_numbers() < (int32_t)left, v, vec_of(filler));
}

CPU_INLINE vec vec_load(const float *from) {
  vec v;
  memcpy(&v, from, sizeof v);
  return v;
}

CPU_INLINE void vec_store(float *to, vec v) { memcpy(to, &v, sizeof v); }

// The upper halves of the lanes, after rounding to nearest even.
CPU_INLINE uvec round_to_bfloat16(vec v) {
  uvec bits = (uvec)v, rounded = bits + 0x7fff + (bits >> 16 & 1);
  return (uvec)vec_select(vec_is_nan(v), vec_of(NAN), (vec)rounded) >> 16;
}

// Elements from `index` on, where `left` >= 1 remain in the run. Lanes past its end read as 0.
CPU_INLINE vec vec_read(const void *array, moe_dtype dtype, int64_t index, int64_t left) {
  switch ((moe_dtype)__builtin_expect(dtype, MOE_FLOAT32)) {
    case MOE_FLOAT32: {
      const float *from = (const float *)array + index;
      return __builtin_expect(left >= LANES, true) ? vec_load(from) : vec_load_part(from, (int)left);
    }
    case MOE_BFLOAT16: {
      const uint16_t *from = (const uint16_t *)array + index;
      return (vec)((left >= LANES ? uvec_load_halves(from) : uvec_load_some_halves(from, (int)left)) << 16);
    }
    case MOE_ANY_NON_FLOAT: break;
  }
  __builtin_unreachable();
}

CPU_INLINE void vec_write(void *array, moe_dtype dtype, int64_t index, int64_t left, vec v) {
  switch ((moe_dtype)__builtin_expect(dtype, MOE_FLOAT32)) {
    case MOE_FLOAT32:
      if (__builtin_expect(left >= LANES, true))
        vec_store((float *)array + index, v);
      else
        vec_store_part((float *)array + index, v, (int)left);
      return;
    case MOE_BFLOAT16:
      if (left >= LANES)
        uvec_store_halves((uint16_t *)array + index, round_to_bfloat16(v));
      else
        uvec_store_some_halves((uint16_t *)array + index, round_to_bfloat16(v), (int)left);
      return;
    case MOE_ANY_NON_FLOAT: break;
  }
  __builtin_unreachable();
}

// Asks for memory to be brought into the first-level cache, or only as far as the second. Any address will do.
CPU_INLINE void prefetch(const void *start, int bytes) {
  UNROLL for (int at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch((const char *)start + at, 0, 3);
}

CPU_INLINE void prefetch_far(const void *start, int bytes) {
  UNROLL for (int at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch((const char *)start + at, 0, 2);
}

// For a loop that walks through memory. The processor's own prefetcher stops at the end of each page.
CPU_INLINE void prefetch_stream(const void *position) {
  enum { BYTES_AHEAD = 1536 };
  __builtin_prefetch((const char *)position + BYTES_AHEAD);
}

// For a loop over rows that lie anywhere. The second-level cache can wait for more lines at once than the first. Past a
// row's first lines the processor follows by itself. Row -1 is none.
enum { PREFETCHED_ROWS = 16 };

CPU_INLINE void prefetch_row(const void *matrix, int64_t row, int64_t row_bytes) {
  if (!matrix || row < 0) return;
  const char *start = (const char *)matrix + row * row_bytes;
  UNROLL for (int at = 0; at < 8 * CACHE_LINE; at += CACHE_LINE) {
    if (at >= row_bytes) break;
    __builtin_prefetch(start + at, 0, 2);
  }
}

// array[index...] += v
CPU_INLINE void vec_add_to(float *array, int64_t index, int64_t left, vec v) {
  vec_write(array, MOE_FLOAT32, index, left, vec_read(array, MOE_FLOAT32, index, left) + v);
}

static inline void add_array(float *to, const float *from, int64_t count) {
  for (int64_t i = 0; i < count; i += LANES) vec_add_to(to, i, count - i, vec_read(from, MOE_FLOAT32, i, count - i));
}
