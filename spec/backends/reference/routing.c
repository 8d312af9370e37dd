// Logits, the plan, and the experts one route at a time.
#include <string.h>

#include "reference.h"

moe_result reference_check_finite(moe_stream *stream, const moe_check_finite_args *args) {
  for (int64_t i = 0; i < args->count; i++)
    if (!isfinite(args->values[i])) raise_fault(stream, args->fault, 0, 0);
  return NULL;
}

moe_result reference_softmax_topk(moe_stream *stream, const moe_softmax_topk_args *args) {
  int64_t size = args->size, keep = args->keep;
  reference_check_finite(stream, &(moe_check_finite_args){args->rows * size, args->logits, args->fault});
  moe_sort_args best = {args->rows, size, keep, MOE_FLOAT32, true, args->logits, args->weights, args->chosen};
  moe_result problem = reference_sort(stream, &best);
  for (int64_t r = 0; !problem && r < args->rows; r++) {
    double logsumexp = args->normalize ? row_logsumexp(args->weights, MOE_FLOAT32, r * keep, keep)
                                       : row_logsumexp(args->logits, MOE_FLOAT32, r * size, size);
    for (int64_t at = r * keep; at < (r + 1) * keep; at++)
      args->weights[at] = isinf(logsumexp) ? NAN : (float)exp(args->weights[at] - logsumexp);
  }
  return problem;
}

// A weight w changes with a logit of probability p by w * ((whether it is its own) - p).
moe_result reference_softmax_topk_backward(moe_stream *stream, const moe_softmax_topk_backward_args *backward) {
  const moe_softmax_topk_args *args = &backward->forward;
  for (int64_t r = 0; r < args->rows; r++) {
    int64_t first = r * args->keep, end = first + args->keep;
    double logsumexp = args->normalize ? 0 : row_logsumexp(args->logits, MOE_FLOAT32, r * args->size, args->size);
    for (int64_t e = 0; e < args->size; e++) {
      double p = args->normalize ? 0 : exp(args->logits[r * args->size + e] - logsumexp), grad = 0;
      for (int64_t at = first; at < end; at++)
        if (args->chosen[at] == e) p = args->weights[at];
      for (int64_t at = first; at < end; at++)
        grad += ((args->chosen[at] == e) - p) * args->weights[at] * backward->grad_weights[at];
      backward->grad_logits[r * args->size + e] = (float)grad;
    }
  }
  return NULL;
}

moe_result reference_sinkhorn(moe_stream *stream, const moe_sinkhorn_args *args) {
  double *a = zeroed_scratch(stream, args->rows), columns = (double)args->columns, change = INFINITY;
  if (!a) return "out of memory";
  float *b = args->column_factors;
  for (int64_t e = 0; e < args->columns; e++) b[e] = 1;
  for (int round = 0; round < args->max_rounds && change > args->tolerance; round++) {
    for (int64_t s = 0; s < args->rows; s++) {
      double sum = MOE_SINKHORN_EPS;
      for (int64_t e = 0; e < args->columns; e++) sum += (double)b[e] * args->weights[s * args->columns + e];
      a[s] = 1 / (fmaxf(*args->row_count, 1) * sum);
    }
    change = 0;
    for (int64_t e = 0; e < args->columns; e++) {
      double sum = MOE_SINKHORN_EPS, old = b[e];
      for (int64_t s = 0; s < args->rows; s++) sum += a[s] * args->weights[s * args->columns + e];
      b[e] = (float)(1 / (columns * sum));
      change += fabs(b[e] - old) / columns;
    }
  }
  return NULL;
}

moe_result reference_plan(moe_stream *stream, const moe_plan_args *args) {
  for (int64_t e = 0; e < args->experts; e++) args->demand[e] = args->counts[e] = 0;
  for (int64_t place = 0; place < args->routes; place++) {
    int64_t height = args->routes / args->columns;
    int64_t route = args->queue ? args->queue[place] : place % height * args->columns + place / height;
    int64_t e = args->chosen[route];
    if (e < -1 || e >= args->experts) raise_fault(stream, MOE_FAULT_EXPERT, e, args->experts);
    bool kept = e >= 0 && e < args->experts && args->demand[e]++ < args->capacity;
    args->kept[route] = kept ? e : -1;
    args->slots[route] = kept ? args->counts[e]++ : -1;
  }
  args->offsets[0] = 0;
  for (int64_t e = 0; e < args->experts; e++) args->offsets[e + 1] = args->offsets[e] + (int32_t)args->counts[e];
  for (int32_t route = 0; route < args->routes; route++) {
    int32_t row = args->kept[route] < 0 ? -1 : args->offsets[args->kept[route]] + (int32_t)args->slots[route];
    args->row_of_route[route] = row;
    if (row >= 0) args->route_of_row[row] = route;
  }
  return NULL;
}

