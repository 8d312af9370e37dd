// One thread's matmul. b is packed a panel at a time, just before every row of a passes over it; a is read
// where it lies, an element at a time, and so is packed only to make pairs of bfloat16. Such a pair goes through the
// tiles as if it were one float.
#include "matmul.h"

#include "pairs.h"
#include "panel.h"

// ---- Outer products: at each step, a tile in registers gains a column of a times a row of the panel.

enum {
  FEW_ROWS = 24,                         // With no more rows in a, copying b costs more than it saves.
  LEG = PANEL >= 64 ? 8 : 16,            // Steps between two requests for a piece.
  STEPS_UNROLLED = PANEL >= 64 ? 1 : 4,  // A narrow tile's step is short beside the loop around it.
};

typedef struct {
  vec sums[TILE_ROWS][TILE_VECTORS];
  const float *a[TILE_ROWS], *b;
  int64_t a_offset;
  bool in_pairs;
} tile;

CPU_INLINE void take_steps(tile *t, const panel_matmul *p, int64_t steps, int height, int vectors) {
#pragma GCC unroll STEPS_UNROLLED
  for (; steps > 0; steps--, t->a_offset += p->a_step, t->b += p->b_ld) {
    vec panel_row[TILE_VECTORS];
    UNROLL for (int64_t v = 0; v < vectors; v++) panel_row[v] = vec_load(t->b + v * LANES);
    UNROLL for (int r = 0; r < height; r++) {
      const vec a = t->in_pairs ? in_every_lane(t->a[r] + t->a_offset) : vec_of(t->a[r][t->a_offset]);
      UNROLL for (int64_t v = 0; v < vectors; v++) t->sums[r][v] =
          multiply_add(t->sums[r][v], a, panel_row[v], t->in_pairs);
    }
  }
}

// Asks for this tile's part of `out`, the next tile's of a, and the next panel. Returns the steps left to take.
CPU_INLINE int64_t take_steps_fetching(tile *t, panel_matmul *p, const float *out) {
  int64_t left = p->k;
  for (int r = 0; p->is_first_pass && r < TILE_ROWS && left >= LEG; r++, left -= LEG, out += p->out_ld) {
    prefetch(out, PANEL * sizeof(float));
    if (p->a_step == 1) prefetch(t->a[0] + (TILE_ROWS + r) * p->a_row_stride, PIECE);
    take_steps(t, p, LEG, TILE_ROWS, TILE_VECTORS);
  }
  for (; p->wanted < p->wanted_end && left >= LEG; left -= LEG) {
    prefetch_far(*p->wanted++, PIECE);
    take_steps(t, p, LEG, TILE_ROWS, TILE_VECTORS);
  }
  return left;
}

CPU_INLINE void store_tile(const tile *t, float *out, int64_t ld, int64_t rows, int64_t columns, int height,
                           int vectors, bool accumulate) {
  UNROLL for (int r = 0; r < height; r++, out += ld) {
    UNROLL for (int64_t v = 0; v < vectors; v++) {
      int64_t at = v * LANES, left = v == vectors - 1 ? columns - at : LANES;
      if (r < rows && accumulate) vec_add_to(out, at, left, t->sums[r][v]);
      if (r < rows && !accumulate) vec_write(out, MOE_FLOAT32, at, left, t->sums[r][v]);
    }
  }
}

// `rows` by `columns` of the result, in `height` by `vectors` registers. Spare rows repeat the last one.
CPU_INLINE void multiply_tile(panel_matmul *p, int64_t row, int64_t rows, int64_t columns, int height, int vectors,
                              bool fetches, bool in_pairs) {
  float *out = p->out + row * p->out_ld;
  tile t;
  t.a[0] = p->a + row * p->a_row_stride;
  t.b = p->b;
  t.a_offset = 0;
  t.in_pairs = in_pairs;
  UNROLL for (int r = 0; r < height; r++) {
    if (r > 0) t.a[r] = t.a[r - 1] + (r < rows ? p->a_row_stride : 0);
    UNROLL for (int64_t v = 0; v < vectors; v++) t.sums[r][v] = vec_load(p->bias + v * LANES);
  }
  take_steps(&t, p, fetches ? take_steps_fetching(&t, p, out) : p->k, height, vectors);
  if (p->accumulate)
    store_tile(&t, out, p->out_ld, rows, columns, height, vectors, true);
  else
    store_tile(&t, out, p->out_ld, rows, columns, height, vectors, false);
}

CPU_INLINE void multiply_narrow(const panel_matmul *panel, int64_t row, int vectors, bool in_pairs) {
  for (panel_matmul p = *panel; row < p.m; row += TILE_ROWS)
    multiply_tile(&p, row, p.m - row, p.n, TILE_ROWS, vectors, false, in_pairs);
}

