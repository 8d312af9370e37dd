// Attention, one query at a time, and rotary positions.
#include "reference.h"

typedef struct {
  int64_t batch, head, kv_head, position;
  int64_t number;  // Its place in [batch, heads, queries].
} query;

static query query_at(const moe_attention_args *args, int64_t number) {
  int64_t head = number / args->queries % args->heads;
  return (query){number / args->queries / args->heads, head, head / (args->heads / args->kv_heads),
                 number % args->queries, number};
}

static int64_t start(moe_heads heads, int64_t batch, int64_t head, int64_t position) {
  return batch * heads.batch_stride + head * heads.head_stride + position * heads.position_stride;
}

// The product of a query's row in `left` with row j of `right`, which is keys or values.
static double dot(const moe_attention_args *args, moe_heads left, moe_heads right, int64_t dim, query q, int64_t j) {
  double sum = 0;
  for (int64_t c = 0; c < dim; c++)
    sum += load(left.data, args->dtype, start(left, q.batch, q.head, q.position) + c) *
           load(right.data, args->dtype, start(right, q.batch, q.kv_head, j) + c);
  return sum;
}

static bool is_in_range(const moe_attention_args *args, query q, int64_t j) {
  int64_t own = q.position + args->keys - args->queries, row = q.batch * args->queries + q.position;
  if (args->causal && j > own) return false;
  if (args->window && j <= own - args->window) return false;
  return !args->key_starts || (j >= args->key_starts[row] && j < args->key_ends[row]);
}

static double score(const moe_attention_args *args, query q, int64_t j) {
  if (!is_in_range(args, q, j)) return -INFINITY;
  double product = args->scale * dot(args, args->q, args->k, args->head_dim, q, j);
  if (!args->mask) return product;
  const int64_t *strides = args->mask_strides;
  double mask = load(args->mask, args->mask_dtype,
                     q.batch * strides[0] + q.head * strides[1] + q.position * strides[2] + j * strides[3]);
  return args->mask_dtype != MOE_BOOL ? product + mask : mask ? product : -INFINITY;
}

// Fills p [keys] with the softmax of a query's scores, and returns their logsumexp. The sink counts in both.
static double probabilities(const moe_attention_args *args, query q, double *p) {
  double sink = args->sinks ? args->sinks[q.head] : -INFINITY, max = sink;
  for (int64_t j = 0; j < args->keys; j++) max = fmax(max, p[j] = score(args, q, j));
  if (max == -INFINITY) max = 0;
  double sum = exp(sink - max);
  for (int64_t j = 0; j < args->keys; j++) sum += p[j] = exp(p[j] - max);
  for (int64_t j = 0; sum != 0 && j < args->keys; j++) p[j] /= sum;
  return max + log(sum);
}

// A query's row of `to` = the sum over j of shares[j] * row j of `from`.
static void mix(const moe_attention_args *args, moe_heads to, moe_heads from, int64_t dim, query q,
                const double *shares) {
  for (int64_t c = 0; c < dim; c++) {
    double sum = 0;
    for (int64_t j = 0; j < args->keys; j++)
      sum += shares[j] * load(from.data, args->dtype, start(from, q.batch, q.kv_head, j) + c);
    store(to.data, args->dtype, start(to, q.batch, q.head, q.position) + c, sum);
  }
}

moe_result reference_attention(moe_stream *stream, const moe_attention_args *args) {
  double *p = zeroed_scratch(stream, args->keys);
  if (!p) return "out of memory";
  for (int64_t number = 0; number < args->batch * args->heads * args->queries; number++) {
    query q = query_at(args, number);
    double logsumexp = probabilities(args, q, p);
    args->logsumexp[number] = (float)logsumexp;
    args->logsumexp_error[number] = isinf(logsumexp) ? 0 : (float)(logsumexp - (float)logsumexp);
    for (int64_t j = 0; j < args->keys; j++) p[j] *= dropout_factor(args->dropout, number * args->keys + j);
    mix(args, args->out, args->v, args->value_dim, q, p);
  }
  return NULL;
}

