// Attention in tiles, with a running softmax, so that memory does not grow with the product of the lengths.
// A tile of scores is stored [keys, queries]: a lane follows one query, and no sum or maximum crosses lanes.
#include "attention.h"

enum { QUERY_BLOCK = 64, KEY_BLOCK = 128, TILE_SIZE = QUERY_BLOCK * KEY_BLOCK };

typedef struct {
  int64_t batch, head, kv_head;
  int64_t query, queries, key, keys;  // The first position and the count, on each side.
  int64_t ld;                         // `queries`, up to a whole number of vectors.
  key_range seen_by_any, seen_by_all;
  int64_t visited;  // How many blocks of keys these queries have met, this one included.
} tile;

// One thread's buffers.
typedef struct {
  float scores[TILE_SIZE], grad_scores[TILE_SIZE];
  float keep[TILE_SIZE];                                    // Dropout's factors, laid out as the scores.
  float q[MOE_MAX_HEAD_DIM * QUERY_BLOCK];                  // [head_dim, queries]
  float grad_out[MOE_MAX_BACKWARD_HEAD_DIM * QUERY_BLOCK];  // [value_dim, queries]
  float sums[QUERY_BLOCK * MOE_MAX_HEAD_DIM];               // A row for each query: of the output, or of q's gradient.
  float wide[KEY_BLOCK * MOE_MAX_HEAD_DIM];                 // bfloat16 keys or values, widened.
  float max[QUERY_BLOCK], mass[QUERY_BLOCK], rescale[QUERY_BLOCK];  // The running softmax.
  float logsumexp[QUERY_BLOCK], logsumexp_error[QUERY_BLOCK], mean_grad[QUERY_BLOCK];
} buffers;

typedef struct {
  moe_attention_backward_args args;
  cpu_workspace buffers;
  // Backward. A head of keys and values has gradients [keys, head_dim] and then [keys, value_dim], which are summed in
  // its thread's workspace, or where heads are too few to go round, in `parts` parts that each take some of its blocks
  // of queries.
  cpu_workspace kv_sums;
  int64_t parts;
  float *kv_parts;
} attention_job;

static cpu_matrix query_rows(const moe_attention_args *args, moe_heads heads, const tile *at) {
  return rows_of(heads, args->dtype, at->batch, at->head, at->query);
}

static cpu_matrix key_rows(const moe_attention_args *args, moe_heads heads, const tile *at) {
  return rows_of(heads, args->dtype, at->batch, at->kv_head, at->key);
}

// The place of the tile's first query in [batch, heads, queries].
static int64_t query_number(const moe_attention_args *args, const tile *at) {
  return (at->batch * args->heads + at->head) * args->queries + at->query;
}

// Blocks of keys start at multiples of their size, so skipping some changes no bit of the result.
static void start_queries(const moe_attention_args *args, tile *at, int64_t query) {
  at->query = query;
  at->queries = min64(QUERY_BLOCK, args->queries - query);
  at->ld = round_up(at->queries, LANES);
  key_range first = visible_keys(args, at->batch, query), last = visible_keys(args, at->batch, query + at->queries - 1);
  at->seen_by_any = (key_range){first.start, last.end > first.start ? last.end : 0};
  at->seen_by_all = (key_range){last.start, first.end};
  at->key = first.start / KEY_BLOCK * KEY_BLOCK;
  at->keys = at->visited = 0;
}

// Whether the mask is the same for all the tile's queries.
static bool has_key_mask(const moe_attention_args *args, const tile *at) {
  return args->mask && (args->mask_strides[2] == 0 || at->queries == 1);
}

// The mask's element for the tile's first query and first key.
static const void *mask_corner(const moe_attention_args *args, const tile *at) {
  const int64_t *strides = args->mask_strides;
  return element_at(args->mask, args->mask_dtype,
                    at->batch * strides[0] + at->head * strides[1] + at->query * strides[2] + at->key * strides[3]);
}

static bool is_all_padding(const moe_attention_args *args, const tile *at) {
  if (!has_key_mask(args, at) || args->mask_dtype != MOE_BOOL) return false;
  const uint8_t *mask = mask_corner(args, at);
  for (int64_t j = 0; j < at->keys; j++)
    if (mask[j * args->mask_strides[3]]) return false;
  return true;
}