CPU_INLINE void multiply_edge_as(const panel_matmul *p, int64_t row, bool in_pairs) {
  if (p->n <= LANES)
    multiply_narrow(p, row, 1, in_pairs);
  else if (p->n > PANEL - LANES)
    multiply_narrow(p, row, TILE_VECTORS, in_pairs);
  else if (p->n - LANES <= LANES)
    multiply_narrow(p, row, 2, in_pairs);
  else
    multiply_narrow(p, row, TILE_VECTORS - 1, in_pairs);
}

static __attribute__((noinline)) void multiply_edge(const panel_matmul *p, int64_t row, bool in_pairs) {
  if (in_pairs)
    multiply_edge_as(p, row, true);
  else
    multiply_edge_as(p, row, false);
}

CPU_INLINE void multiply_panel_as(const panel_matmul *panel, bool in_pairs) {
  panel_matmul p = *panel;
  int64_t row = 0;
  for (; row + TILE_ROWS <= p.m; row += TILE_ROWS)
    multiply_tile(&p, row, TILE_ROWS, PANEL, TILE_ROWS, TILE_VECTORS, true, in_pairs);
  for (; row + 2 <= p.m; row += 2) multiply_tile(&p, row, 2, PANEL, 2, TILE_VECTORS, false, in_pairs);
  if (row < p.m) multiply_edge(panel, row, in_pairs);
}

static __attribute__((noinline)) void multiply_panel(const panel_matmul *panel) { multiply_panel_as(panel, false); }
static __attribute__((noinline)) void multiply_panel_of_pairs(const panel_matmul *panel) {
  multiply_panel_as(panel, true);
}

// The rows of b in a panel.
static int64_t panel_depth(const cpu_matmul *matmul) { return matmul->in_pairs ? 2 * DEPTH : DEPTH; }

// Lists the pieces of the panel after this one, and returns the list's end.
static const char **list_next_panel(const char **pieces, const cpu_matmul *matmul, int64_t depth, int64_t column) {
  const cpu_matrix b = matmul->b;
  bool wraps = depth + panel_depth(matmul) >= matmul->k;
  if (wraps && column + PANEL >= matmul->n && !matmul->b_goes_on) return pieces;
  depth = wraps ? 0 : depth + panel_depth(matmul);
  int64_t k = min64(panel_depth(matmul), matmul->k - depth), size = (int64_t)moe_dtype_size(b.dtype);
  const char *row = matrix_from(b, depth, wraps ? column + PANEL : column).data;
  for (int64_t r = 0; r < (b.transposed ? PANEL : k); r++, row += b.ld * size)
    for (int64_t at = 0; at < (b.transposed ? k : PANEL) * size; at += PIECE) *pieces++ = row + at;
  return pieces;
}

// Packing is for widening, transposing, or a stride that would crowd a panel into a few of the cache's sets.
static bool is_readable_in_place(cpu_matrix b, int64_t rows) {
  return b.dtype == MOE_FLOAT32 && !b.transposed && (rows <= FEW_ROWS || b.ld <= PANEL || b.ld == padded_stride(b.ld));
}

// With `in_pairs`, a holds pairs already.
static void multiply_by_panels(const cpu_matmul *matmul) {
  static const float no_bias[PANEL];
  _Alignas(CACHE_LINE) float packed[DEPTH * PANEL], bias[PANEL];
  const char *pieces[2 * DEPTH];
  const cpu_matrix a = matmul->a, b = matmul->b;
  const bool in_pairs = matmul->in_pairs, readable = !in_pairs && is_readable_in_place(b, matmul->m);
  panel_matmul p = {.m = matmul->m, .out_ld = matmul->out_ld};
  p.a_row_stride = a.transposed ? 1 : a.ld;
  p.a_step = a.transposed ? a.ld : 1;
  for (int64_t column = 0; column < matmul->n; column += PANEL) {
    p.n = min64(PANEL, matmul->n - column);
    p.out = matmul->out + column;
    if (matmul->bias) cpu_pack(bias, 0, matrix_from((cpu_matrix){matmul->bias, b.dtype, 0, false}, 0, column), 1, p.n);
    for (int64_t depth = 0; depth == 0 || depth < matmul->k; depth += panel_depth(matmul)) {
      cpu_matrix panel = matrix_from(b, depth, column);
      const int64_t rows = min64(panel_depth(matmul), matmul->k - depth);
      if (!readable || p.n % LANES) {
        (in_pairs ? cpu_pack_pairs_of_rows : cpu_pack)(packed, round_up(p.n, LANES), panel, rows, p.n);
        panel = matrix_of(packed, round_up(p.n, LANES));
      }
      p.k = in_pairs ? ceil_div(rows, 2) : rows;
      p.a = matrix_from(a, 0, in_pairs ? depth / 2 : depth).data;
      p.b = panel.data;
      p.b_ld = panel.ld;
      p.bias = matmul->bias && depth == 0 ? bias : no_bias;
      p.accumulate = matmul->accumulate || depth > 0;
      p.is_first_pass = depth == 0;
      p.wanted = pieces;
      p.wanted_end = p.n < PANEL ? pieces : list_next_panel(pieces, matmul, depth, column);
      const int64_t done = in_pairs && cpu_amx != CPU_AMX_OFF ? cpu_multiply_with_amx(&p) : 0;
      if (done > 0 || p.n < PANEL)
        multiply_edge(&p, done, in_pairs);
      else
        (in_pairs ? multiply_panel_of_pairs : multiply_panel)(&p);
    }
  }
}