// One kept route on its way through its expert.
typedef struct {
  int64_t token, expert;
  int64_t mask_row;                     // token * experts + expert
  double *x, *p, *hidden, *out;         // [d_model], [projections, d_ff], [d_ff], [d_model]
  double *grad_p, *grad_hidden, *grad;  // [d_ff], [d_ff], [d_model]
} passage;

static bool reserve(moe_stream *stream, const moe_experts_args *args, passage *pass) {
  pass->x = zeroed_scratch(stream, 3 * args->d_model + (3 + args->projections) * args->d_ff);
  if (!pass->x) return false;
  pass->out = pass->x + args->d_model;
  pass->grad = pass->out + args->d_model;
  pass->hidden = pass->grad + args->d_model;
  pass->grad_hidden = pass->hidden + args->d_ff;
  pass->grad_p = pass->grad_hidden + args->d_ff;
  pass->p = pass->grad_p + args->d_ff;
  return true;
}

static void project(moe_projection map, moe_weight_format format, int64_t e, const double *in, int64_t inputs,
                    double *out, int64_t outputs) {
  for (int64_t o = 0; o < outputs; o++) {
    out[o] = map.bias ? load(map.bias, format.dtype, e * map.bias_stride + o) : 0;
    for (int64_t i = 0; i < inputs; i++) out[o] += weight_at(map, format, e, o, i, inputs) * in[i];
  }
}

// Adds to the map's gradient and to grad_in.
static void project_backward(moe_projection map, moe_projection grad_map, moe_weight_format format, int64_t e,
                             const double *in, double *grad_in, int64_t inputs, const double *grad_out,
                             int64_t outputs) {
  float *grad_weight = grad_map.weight, *grad_bias = grad_map.bias;
  for (int64_t o = 0; o < outputs; o++) {
    if (grad_bias) grad_bias[e * grad_map.bias_stride + o] += (float)grad_out[o];
    for (int64_t i = 0; i < inputs; i++) {
      if (grad_weight) grad_weight[e * grad_map.weight_stride + o * inputs + i] += (float)(grad_out[o] * in[i]);
      grad_in[i] += grad_out[o] * weight_at(map, format, e, o, i, inputs);
    }
  }
}

// The clamped product of two projections, or its derivative by projection `by` when that is not -1.
static double clamped(const moe_experts_args *args, double gate, double up, int by) {
  double limit = args->clamping.limit, alpha = args->clamping.alpha, scaled = alpha * (gate > limit ? limit : gate);
  double first = by == 0 ? (gate <= limit) * activation_derivative(args->activation, scaled)
                         : activate(args->activation, scaled) / alpha;
  return first * (by == 1 ? fabs(up) <= limit : (fabs(up) > limit ? copysign(limit, up) : up) + 1);
}

// Hidden unit j after dropout, or its derivative by projection `by` when that is not -1.
static double hidden_unit(const moe_experts_args *args, const passage *pass, int64_t j, int by) {
  double value = by == 0 ? activation_derivative(args->activation, pass->p[j]) : activate(args->activation, pass->p[j]);
  for (int f = 1; f < args->projections; f++) value *= f == by ? 1 : pass->p[f * args->d_ff + j];
  if (args->clamping.limit > 0) value = clamped(args, pass->p[j], pass->p[args->d_ff + j], by);
  return value * dropout_factor(args->hidden_dropout, pass->mask_row * args->d_ff + j);
}

