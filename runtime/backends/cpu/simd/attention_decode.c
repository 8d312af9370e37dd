// Attention for a few queries, as in decoding. The lanes follow keys. A task's rows are queries of one head or, where a
// head has one query, heads that share their keys and values. Either way the cache is read once for them all.
#include "attention.h"

enum { MAX_ROWS = LANES < (int)MAX_STREAMED ? LANES : MAX_STREAMED, KEY_BLOCK = 256 };

typedef struct {
  int64_t batch, kv_head;
  int64_t first_row, rows;  // Of [heads, queries].
  int64_t key, keys;        // The present block.
} decode_task;

// One thread's buffers, with a row or an element for each of its task's rows.
typedef struct {
  float q[MOE_MAX_HEAD_DIM * LANES];  // Transposed, so that the matmul packs the keys: they are too short to stream.
  float sums[MAX_ROWS * MOE_MAX_HEAD_DIM];
  float scores[MAX_ROWS * KEY_BLOCK];
  float max[LANES], mass[LANES], rescale[LANES];
} buffers;

typedef struct {
  const moe_attention_args *args;
  int64_t set_rows, parts;  // The rows of a head or of a group of heads, and the tasks that share them.
  cpu_workspace buffers;
} decode_job;

static cpu_matrix task_rows(const moe_attention_args *args, moe_heads heads, const decode_task *at) {
  cpu_matrix rows =
      rows_of(heads, args->dtype, at->batch, at->first_row / args->queries, at->first_row % args->queries);
  if (args->queries == 1) rows.ld = heads.head_stride;
  return rows;
}

static void apply_mask(const moe_attention_args *args, const decode_task *at, int64_t row, float *scores) {
  const int64_t *strides = args->mask_strides;
  int64_t place = at->batch * strides[0] + row / args->queries * strides[1] + row % args->queries * strides[2] +
                  at->key * strides[3];
  for (int64_t j = 0; j < at->keys; j++, place += strides[3]) {
    if (args->mask_dtype != MOE_BOOL)
      scores[j] += ((const float *)args->mask)[place];
    else if (!((const uint8_t *)args->mask)[place])
      scores[j] = -INFINITY;
  }
}

// Turns the products of row `r` into shares of its running max, and notes by how much its earlier shares must shrink.
static void advance_softmax(const moe_attention_args *args, const decode_task *at, int64_t r, buffers *own) {
  float *scores = own->scores + r * KEY_BLOCK;
  const key_range visible = visible_keys(args, at->batch, (at->first_row + r) % args->queries);
  const int64_t end = clamp64(visible.end - at->key, 0, at->keys);
  if (!scales_queries(args)) scale_array(scores, at->keys, args->scale);
  if (args->mask) apply_mask(args, at, at->first_row + r, scores);
  for (int64_t j = 0; j < min64(visible.start - at->key, at->keys); j++) scores[j] = -INFINITY;
  for (int64_t j = end; j < round_up(at->keys, LANES); j++) scores[j] = -INFINITY;

  vec largest = vec_of(own->max[r]), mass = vec_of(0);
  for (int64_t j = 0; j < at->keys; j += LANES) largest = vec_max(vec_load(scores + j), largest);
  const float max = vec_largest(largest);
  const vec offset = offset_for(vec_of(max));
  for (int64_t j = 0; j < at->keys; j += LANES) {
    const vec shares = vec_exp(vec_load(scores + j) - offset);
    vec_store(scores + j, shares);
    mass += shares;
  }
  own->rescale[r] = vec_exp(own->max[r] - offset)[0];
  own->mass[r] = own->mass[r] * own->rescale[r] + vec_sum(mass);
  own->max[r] = max;
}

