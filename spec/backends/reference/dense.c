// Matmuls, norms and the loss.
#include "reference.h"

static double entry(moe_matrix matrix, moe_dtype dtype, int64_t batch, int64_t row, int64_t column) {
  int64_t place = matrix.transposed ? column * matrix.ld + row : row * matrix.ld + column;
  return load(matrix.data, dtype, batch * matrix.batch_stride + place);
}

static moe_result multiply(const moe_gemm_args *args, moe_dtype a_dtype, moe_dtype b_dtype) {
  for (int64_t at = 0; at < args->batch * args->m * args->n; at++) {
    int64_t column = at % args->n, row = at / args->n % args->m, batch = at / args->n / args->m;
    double sum = args->accumulate ? load(args->out, args->out_dtype, at) : 0;
    if (args->bias) sum += load(args->bias, args->dtype, column);
    for (int64_t i = 0; i < args->k; i++)
      sum += entry(args->a, a_dtype, batch, row, i) * entry(args->b, b_dtype, batch, i, column);
    store(args->out, args->out_dtype, at, sum);
  }
  return NULL;
}

moe_result reference_gemm(moe_stream *stream, const moe_gemm_args *args) {
  return multiply(args, args->dtype, args->dtype);
}

moe_result reference_mixed_gemm(moe_stream *stream, const moe_mixed_gemm_args *args) {
  return multiply(&args->gemm, args->a_dtype, args->b_dtype);
}

static double normalized(const moe_norm_args *args, int64_t row, int64_t j) {
  return (load(args->in, args->dtype, row * args->size + j) - (args->mean ? args->mean[row] : 0)) * args->rstd[row];
}

static double gain(const moe_norm_args *args, int64_t j) { return args->gain ? load(args->gain, args->dtype, j) : 1; }

moe_result reference_norm(moe_stream *stream, const moe_norm_args *args) {
  double size = (double)args->size;
  for (int64_t row = 0; row < args->rows; row++) {
    int64_t first = row * args->size;
    double mean = 0, variance = 0;
    for (int64_t j = 0; args->mean && j < args->size; j++) mean += load(args->in, args->dtype, first + j) / size;
    for (int64_t j = 0; j < args->size; j++) variance += pow(load(args->in, args->dtype, first + j) - mean, 2) / size;
    if (args->mean) args->mean[row] = (float)mean;
    args->rstd[row] = (float)(1 / sqrt(variance + args->eps));
    for (int64_t j = 0; j < args->size; j++) {
      double bias = args->bias ? load(args->bias, args->dtype, j) : 0;
      store(args->out, args->dtype, first + j, normalized(args, row, j) * gain(args, j) + bias);
    }
  }
  return NULL;
}

moe_result reference_norm_backward(moe_stream *stream, const moe_norm_backward_args *args) {
  const moe_norm_args *norm = &args->forward;
  for (int64_t row = 0; row < norm->rows; row++) {
    int64_t first = row * norm->size;
    double mean_grad = 0, mean_product = 0;
    for (int64_t j = 0; j < norm->size; j++) {
      double share = load(args->grad_out, norm->dtype, first + j) * gain(norm, j) / (double)norm->size;
      mean_grad += norm->mean ? share : 0;
      mean_product += share * normalized(norm, row, j);
    }
    for (int64_t j = 0; j < norm->size; j++) {
      double grad = load(args->grad_out, norm->dtype, first + j) * gain(norm, j);
      store(args->grad_in, norm->dtype, first + j,
            (grad - mean_grad - normalized(norm, row, j) * mean_product) * norm->rstd[row]);
    }
  }
  for (int64_t j = 0; j < norm->size; j++) {
    double grad_gain = 0, grad_bias = 0;
    for (int64_t row = 0; row < norm->rows; row++) {
      double grad = load(args->grad_out, norm->dtype, row * norm->size + j);
      grad_gain += grad * normalized(norm, row, j);
      grad_bias += grad;
    }
    if (args->grad_gain) args->grad_gain[j] = (float)grad_gain;
    if (args->grad_bias) args->grad_bias[j] = (float)grad_bias;
  }
  return NULL;
}

static bool row_counts(const moe_cross_entropy_args *args, int64_t row) {
  return args->labels[row] != args->ignored && args->labels[row] >= 0 && args->labels[row] < args->classes;
}

static double target(const moe_cross_entropy_args *args, int64_t row, int64_t j) {
  return (j == args->labels[row]) * (1 - (double)args->smoothing) + args->smoothing / (double)args->classes;
}

moe_result reference_cross_entropy(moe_stream *stream, const moe_cross_entropy_args *args) {
  for (int64_t row = 0; row < args->rows; row++) {
    double total = row_logsumexp(args->logits, args->dtype, row * args->classes, args->classes), loss = total;
    for (int64_t j = 0; j < args->classes; j++)
      if (target(args, row, j)) loss -= target(args, row, j) * load(args->logits, args->dtype, row * args->classes + j);
    args->logsumexp[row] = (moe_logsumexp_parts){(float)total, (float)(total - (float)total)};
    args->losses[row] = row_counts(args, row) ? (float)loss : 0;
    if (!row_counts(args, row) && args->labels[row] != args->ignored)
      raise_fault(stream, MOE_FAULT_LABEL, args->labels[row], args->classes);
  }
  return NULL;
}

moe_result reference_cross_entropy_backward(moe_stream *stream, const moe_cross_entropy_backward_args *args) {
  const moe_cross_entropy_args *loss = &args->forward;
  for (int64_t at = 0; at < loss->rows * loss->classes; at++) {
    int64_t row = at / loss->classes;
    double probability =
        exp(load(loss->logits, loss->dtype, at) - loss->logsumexp[row].max - loss->logsumexp[row].log_sum);
    double grad = (probability - target(loss, row, at % loss->classes)) * args->grad_losses[row];
    store(args->grad_logits, loss->dtype, at, row_counts(loss, row) ? grad : 0);
  }
  return NULL;
}
