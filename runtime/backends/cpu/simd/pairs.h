// Arithmetic on bfloat16, two neighbours to a lane with the first in the low half. Where the instruction set has no
// primitives for it, plain ones take their place, so that the code above them can be tested on any processor.
#pragma once
#include "vector.h"

#ifndef HAS_DOT_PAIRS

// sums + a.low * b.low + a.high * b.high
CPU_INLINE vec vec_dot_pairs(vec sums, uvec a, uvec b) {
  return sums + (vec)(a & 0xffff0000) * (vec)(b & 0xffff0000) + (vec)(a << 16) * (vec)(b << 16);
}

#endif
#ifndef HAS_ROUND_PAIRS

// The lanes of `first` and then those of `second`, rounded.
CPU_INLINE uvec round_along(vec first, vec second) {
  uint16_t halves[2 * LANES];
  uvec pairs;
  uvec_store_halves(halves, round_to_bfloat16(first));
  uvec_store_halves(halves + LANES, round_to_bfloat16(second));
  memcpy(&pairs, halves, sizeof pairs);
  return pairs;
}

// Each lane of `low` with the same lane of `high`, rounded.
CPU_INLINE uvec round_across(vec low, vec high) { return round_to_bfloat16(low) | round_to_bfloat16(high) << 16; }

#endif

// By its bits, as it may be a pair.
CPU_INLINE vec in_every_lane(const float *element) {
  uint32_t bits = 0;
  memcpy(&bits, element, sizeof bits);
  return (vec)((uvec){0} + bits);
}

// sums + a * b, where the lanes are floats or pairs.
CPU_INLINE vec multiply_add(vec sums, vec a, vec b, bool in_pairs) {
  return in_pairs ? vec_dot_pairs(sums, (uvec)a, (uvec)b) : sums + a * b;
}

// LANES pairs of elements from `index` on, where `left` >= 1 remain in the run. Elements past its end read as 0.
CPU_INLINE uvec read_pairs(const void *array, moe_dtype dtype, int64_t index, int64_t left) {
  if (dtype == MOE_BFLOAT16 && __builtin_expect(left >= 2 * (int64_t)LANES, true))
    return (uvec)vec_load(element_at(array, dtype, index));
  return round_along(vec_read(array, dtype, index, left),
                     left > LANES ? vec_read(array, dtype, index + LANES, left - LANES) : vec_of(0));
}
