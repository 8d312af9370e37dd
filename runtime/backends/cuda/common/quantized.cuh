// Reading quantized rows, as moe/quantized_kernels.h lays them out.
#pragma once
#include "common/elements.cuh"
#include "moe/quantized_kernels.h"

// What the rows of a matrix share.
struct QuantizedLayout {
  moe_weight_encoding encoding;
  int inputs, scales, zero_points, bytes;

  static QuantizedLayout of(moe_weight_encoding encoding, int64_t inputs) {
    moe_row_layout layout = moe_layout_of_row(encoding, inputs);
    return {encoding, int(inputs), int(layout.scales), int(layout.zero_points), int(layout.bytes)};
  }

  // N weights from `column`, a multiple of N, on. Those past the row's end are zeros.
  template <int N>
  INLINE Pack<float, N> read(const void *row, int column) const {
    static_assert(MOE_WEIGHT_BLOCK / 2 % N == 0);
    Pack<float, N> values = {};
    if (column >= inputs) return values;
    const uint8_t *start = static_cast<const uint8_t *>(row);
    unsigned block = unsigned(column) / MOE_WEIGHT_BLOCK, shift = 0, mask = 255, at = column;
    if (moe_code_bits(encoding) == 4) at = block * 16 + at % 16, shift = column & 16 ? 4 : 0, mask = 15;
    Pack<uint32_t, N / 4> words = load_whole(reinterpret_cast<const Pack<uint32_t, N / 4> *>(start + at));
    auto code = [&](int i) { return words[i / 4] >> (i % 4 * 8 + shift) & mask; };
    auto fill = [&](auto value) {
#pragma unroll
      for (int i = 0; i < N; i++) values[i] = column + i < inputs ? value(code(i)) : 0;
    };
    float scale = scale_of(start + scales, block);
    switch (encoding) {
      case MOE_INT8: fill([&](unsigned q) { return scale * (int(q ^ 128) - 128); }); break;
      case MOE_INT4: {
        float zero_point = start[zero_points + block] * 0.0625f;
        fill([&](unsigned q) { return scale * (q - zero_point); });
      } break;
      case MOE_MXFP4: fill([&](unsigned q) { return scale * small_float<4, 1, 1>(q); }); break;
      case MOE_FP8:
      case MOE_FP8_32:
        fill([&](unsigned q) { return (q & 127) == 127 ? NAN : scale * small_float<8, 3, 7>(q); });
        break;
      case MOE_UNQUANTIZED: break;
    }
    return values;
  }

 private:
  INLINE float scale_of(const uint8_t *all, unsigned block) const {
    switch (encoding) {
      case MOE_MXFP4: return __uint_as_float(all[block] << 23 | (all[block] % 255 == 0) << 22);
      case MOE_FP8: return reinterpret_cast<const float *>(all)[block / 4];
      case MOE_FP8_32: return reinterpret_cast<const float *>(all)[block];
      case MOE_INT8:
      case MOE_INT4:
      case MOE_UNQUANTIZED: break;
    }
    return float(reinterpret_cast<const bf16 *>(all)[block]);
  }

  // A sign, exponent bits with that bias, and kFraction more bits.
  template <int kWidth, int kFraction, int kBias>
  static INLINE float small_float(unsigned bits) {
    unsigned size = bits % (1u << (kWidth - 1));
    float value = size >> kFraction ? __uint_as_float((size << (23 - kFraction)) + ((127 - kBias) << 23))
                                    : size * (1.f / (1 << (kBias + kFraction - 1)));
    return bits >> (kWidth - 1) ? -value : value;
  }
};
