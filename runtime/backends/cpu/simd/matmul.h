// Matmuls on one thread: the core of the dense layers, attention and the experts.
#pragma once
#include "vector.h"

// A tile of the result is TILE_ROWS by PANEL, and lives in registers.
enum { TILE_ROWS = 6, TILE_VECTORS = REGISTERS / 8, PANEL = TILE_VECTORS * LANES };

// Element (r, c) is data[transposed ? c * ld + r : r * ld + c].
typedef struct {
  const void *data;
  moe_dtype dtype;
  int64_t ld;
  bool transposed;
} cpu_matrix;

static inline cpu_matrix matrix_of(const float *data, int64_t ld) { return (cpu_matrix){data, MOE_FLOAT32, ld, false}; }

static inline cpu_matrix matrix_transposed(cpu_matrix matrix) {
  matrix.transposed = !matrix.transposed;
  return matrix;
}

// The part from element (row, column) on.
static inline cpu_matrix matrix_from(cpu_matrix matrix, int64_t row, int64_t column) {
  int64_t offset = matrix.transposed ? column * matrix.ld + row : row * matrix.ld + column;
  matrix.data = element_at(matrix.data, matrix.dtype, offset);
  return matrix;
}

// A stride for a buffer's rows: an odd number of cache lines, so that a column is spread over all of a cache's sets.
static inline int64_t padded_stride(int64_t columns) { return (ceil_div(columns, 16) | 1) * 16; }

// out [m, n] = a [m, k] * b [k, n] + bias [n] + out
typedef struct {
  int64_t m, n, k;
  cpu_matrix a;  // float32, or with `in_pairs` either type.
  cpu_matrix b;
  const void *bias;  // May be NULL. Has b's type.
  float *out;
  int64_t out_ld;
  bool accumulate;  // Whether the old `out` is added.
  bool b_goes_on;   // A hint: the columns after b's last will be multiplied soon.
  bool in_pairs;    // Rounds a and b to bfloat16, and multiplies two at a time. Only where `multiplies_pairs`.
} cpu_matmul;

// Whether a kernel whose activations have this type uses the processor's bfloat16 instructions.
static inline bool multiplies_pairs(moe_dtype dtype) { return dtype == MOE_BFLOAT16 && cpu_uses_bfloat16; }

// A transposed `a` takes a cache line for each step, and a narrow panel is so deep that those crowd it out of the
// first-level cache. So if many panels will pass over `a`, it is turned first.
static inline bool turns_left_side(int64_t n, int64_t k) { return PANEL < 64 && k > 128 && n >= 128; }

// `a` is read once for each panel of b, so it should fit the second-level cache (matmul.c).
void cpu_multiply(const cpu_matmul *matmul) PER_ISA(cpu_multiply);

// The same for a few rows times a transposed b, which is read once and never copied (matmul_streams.c).
enum { MAX_STREAMED = 8 };  // With more rows, transposing b pays.
void cpu_multiply_streams(const cpu_matmul *matmul) PER_ISA(cpu_multiply_streams);

// Copies a matrix to float32 rows, each filled up with zeros to a whole number of vectors (pack.c).
void cpu_pack(float *to, int64_t to_ld, cpu_matrix from, int64_t rows, int64_t columns) PER_ISA(cpu_pack);

// The same as pairs of bfloat16, in elements of a float's size. Row r of the copy has rows 2 r and 2 r + 1, and an odd
// last row is paired with zeros.
void cpu_pack_pairs_of_rows(float *to, int64_t to_ld, cpu_matrix from, int64_t rows, int64_t columns)
    PER_ISA(cpu_pack_pairs_of_rows);

// The same with pairs of columns, from a matrix that is not transposed.
void cpu_pack_pairs_of_columns(float *to, int64_t to_ld, cpu_matrix from, int64_t rows, int64_t columns)
    PER_ISA(cpu_pack_pairs_of_columns);

// cpu_pack for one contiguous row.
CPU_INLINE void pack_row(float *to, const void *from, moe_dtype dtype, int64_t columns) {
  int64_t c = 0;
  for (; c + PANEL <= columns; c += PANEL) {
    UNROLL for (int v = 0; v < PANEL; v += LANES) vec_store(to + c + v, vec_read(from, dtype, c + v, LANES));
  }
  for (; c < columns; c += LANES) vec_store(to + c, vec_read(from, dtype, c, columns - c));
}

// Copies float32 rows to rows of either float type.
void cpu_unpack(void *to, moe_dtype dtype, int64_t to_ld, cpu_matrix from, int64_t rows, int64_t columns)
    PER_ISA(cpu_unpack);
