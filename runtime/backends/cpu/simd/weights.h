// Matmuls by weights in any encoding, on one thread.
#pragma once
#include "matmul.h"

// The part of a matrix [outputs, inputs] from the start of some row, and column `first_input`, on.
typedef struct {
  const void *data;
  moe_weight_format format;
  int64_t inputs;
  int64_t first_input;  // A multiple of MOE_WEIGHT_BLOCK.
} cpu_weights;

static inline int64_t weight_row_bytes(cpu_weights w) {
  return w.format.encoding == MOE_UNQUANTIZED ? w.inputs * (int64_t)moe_dtype_size(w.format.dtype)
                                              : moe_layout_of_row(w.format.encoding, w.inputs).bytes;
}

static inline cpu_weights weights_from(cpu_weights w, int64_t output, int64_t input) {
  w.data = (const char *)w.data + output * weight_row_bytes(w);
  w.first_input += input;
  return w;
}

// Of one block's codes.
CPU_INLINE int64_t block_bytes(moe_weight_encoding codes) {
  return (int64_t)MOE_WEIGHT_BLOCK / 8 * moe_code_bits(codes);
}

CPU_INLINE vec to_floats(ivec v) { return __builtin_convertvector(v, vec); }

// A whole vector of bytes may not be there, but one that ends with them is: the row's codes come before.
CPU_INLINE ivec read_bytes(const uint8_t *from, int64_t left) {
  if (left >= LANES) return ivec_load_bytes(from);
  int32_t lanes[2 * LANES] = {0};
  ivec ending = ivec_load_bytes(from + left - LANES), wanted;
  memcpy(lanes, &ending, sizeof ending);
  memcpy(&wanted, lanes + LANES - left, sizeof wanted);
  return wanted;
}

// The scale at which a block's largest input becomes the integer `top`. It is never too small to be inverted.
CPU_INLINE float scale_of_block(const float *values, float top) {
  vec largest = vec_of(0);
  UNROLL for (int i = 0; i < MOE_WEIGHT_BLOCK; i += LANES) largest = vec_max(largest, vec_abs(vec_load(values + i)));
  const float scale = vec_largest(largest) / top;
  return scale > 1e-30f ? scale : 1e-30f;
}

// With no more rows than this, quantized weights go from memory to registers, and are never written as floats.
enum { MAX_STREAMED_QUANTIZED = 8 };

// cpu_multiply with the weights as b: transposed, as a layer applies them, or else as they are stored (quantized.c).
void cpu_multiply_quantized(const cpu_matmul *matmul, cpu_weights w, bool transposed) PER_ISA(cpu_multiply_quantized);

// Whether the left side may be rounded to integers. Beside bfloat16's own rounding, that loses little.
static inline bool multiplies_integers(moe_weight_format format) {
  return format.dtype == MOE_BFLOAT16 && (format.encoding == MOE_INT4 || format.encoding == MOE_INT8);
}

// Whether that is also the fastest way for more than MAX_STREAMED_QUANTIZED rows.
static inline bool has_integer_tiles(moe_weight_format format) {
#ifdef HAS_INTEGER_TILES
  return multiplies_integers(format) && !multiplies_pairs(format.dtype);
#else
  return false;
#endif
}

// A few rows times transposed weights, in integers, over the whole blocks (integer_streams.c).
void cpu_stream_integers(const cpu_matmul *matmul, cpu_weights w) PER_ISA(cpu_stream_integers);

// The same for more rows. It does nothing and returns false unless `has_integer_tiles` (integer_tiles.c).
bool cpu_multiply_integer_tiles(const cpu_matmul *matmul, cpu_weights w) PER_ISA(cpu_multiply_integer_tiles);

// The type of a left side that `multiply_by_weights` reads with no further copy.
static inline moe_dtype left_type(moe_weight_format format) {
  return format.encoding == MOE_UNQUANTIZED && multiplies_pairs(format.dtype) ? MOE_BFLOAT16 : MOE_FLOAT32;
}

// The same in any encoding. The bias has the format's type.
static inline void multiply_by_weights(cpu_weights w, bool transposed, cpu_matmul matmul) {
  matmul.in_pairs = multiplies_pairs(w.format.dtype);
  if (w.format.encoding != MOE_UNQUANTIZED) {
    cpu_multiply_quantized(&matmul, w, transposed);
    return;
  }
  matmul.b = (cpu_matrix){element_at(w.data, w.format.dtype, w.first_input), w.format.dtype, w.inputs, transposed};
  cpu_multiply(&matmul);
}

// Quantized weights as float32 rows, each filled up to a whole number of blocks.
void cpu_widen_weights(float *to, int64_t to_ld, cpu_weights w, int64_t rows, int64_t columns)
    PER_ISA(cpu_widen_weights);