static void add_block(const moe_attention_args *args, const decode_task *at, buffers *own) {
  cpu_multiply(&(cpu_matmul){.m = at->rows,
                             .n = at->keys,
                             .k = args->head_dim,
                             .a = matrix_transposed(matrix_of(own->q, LANES)),
                             .b = matrix_transposed(rows_of(args->k, args->dtype, at->batch, at->kv_head, at->key)),
                             .out = own->scores,
                             .out_ld = KEY_BLOCK,
                             .in_pairs = multiplies_pairs(args->dtype)});
  for (int64_t r = 0; r < at->rows; r++) advance_softmax(args, at, r, own);
  scale_sums(matrix_of(own->sums, args->value_dim), own->sums, own->rescale, at->rows, args->value_dim);
  cpu_multiply(&(cpu_matmul){.m = at->rows,
                             .n = args->value_dim,
                             .k = at->keys,
                             .a = matrix_of(own->scores, KEY_BLOCK),
                             .b = rows_of(args->v, args->dtype, at->batch, at->kv_head, at->key),
                             .out = own->sums,
                             .out_ld = args->value_dim,
                             .accumulate = true,
                             .in_pairs = multiplies_pairs(args->dtype)});
}

// Blocks of keys start at multiples of their size, so skipping some changes no bit of the result.
static void attend(const moe_attention_args *args, decode_task at, buffers *own) {
  const key_range visible = {visible_keys(args, at.batch, at.first_row % args->queries).start,
                             visible_keys(args, at.batch, (at.first_row + at.rows - 1) % args->queries).end};
  cpu_pack(own->q, LANES, matrix_transposed(task_rows(args, args->q, &at)), args->head_dim, at.rows);
  if (scales_queries(args)) scale_array(own->q, args->head_dim * LANES, args->scale);
  memset(own->sums, 0, (size_t)(at.rows * args->value_dim) * sizeof(float));
  vec_store(own->max, vec_of(-INFINITY));
  vec_store(own->mass, vec_of(0));
  for (at.key = visible.start / KEY_BLOCK * KEY_BLOCK; max64(at.key, visible.start) < visible.end;
       at.key += KEY_BLOCK) {
    at.keys = min64(KEY_BLOCK, visible.end - at.key);
    add_block(args, &at, own);
  }
  const running_softmax so_far = {vec_load(own->max), vec_load(own->mass)};
  vec sinks = vec_of(0);
  for (int r = 0; args->sinks && r < at.rows; r++) sinks[r] = args->sinks[(at.first_row + r) / args->queries];
  vec_store(own->rescale,
            close_softmax(args, so_far, sinks, at.batch * args->heads * args->queries + at.first_row, at.rows));
  scale_sums(task_rows(args, args->out, &at), own->sums, own->rescale, at.rows, args->value_dim);
}

static void run_tasks(void *context, int64_t first, int64_t last, int thread) {
  const decode_job *job = context;
  const moe_attention_args *args = job->args;
  const int64_t rows = args->heads * args->queries;
  for (int64_t item = first; item < last; item++) {
    const int64_t in_set = item % job->parts * MAX_ROWS, number = item / job->parts * job->set_rows + in_set;
    decode_task at = {.batch = number / rows, .first_row = number % rows};
    at.kv_head = at.first_row / (rows / args->kv_heads);
    at.rows = min64(MAX_ROWS, job->set_rows - in_set);
    attend(args, at, cpu_workspace_of(job->buffers, thread));
  }
}

bool cpu_attention_has_few_queries(const moe_attention_args *args) {
  return args->queries <= MAX_ROWS && args->batch * args->heads * args->queries > 0 && !args->dropout.key;
}

moe_result cpu_decoding_attention(moe_stream *stream, const moe_attention_args *args) {
  decode_job job = {.args = args, .set_rows = args->queries == 1 ? args->heads / args->kv_heads : args->queries};
  job.parts = ceil_div(job.set_rows, MAX_ROWS);
  if (!cpu_workspace_reserve(&job.buffers, stream, 1, sizeof(buffers))) return CPU_NO_MEMORY;
  const int64_t sets = args->batch * args->heads * args->queries / job.set_rows;
  const int64_t keys = args->window ? min64(args->keys, args->window) : args->keys;
  cpu_parallel(sets * job.parts, cpu_grain(keys * (args->head_dim + args->value_dim)), run_tasks, &job);
  return NULL;
}
