// Weights in every encoding. Cached ones are read where they lie, since this device is a host.
#include "reference.h"

// A sign, then the exponent, then `fraction_bits`.
static double small_float(int bits, int width, int fraction_bits, int bias) {
  int fraction = bits % (1 << fraction_bits), exponent = bits % (1 << (width - 1)) >> fraction_bits;
  double size = exponent ? ldexp(1 + ldexp(fraction, -fraction_bits), exponent - bias)
                         : ldexp(fraction, 1 - bias - fraction_bits);
  return bits >> (width - 1) ? -size : size;
}

static double quantized_at(const uint8_t *row, moe_weight_encoding encoding, int64_t i, int64_t inputs) {
  const moe_row_layout layout = moe_layout_of_row(encoding, inputs);
  const int64_t block = i / 32;
  const uint8_t *scales = row + layout.scales;
  const int code = moe_code_bits(encoding) == 8 ? row[i] : row[block * 16 + i % 16] >> (i % 32 / 16 * 4) & 15;
  float scale;
  switch (encoding) {
    case MOE_INT8: return load(scales, MOE_BFLOAT16, block) * (code < 128 ? code : code - 256);
    case MOE_INT4: return load(scales, MOE_BFLOAT16, block) * (code - row[layout.zero_points + block] / 16.0);
    case MOE_MXFP4: return scales[block] == 255 ? NAN : ldexp(small_float(code, 4, 1, 1), scales[block] - 127);
    case MOE_FP8:
    case MOE_FP8_32:
      memcpy(&scale, scales + (encoding == MOE_FP8 ? i / 128 : block) * 4, sizeof scale);
      return code % 128 == 127 ? NAN : scale * small_float(code, 8, 3, 7);
    case MOE_UNQUANTIZED: break;
  }
  __builtin_trap();
}

double weight_at(moe_projection map, moe_weight_format format, int64_t expert, int64_t output, int64_t input,
                 int64_t inputs) {
  const uint8_t *matrix =
      (const uint8_t *)map.weight + expert * map.weight_stride * (int64_t)moe_dtype_size(format.dtype);
  if (format.encoding == MOE_UNQUANTIZED) return load(matrix, format.dtype, output * inputs + input);
  return quantized_at(matrix + output * moe_layout_of_row(format.encoding, inputs).bytes, format.encoding, input,
                      inputs);
}

moe_result reference_quantized_linear(moe_stream *stream, const moe_quantized_linear_args *args) {
  const moe_projection map = {.weight = (void *)args->weight};
  const moe_dtype dtype = args->format.dtype;
  const int64_t depth = args->backward ? args->outputs : args->inputs,
                width = args->backward ? args->inputs : args->outputs;
  for (int64_t at = 0; at < args->rows * width; at++) {
    int64_t row = at / width, column = at % width;
    double sum = args->bias ? load(args->bias, dtype, column) : 0;
    for (int64_t d = 0; d < depth; d++)
      sum += load(args->in, dtype, row * depth + d) *
             weight_at(map, args->format, 0, args->backward ? d : column, args->backward ? column : d, args->inputs);
    store(args->out, dtype, at, sum);
  }
  return NULL;
}

moe_result reference_dequantize(moe_stream *stream, const moe_dequantize_args *args) {
  const moe_projection map = {.weight = args->weight};
  for (int64_t at = 0; at < args->rows * args->inputs; at++)
    store(args->values, args->format.dtype, at,
          weight_at(map, args->format, 0, at / args->inputs, at % args->inputs, args->inputs));
  return NULL;
}
