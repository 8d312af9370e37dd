// The forward pass of the gated delta rule: in chunks, or for a few positions one at a time.
#include "delta_chunk.h"
#include "kernels.h"

enum { MAX_RECURRENT_POSITIONS = 2 };

// ---- One position at a time. A task is a head of a sequence.

// `after` may be `before`.
static void take_step(const moe_delta_rule_args *args, int64_t batch, int64_t head, int64_t t, const float *before,
                      float *after) {
  _Alignas(CACHE_LINE) float q[MOE_MAX_DELTA_KEY_DIM], k[MOE_MAX_DELTA_KEY_DIM];
  const int64_t key_head = head / (args->heads / args->key_heads), gate = gate_index(args, batch, t, head);
  const int64_t columns = args->value_dim;
  cpu_pack(q, 0, head_rows(args->q, args->dtype, batch, key_head, t), 1, args->key_dim);
  cpu_pack(k, 0, head_rows(args->k, args->dtype, batch, key_head, t), 1, args->key_dim);
  normalize_row(args, q, args->scale);
  normalize_row(args, k, 1);
  const void *v = head_rows(args->v, args->dtype, batch, head, t).data;
  const float decay = decay_at(args, batch, t, head), beta = read_real(args->beta, args->beta_dtype, gate);

  _Alignas(CACHE_LINE) float update[MOE_MAX_DELTA_VALUE_DIM], out[MOE_MAX_DELTA_VALUE_DIM];
  multiply_into(update, 0, matrix_of(k, 0), matrix_of(before, columns), 1, columns, args->key_dim, false);
  for (int64_t j = 0; j < columns; j += LANES) {
    vec recalled = decay * vec_read(update, MOE_FLOAT32, j, columns - j);
    vec_store(update + j, beta * (vec_read(v, args->dtype, j, columns - j) - recalled));
    vec_store(out + j, vec_of(0));
  }
  for (int64_t r = 0; r < args->key_dim; r++, before += columns, after += columns)
    for (int64_t j = 0; j < columns; j += LANES) {
      vec state = decay * vec_read(before, MOE_FLOAT32, j, columns - j) + k[r] * vec_load(update + j);
      vec_write(after, MOE_FLOAT32, j, columns - j, state);
      vec_add_to(out, j, LANES, q[r] * state);
    }
  cpu_unpack(element_at(args->out, args->dtype, gate * columns), args->dtype, 0, matrix_of(out, 0), 1, columns);
}

static void step_heads(void *context, int64_t first, int64_t last, int thread) {
  const moe_delta_rule_args args = *(const moe_delta_rule_args *)context;
  const int64_t size = args.key_dim * args.value_dim;
  for (int64_t n = first; n < last; n++) {
    float *state = args.final_state + n * size;
    const float *before = args.state ? args.state + n * size : memset(state, 0, (size_t)size * sizeof(float));
    for (int64_t t = 0; t < args.positions; t++, before = state)
      take_step(&args, n / args.heads, n % args.heads, t, before, state);
  }
}

// ---- In chunks. A task is some heads of a sequence that share a key head.

typedef struct {
  moe_delta_rule_args args;
  int64_t heads_per_task;
  cpu_workspace workspace;  // A chunk, and then the heads' states.
} chunked_job;

static void write_outputs(delta_chunk *c, int64_t head, const float *state) {
  const moe_delta_rule_args *args = c->args;
  const int64_t ld = c->value_ld, columns = args->value_dim;
  float *out = c->spare;
  multiply_into(out, ld, matrix_of(c->q, c->key_ld), matrix_of(state, ld), c->count, columns, args->key_dim, false);
  for (int64_t i = 0; i < c->count; i++) scale_row(out + i * ld, out + i * ld, c->from_start[i], columns);
  cpu_multiply_triangle(out, square_of(c->scores), c->updates, ld, c->count, columns);
  cpu_unpack(element_at(args->out, args->dtype, gate_index(args, c->batch, c->first, head) * columns), args->dtype,
             args->heads * columns, matrix_of(out, ld), c->count, columns);
}

static void scan_heads(void *context, int64_t first, int64_t last, int thread) {
  const chunked_job *job = context;
  const moe_delta_rule_args *args = &job->args;
  float *memory = cpu_workspace_of(job->workspace, thread), *states = memory + cpu_chunk_floats(args);
  delta_chunk *c = cpu_make_chunk(memory, args);
  const int64_t heads = job->heads_per_task, size = state_floats(args);
  for (int64_t n = first * heads; n < last * heads; n += heads) {
    const int64_t batch = n / args->heads, head = n % args->heads;
    for (int64_t h = 0; h < heads; h++) read_state(c, states + h * size, args->state, n + h);
    for (int64_t position = 0; position < args->positions; position += CHUNK) {
      cpu_chunk_keys(c, batch, head / (args->heads / args->key_heads), position, true);
      for (int64_t h = 0; h < heads; h++) {
        float *state = states + h * size;
        cpu_chunk_gates(c, head + h, true);
        cpu_chunk_updates(c, head + h, state);
        write_outputs(c, head + h, state);
        cpu_chunk_advance(c, state, state);
      }
    }
    for (int64_t h = 0; h < heads; h++) write_state(c, args->final_state, n + h, states + h * size);
  }
}

moe_result cpu_delta_rule(moe_stream *stream, const moe_delta_rule_args *args) {
  if (args->positions > 0 && args->positions <= MAX_RECURRENT_POSITIONS) {
    cpu_parallel(args->batch * args->heads, delta_grain(args, 1), step_heads, (void *)args);
    return NULL;
  }
  // Heads share the work on their keys unless that would leave threads idle. The bits are the same both ways.
  const bool shares = args->batch * args->key_heads >= cpu_pool_threads();
  chunked_job job = {.args = *args, .heads_per_task = shares ? args->heads / args->key_heads : 1};
  const int64_t floats = cpu_chunk_floats(args) + job.heads_per_task * state_floats(args);
  if (!cpu_workspace_reserve(&job.workspace, stream, floats, sizeof(float))) return CPU_NO_MEMORY;
  cpu_parallel(args->batch * args->heads / job.heads_per_task, delta_grain(args, job.heads_per_task), scan_heads, &job);
  return NULL;
}
