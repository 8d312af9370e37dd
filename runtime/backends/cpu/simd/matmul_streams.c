// Dot products, for a few rows times weights stored [n, k]. Reading the weights is the whole cost, and memory gives
// most to several long streams at once: so the columns are cut into bands, and a tile takes one column from each.
#include "matmul.h"
#include "pairs.h"

enum {
  STREAM_ROWS = 4,
  STREAMS = REGISTERS / 8,
  BYTES_AHEAD = 4096 / STREAMS,
};

// Constants, for each of which the loops are compiled.
typedef struct {
  moe_dtype a, b;
  bool in_pairs;
} operands;

CPU_INLINE vec read_step(const void *array, moe_dtype dtype, bool in_pairs, int64_t index, int64_t left) {
  return in_pairs ? (vec)read_pairs(array, dtype, index, left) : vec_read(array, dtype, index, left);
}

CPU_INLINE void stream_step(vec sums[][STREAMS], const cpu_matrix *a, const void **b, operands types, int64_t i,
                            int64_t left, int height) {
  vec rows[STREAM_ROWS];
  UNROLL for (int r = 0; r < height; r++) rows[r] = read_step(a->data, types.a, types.in_pairs, r * a->ld + i, left);
  UNROLL for (int s = 0; s < STREAMS; s++) {
    prefetch_far((const char *)element_at(b[s], types.b, i) + BYTES_AHEAD, CACHE_LINE);
    vec weights = read_step(b[s], types.b, types.in_pairs, i, left);
    UNROLL for (int r = 0; r < height; r++) sums[r][s] = multiply_add(sums[r][s], rows[r], weights, types.in_pairs);
  }
}

CPU_INLINE void stream_tile(const cpu_matmul *p, operands types, int64_t row, int64_t column, int64_t band,
                            int height) {
  const cpu_matrix a = matrix_from(p->a, row, 0);
  const void *b[STREAMS];
  vec sums[STREAM_ROWS][STREAMS];
  UNROLL for (int s = 0; s < STREAMS; s++) {
    b[s] = element_at(p->b.data, types.b, min64(column + s * band, p->n - 1) * p->b.ld);
    UNROLL for (int r = 0; r < height; r++) sums[r][s] = vec_of(0);
  }
  const int64_t step = types.in_pairs ? 2 * LANES : LANES;
  int64_t i = 0;
  for (; i + step <= p->k; i += step) stream_step(sums, &a, b, types, i, step, height);
  if (i < p->k) stream_step(sums, &a, b, types, i, p->k - i, height);
  UNROLL for (int s = 0; s < STREAMS; s++, column += band) {
    if (column >= p->n) break;
    float bias = p->bias ? read_real(p->bias, types.b, column) : 0;
    UNROLL for (int r = 0; r < height; r++) {
      float *out = p->out + (row + r) * p->out_ld + column;
      *out = vec_sum(sums[r][s]) + bias + (p->accumulate ? *out : 0);
    }
  }
}

CPU_INLINE void stream_weights(const cpu_matmul *p, operands types) {
  for (int64_t column = 0, band = ceil_div(p->n, STREAMS); column < band; column++) {
    int64_t row = 0;
    for (; row + STREAM_ROWS <= p->m; row += STREAM_ROWS) stream_tile(p, types, row, column, band, STREAM_ROWS);
    for (; row + 2 <= p->m; row += 2) stream_tile(p, types, row, column, band, 2);
    if (row < p->m) stream_tile(p, types, row, column, band, 1);
  }
}

void cpu_multiply_streams(const cpu_matmul *matmul) {
  if (matmul->in_pairs)
    WITH_FLOAT_TYPE(matmul->a.dtype, stream_weights(matmul, ((operands){FLOAT_TYPE, MOE_BFLOAT16, true})));
  else
    WITH_FLOAT_TYPE(matmul->b.dtype, stream_weights(matmul, ((operands){MOE_FLOAT32, FLOAT_TYPE, false})));
}
