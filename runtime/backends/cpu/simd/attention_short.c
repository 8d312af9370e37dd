// Attention over short sequences, such as a small image's patches, with a whole head in each lane. Tiles of one head
// would be mostly edge; here every vector is full whatever the lengths, and the code is the textbook's on vectors.
#include "kernels.h"
#include "lanes.h"
#include "maths.h"
#include "matmul.h"

enum { MAX_POSITIONS = 40, MAX_ELEMENTS = 1024 };

bool cpu_attention_is_short(const moe_attention_args *args) {
  int64_t positions = max64(args->queries, args->keys);
  bool is_plain = args->heads == args->kv_heads && args->value_dim == args->head_dim && !args->window &&
                  !args->key_starts && !args->mask && !args->sinks && !args->dropout.key;
  return is_plain && positions <= MAX_POSITIONS && positions * args->head_dim <= MAX_ELEMENTS && args->queries > 0 &&
         args->keys >= (args->causal ? args->queries : 1) && args->batch * args->heads >= LANES;
}

// One thread's matrices, for LANES heads.
typedef struct {
  int64_t batch[LANES], head[LANES];
  lane_rows query_numbers;        // In [batch, heads, queries].
  vec *q, *k, *grad_out, *spare;  // [positions, dim]
  vec *scores, *grad_scores;      // [queries, keys]
} head_group;

typedef struct {
  moe_attention_backward_args args;
  cpu_workspace workspace;
} short_job;

static int64_t operand_size(const moe_attention_args *args) {
  return max64(args->queries, args->keys) * args->head_dim;
}

static head_group start_group(const short_job *job, int64_t first, int64_t last, int thread) {
  const moe_attention_args *args = &job->args.forward;
  head_group group = {.query_numbers = lanes_from(first, last, args->queries)};
  for (int lane = 0; lane < LANES; lane++) {
    group.batch[lane] = min64(first + lane, last - 1) / args->heads;
    group.head[lane] = min64(first + lane, last - 1) % args->heads;
  }
  group.q = cpu_workspace_of(job->workspace, thread);
  group.k = group.q + operand_size(args);
  group.grad_out = group.k + operand_size(args);
  group.spare = group.grad_out + operand_size(args);
  group.scores = group.spare + operand_size(args);
  group.grad_scores = group.scores + args->queries * args->keys;
  return group;
}

static lane_rows lanes_of(const head_group *group, moe_heads heads) {
  lane_rows rows;
  for (int lane = 0; lane < LANES; lane++)
    rows.starts[lane] = group->batch[lane] * heads.batch_stride + group->head[lane] * heads.head_stride;
  return rows;
}

static void load(const moe_attention_args *args, const head_group *group, vec *to, moe_heads from, int64_t positions) {
  lane_rows rows = lanes_of(group, from);
  for (int64_t i = 0; i < positions; i++)
    cpu_load_lanes(to + i * args->head_dim, element_at(from.data, args->dtype, i * from.position_stride), args->dtype,
                   &rows, args->head_dim);
}

static void store(const moe_attention_args *args, const head_group *group, moe_heads to, const vec *from,
                  int64_t positions) {
  lane_rows rows = lanes_of(group, to);
  for (int64_t i = 0; i < positions; i++)
    cpu_store_lanes(element_at(to.data, args->dtype, i * to.position_stride), args->dtype, &rows,
                    from + i * args->head_dim, args->head_dim);
}

// ---- Matmuls within each lane

// `count` lines of vectors: element c of line i is data[i * stride + c * step].
typedef struct {
  const vec *data;
  int64_t count, stride, step;
} lines;

static lines rows_of(const vec *data, int64_t rows, int64_t columns) { return (lines){data, rows, columns, 1}; }
static lines columns_of(const vec *data, int64_t columns) { return (lines){data, columns, 1, columns}; }

CPU_INLINE void multiply_tile(vec *out, lines a, int64_t i, lines b, int64_t j, int64_t length) {
  const vec *left[TILE_ROWS], *right[TILE_VECTORS];
  vec sums[TILE_ROWS][TILE_VECTORS];
  UNROLL for (int r = 0; r < TILE_ROWS; r++) left[r] = a.data + min64(i + r, a.count - 1) * a.stride;
  UNROLL for (int s = 0; s < TILE_VECTORS; s++) {
    right[s] = b.data + min64(j + s, b.count - 1) * b.stride;
    UNROLL for (int r = 0; r < TILE_ROWS; r++) sums[r][s] = vec_of(0);
  }
  for (int64_t c = 0; c < length; c++) {
    UNROLL for (int r = 0; r < TILE_ROWS; r++) {
      UNROLL for (int s = 0; s < TILE_VECTORS; s++) sums[r][s] += left[r][c * a.step] * right[s][c * b.step];
    }
  }
  UNROLL for (int r = 0; r < TILE_ROWS; r++) {
    UNROLL for (int s = 0; s < TILE_VECTORS; s++) {
      if (i + r < a.count && j + s < b.count) out[(i + r) * b.count + j + s] = sums[r][s];
    }
  }
}