// Moves on to the next keys that any of the tile's queries can see.
static bool next_keys(const moe_attention_args *args, tile *at) {
  do {
    at->key += at->keys;
    at->keys = min64(KEY_BLOCK, at->seen_by_any.end - at->key);
    if (at->keys <= 0) return false;
  } while (is_all_padding(args, at));
  at->visited++;
  return true;
}

// out [keys, ld] = the tile's rows of `heads` * columns [dim, ld]
static void multiply_keys(const moe_attention_args *args, const tile *at, moe_heads heads, int64_t dim,
                          const float *columns, float *out, buffers *own) {
  cpu_matrix rows = key_rows(args, heads, at);
  const bool in_pairs = multiplies_pairs(args->dtype);
  if (args->dtype != MOE_FLOAT32 && !in_pairs) {
    cpu_pack(own->wide, round_up(dim, LANES), rows, at->keys, dim);
    rows = matrix_of(own->wide, round_up(dim, LANES));
  }
  cpu_multiply(&(cpu_matmul){.m = at->keys,
                             .n = at->ld,
                             .k = dim,
                             .a = rows,
                             .b = matrix_of(columns, at->ld),
                             .out = out,
                             .out_ld = at->ld,
                             .in_pairs = in_pairs});
}

// own->sums [queries, dim] (+)= shares^T * the tile's rows of `heads`
static void mix_keys(const moe_attention_args *args, const tile *at, const float *shares, moe_heads heads, int64_t dim,
                     buffers *own) {
  cpu_multiply(&(cpu_matmul){.m = at->queries,
                             .n = dim,
                             .k = at->keys,
                             .a = matrix_transposed(matrix_of(shares, at->ld)),
                             .b = key_rows(args, heads, at),
                             .out = own->sums,
                             .out_ld = dim,
                             .accumulate = at->visited > 1,
                             .in_pairs = multiplies_pairs(args->dtype)});
}

static void apply_mask(const moe_attention_args *args, const tile *at, float *scores) {
  const void *mask = mask_corner(args, at);
  for (int64_t i = 0; i < at->queries; i++)
    for (int64_t j = 0; j < at->keys; j++) {
      int64_t place = i * args->mask_strides[2] + j * args->mask_strides[3];
      float *score = &scores[j * at->ld + i];
      if (args->mask_dtype == MOE_BOOL)
        *score = ((const uint8_t *)mask)[place] ? *score : -INFINITY;
      else
        *score += ((const float *)mask)[place];
    }
}

static void apply_key_mask(const moe_attention_args *args, const tile *at, float *scores) {
  const void *mask = mask_corner(args, at);
  for (int64_t j = 0, place = 0; j < at->keys; j++, place += args->mask_strides[3], scores += at->ld) {
    if (args->mask_dtype != MOE_BOOL)
      for (int64_t i = 0; i < at->ld; i += LANES) vec_add_to(scores, i, LANES, vec_of(((const float *)mask)[place]));
    else if (!((const uint8_t *)mask)[place])
      for (int64_t i = 0; i < at->ld; i += LANES) vec_store(scores + i, vec_of(-INFINITY));
  }
}

static void hide_out_of_range(const moe_attention_args *args, const tile *at, float *scores) {
  for (int64_t i = 0; i < at->queries; i += LANES) {
    ivec starts = {0}, ends = {0};  // Within the tile.
    for (int lane = 0; lane < min64(LANES, at->queries - i); lane++) {
      key_range range = visible_keys(args, at->batch, at->query + i + lane);
      starts[lane] = (int32_t)clamp64(range.start - at->key, 0, at->keys);
      ends[lane] = (int32_t)clamp64(range.end - at->key, 0, at->keys);
    }
    float *row = scores + i;
    for (int32_t j = 0; j < at->keys; j++, row += at->ld)
      vec_store(row, vec_select((starts <= j) & (ends > j), vec_load(row), vec_of(-INFINITY)));
  }
}

// The draws run along the keys, so the factors are made [queries, keys] in `spare` and then transposed.
static void draw_dropout(const moe_attention_args *args, const tile *at, float *keep, float *spare) {
  for (int64_t i = 0; i < at->queries; i++) {
    float *row = spare + i * KEY_BLOCK;
    for (int64_t j = 0; j < at->keys; j += LANES) vec_store(row + j, vec_of(1));
    cpu_drop_run(args->dropout, (query_number(args, at) + i) * args->keys + at->key, at->keys, MOE_FLOAT32, row, row);
  }
  cpu_pack(keep, at->ld, matrix_transposed(matrix_of(spare, KEY_BLOCK)), at->keys, at->queries);
}

