// The steps of one chunk of the gated delta rule.
#include "delta_chunk.h"

// A smaller decay counts as 0. Products with it would soon be subnormal, and x86 takes a hundred cycles over each.
#define LEAST_DECAY 0x1p-48f

// Triangles are cut into bands of rows, so that most of their zeros are skipped.
enum { BAND = 2 * TILE_ROWS };

int64_t cpu_chunk_floats(const moe_delta_rule_args *args) {
  return (int64_t)(sizeof(delta_chunk) / sizeof(float)) + args->key_dim * CHUNK_LD +
         (padded_stride(args->key_dim) + padded_stride(args->value_dim)) * 2 * CHUNK;
}

delta_chunk *cpu_make_chunk(float *memory, const moe_delta_rule_args *args) {
  delta_chunk *c = (delta_chunk *)memory;
  c->args = args;
  c->key_ld = padded_stride(args->key_dim);
  c->value_ld = padded_stride(args->value_dim);
  c->q = (float *)(c + 1);
  c->k = c->q + CHUNK * c->key_ld;
  c->updates = c->k + CHUNK * c->key_ld;
  c->spare = c->updates + CHUNK * c->value_ld;
  c->k_transposed = c->spare + CHUNK * c->value_ld;
  return c;
}

// Reads the chunk's rows of q or k.
static void read_rows(delta_chunk *c, float *rows, float *factors, moe_heads from, int64_t key_head, float scale) {
  const moe_delta_rule_args *args = c->args;
  cpu_pack(rows, c->key_ld, head_rows(from, args->dtype, c->batch, key_head, c->first), c->count, args->key_dim);
  for (int64_t i = 0; i < c->count; i++) factors[i] = normalize_row(args, rows + i * c->key_ld, scale);
}

static void multiply_by_keys(const delta_chunk *c, chunk_square out, const float *rows) {
  multiply_into(out[0], CHUNK_LD, matrix_of(rows, c->key_ld), matrix_of(c->k_transposed, CHUNK_LD), c->count,
                round_up(c->count, LANES), c->args->key_dim, false);
}

void cpu_chunk_keys(delta_chunk *c, int64_t batch, int64_t key_head, int64_t first, bool with_queries) {
  const moe_delta_rule_args *args = c->args;
  c->batch = batch;
  c->first = first;
  c->count = min64(CHUNK, args->positions - first);
  read_rows(c, c->k, c->k_factor, args->k, key_head, 1);
  cpu_pack(c->k_transposed, CHUNK_LD, matrix_transposed(matrix_of(c->k, c->key_ld)), args->key_dim, c->count);
  multiply_by_keys(c, c->kk, c->k);
  if (!with_queries) return;
  read_rows(c, c->q, c->q_factor, args->q, key_head, args->scale);
  multiply_by_keys(c, c->qk, c->q);
}

void cpu_chunk_gates(delta_chunk *c, int64_t head, bool with_queries) {
  const moe_delta_rule_args *args = c->args;
  float from_start = 1;
  for (int64_t i = 0; i < c->count; i++) {
    const float step = decay_at(args, c->batch, c->first + i, head);
    from_start *= step;
    c->from_start[i] = from_start = from_start < LEAST_DECAY ? 0 : from_start;
    c->beta[i] = read_real(args->beta, args->beta_dtype, gate_index(args, c->batch, c->first + i, head));
    for (int64_t j = 0; j < c->count; j += LANES) {
      vec below = i > 0 ? step * vec_load(&c->decay[i - 1][j]) : vec_of(0);
      below = vec_select(below < LEAST_DECAY, vec_of(0), below);
      vec decay = vec_select(lane_numbers() == (int32_t)(i - j), vec_of(1), below);
      vec_store(&c->decay[i][j], decay);
      vec_store(&c->feedback[i][j], -c->beta[i] * below * vec_load(&c->kk[i][j]));
      if (with_queries) vec_store(&c->scores[i][j], decay * vec_load(&c->qk[i][j]));
    }
  }
}

