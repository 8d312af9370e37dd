// Softmax, its logarithms and cross-entropy.
#include "kernels.h"
#include "lanes.h"
#include "maths.h"

enum { SHORT_ROW = 64 };

static int64_t row_grain(int64_t size) { return cpu_grain(6 * round_up(size, LANES)); }

// logsumexp = max + log(sum). The parts stay apart, as adding them loses the digits of rows far from 0.
typedef struct {
  float max, sum;
} row_stats;

CPU_INLINE row_stats stats_of(const void *row, moe_dtype dtype, int64_t size) {
  vec maxima = vec_of(-INFINITY), sums = vec_of(0);
  for (int64_t j = 0; j < size; j += LANES)
    maxima = vec_max(vec_pad(vec_read(row, dtype, j, size - j), size - j, -INFINITY), maxima);
  float max = vec_largest(maxima);
  if (isinf(max)) max = 0;
  for (int64_t j = 0; j < size; j += LANES)
    sums += vec_pad(vec_exp(vec_read(row, dtype, j, size - j) - max), size - j, 0);
  return (row_stats){max, vec_sum(sums)};
}

static void softmax_rows(void *context, int64_t first, int64_t last, int thread) {
  const moe_softmax_args args = *(const moe_softmax_args *)context;
  for (int64_t r = first; r < last; r++) {
    const void *row = element_at(args.in, args.dtype, r * args.size);
    row_stats stats = stats_of(row, args.dtype, args.size);
    if (args.kind == MOE_LOGSUMEXP) {
      write_real(args.out, args.dtype, r, stats.max + logf(stats.sum));
      continue;
    }
    float sum = stats.sum > 0 && stats.sum < INFINITY ? stats.sum : NAN;
    float divisor = args.kind == MOE_SOFTMAX ? 1 / sum : logf(sum);
    for (int64_t j = 0; j < args.size; j += LANES) {
      vec shifted = vec_read(row, args.dtype, j, args.size - j) - stats.max;
      vec out = args.kind == MOE_SOFTMAX ? vec_exp(shifted) * divisor : shifted - divisor;
      vec_write(args.out, args.dtype, r * args.size + j, args.size - j, out);
    }
  }
}

// As above, with a row in each lane.
static void softmax_short_rows(void *context, int64_t first, int64_t last, int thread) {
  const moe_softmax_args args = *(const moe_softmax_args *)context;
  vec values[SHORT_ROW];
  for (int64_t r = first; r < last; r += LANES) {
    lane_rows rows = lanes_from(r, last, args.size);
    cpu_load_lanes(values, args.in, args.dtype, &rows, args.size);
    vec max = vec_of(-INFINITY), sum = vec_of(0);
    for (int64_t j = 0; j < args.size; j++) max = vec_max(values[j], max);
    max = vec_select(vec_abs(max) == INFINITY, vec_of(0), max);
    for (int64_t j = 0; j < args.size; j++) {
      vec shifted = values[j] - max, share = vec_exp(shifted);
      values[j] = args.kind == MOE_SOFTMAX ? share : shifted;
      sum += share;
    }
    if (args.kind == MOE_LOGSUMEXP) {
      vec_write(args.out, args.dtype, r, last - r, max + vec_log(sum));
      continue;
    }
    sum = vec_select((sum > 0) & (sum < INFINITY), sum, vec_of(NAN));
    vec divisor = args.kind == MOE_SOFTMAX ? 1 / sum : vec_log(sum);
    for (int64_t j = 0; j < args.size; j++)
      values[j] = args.kind == MOE_SOFTMAX ? values[j] * divisor : values[j] - divisor;
    cpu_store_lanes(args.out, args.dtype, &rows, values, args.size);
  }
}

moe_result cpu_softmax(moe_stream *stream, const moe_softmax_args *args) {
  if (args->size <= SHORT_ROW)
    cpu_parallel(args->rows, round_up(row_grain(args->size), LANES), softmax_short_rows, (void *)args);
  else
    cpu_parallel(args->rows, row_grain(args->size), softmax_rows, (void *)args);
  return NULL;
}