static void load_queries(const moe_attention_args *args, const tile *at, buffers *own) {
  cpu_pack(own->q, at->ld, matrix_transposed(query_rows(args, args->q, at)), args->head_dim, at->queries);
  if (scales_queries(args)) scale_array(own->q, args->head_dim * at->ld, args->scale);
}

static void score_tile(const moe_attention_args *args, const tile *at, buffers *own) {
  if (args->dropout.key) draw_dropout(args, at, own->keep, own->scores);
  multiply_keys(args, at, args->k, args->head_dim, own->q, own->scores, own);
  if (!scales_queries(args)) scale_array(own->scores, at->keys * at->ld, args->scale);
  if (args->mask) (has_key_mask(args, at) ? apply_key_mask : apply_mask)(args, at, own->scores);
  if (at->key < at->seen_by_all.start || at->key + at->keys > at->seen_by_all.end)
    hide_out_of_range(args, at, own->scores);
}

// ---- Forward

// Turns scores into shares of the running max, and notes by how much the earlier shares must shrink.
static void advance_softmax(tile at, bool drops, buffers *own) {
  for (int64_t i = 0; i < at.ld; i += LANES) {
    vec earlier = at.visited > 1 ? vec_load(own->max + i) : vec_of(-INFINITY), max = earlier, mass = vec_of(0);
    for (int64_t j = 0; j < at.keys; j++) max = vec_max(vec_load(own->scores + j * at.ld + i), max);
    vec offset = offset_for(max);
    for (int64_t place = i; place < at.keys * at.ld; place += at.ld) {
      vec share = vec_exp(vec_load(own->scores + place) - offset);
      mass += share;
      vec_store(own->scores + place, drops ? share * vec_load(own->keep + place) : share);
    }
    if (at.visited > 1) {
      vec rescale = vec_exp(earlier - offset);
      mass += rescale * vec_load(own->mass + i);
      vec_store(own->rescale + i, rescale);
    }
    vec_store(own->max + i, max);
    vec_store(own->mass + i, mass);
  }
}

static void clear_sums(const tile *at, int64_t dim, buffers *own) {
  memset(own->sums, 0, (size_t)(at->queries * dim) * sizeof(float));
}

// Leaves in `rescale` what turns the sums into the output.
static void finish_softmax(const moe_attention_args *args, const tile *at, buffers *own) {
  const vec sink = vec_of(args->sinks ? args->sinks[at->head] : 0);
  for (int64_t i = 0; i < at->queries; i += LANES) {
    running_softmax so_far = {vec_of(-INFINITY), vec_of(0)};
    if (at->visited) so_far = (running_softmax){vec_load(own->max + i), vec_load(own->mass + i)};
    vec_store(own->rescale + i, close_softmax(args, so_far, sink, query_number(args, at) + i, at->queries - i));
  }
}

static void attend(const moe_attention_args *args, tile *at, buffers *own) {
  const int64_t dim = args->value_dim;
  load_queries(args, at, own);
  while (next_keys(args, at)) {
    score_tile(args, at, own);
    advance_softmax(*at, args->dropout.key, own);
    if (at->visited > 1) scale_sums(matrix_of(own->sums, dim), own->sums, own->rescale, at->queries, dim);
    mix_keys(args, at, own->scores, args->v, dim, own);
  }
  if (!at->visited) clear_sums(at, dim, own);
  finish_softmax(args, at, own);
  scale_sums(query_rows(args, args->out, at), own->sums, own->rescale, at->queries, dim);
}

static void attend_blocks(void *context, int64_t first, int64_t last, int thread) {
  const attention_job *job = context;
  const moe_attention_args *args = &job->args.forward;
  int64_t blocks = ceil_div(args->queries, QUERY_BLOCK), group = args->heads / args->kv_heads;
  for (int64_t item = first; item < last; item++) {
    tile at = {.batch = item / blocks / args->heads, .head = item / blocks % args->heads};
    at.kv_head = at.head / group;
    start_queries(args, &at, item % blocks * QUERY_BLOCK);
    attend(args, &at, cpu_workspace_of(job->buffers, thread));
  }
}

