// The 8-bit floats of the Open Compute Project. Neither has an infinity.
#pragma once
#include <math.h>

// A sign, 4 bits of exponent with a bias of 7, and 3 of fraction.
static inline float moe_e4m3_to_float(unsigned char bits) {
  int exponent = bits >> 3 & 15, fraction = bits & 7;
  if (exponent == 15 && fraction == 7) return NAN;
  float size = (float)(exponent ? (8 + fraction) << (exponent - 1) : fraction) * 0x1p-9f;
  return bits >> 7 ? -size : size;
}

// A power of two, with a bias of 127.
static inline float moe_e8m0_to_float(unsigned char bits) { return bits == 255 ? NAN : ldexpf(1, bits - 127); }
