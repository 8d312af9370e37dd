// LayerNorm and RMSNorm. Rows go through each stage in groups, so that their chains of dependent sums overlap.
#include "kernels.h"

enum { GROUP = 4, MIN_ROWS_PER_PART = 32 };

CPU_INLINE vec read_or(const void *array, moe_dtype dtype, int64_t j, int64_t left, float absent) {
  return array ? vec_read(array, dtype, j, left) : vec_of(absent);
}

// Where a group's rows start. A short group repeats its last row.
CPU_INLINE void find_group(int64_t *rows, int64_t first, int64_t last) {
  UNROLL for (int g = 0; g < GROUP; g++) rows[g] = min64(first + g, last - 1);
}

CPU_INLINE void normalize_group(const moe_norm_args *args, moe_dtype dtype, const int64_t *rows) {
  const int64_t size = args->size;
  vec sums[GROUP] = {0}, squares[GROUP] = {0};
  float mean[GROUP], rstd[GROUP];
  for (int64_t j = 0; args->mean && j < size; j += LANES) {
    UNROLL for (int g = 0; g < GROUP; g++) sums[g] += vec_read(args->in, dtype, rows[g] * size + j, size - j);
  }
  UNROLL for (int g = 0; g < GROUP; g++) mean[g] = vec_sum(sums[g]) / (float)size;
  for (int64_t j = 0; j < size; j += LANES) {
    UNROLL for (int g = 0; g < GROUP; g++) {
      vec centred = vec_pad(vec_read(args->in, dtype, rows[g] * size + j, size - j) - mean[g], size - j, 0);
      squares[g] += centred * centred;
    }
  }
  UNROLL for (int g = 0; g < GROUP; g++) {
    args->rstd[rows[g]] = rstd[g] = 1 / sqrtf(vec_sum(squares[g]) / (float)size + args->eps);
    if (args->mean) args->mean[rows[g]] = mean[g];
  }
  for (int64_t j = 0; j < size; j += LANES) {
    vec gain = read_or(args->gain, dtype, j, size - j, 1), bias = read_or(args->bias, dtype, j, size - j, 0);
    UNROLL for (int g = 0; g < GROUP; g++) {
      int64_t at = rows[g] * size + j;
      prefetch_stream(element_at(args->in, dtype, at));
      prefetch_stream(element_at(args->out, dtype, at));
      vec normal = (vec_read(args->in, dtype, at, size - j) - mean[g]) * rstd[g];
      vec_write(args->out, dtype, at, size - j, normal * gain + bias);
    }
  }
}

static void normalize_rows(void *context, int64_t first, int64_t last, int thread) {
  const moe_norm_args args = *(const moe_norm_args *)context;
  for (int64_t r = first, rows[GROUP]; r < last; r += GROUP) {
    find_group(rows, r, last);
    WITH_FLOAT_TYPE(args.dtype, normalize_group(&args, FLOAT_TYPE, rows));
  }
}

static int64_t row_grain(int64_t size) { return round_up(cpu_grain(2 * size), GROUP); }

moe_result cpu_norm(moe_stream *stream, const moe_norm_args *args) {
  cpu_parallel(args->rows, row_grain(args->size), normalize_rows, (void *)args);
  return NULL;
}

// ---- Backward

typedef struct {
  moe_norm_backward_args args;
  int64_t part_rows;
  float *gain_parts, *bias_parts;  // [parts, size]: each task's share of the two gradients.
} backward_job;