static int64_t cost_of(const moe_attention_args *args, int64_t queries) {
  int64_t keys = args->window ? min64(args->keys, args->window + KEY_BLOCK) : args->keys;
  return round_up(queries, LANES) * keys * (args->head_dim + args->value_dim + 32) / 16;
}

moe_result cpu_attention(moe_stream *stream, const moe_attention_args *args) {
  if (cpu_attention_is_short(args)) return cpu_short_attention(stream, args);
  if (cpu_attention_has_few_queries(args)) return cpu_decoding_attention(stream, args);
  attention_job job = {.args.forward = *args};
  if (!cpu_workspace_reserve(&job.buffers, stream, 1, sizeof(buffers))) return CPU_NO_MEMORY;
  cpu_parallel(args->batch * args->heads * ceil_div(args->queries, QUERY_BLOCK),
               cpu_grain(cost_of(args, min64(args->queries, QUERY_BLOCK))), attend_blocks, &job);
  return NULL;
}

// ---- Backward

// A query's mean gradient over its keys, weighted by their probabilities, is grad_out . out.
static void load_gradients(const moe_attention_backward_args *backward, const tile *at, buffers *own) {
  const moe_attention_args *args = &backward->forward;
  cpu_pack(own->grad_out, at->ld, matrix_transposed(query_rows(args, backward->grad_out, at)), args->value_dim,
           at->queries);
  cpu_pack(own->sums, at->ld, matrix_transposed(query_rows(args, args->out, at)), args->value_dim, at->queries);
  for (int64_t i = 0; i < at->ld; i += LANES) {
    vec mean = vec_of(0);
    for (int64_t place = i; place < args->value_dim * at->ld; place += at->ld)
      mean += vec_load(own->grad_out + place) * vec_load(own->sums + place);
    vec_store(own->mean_grad + i, mean);
    int64_t number = query_number(args, at) + i, left = at->queries - i;
    vec error = vec_read(args->logsumexp_error, MOE_FLOAT32, number, left);
    vec_store(own->logsumexp + i, offset_for(vec_read(args->logsumexp, MOE_FLOAT32, number, left)));
    vec_store(own->logsumexp_error + i, error);
    if (backward->deltas) vec_write(backward->deltas, MOE_FLOAT32, number, left, mean * vec_exp(-error));
  }
}

// Turns scores into probabilities after dropout, and the gradients of those into the gradients of q . k.
static void softmax_backward(tile at, bool drops, float scale, buffers *own) {
  for (int64_t i = 0; i < at.ld; i += LANES) {
    vec logsumexp = vec_load(own->logsumexp + i), error = vec_load(own->logsumexp_error + i);
    vec mean_grad = vec_load(own->mean_grad + i);
    for (int64_t place = i; place < at.keys * at.ld; place += at.ld) {
      vec probability = vec_exp(vec_load(own->scores + place) - logsumexp - error);
      vec keep = drops ? vec_load(own->keep + place) : vec_of(1);
      vec_store(own->scores + place, probability * keep);
      vec_store(own->grad_scores + place,
                scale * probability * (vec_load(own->grad_scores + place) * keep - mean_grad));
    }
  }
}

// The tile's rows of sums [keys, dim] += shares * its rows of `heads`
static void mix_queries(const moe_attention_args *args, const tile *at, const float *shares, moe_heads heads,
                        int64_t dim, float *sums) {
  cpu_multiply(&(cpu_matmul){.m = at->keys,
                             .n = dim,
                             .k = at->queries,
                             .a = matrix_of(shares, at->ld),
                             .b = query_rows(args, heads, at),
                             .out = sums + at->key * dim,
                             .out_ld = dim,
                             .accumulate = true,
                             .in_pairs = multiplies_pairs(args->dtype)});
}

static void store_sums(cpu_matrix to, const float *sums, int64_t rows, int64_t dim) {
  cpu_unpack((void *)to.data, to.dtype, to.ld, matrix_of(sums, dim), rows, dim);
}

