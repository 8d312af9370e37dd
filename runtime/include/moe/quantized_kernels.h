// How quantized weights lie in memory and in files, and the kernels for them alone. kernels.h has the rules.
//
// A matrix [outputs, inputs] is its rows in turn, and each row holds its own scales, so any run of rows is a run of
// bytes. A row is cut into blocks of 32 weights, the last filled up with zeros. It has all the blocks' codes, then the
// scales, then the zero points, and then zeros up to a multiple of 16 bytes.
//
//   encoding  code q           scale s                    weight
//   INT8      a signed byte    bfloat16 for each block    s * q
//   INT4      4 bits, 0 to 15  bfloat16 for each block    s * (q - z / 16), with a byte z for each block
//   MXFP4     E2M1             E8M0 for each block        s * q
//   FP8       E4M3             float32 for every four     s * q
//   FP8_32    E4M3             float32 for each block     s * q
//
// Byte j of a block of 4-bit codes has code j in its low half, and code j + 16 in its high half. Rows are aligned to
// 2 bytes on a host, and to 16 on other devices.
#pragma once
#include <string.h>

#include "moe/expert_kernels.h"
#include "moe/philox.h"

enum { MOE_WEIGHT_BLOCK = 32, MOE_WEIGHT_ENCODINGS = MOE_FP8_32 + 1 };

// In bytes from the start of a row.
typedef struct {
  int64_t scales, zero_points, bytes;
} moe_row_layout;

MOE_PORTABLE int moe_code_bits(moe_weight_encoding encoding) {
  return encoding == MOE_INT4 || encoding == MOE_MXFP4 ? 4 : 8;
}

// For a quantized encoding.
MOE_PORTABLE moe_row_layout moe_layout_of_row(moe_weight_encoding encoding, int64_t inputs) {
  int64_t blocks = (inputs + MOE_WEIGHT_BLOCK - 1) / MOE_WEIGHT_BLOCK, scale_bytes = 0;
  switch (encoding) {
    case MOE_INT8:
    case MOE_INT4: scale_bytes = 2 * blocks; break;
    case MOE_MXFP4: scale_bytes = blocks; break;
    case MOE_FP8: scale_bytes = (blocks + 3) / 4 * 4; break;
    case MOE_FP8_32: scale_bytes = 4 * blocks; break;
    case MOE_UNQUANTIZED: break;
  }
  moe_row_layout layout;
  layout.scales = blocks * (MOE_WEIGHT_BLOCK / 8) * moe_code_bits(encoding);
  layout.zero_points = layout.scales + scale_bytes;
  layout.bytes = (layout.zero_points + (encoding == MOE_INT4 ? blocks : 0) + 15) / 16 * 16;
  return layout;
}

// out [rows, outputs] = in [rows, inputs] * weight^T + bias. With `backward`, out [rows, inputs] = in [rows, outputs] *
// weight, and there is no bias. inputs, outputs >= 1, and rows < 2^31.
typedef struct {
  int64_t rows, inputs, outputs;
  moe_weight_format format;  // Quantized. Its `dtype` is also that of `in` and `out`.
  bool backward;
  const void *weight, *bias;  // `bias` may be NULL.
  const void *in;
  void *out;
} moe_quantized_linear_args;

// Between quantized rows and their values [rows, inputs], of the format's `dtype`. inputs >= 1.
typedef struct {
  int64_t rows, inputs;
  moe_weight_format format;
  void *weight, *values;
} moe_dequantize_args;

// A run of experts whose cached weights are on the device. See `next_experts` in backend.h.
typedef struct {
  int64_t first, end;
  void *weights[MOE_MAX_PROJECTIONS + 1];  // Not for a host, where weights never move: those of expert `first`.
  int64_t ahead;                           // The runtime's own.
} moe_expert_run;
