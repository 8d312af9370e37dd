// The gated delta rule on one chunk of positions, as matmuls. Both passes are built on it.
//
// Let S be the state before the chunk, decay[i, j] the product of exp(g) over the positions after j up to i, and
// from_start[i] that product from the first position to i. With a row for each position:
//   U   = beta * (V - from_start * K S) + feedback U, where feedback = -beta * decay * K K^T below the diagonal
//   out = from_start * Q S + (decay * Q K^T) U
//   S   = from_start[last] * S + K^T (decay[last] * U)
// The decays are products, not exponentials of differences, so that a g of -1e9 or -inf costs no precision.
#pragma once
#include "matmul.h"

enum { CHUNK = 64, CHUNK_LD = CHUNK + 16 };

typedef float chunk_square[CHUNK][CHUNK_LD];

// q, k and what is made of them alone belong to a key head, and the rest to one of its heads.
typedef struct {
  _Alignas(CACHE_LINE) chunk_square qk, kk, decay, feedback, scores;  // scores = decay * qk
  float from_start[CHUNK], beta[CHUNK];
  float q_factor[CHUNK], k_factor[CHUNK];  // What normalizing has multiplied the rows by.
  float *q, *k, *k_transposed;             // The rows are normalized, and q's are scaled.
  float *updates, *spare;                  // [CHUNK, value_dim]

  const moe_delta_rule_args *args;
  int64_t key_ld, value_ld;  // Of all the buffers with key_dim or value_dim columns.
  int64_t batch, first, count;
} delta_chunk;

// The floats that a chunk takes with its buffers, and the chunk made in so many.
int64_t cpu_chunk_floats(const moe_delta_rule_args *) PER_ISA(cpu_chunk_floats);
delta_chunk *cpu_make_chunk(float *memory, const moe_delta_rule_args *) PER_ISA(cpu_make_chunk);

// The steps of a chunk, in their order. States have rows of value_ld. Without queries there is no q, qk or scores.
void cpu_chunk_keys(delta_chunk *, int64_t batch, int64_t key_head, int64_t first, bool with_queries)
    PER_ISA(cpu_chunk_keys);
void cpu_chunk_gates(delta_chunk *, int64_t head, bool with_queries) PER_ISA(cpu_chunk_gates);
void cpu_chunk_updates(delta_chunk *, int64_t head, const float *state) PER_ISA(cpu_chunk_updates);
void cpu_chunk_advance(delta_chunk *, const float *before, float *after) PER_ISA(cpu_chunk_advance);

// out += triangle * rows, for a square that is zero above its diagonal, or the transpose of one.
void cpu_multiply_triangle(float *out, cpu_matrix triangle, const float *rows, int64_t ld, int64_t count,
                           int64_t columns) PER_ISA(cpu_multiply_triangle);

// Solves x = rows + feedback x in place, or the same with the transpose.
void cpu_chunk_solve(const delta_chunk *, float *rows, bool transposed) PER_ISA(cpu_chunk_solve);

static inline void multiply_into(float *out, int64_t ld, cpu_matrix a, cpu_matrix b, int64_t m, int64_t n, int64_t k,
                                 bool accumulate) {
  cpu_multiply(
      &(cpu_matmul){.m = m, .n = n, .k = k, .a = a, .b = b, .out = out, .out_ld = ld, .accumulate = accumulate});
}

static inline cpu_matrix square_of(chunk_square square) { return matrix_of(square[0], CHUNK_LD); }

// One head's rows from a position on.
static inline cpu_matrix head_rows(moe_heads heads, moe_dtype dtype, int64_t batch, int64_t head, int64_t position) {
  int64_t at = batch * heads.batch_stride + head * heads.head_stride + position * heads.position_stride;
  return (cpu_matrix){element_at(heads.data, dtype, at), dtype, heads.position_stride, false};
}

// A position's place in [batch, positions, heads].
static inline int64_t gate_index(const moe_delta_rule_args *args, int64_t batch, int64_t position, int64_t head) {
  return (batch * args->positions + position) * args->heads + head;
}

static inline float decay_at(const moe_delta_rule_args *args, int64_t batch, int64_t position, int64_t head) {
  if (args->starts && args->starts[batch * args->positions + position]) return 0;
  return expf(args->g[gate_index(args, batch, position, head)]);
}

// to = factor * from
CPU_INLINE void scale_row(float *to, const float *from, float factor, int64_t size) {
  for (int64_t j = 0; j < size; j += LANES)
    vec_write(to, MOE_FLOAT32, j, size - j, factor * vec_read(from, MOE_FLOAT32, j, size - j));
}

// to += factor * from
CPU_INLINE void add_scaled_row(float *to, const float *from, float factor, int64_t size) {
  for (int64_t j = 0; j < size; j += LANES)
    vec_add_to(to, j, size - j, factor * vec_read(from, MOE_FLOAT32, j, size - j));
}

CPU_INLINE float dot_rows(const float *a, const float *b, int64_t size) {
  vec sum = vec_of(0);
  for (int64_t j = 0; j < size; j += LANES)
    sum += vec_read(a, MOE_FLOAT32, j, size - j) * vec_read(b, MOE_FLOAT32, j, size - j);
  return vec_sum(sum);
}

// Normalizes a row of q or k if that is asked for, and scales it. Returns the factor for the former.
CPU_INLINE float normalize_row(const moe_delta_rule_args *args, float *row, float scale) {
  float factor = args->normalize ? 1 / sqrtf(dot_rows(row, row, args->key_dim) + MOE_DELTA_NORM_EPS) : 1;
  scale_row(row, row, factor * scale, args->key_dim);
  return factor;
}

// Copies state number `index` of `states`, or zeros if that is NULL, to rows of value_ld.
static inline void read_state(const delta_chunk *c, float *to, const float *states, int64_t index) {
  const int64_t rows = c->args->key_dim, columns = c->args->value_dim;
  if (states)
    cpu_pack(to, c->value_ld, matrix_of(states + index * rows * columns, columns), rows, columns);
  else
    memset(to, 0, (size_t)(rows * c->value_ld) * sizeof(float));
}

static inline void write_state(const delta_chunk *c, float *states, int64_t index, const float *from) {
  const int64_t rows = c->args->key_dim, columns = c->args->value_dim;
  cpu_unpack(states + index * rows * columns, MOE_FLOAT32, columns, matrix_of(from, c->value_ld), rows, columns);
}

static inline int64_t state_floats(const moe_delta_rule_args *args) {
  return args->key_dim * padded_stride(args->value_dim);
}

// The grain for tasks that each take `heads` through all the positions.
static inline int64_t delta_grain(const moe_delta_rule_args *args, int64_t heads) {
  return cpu_grain(heads * (args->positions + 1) * args->key_dim * args->value_dim);
}