static void attend_backward(const moe_attention_backward_args *backward, tile *at, float *grad_k, float *grad_v,
                            buffers *own) {
  const moe_attention_args *args = &backward->forward;
  load_queries(args, at, own);
  load_gradients(backward, at, own);
  while (next_keys(args, at)) {
    score_tile(args, at, own);
    multiply_keys(args, at, args->v, args->value_dim, own->grad_out, own->grad_scores, own);
    softmax_backward(*at, args->dropout.key, args->scale, own);
    mix_queries(args, at, own->scores, backward->grad_out, args->value_dim, grad_v);
    mix_queries(args, at, own->grad_scores, args->q, args->head_dim, grad_k);
    mix_keys(args, at, own->grad_scores, args->k, args->head_dim, own);
  }
  if (!at->visited) clear_sums(at, args->head_dim, own);
  store_sums(query_rows(args, backward->grad_q, at), own->sums, at->queries, args->head_dim);
}

static int64_t kv_sums_size(const moe_attention_args *args) { return args->keys * (args->head_dim + args->value_dim); }

// Blocks go to the parts in turn, as later ones see more keys under a causal mask.
static void sum_part(const attention_job *job, int64_t kv_number, int64_t part, float *sums, buffers *own) {
  const moe_attention_args *args = &job->args.forward;
  int64_t group = args->heads / args->kv_heads, blocks = ceil_div(args->queries, QUERY_BLOCK);
  tile at = {.batch = kv_number / args->kv_heads, .kv_head = kv_number % args->kv_heads};
  memset(sums, 0, (size_t)kv_sums_size(args) * sizeof(float));
  for (int64_t block = part; block < group * blocks; block += job->parts) {
    at.head = at.kv_head * group + block / blocks;
    start_queries(args, &at, block % blocks * QUERY_BLOCK);
    attend_backward(&job->args, &at, sums, sums + args->keys * args->head_dim, own);
  }
}

static void sum_parts(void *context, int64_t first, int64_t last, int thread) {
  const attention_job *job = context;
  int64_t size = kv_sums_size(&job->args.forward);
  for (int64_t item = first; item < last; item++)
    sum_part(job, item / job->parts, item % job->parts, job->kv_parts + item * size,
             cpu_workspace_of(job->buffers, thread));
}

static void finish_heads(void *context, int64_t first, int64_t last, int thread) {
  const attention_job *job = context;
  const moe_attention_args *args = &job->args.forward;
  int64_t size = kv_sums_size(args);
  for (int64_t item = first; item < last; item++) {
    float *sums = job->parts == 1 ? cpu_workspace_of(job->kv_sums, thread) : job->kv_parts + item * job->parts * size;
    if (job->parts == 1) sum_part(job, item, 0, sums, cpu_workspace_of(job->buffers, thread));
    for (int64_t part = 1; part < job->parts; part++) add_array(sums, sums + part * size, size);
    tile at = {.batch = item / args->kv_heads, .kv_head = item % args->kv_heads};
    store_sums(key_rows(args, job->args.grad_k, &at), sums, args->keys, args->head_dim);
    store_sums(key_rows(args, job->args.grad_v, &at), sums + args->keys * args->head_dim, args->keys, args->value_dim);
  }
}

moe_result cpu_attention_backward(moe_stream *stream, const moe_attention_backward_args *backward) {
  enum { ENOUGH_TASKS = 16, MIN_BLOCKS_PER_PART = 2 };
  const moe_attention_args *args = &backward->forward;
  if (cpu_attention_is_short(args) && !backward->deltas) return cpu_short_attention_backward(stream, backward);
  int64_t kv_count = args->batch * args->kv_heads, size = kv_sums_size(args);
  if (kv_count == 0) return NULL;
  int64_t blocks = args->heads / args->kv_heads * ceil_div(args->queries, QUERY_BLOCK);
  attention_job job = {.args = *backward, .parts = clamp64(ENOUGH_TASKS / kv_count, 1, blocks / MIN_BLOCKS_PER_PART)};
  if (!cpu_workspace_reserve(&job.buffers, stream, 1, sizeof(buffers))) return CPU_NO_MEMORY;
  if (job.parts > 1) {
    job.kv_parts = cpu_scratch(stream, kv_count * job.parts * size, sizeof(float));
    if (!job.kv_parts) return CPU_NO_MEMORY;
    cpu_parallel(kv_count * job.parts, 1, sum_parts, &job);
  } else if (!cpu_workspace_reserve(&job.kv_sums, stream, size, sizeof(float))) {
    return CPU_NO_MEMORY;
  }
  cpu_parallel(kv_count, cpu_grain(2 * cost_of(args, args->queries)), finish_heads, &job);
  return NULL;
}
