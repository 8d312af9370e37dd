// Kernels that work along one dimension.
#include <stdlib.h>

#include "reference.h"

// Where element j of a line lies; there are outer * inner lines.
static int64_t along(moe_axis axis, int64_t line, int64_t j) {
  return (line / axis.inner * axis.size + j) * axis.inner + line % axis.inner;
}

moe_result reference_sum(moe_stream *stream, const moe_sum_args *args) {
  for (int64_t line = 0; line < args->axis.outer * args->axis.inner; line++) {
    double real = 0;
    uint64_t integer = 0;
    for (int64_t j = 0; j < args->axis.size; j++) {
      if (moe_dtype_is_float(args->dtype))
        real += load(args->in, args->dtype, along(args->axis, line, j));
      else
        integer += (uint64_t)load_integer(args->in, args->dtype, along(args->axis, line, j));
    }
    if (moe_dtype_is_float(args->dtype))
      store(args->out, args->out_dtype, line, real * args->scale);
    else
      store_integer(args->out, args->out_dtype, line, (int64_t)integer);
  }
  return NULL;
}

moe_result reference_cumsum(moe_stream *stream, const moe_cumsum_args *args) {
  for (int64_t line = 0; line < args->axis.outer * args->axis.inner; line++) {
    double real = 0;
    uint64_t integer = 0;
    for (int64_t j = 0; j < args->axis.size; j++) {
      int64_t at = along(args->axis, line, j);
      if (moe_dtype_is_float(args->dtype))
        store(args->out, args->dtype, at, real += load(args->in, args->dtype, at));
      else
        store_integer(args->out, args->dtype, at, (int64_t)(integer += (uint64_t)((const int64_t *)args->in)[at]));
    }
  }
  return NULL;
}

// Negative, zero or positive as element i is below, equal to or above element j.
static int compare(const void *array, moe_dtype dtype, int64_t i, int64_t j) {
  if (!moe_dtype_is_float(dtype)) {
    int64_t a = load_integer(array, dtype, i), b = load_integer(array, dtype, j);
    return (a > b) - (a < b);
  }
  double a = load(array, dtype, i), b = load(array, dtype, j);
  return isnan(a) || isnan(b) ? !!isnan(a) - !!isnan(b) : (a > b) - (a < b);
}

moe_result reference_min_max(moe_stream *stream, const moe_min_max_args *args) {
  for (int64_t line = 0; line < args->axis.outer * args->axis.inner; line++) {
    int64_t best = 0;
    for (int64_t j = 1; j < args->axis.size; j++) {
      int64_t rival = along(args->axis, line, j), holder = along(args->axis, line, best);
      if (isnan(load(args->in, args->dtype, holder))) break;
      int order = compare(args->in, args->dtype, rival, holder);
      if (isnan(load(args->in, args->dtype, rival)) || (args->largest ? order > 0 : order < 0)) best = j;
    }
    copy_element(args->values, line, args->in, along(args->axis, line, best), args->dtype);
    args->indices[line] = best;
  }
  return NULL;
}

static int compare_places(const void *left, const void *right, void *context) {
  const moe_sort_args *args = context;
  int64_t i = *(const int64_t *)left, j = *(const int64_t *)right;
  int order = compare(args->in, args->dtype, i, j);
  return order ? (args->descending ? -order : order) : (i > j) - (i < j);
}

moe_result reference_sort(moe_stream *stream, const moe_sort_args *args) {
  int64_t *places = stream->scratch(stream, (size_t)args->size * sizeof *places);
  if (!places) return "out of memory";
  for (int64_t row = 0; row < args->rows; row++) {
    for (int64_t j = 0; j < args->size; j++) places[j] = row * args->size + j;
    qsort_r(places, (size_t)args->size, sizeof *places, compare_places, (void *)args);
    for (int64_t j = 0; j < args->keep; j++) {
      copy_element(args->values, row * args->keep + j, args->in, places[j], args->dtype);
      args->indices[row * args->keep + j] = places[j] - row * args->size;
    }
  }
  return NULL;
}

double row_logsumexp(const void *array, moe_dtype dtype, int64_t first, int64_t size) {
  double max = -INFINITY, sum = 0;
  for (int64_t j = 0; j < size; j++) max = fmax(max, load(array, dtype, first + j));
  if (isinf(max)) max = 0;
  for (int64_t j = 0; j < size; j++) sum += exp(load(array, dtype, first + j) - max);
  return max + log(sum);
}

moe_result reference_softmax(moe_stream *stream, const moe_softmax_args *args) {
  for (int64_t row = 0; row < args->rows; row++) {
    double total = row_logsumexp(args->in, args->dtype, row * args->size, args->size);
    if (args->kind == MOE_LOGSUMEXP) {
      store(args->out, args->dtype, row, total);
      continue;
    }
    for (int64_t at = row * args->size; at < (row + 1) * args->size; at++) {
      double log_probability = isinf(total) ? NAN : load(args->in, args->dtype, at) - total;
      store(args->out, args->dtype, at, args->kind == MOE_SOFTMAX ? exp(log_probability) : log_probability);
    }
  }
  return NULL;
}

moe_result reference_softmax_backward(moe_stream *stream, const moe_softmax_backward_args *args) {
  bool plain = args->kind == MOE_SOFTMAX;
  for (int64_t row = 0; row < args->rows; row++) {
    double sum = 0;
    for (int64_t at = row * args->size; at < (row + 1) * args->size; at++)
      sum += load(args->grad_out, args->dtype, at) * (plain ? load(args->out, args->dtype, at) : 1);
    for (int64_t at = row * args->size; at < (row + 1) * args->size; at++) {
      double out = load(args->out, args->dtype, at), grad = load(args->grad_out, args->dtype, at);
      store(args->grad_in, args->dtype, at, plain ? out * (grad - sum) : grad - exp(out) * sum);
    }
  }
  return NULL;
}

// The place in the table that element `at` of `picked` names, or -1.
static int64_t table_place(moe_stream *stream, const moe_index_args *args, int64_t at) {
  int64_t i = at % args->axis.inner, j = at / args->axis.inner % args->count, o = at / args->axis.inner / args->count;
  int64_t id = args->ids[o * args->id_strides[0] + j * args->id_strides[1] + i * args->id_strides[2]];
  if (id >= 0 && id < args->axis.size) return (o * args->axis.size + id) * args->axis.inner + i;
  raise_fault(stream, args->fault, id, args->axis.size);
  return -1;
}

moe_result reference_gather(moe_stream *stream, const moe_index_args *args) {
  for (int64_t at = 0; at < args->axis.outer * args->count * args->axis.inner; at++) {
    int64_t place = table_place(stream, args, at);
    if (place < 0)
      store(args->picked, args->dtype, at, 0);
    else
      copy_element(args->picked, at, args->table, place, args->dtype);
  }
  return NULL;
}

moe_result reference_scatter(moe_stream *stream, const moe_index_args *args) {
  moe_dtype dtype = args->dtype;
  for (int64_t at = 0; at < args->axis.outer * args->count * args->axis.inner; at++) {
    int64_t place = table_place(stream, args, at);
    if (place < 0) continue;
    if (!args->add) {
      copy_element(args->table, place, args->picked, at, dtype);
    } else if (dtype == MOE_FLOAT32) {
      ((float *)args->table)[place] += ((const float *)args->picked)[at];
    } else {
      uint64_t old = (uint64_t)load_integer(args->table, dtype, place);
      store_integer(args->table, dtype, place, (int64_t)(old + (uint64_t)load_integer(args->picked, dtype, at)));
    }
  }
  return NULL;
}