static void softmax_backward_rows(void *context, int64_t first, int64_t last, int thread) {
  const moe_softmax_backward_args args = *(const moe_softmax_backward_args *)context;
  bool plain = args.kind == MOE_SOFTMAX;
  for (int64_t r = first; r < last; r++) {
    int64_t start = r * args.size, end = start + args.size;
    vec sums = vec_of(0);
    for (int64_t at = start; at < end; at += LANES) {
      vec grad = vec_read(args.grad_out, args.dtype, at, end - at);
      sums += plain ? grad * vec_read(args.out, args.dtype, at, end - at) : grad;
    }
    float sum = vec_sum(sums);
    for (int64_t at = start; at < end; at += LANES) {
      vec out = vec_read(args.out, args.dtype, at, end - at), grad = vec_read(args.grad_out, args.dtype, at, end - at);
      vec_write(args.grad_in, args.dtype, at, end - at, plain ? out * (grad - sum) : grad - vec_exp(out) * sum);
    }
  }
}

moe_result cpu_softmax_backward(moe_stream *stream, const moe_softmax_backward_args *args) {
  cpu_parallel(args->rows, row_grain(args->size), softmax_backward_rows, (void *)args);
  return NULL;
}

// ---- Cross-entropy

static bool is_class(const moe_cross_entropy_args *args, int64_t label) { return label >= 0 && label < args->classes; }
static bool counts(const moe_cross_entropy_args *args, int64_t label) {
  return label != args->ignored && is_class(args, label);
}

// The logits' mean under the target distribution, less `max`.
static float expected_logit(const moe_cross_entropy_args *args, const void *row, int64_t label, float max) {
  float chosen = read_real(row, args->dtype, label) - max;
  if (args->smoothing == 0) return chosen;
  vec sums = vec_of(0);
  for (int64_t j = 0; j < args->classes; j += LANES)
    sums += vec_pad(vec_read(row, args->dtype, j, args->classes - j) - max, args->classes - j, 0);
  float mean = vec_sum(sums) / (float)args->classes;
  return args->smoothing == 1 ? mean : (1 - args->smoothing) * chosen + args->smoothing * mean;
}

static void cross_entropy_rows(void *context, int64_t first, int64_t last, int thread) {
  const moe_cross_entropy_args *args = context;
  for (int64_t r = first; r < last; r++) {
    const void *row = element_at(args->logits, args->dtype, r * args->classes);
    row_stats stats = stats_of(row, args->dtype, args->classes);
    float log_sum = logf(stats.sum);
    int64_t label = args->labels[r];
    args->logsumexp[r] = (moe_logsumexp_parts){stats.max, log_sum};
    args->losses[r] = counts(args, label) ? log_sum - expected_logit(args, row, label, stats.max) : 0;
  }
}

moe_result cpu_cross_entropy(moe_stream *stream, const moe_cross_entropy_args *args) {
  for (const int64_t *label = args->labels; label < args->labels + args->rows; label++)
    if (*label != args->ignored && !is_class(args, *label)) cpu_raise(stream, MOE_FAULT_LABEL, *label, args->classes);
  cpu_parallel(args->rows, row_grain(args->classes), cross_entropy_rows, (void *)args);
  return NULL;
}

static void cross_entropy_backward_rows(void *context, int64_t first, int64_t last, int thread) {
  const moe_cross_entropy_backward_args *args = context;
  const moe_cross_entropy_args loss = args->forward;
  const vec floor = vec_of(loss.smoothing / (float)loss.classes), top = floor + (1 - loss.smoothing);
  for (int64_t r = first; r < last; r++) {
    int64_t label = loss.labels[r];
    for (int64_t j = 0; j < loss.classes; j += LANES) {
      int64_t at = r * loss.classes + j, left = loss.classes - j;
      vec grad = vec_of(0);
      if (counts(&loss, label)) {
        vec target = vec_select(lane_numbers() == (int32_t)clamp64(label - j, -1, LANES), top, floor);
        vec shifted = vec_read(loss.logits, loss.dtype, at, left) - loss.logsumexp[r].max;
        grad = (vec_exp(shifted - loss.logsumexp[r].log_sum) - target) * args->grad_losses[r];
      }
      vec_write(args->grad_logits, loss.dtype, at, left, grad);
    }
  }
}

moe_result cpu_cross_entropy_backward(moe_stream *stream, const moe_cross_entropy_backward_args *args) {
  cpu_parallel(args->forward.rows, row_grain(args->forward.classes), cross_entropy_backward_rows, (void *)args);
  return NULL;
}
