// What attention in tiles and attention for decoding share.
#pragma once
#include "kernels.h"
#include "maths.h"
#include "matmul.h"

// Keys from `start` to `end` - 1.
typedef struct {
  int64_t start, end;
} key_range;

static inline cpu_matrix rows_of(moe_heads heads, moe_dtype dtype, int64_t batch, int64_t head, int64_t position) {
  int64_t at = batch * heads.batch_stride + head * heads.head_stride + position * heads.position_stride;
  return (cpu_matrix){element_at(heads.data, dtype, at), dtype, heads.position_stride, false};
}

// The keys that `causal`, the window and the given range leave to a query. Neither end falls as the query rises.
static inline key_range visible_keys(const moe_attention_args *args, int64_t batch, int64_t query) {
  int64_t after_own = query + args->keys - args->queries + 1, row = batch * args->queries + query;
  key_range range = {args->window ? max64(0, after_own - args->window) : 0, args->causal ? after_own : args->keys};
  if (!args->key_starts) return range;
  return (key_range){max64(range.start, args->key_starts[row]), min64(range.end, args->key_ends[row])};
}

// The scale goes on the queries, which are fewer than the scores, unless that would make them round to bfloat16 again.
// Every form does alike, so that a backward pass finds the very scores that made the logsumexp.
static inline bool scales_queries(const moe_attention_args *args) { return !multiplies_pairs(args->dtype); }

// `count` is rounded up to whole vectors.
static inline void scale_array(float *values, int64_t count, float scale) {
  for (int64_t i = 0; i < count; i += LANES) vec_store(values + i, vec_load(values + i) * scale);
}

// What to subtract from a query's scores: its max or logsumexp, unless it has seen no key.
CPU_INLINE vec offset_for(vec level) { return vec_select(level == -INFINITY, vec_of(0), level); }

// A softmax for each lane, over the keys so far: the largest score, and the sum of exp(score - max).
typedef struct {
  vec max, mass;
} running_softmax;

// Lets `sinks` join, if the attention has them, and writes `count` logsumexps from number `first` on. Returns what
// turns the sums of values into outputs.
CPU_INLINE vec close_softmax(const moe_attention_args *args, running_softmax so_far, vec sinks, int64_t first,
                             int64_t count) {
  vec max = so_far.max, mass = so_far.mass, rescale = vec_of(1);
  if (args->sinks) {
    max = vec_max(sinks, so_far.max);
    rescale = vec_exp(so_far.max - offset_for(max));
    mass = mass * rescale + vec_exp(sinks - offset_for(max));
  }
  const vec log_sum = vec_log(mass), logsumexp = max + log_sum;
  vec_write(args->logsumexp, MOE_FLOAT32, first, count, logsumexp);
  vec_write(args->logsumexp_error, MOE_FLOAT32, first, count, vec_select(mass == 0, mass, max - logsumexp + log_sum));
  return vec_select(mass == 0, mass, rescale / mass);
}

// Row i of `to` = factors[i] * row i of sums [rows, dim].
static inline void scale_sums(cpu_matrix to, const float *sums, const float *factors, int64_t rows, int64_t dim) {
  for (int64_t i = 0; i < rows; i++)
    for (int64_t c = 0; c < dim; c += LANES)
      vec_write((void *)to.data, to.dtype, i * to.ld + c, dim - c,
                factors[i] * vec_read(sums, MOE_FLOAT32, i * dim + c, dim - c));
}