// `rows` of the result from `row` on, summed over `steps` of the depth from `depth` on.
static cpu_matmul block_of(const cpu_matmul *matmul, int64_t row, int64_t rows, int64_t depth, int64_t steps) {
  cpu_matmul block = *matmul;
  block.m = min64(rows, matmul->m - row);
  block.k = min64(steps, matmul->k - depth);
  block.a = matrix_from(matmul->a, row, depth);
  block.b = matrix_from(matmul->b, depth, 0);
  block.out += row * matmul->out_ld;
  block.bias = depth == 0 ? matmul->bias : NULL;
  block.accumulate |= depth > 0;
  return block;
}

enum { TURNED_ROWS = 16 * TILE_ROWS, TURNED_LD = DEPTH + 16 };

static __attribute__((noinline)) void multiply_turned(const cpu_matmul *matmul) {
  _Alignas(CACHE_LINE) float turned[TURNED_ROWS * TURNED_LD];
  const int64_t height = even_piece(matmul->m, TURNED_ROWS, TILE_ROWS);
  for (int64_t row = 0; row < matmul->m; row += height)
    for (int64_t depth = 0; depth < matmul->k; depth += DEPTH) {
      cpu_matmul block = block_of(matmul, row, height, depth, DEPTH);
      cpu_pack(turned, TURNED_LD, block.a, block.m, block.k);
      block.a = matrix_of(turned, TURNED_LD);
      multiply_by_panels(&block);
    }
}

// ---- The left side as pairs

enum { PAIRED_ROWS = 56 * TILE_ROWS, PAIRED_DEPTH = 512, PAIRED_LD = PAIRED_DEPTH / 2 + 16 };

static __attribute__((noinline)) void multiply_paired_blocks(const cpu_matmul *matmul) {
  _Alignas(CACHE_LINE) float paired[PAIRED_ROWS * PAIRED_LD];
  const int64_t height = even_piece(matmul->m, PAIRED_ROWS, TILE_ROWS);
  const int64_t steps = even_piece(max64(matmul->k, 1), PAIRED_DEPTH, 2 * (int64_t)DEPTH);
  for (int64_t row = 0; row < matmul->m; row += height)
    for (int64_t depth = 0; depth == 0 || depth < matmul->k; depth += steps) {
      cpu_matmul block = block_of(matmul, row, height, depth, steps);
      if (block.a.transposed) {
        cpu_pack_pairs_of_rows(paired, padded_stride(block.m), matrix_transposed(block.a), block.k, block.m);
        block.a = matrix_transposed(matrix_of(paired, padded_stride(block.m)));
      } else {
        cpu_pack_pairs_of_columns(paired, padded_stride(ceil_div(block.k, 2)), block.a, block.m, block.k);
        block.a = matrix_of(paired, padded_stride(ceil_div(block.k, 2)));
      }
      multiply_by_panels(&block);
    }
}

// Rows of bfloat16 are pairs as they lie. They are copied all the same if many panels pass over them at a bad stride.
static void multiply_pairs(const cpu_matmul *matmul) {
  const cpu_matrix a = matmul->a;
  const bool has_pairs = a.dtype == MOE_BFLOAT16 && !a.transposed && matmul->k % 2 == 0 && a.ld % 2 == 0;
  if (!has_pairs || (matmul->n > PANEL && a.ld / 2 != padded_stride(a.ld / 2))) {
    multiply_paired_blocks(matmul);
    return;
  }
  cpu_matmul in_place = *matmul;
  in_place.a = matrix_of(a.data, a.ld / 2);
  multiply_by_panels(&in_place);
}

void cpu_multiply(const cpu_matmul *matmul) {
  const cpu_matrix a = matmul->a, b = matmul->b;
  if (matmul->m == 0) return;
  if (matmul->m <= MAX_STREAMED && !a.transposed && b.transposed && (!matmul->in_pairs || b.dtype == MOE_BFLOAT16))
    cpu_multiply_streams(matmul);
  else if (matmul->in_pairs)
    multiply_pairs(matmul);
  else if (a.transposed && turns_left_side(matmul->n, matmul->k))
    multiply_turned(matmul);
  else
    multiply_by_panels(matmul);
}
