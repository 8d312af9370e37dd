// Dispatch, combine and the grouped linear layer.
#include "reference.h"

static int64_t token_of(const moe_routes *routes, int64_t route) {
  return routes->token_of_route ? routes->token_of_route[route] : route / routes->top_k;
}

static void clear_unused_rows(const moe_routes *routes, void *rows, moe_dtype dtype, int64_t width) {
  for (int64_t at = routes->offsets[routes->experts] * width; rows && at < routes->max_rows * width; at++)
    store(rows, dtype, at, 0);
}

moe_result reference_dispatch(moe_stream *stream, const moe_dispatch_args *args) {
  const moe_routes *routes = &args->routes;
  for (int64_t route = 0; route < routes->routes; route++) {
    int64_t row = routes->row_of_route[route];
    double dot = 0;
    for (int64_t c = 0; row >= 0 && c < args->width; c++) {
      double value = load(args->tokens, args->dtype, token_of(routes, route) * args->width + c);
      if (args->rows)
        store(args->rows, args->dtype, row * args->width + c, value * (args->weighted ? routes->weights[route] : 1));
      if (args->dots) dot += value * load(args->other_rows, args->dtype, row * args->width + c);
    }
    if (args->dots) args->dots[route] = (float)dot;
  }
  clear_unused_rows(routes, args->rows, args->dtype, args->width);
  return NULL;
}

moe_result reference_combine(moe_stream *stream, const moe_combine_args *args) {
  const moe_routes *routes = &args->routes;
  double *sums = zeroed_scratch(stream, routes->tokens * args->width);
  if (!sums) return "out of memory";
  for (int64_t route = 0; route < routes->routes; route++)
    for (int64_t c = 0, row = routes->row_of_route[route]; row >= 0 && c < args->width; c++)
      sums[token_of(routes, route) * args->width + c] +=
          load(args->rows, args->dtype, row * args->width + c) * (args->weighted ? routes->weights[route] : 1);
  for (int64_t at = 0; at < routes->tokens * args->width; at++) store(args->tokens, args->dtype, at, sums[at]);
  return NULL;
}

moe_result reference_grouped_linear(moe_stream *stream, const moe_grouped_linear_args *args) {
  moe_projection map = args->projection;
  for (int64_t e = 0; e < args->routes.experts; e++)
    for (int64_t row = args->routes.offsets[e]; row < args->routes.offsets[e + 1]; row++)
      for (int64_t o = 0; o < args->outputs; o++) {
        double sum = map.bias ? load(map.bias, args->weight_format.dtype, e * map.bias_stride + o) : 0;
        for (int64_t i = 0; i < args->inputs; i++)
          sum += weight_at(map, args->weight_format, e, o, i, args->inputs) *
                 load(args->in, args->dtype, row * args->inputs + i);
        store(args->out, args->dtype, row * args->outputs + o, sum);
      }
  clear_unused_rows(&args->routes, args->out, args->dtype, args->outputs);
  return NULL;
}

// The sum over an expert's rows of grad_out[o] * in[i], or for i = -1 of grad_out[o] alone.
static double sum_over_rows(const moe_grouped_linear_backward_args *backward, int64_t e, int64_t o, int64_t i) {
  const moe_grouped_linear_args *args = &backward->forward;
  double sum = 0;
  for (int64_t row = args->routes.offsets[e]; row < args->routes.offsets[e + 1]; row++)
    sum += load(backward->grad_out, args->dtype, row * args->outputs + o) *
           (i < 0 ? 1 : load(args->in, args->dtype, row * args->inputs + i));
  return sum;
}

static void put(void *array, int64_t at, double value, bool accumulate) {
  if (array) ((float *)array)[at] = (float)(value + (accumulate ? ((float *)array)[at] : 0));
}

moe_result reference_grouped_linear_backward(moe_stream *stream, const moe_grouped_linear_backward_args *backward) {
  const moe_grouped_linear_args *args = &backward->forward;
  moe_projection grad = backward->grad_projection;
  for (int64_t e = 0; e < args->routes.experts; e++) {
    for (int64_t o = 0; o < args->outputs; o++) {
      put(grad.bias, e * grad.bias_stride + o, sum_over_rows(backward, e, o, -1), backward->accumulate);
      for (int64_t i = 0; i < args->inputs; i++)
        put(grad.weight, e * grad.weight_stride + o * args->inputs + i, sum_over_rows(backward, e, o, i),
            backward->accumulate);
    }
    for (int64_t row = args->routes.offsets[e]; backward->grad_in && row < args->routes.offsets[e + 1]; row++)
      for (int64_t i = 0; i < args->inputs; i++) {
        double sum = 0;
        for (int64_t o = 0; o < args->outputs; o++)
          sum += load(backward->grad_out, args->dtype, row * args->outputs + o) *
                 weight_at(args->projection, args->weight_format, e, o, i, args->inputs);
        store(backward->grad_in, args->dtype, row * args->inputs + i, sum);
      }
  }
  clear_unused_rows(&args->routes, backward->grad_in, args->dtype, args->inputs);
  return NULL;
}