// The first `count` rows of the group are distinct, and only they add to grad_gain and grad_bias.
CPU_INLINE void backward_group(const moe_norm_backward_args *args, moe_dtype dtype, const int64_t *rows,
                               int64_t count) {
  const moe_norm_args *norm = &args->forward;
  const int64_t size = norm->size;
  vec sums[GROUP] = {0}, products[GROUP] = {0};
  float mean[GROUP], rstd[GROUP], mean_grad[GROUP], mean_product[GROUP];
  UNROLL for (int g = 0; g < GROUP; g++) mean[g] = norm->mean ? norm->mean[rows[g]] : 0, rstd[g] = norm->rstd[rows[g]];
  for (int64_t j = 0; j < size; j += LANES) {
    vec gain = read_or(norm->gain, dtype, j, size - j, 1), grad_gain = vec_of(0), grad_bias = vec_of(0);
    UNROLL for (int g = 0; g < GROUP; g++) {
      vec grad = vec_read(args->grad_out, dtype, rows[g] * size + j, size - j);
      vec product = grad * (vec_read(norm->in, dtype, rows[g] * size + j, size - j) - mean[g]) * rstd[g];
      sums[g] += grad * gain;
      products[g] += product * gain;
      if (g < count) grad_gain += product, grad_bias += grad;
    }
    vec_add_to(args->grad_gain, j, size - j, grad_gain);
    vec_add_to(args->grad_bias, j, size - j, grad_bias);
  }
  UNROLL for (int g = 0; g < GROUP; g++) {
    mean_grad[g] = norm->mean ? vec_sum(sums[g]) / (float)size : 0;
    mean_product[g] = vec_sum(products[g]) / (float)size;
  }
  for (int64_t j = 0; j < size; j += LANES) {
    vec gain = read_or(norm->gain, dtype, j, size - j, 1);
    UNROLL for (int g = 0; g < GROUP; g++) {
      int64_t at = rows[g] * size + j;
      prefetch_stream(element_at(norm->in, dtype, at));
      prefetch_stream(element_at(args->grad_out, dtype, at));
      prefetch_stream(element_at(args->grad_in, dtype, at));
      vec grad = vec_read(args->grad_out, dtype, at, size - j) * gain;
      vec normal = (vec_read(norm->in, dtype, at, size - j) - mean[g]) * rstd[g];
      vec_write(args->grad_in, dtype, at, size - j, (grad - mean_grad[g] - normal * mean_product[g]) * rstd[g]);
    }
  }
}

static void backward_rows(void *context, int64_t first, int64_t last, int thread) {
  const backward_job *job = context;
  moe_norm_backward_args args = job->args;
  int64_t size = args.forward.size, part = first / job->part_rows;
  args.grad_gain = memset(job->gain_parts + part * size, 0, (size_t)size * sizeof(float));
  args.grad_bias = memset(job->bias_parts + part * size, 0, (size_t)size * sizeof(float));
  for (int64_t r = first, rows[GROUP]; r < last; r += GROUP) {
    find_group(rows, r, last);
    WITH_FLOAT_TYPE(args.forward.dtype, backward_group(&args, FLOAT_TYPE, rows, last - r));
  }
}

static moe_result sum_parts(moe_stream *stream, const float *parts, int64_t count, int64_t size, float *out) {
  if (!out) return NULL;
  return cpu_sum(stream, &(moe_sum_args){{1, count, size}, MOE_FLOAT32, MOE_FLOAT32, parts, out, 1});
}

moe_result cpu_norm_backward(moe_stream *stream, const moe_norm_backward_args *args) {
  int64_t size = args->forward.size;
  backward_job job = {.args = *args, .part_rows = max64(row_grain(size), MIN_ROWS_PER_PART)};
  int64_t parts = ceil_div(args->forward.rows, job.part_rows);
  job.gain_parts = cpu_scratch(stream, 2 * parts * size, sizeof(float));
  if (!job.gain_parts) return CPU_NO_MEMORY;
  job.bias_parts = job.gain_parts + parts * size;
  cpu_parallel(args->forward.rows, job.part_rows, backward_rows, &job);
  moe_result failure = sum_parts(stream, job.gain_parts, parts, size, args->grad_gain);
  return failure ? failure : sum_parts(stream, job.bias_parts, parts, size, args->grad_bias);
}