// Row j of sums [batch, kv_heads, keys, dim] += shares[j] * a query's row of `from`.
static void add_to_keys(const moe_attention_args *args, double *sums, moe_heads from, int64_t dim, query q,
                        const double *shares) {
  sums += (q.batch * args->kv_heads + q.kv_head) * args->keys * dim;
  for (int64_t j = 0; j < args->keys; j++)
    for (int64_t c = 0; c < dim; c++)
      *sums++ += shares[j] * load(from.data, args->dtype, start(from, q.batch, q.head, q.position) + c);
}

static void store_sums(const moe_attention_args *args, moe_heads to, int64_t dim, const double *sums) {
  for (int64_t row = 0; row < args->batch * args->kv_heads * args->keys; row++) {
    int64_t first = start(to, row / args->keys / args->kv_heads, row / args->keys % args->kv_heads, row % args->keys);
    for (int64_t c = 0; c < dim; c++) store(to.data, args->dtype, first + c, *sums++);
  }
}

moe_result reference_attention_backward(moe_stream *stream, const moe_attention_backward_args *backward) {
  const moe_attention_args *args = &backward->forward;
  int64_t kv_rows = args->batch * args->kv_heads * args->keys;
  double *p = zeroed_scratch(stream, args->keys), *grad_scores = zeroed_scratch(stream, args->keys);
  double *grad_k = zeroed_scratch(stream, kv_rows * args->head_dim);
  double *grad_v = zeroed_scratch(stream, kv_rows * args->value_dim);
  if (!p || !grad_scores || !grad_k || !grad_v) return "out of memory";
  for (int64_t number = 0; number < args->batch * args->heads * args->queries; number++) {
    query q = query_at(args, number);
    probabilities(args, q, p);
    double mean = 0;
    for (int64_t j = 0; j < args->keys; j++) {
      grad_scores[j] = dot(args, backward->grad_out, args->v, args->value_dim, q, j) *
                       dropout_factor(args->dropout, number * args->keys + j);
      mean += p[j] * grad_scores[j];
    }
    if (backward->deltas) backward->deltas[number] = (float)(mean * exp(-(double)args->logsumexp_error[number]));
    for (int64_t j = 0; j < args->keys; j++) {
      grad_scores[j] = args->scale * p[j] * (grad_scores[j] - mean);
      p[j] *= dropout_factor(args->dropout, number * args->keys + j);
    }
    mix(args, backward->grad_q, args->k, args->head_dim, q, grad_scores);
    add_to_keys(args, grad_k, args->q, args->head_dim, q, grad_scores);
    add_to_keys(args, grad_v, backward->grad_out, args->value_dim, q, p);
  }
  store_sums(args, backward->grad_k, args->head_dim, grad_k);
  store_sums(args, backward->grad_v, args->value_dim, grad_v);
  return NULL;
}

moe_result reference_rotary(moe_stream *stream, const moe_rotary_args *args) {
  for (int64_t batch = 0; batch < args->batch; batch++)
    for (int64_t head = 0; head < args->heads; head++)
      for (int64_t position = 0; position < args->positions; position++) {
        int64_t from = start(args->in, batch, head, position), to = start(args->out, batch, head, position);
        for (int64_t j = 0; j < args->pairs; j++) {
          int64_t first = args->interleaved ? 2 * j : j, second = first + (args->interleaved ? 1 : args->pairs);
          int64_t angle = batch * args->angle_batch_stride + position * args->pairs + j;
          double a = load(args->in.data, args->dtype, from + first),
                 b = load(args->in.data, args->dtype, from + second);
          double cosine = args->cosines[angle], sine = args->inverse ? -args->sines[angle] : args->sines[angle];
          store(args->out.data, args->dtype, to + first, a * cosine - b * sine);
          store(args->out.data, args->dtype, to + second, b * cosine + a * sine);
        }
        for (int64_t j = 2 * args->pairs; j < args->head_dim; j++)
          copy_element(args->out.data, to + j, args->in.data, from + j, args->dtype);
      }
  return NULL;
}
