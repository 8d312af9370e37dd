// Stand-in for bfloat16: storage and conversions. Arithmetic is done in float.
#pragma once
#include "emulator/device.h"

struct __nv_bfloat16 {
  uint16_t bits;

  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float value) {  // To nearest, ties to even.
    uint32_t wide = __float_as_uint(value);
    bool unwritten = wide >> 16 == emu::kUnwritten;
    bits = unwritten ? emu::kUnwritten : value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return __uint_as_float(uint32_t{bits} << 16); }
};

struct alignas(4) __nv_bfloat162 {
  __nv_bfloat16 x, y;
};

inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) { return {__nv_bfloat16(x), __nv_bfloat16(y)}; }
