// A panel's matmul with AMX. A panel of pairs already has the layout that its instructions want. Four registers hold a
// block of 2 x 2 tiles of the result, two hold tiles of a, and two tiles of b.
#include "amx.h"
#include "panel.h"

enum { BLOCK = 2 * AMX_SIDE, TURNED_LD = DEPTH + AMX_SIDE };

// Where a block lies. At an edge it has only one row or column of tiles.
typedef struct {
  cpu_matrix a;
  int64_t row, column;
  bool has_bottom, has_right;
} block;

CPU_INLINE void sum_block(amx_tile *imitation, const panel_matmul *p, block at) {
  const int64_t right = at.column + (at.has_right ? AMX_SIDE : 0);
  AMX_LOAD(imitation, 0, p->bias + at.column, 0);
  AMX_LOAD(imitation, 1, p->bias + right, 0);
  AMX_LOAD(imitation, 2, p->bias + at.column, 0);
  AMX_LOAD(imitation, 3, p->bias + right, 0);
  const float *top = at.a.data;
  for (int64_t k = 0; k < p->k; k += AMX_SIDE) {
    AMX_LOAD(imitation, 4, top + k, at.a.ld);
    AMX_LOAD(imitation, 6, p->b + k * p->b_ld + at.column, p->b_ld);
    AMX_MULTIPLY(imitation, 0, 4, 6);
    AMX_LOAD(imitation, 7, p->b + k * p->b_ld + right, p->b_ld);
    AMX_MULTIPLY(imitation, 1, 4, 7);
    if (!at.has_bottom) continue;
    AMX_LOAD(imitation, 5, top + AMX_SIDE * at.a.ld + k, at.a.ld);
    AMX_MULTIPLY(imitation, 2, 5, 6);
    AMX_MULTIPLY(imitation, 3, 5, 7);
  }
}

CPU_INLINE void store_block(amx_tile *imitation, const panel_matmul *p, block at) {
  _Alignas(CACHE_LINE) float sums[BLOCK * BLOCK];
  float *out = p->out + at.row * p->out_ld + at.column, *to = p->accumulate ? sums : out;
  const int64_t ld = p->accumulate ? BLOCK : p->out_ld;
  AMX_STORE(imitation, 0, to, ld);
  if (at.has_right) AMX_STORE(imitation, 1, to + AMX_SIDE, ld);
  if (at.has_bottom) AMX_STORE(imitation, 2, to + AMX_SIDE * ld, ld);
  if (at.has_bottom && at.has_right) AMX_STORE(imitation, 3, to + AMX_SIDE * ld + AMX_SIDE, ld);
  for (int64_t r = 0; p->accumulate && r < (at.has_bottom ? BLOCK : AMX_SIDE); r++)
    add_array(out + r * p->out_ld, sums + r * BLOCK, at.has_right ? BLOCK : AMX_SIDE);
}

CPU_INLINE void multiply_rows(amx_tile *imitation, const panel_matmul *p, int64_t rows) {
  _Alignas(CACHE_LINE) float turned[BLOCK * TURNED_LD];
  const char **wanted = p->wanted;
  const int64_t pieces_per_block = ceil_div(p->wanted_end - wanted, ceil_div(rows, BLOCK) * ceil_div(p->n, BLOCK));
  amx_begin(imitation);
  for (block at = {0}; at.row < rows; at.row += BLOCK) {
    at.has_bottom = at.row + BLOCK <= rows;
    at.a = matrix_of(p->a + at.row * p->a_row_stride, p->a_row_stride);
    if (p->a_step != 1) {
      cpu_pack(turned, TURNED_LD, matrix_transposed(matrix_of(at.a.data, p->a_step)), min64(BLOCK, rows - at.row),
               p->k);
      at.a = matrix_of(turned, TURNED_LD);
    }
    for (at.column = 0; at.column < p->n; at.column += BLOCK) {
      at.has_right = at.column + BLOCK <= p->n;
      sum_block(imitation, p, at);
      for (int64_t i = 0; i < pieces_per_block && wanted < p->wanted_end; i++) prefetch_far(*wanted++, PIECE);
      store_block(imitation, p, at);
    }
  }
  amx_end(imitation);
}

static __attribute__((noinline)) void multiply_natively(const panel_matmul *p, int64_t rows) {
  multiply_rows(NULL, p, rows);
}

static __attribute__((noinline)) void multiply_in_imitation(const panel_matmul *p, int64_t rows) {
  amx_tile registers[8];
  multiply_rows(registers, p, rows);
}

int64_t cpu_multiply_with_amx(const panel_matmul *panel) {
  const int64_t rows = panel->n % AMX_SIDE || panel->k % AMX_SIDE ? 0 : panel->m - panel->m % AMX_SIDE;
  if (rows > 0) (cpu_amx == CPU_AMX_NATIVE ? multiply_natively : multiply_in_imitation)(panel, rows);
  return rows;
}

#ifdef HAS_16_LANES

// The values are small whole numbers, so the sums are exact in any order.
bool cpu_amx_agrees(void) {
  enum { SIDE = 3 * AMX_SIDE, SIZE = SIDE * SIDE };
  float operands[2 * SIZE], got[SIZE], wanted[SIZE];
  for (int i = 0; i < 2 * SIZE; i += LANES) {
    const ivec index = lane_numbers() + i;
    const vec low = __builtin_convertvector(index % 7 - 3, vec), high = __builtin_convertvector(index % 11 - 5, vec);
    vec_store(operands + i, (vec)round_across(low, high));
  }
  const float bias[SIDE] = {1, 2, [SIDE - 1] = 3};
  panel_matmul p = {.m = SIDE, .n = SIDE, .k = SIDE, .a = operands, .b = operands + SIZE, .bias = bias, .a_step = 1};
  p.a_row_stride = p.b_ld = p.out_ld = SIDE;
  p.out = got;
  multiply_natively(&p, SIDE);
  p.out = wanted;
  multiply_in_imitation(&p, SIDE);
  for (int i = 0; i < SIZE; i++)
    if (got[i] != wanted[i]) return false;
  return true;
}

#endif