// Runs a route forward. False if it was dropped.
static bool run_route(const moe_experts_args *args, int64_t route, passage *pass) {
  const moe_routes *routes = &args->routes;
  if (routes->row_of_route[route] < 0) return false;
  pass->token = routes->token_of_route ? routes->token_of_route[route] : route / routes->top_k;
  for (pass->expert = 0; routes->offsets[pass->expert + 1] <= routes->row_of_route[route];) pass->expert++;
  pass->mask_row = pass->token * routes->experts + pass->expert;
  for (int64_t c = 0; c < args->d_model; c++) pass->x[c] = load(args->x, args->dtype, pass->token * args->d_model + c);
  for (int f = 0; f < args->projections; f++)
    project(args->up[f], args->weight_format, pass->expert, pass->x, args->d_model, pass->p + f * args->d_ff,
            args->d_ff);
  for (int64_t j = 0; j < args->d_ff; j++) pass->hidden[j] = hidden_unit(args, pass, j, -1);
  project(args->down, args->weight_format, pass->expert, pass->hidden, args->d_ff, pass->out, args->d_model);
  for (int64_t c = 0; c < args->d_model; c++)
    pass->out[c] *= dropout_factor(args->output_dropout, pass->mask_row * args->d_model + c);
  return true;
}

moe_result reference_experts(moe_stream *stream, const moe_experts_args *args) {
  passage pass;
  double *y = zeroed_scratch(stream, args->routes.tokens * args->d_model);
  if (!y || !reserve(stream, args, &pass)) return "out of memory";
  for (int64_t route = 0; route < args->routes.routes; route++)
    if (run_route(args, route, &pass))
      for (int64_t c = 0; c < args->d_model; c++)
        y[pass.token * args->d_model + c] += args->routes.weights[route] * pass.out[c];
  for (int64_t at = 0; at < args->routes.tokens * args->d_model; at++) store(args->y, args->dtype, at, y[at]);
  return NULL;
}

static void clear(moe_projection grad, int64_t experts, int64_t inputs, int64_t outputs) {
  for (int64_t e = 0; e < experts; e++) {
    if (grad.weight)
      memset((float *)grad.weight + e * grad.weight_stride, 0, (size_t)(inputs * outputs) * sizeof(float));
    if (grad.bias) memset((float *)grad.bias + e * grad.bias_stride, 0, (size_t)outputs * sizeof(float));
  }
}

// Returns the gradient of the route's weight.
static double route_backward(const moe_experts_backward_args *backward, int64_t route, passage *pass, double *grad_x) {
  const moe_experts_args *args = &backward->forward;
  double grad_weight = 0;
  for (int64_t c = 0; c < args->d_model; c++) {
    double grad_y = load(backward->grad_y, args->dtype, pass->token * args->d_model + c);
    grad_weight += grad_y * pass->out[c];
    pass->grad[c] =
        grad_y * args->routes.weights[route] * dropout_factor(args->output_dropout, pass->mask_row * args->d_model + c);
  }
  memset(pass->grad_hidden, 0, (size_t)args->d_ff * sizeof(double));
  project_backward(args->down, backward->grad_down, args->weight_format, pass->expert, pass->hidden, pass->grad_hidden,
                   args->d_ff, pass->grad, args->d_model);
  for (int f = 0; f < args->projections; f++) {
    for (int64_t j = 0; j < args->d_ff; j++) pass->grad_p[j] = pass->grad_hidden[j] * hidden_unit(args, pass, j, f);
    project_backward(args->up[f], backward->grad_up[f], args->weight_format, pass->expert, pass->x,
                     grad_x + pass->token * args->d_model, args->d_model, pass->grad_p, args->d_ff);
  }
  return grad_weight;
}

moe_result reference_experts_backward(moe_stream *stream, const moe_experts_backward_args *backward) {
  const moe_experts_args *args = &backward->forward;
  passage pass;
  double *grad_x = zeroed_scratch(stream, args->routes.tokens * args->d_model);
  if (!grad_x || !reserve(stream, args, &pass)) return "out of memory";
  if (!backward->accumulate) {
    for (int f = 0; f < args->projections; f++)
      clear(backward->grad_up[f], args->routes.experts, args->d_model, args->d_ff);
    clear(backward->grad_down, args->routes.experts, args->d_ff, args->d_model);
  }
  for (int64_t route = 0; route < args->routes.routes; route++) {
    double grad_weight = run_route(args, route, &pass) ? route_backward(backward, route, &pass, grad_x) : 0;
    if (backward->grad_weights) backward->grad_weights[route] = (float)grad_weight;
  }
  for (int64_t at = 0; backward->grad_x && at < args->routes.tokens * args->d_model; at++)
    store(backward->grad_x, args->dtype, at, grad_x[at]);
  return NULL;
}
