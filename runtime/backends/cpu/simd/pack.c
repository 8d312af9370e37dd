// Copies of matrices that widen, transpose or round on the way.
#include "matmul.h"
#include "pairs.h"

// A block of `stored` rows of `length` elements, each LANES at most.
CPU_INLINE void transpose_block(float *to, int64_t to_ld, const void *from, moe_dtype dtype, int64_t ld, int64_t stored,
                                int64_t length) {
  vec block[LANES];
  UNROLL for (int r = 0; r < LANES; r++) block[r] = r < stored ? vec_read(from, dtype, r * ld, length) : vec_of(0);
  vec_transpose(block);
  UNROLL for (int r = 0; r < LANES; r++) {
    if (r < length) vec_store(to + r * to_ld, block[r]);
  }
}

CPU_INLINE void pack_transposed(float *to, int64_t to_ld, cpu_matrix from, moe_dtype dtype, int64_t rows,
                                int64_t columns) {
  for (int64_t c = 0; c < columns; c += LANES)
    for (int64_t r = 0; r < rows; r += LANES) {
      const void *corner = element_at(from.data, dtype, c * from.ld + r);
      if (columns - c >= LANES && rows - r >= LANES)
        transpose_block(to + r * to_ld + c, to_ld, corner, dtype, from.ld, LANES, LANES);
      else
        transpose_block(to + r * to_ld + c, to_ld, corner, dtype, from.ld, columns - c, rows - r);
    }
}

CPU_INLINE void pack_rows(float *to, int64_t to_ld, cpu_matrix from, moe_dtype dtype, int64_t rows, int64_t columns) {
  for (int64_t r = 0; r < rows; r++)
    pack_row(to + r * to_ld, element_at(from.data, dtype, r * from.ld), dtype, columns);
}

void cpu_pack(float *to, int64_t to_ld, cpu_matrix from, int64_t rows, int64_t columns) {
  if (from.transposed)
    WITH_FLOAT_TYPE(from.dtype, pack_transposed(to, to_ld, from, FLOAT_TYPE, rows, columns));
  else
    WITH_FLOAT_TYPE(from.dtype, pack_rows(to, to_ld, from, FLOAT_TYPE, rows, columns));
}

// ---- Pairs of bfloat16

// A block of `stored` <= LANES rows of `length` <= 2 * LANES elements.
CPU_INLINE void transpose_pairs(float *to, int64_t to_ld, const void *from, moe_dtype dtype, int64_t ld, int64_t stored,
                                int64_t length) {
  vec block[LANES];
  UNROLL for (int r = 0; r < LANES; r++) block[r] =
      r < stored ? (vec)read_pairs(from, dtype, r * ld, length) : vec_of(0);
  vec_transpose(block);
  UNROLL for (int64_t r = 0; r < LANES; r++) {
    if (2 * r < length) vec_store(to + r * to_ld, block[r]);
  }
}

CPU_INLINE void pack_transposed_pairs(float *to, int64_t to_ld, cpu_matrix from, moe_dtype dtype, int64_t rows,
                                      int64_t columns) {
  enum { STEP = 2 * LANES };
  for (int64_t c = 0; c < columns; c += LANES)
    for (int64_t r = 0; r < rows; r += STEP) {
      const void *corner = element_at(from.data, dtype, c * from.ld + r);
      if (columns - c >= LANES && rows - r >= STEP)
        transpose_pairs(to + r / 2 * to_ld + c, to_ld, corner, dtype, from.ld, LANES, STEP);
      else
        transpose_pairs(to + r / 2 * to_ld + c, to_ld, corner, dtype, from.ld, columns - c, rows - r);
    }
}

CPU_INLINE vec joined(vec low, vec high, moe_dtype dtype) {
  return (vec)(dtype == MOE_BFLOAT16 ? (uvec)low >> 16 | (uvec)high : round_across(low, high));
}

CPU_INLINE void join_rows(float *to, int64_t to_ld, cpu_matrix from, moe_dtype dtype, int64_t rows, int64_t columns) {
  for (int64_t r = 0; r < rows; r += 2, to += to_ld) {
    const void *low = element_at(from.data, dtype, r * from.ld), *high = element_at(low, dtype, from.ld);
    int64_t c = 0;
    for (; r + 1 < rows && c + LANES <= columns; c += LANES)
      vec_store(to + c, joined(vec_read(low, dtype, c, LANES), vec_read(high, dtype, c, LANES), dtype));
    for (; c < columns; c += LANES)
      vec_store(to + c, joined(vec_read(low, dtype, c, columns - c),
                               r + 1 < rows ? vec_read(high, dtype, c, columns - c) : vec_of(0), dtype));
  }
}

void cpu_pack_pairs_of_rows(float *to, int64_t to_ld, cpu_matrix from, int64_t rows, int64_t columns) {
  if (from.transposed)
    WITH_FLOAT_TYPE(from.dtype, pack_transposed_pairs(to, to_ld, from, FLOAT_TYPE, rows, columns));
  else
    WITH_FLOAT_TYPE(from.dtype, join_rows(to, to_ld, from, FLOAT_TYPE, rows, columns));
}

CPU_INLINE void join_columns(float *to, int64_t to_ld, cpu_matrix from, moe_dtype dtype, int64_t rows,
                             int64_t columns) {
  for (int64_t r = 0; r < rows; r++)
    for (int64_t c = 0; c < columns; c += 2 * (int64_t)LANES)
      vec_store(to + r * to_ld + c / 2, (vec)read_pairs(from.data, dtype, r * from.ld + c, columns - c));
}

void cpu_pack_pairs_of_columns(float *to, int64_t to_ld, cpu_matrix from, int64_t rows, int64_t columns) {
  WITH_FLOAT_TYPE(from.dtype, join_columns(to, to_ld, from, FLOAT_TYPE, rows, columns));
}

// ---- Back to a kernel's type

void cpu_unpack(void *to, moe_dtype dtype, int64_t to_ld, cpu_matrix from, int64_t rows, int64_t columns) {
  for (int64_t r = 0; r < rows; r++)
    for (int64_t c = 0; c < columns; c += LANES)
      vec_write(to, dtype, r * to_ld + c, columns - c, vec_read(from.data, MOE_FLOAT32, r * from.ld + c, columns - c));
}