// out [a.count, b.count] = the dot products of their lines.
static void multiply(vec *out, lines a, lines b, int64_t length) {
  for (int64_t i = 0; i < a.count; i += TILE_ROWS)
    for (int64_t j = 0; j < b.count; j += TILE_VECTORS) multiply_tile(out, a, i, b, j, length);
}

// ---- The two passes

static void score(const moe_attention_args *args, const head_group *group) {
  load(args, group, group->q, args->q, args->queries);
  load(args, group, group->k, args->k, args->keys);
  multiply(group->scores, rows_of(group->q, args->queries, args->head_dim),
           rows_of(group->k, args->keys, args->head_dim), args->head_dim);
}

// Turns a query's products into probabilities, and returns its logsumexp.
static vec softmax(const moe_attention_args *args, int64_t query, vec *scores) {
  const int64_t keys = args->keys, seen = args->causal ? query + 1 + keys - args->queries : keys;
  const float scale = args->scale;
  vec max = vec_of(-INFINITY), mass = vec_of(0);
  for (int64_t j = 0; j < seen; j++) max = vec_max(scores[j] *= scale, max);
  max = vec_select(max == -INFINITY, vec_of(0), max);
  for (int64_t j = 0; j < seen; j++) mass += scores[j] = vec_exp(scores[j] - max);
  vec share = vec_select(mass == 0, mass, 1 / mass);
  for (int64_t j = 0; j < keys; j++) scores[j] = j < seen ? scores[j] * share : vec_of(0);
  return max + vec_log(mass);
}

static void attend(void *context, int64_t first, int64_t last, int thread) {
  const short_job *job = context;
  const moe_attention_args *args = &job->args.forward;
  const int64_t queries = args->queries, keys = args->keys;
  const head_group group = start_group(job, first, last, thread);
  score(args, &group);
  vec logsumexp[MAX_POSITIONS], *v = group.k, *out = group.q;  // Their buffers are free, and still in the cache.
  for (int64_t i = 0; i < queries; i++) logsumexp[i] = softmax(args, i, group.scores + i * keys);
  cpu_store_lanes(args->logsumexp, MOE_FLOAT32, &group.query_numbers, logsumexp, queries);
  load(args, &group, v, args->v, keys);
  multiply(out, rows_of(group.scores, queries, keys), columns_of(v, args->head_dim), keys);
  store(args, &group, args->out, out, queries);
}

// Turns the gradients of a query's probabilities into those of its products.
static void softmax_backward(const vec *probabilities, vec *grads, int64_t keys, float scale) {
  vec mean = vec_of(0);
  for (int64_t j = 0; j < keys; j++) mean += probabilities[j] * grads[j];
  for (int64_t j = 0; j < keys; j++) grads[j] = scale * probabilities[j] * (grads[j] - mean);
}

static void attend_backward(void *context, int64_t first, int64_t last, int thread) {
  const short_job *job = context;
  const moe_attention_args *args = &job->args.forward;
  const int64_t queries = args->queries, keys = args->keys, dim = args->head_dim;
  const head_group group = start_group(job, first, last, thread);
  score(args, &group);
  for (int64_t i = 0; i < queries; i++) softmax(args, i, group.scores + i * keys);
  load(args, &group, group.grad_out, job->args.grad_out, queries);
  multiply(group.spare, columns_of(group.scores, keys), columns_of(group.grad_out, dim), queries);
  store(args, &group, job->args.grad_v, group.spare, keys);

  load(args, &group, group.spare, args->v, keys);
  multiply(group.grad_scores, rows_of(group.grad_out, queries, dim), rows_of(group.spare, keys, dim), dim);
  for (int64_t i = 0; i < queries; i++)
    softmax_backward(group.scores + i * keys, group.grad_scores + i * keys, keys, args->scale);
  multiply(group.spare, rows_of(group.grad_scores, queries, keys), columns_of(group.k, dim), keys);
  store(args, &group, job->args.grad_q, group.spare, queries);
  multiply(group.spare, columns_of(group.grad_scores, keys), columns_of(group.q, dim), queries);
  store(args, &group, job->args.grad_k, group.spare, keys);
}

static moe_result run(moe_stream *stream, moe_attention_backward_args both, cpu_task *task) {
  const moe_attention_args *args = &both.forward;
  short_job job = {.args = both};
  if (!cpu_workspace_reserve(&job.workspace, stream, 4 * operand_size(args) + 2 * args->queries * args->keys,
                             sizeof(vec)))
    return CPU_NO_MEMORY;
  cpu_parallel(args->batch * args->heads, LANES, task, &job);
  return NULL;
}

moe_result cpu_short_attention(moe_stream *stream, const moe_attention_args *args) {
  return run(stream, (moe_attention_backward_args){.forward = *args}, attend);
}

moe_result cpu_short_attention_backward(moe_stream *stream, const moe_attention_backward_args *args) {
  return run(stream, *args, attend_backward);
}