void cpu_multiply_triangle(float *out, cpu_matrix triangle, const float *rows, int64_t ld, int64_t count,
                           int64_t columns) {
  for (int64_t top = 0; top < count; top += BAND) {
    const int64_t height = min64(BAND, count - top);
    const int64_t from = triangle.transposed ? top : 0, to = triangle.transposed ? count : top + height;
    multiply_into(out + top * ld, ld, matrix_from(triangle, top, from), matrix_of(rows + from * ld, ld), height,
                  columns, to - from, true);
  }
}

// Substitution within a band, whose rows stay in registers. Row r is at rows + r * ld, and its weight for row s is
// weights[r * down + s * across]. The strides are negative to go upwards.
CPU_INLINE void substitute(float *rows, int64_t ld, const float *weights, int64_t down, int64_t across, int64_t height,
                           int64_t columns) {
  for (int64_t j = 0; j < columns; j += LANES) {
    vec solved[BAND];
    UNROLL for (int r = 0; r < BAND; r++) {
      if (r >= height) break;
      solved[r] = vec_read(rows + r * ld, MOE_FLOAT32, j, columns - j);
      UNROLL for (int s = 0; s < r; s++) solved[r] += weights[r * down + s * across] * solved[s];
      vec_store(rows + r * ld + j, solved[r]);
    }
  }
}

void cpu_chunk_solve(const delta_chunk *c, float *rows, bool transposed) {
  const int64_t ld = c->value_ld, columns = c->args->value_dim;
  const cpu_matrix feedback = {c->feedback, MOE_FLOAT32, CHUNK_LD, transposed};
  for (int64_t done = 0; done < c->count; done += BAND) {
    const int64_t height = min64(BAND, c->count - done);
    const int64_t top = transposed ? c->count - done - height : done, bottom = top + height - 1;
    const int64_t solved = transposed ? bottom + 1 : 0;
    if (done > 0)
      multiply_into(rows + top * ld, ld, matrix_from(feedback, top, solved), matrix_of(rows + solved * ld, ld), height,
                    columns, done, true);
    if (transposed)
      substitute(rows + bottom * ld, -ld, &c->feedback[bottom][bottom], -1, -CHUNK_LD, height, columns);
    else
      substitute(rows + top * ld, ld, &c->feedback[top][top], CHUNK_LD, 1, height, columns);
  }
}

void cpu_chunk_updates(delta_chunk *c, int64_t head, const float *state) {
  const moe_delta_rule_args *args = c->args;
  const int64_t ld = c->value_ld, columns = args->value_dim;
  const cpu_matrix v = head_rows(args->v, args->dtype, c->batch, head, c->first);
  multiply_into(c->updates, ld, matrix_of(c->k, c->key_ld), matrix_of(state, ld), c->count, columns, args->key_dim,
                false);
  for (int64_t i = 0; i < c->count; i++)
    for (int64_t j = 0; j < columns; j += LANES) {
      vec recalled = c->from_start[i] * vec_read(c->updates, MOE_FLOAT32, i * ld + j, columns - j);
      vec_store(c->updates + i * ld + j,
                c->beta[i] * (vec_read(v.data, v.dtype, i * v.ld + j, columns - j) - recalled));
    }
  cpu_chunk_solve(c, c->updates, false);
}

void cpu_chunk_advance(delta_chunk *c, const float *before, float *after) {
  const int64_t ld = c->value_ld, rows = c->args->key_dim, columns = c->args->value_dim, last = c->count - 1;
  for (int64_t i = 0; i < c->count; i++) scale_row(c->spare + i * ld, c->updates + i * ld, c->decay[last][i], columns);
  for (int64_t r = 0; r < rows; r++) scale_row(after + r * ld, before + r * ld, c->from_start[last], columns);
  multiply_into(after, ld, matrix_of(c->k_transposed, CHUNK_LD), matrix_of(c->spare, ld), rows, columns, c->count,
                true);
}
