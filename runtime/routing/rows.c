// Dispatch and combine: from tokens to rows in expert order, and back. Each is the other's gradient.
#include "routing/saved_plan.h"

// What a node saves. Only `combine` has the first two.
enum { ROWS, WEIGHTS, PLAN, SAVED = PLAN + MOE_PLAN_TENSORS };

static moe_tensor *empty_matrix(int64_t rows, const moe_tensor *like) {
  return moe_failed() ? NULL : moe_empty(MOE_SHAPE(rows, moe_last_size(like)), like->dtype, like->device);
}

// The rows are weighted if the routes have weights. `rows` may be NULL, and so may `other_rows` with `dots`.
static bool launch_dispatch(moe_routes routes, moe_tensor *tokens, moe_tensor *rows, moe_tensor *other_rows,
                            moe_tensor *dots) {
  if (moe_failed()) return false;
  moe_dispatch_args args = {
      .routes = routes,
      .width = moe_last_size(tokens),
      .dtype = tokens->dtype,
      .weighted = routes.weights != NULL,
      .tokens = moe_data(moe_packed(tokens)),
      .rows = moe_data(rows),
      .other_rows = moe_data(moe_packed(other_rows)),
      .dots = moe_data(dots),
  };
  return MOE_LAUNCH(tokens->device, dispatch, args);
}

// Each token's sum of its rows, which are weighted if the routes have weights.
static moe_tensor *sum_by_token(moe_routes routes, moe_tensor *rows) {
  moe_tensor *tokens = empty_matrix(routes.tokens, rows);
  if (!tokens) return NULL;
  moe_combine_args args = {
      .routes = routes,
      .width = moe_last_size(rows),
      .dtype = rows->dtype,
      .weighted = routes.weights != NULL,
      .rows = moe_data(moe_packed(rows)),
      .tokens = moe_data(tokens),
  };
  return MOE_LAUNCH(rows->device, combine, args) ? tokens : NULL;
}

static moe_routes saved_routes(moe_node *node) {
  moe_tensor *t[SAVED];
  for (int i = WEIGHTS; i < SAVED; i++) t[i] = moe_saved(node, i);
  return moe_routes_of(*(const moe_plan_sizes *)moe_remembered(node), t + PLAN, t[WEIGHTS]);
}

static void dispatch_backward(moe_node *node, moe_tensor *grad) {
  if (moe_wants(node, 0)) moe_send(node, 0, moe_view(sum_by_token(saved_routes(node), grad), moe_input_shape(node, 0)));
}

moe_tensor *moe_dispatch(moe_tensor *x, const moe_plan *plan) {
  if (!moe_check_float(x, "the input") ||
      !MOE_CHECK(x->shape.ndim > 0 && moe_last_size(x) > 0, "the input must be [..., width], not %s",
                 moe_shape_text(x->shape)) ||
      !MOE_CHECK(plan->tokens == moe_leading_count(x->shape), "the plan is for %lld tokens, but the input has %lld",
                 (long long)plan->tokens, (long long)moe_leading_count(x->shape)) ||
      !moe_check_same_device(MOE_LIST(x, plan->kept)))
    return NULL;
  moe_tensor *t[SAVED] = {0}, *rows = empty_matrix(plan->max_rows, x);
  moe_plan_sizes sizes = moe_unpack_plan(plan, t + PLAN);
  if (!launch_dispatch(moe_routes_of(sizes, t + PLAN, NULL), x, rows, NULL, NULL)) return NULL;
  moe_node *node = moe_record("dispatch", dispatch_backward, rows, &x, 1);
  moe_save(node, t, SAVED);
  moe_remember(node, &sizes, sizeof sizes);
  return rows;
}

static void combine_backward(moe_node *node, moe_tensor *grad) {
  moe_routes routes = saved_routes(node);
  moe_tensor *grad_rows = moe_wants(node, ROWS) ? empty_matrix(routes.max_rows, grad) : NULL;
  moe_tensor *grad_weights = moe_wants(node, WEIGHTS) ? moe_empty_like(moe_saved(node, WEIGHTS)) : NULL;
  if (!launch_dispatch(routes, grad, grad_rows, grad_weights ? moe_saved(node, ROWS) : NULL, grad_weights)) return;
  moe_send(node, ROWS, grad_rows);
  moe_send(node, WEIGHTS, grad_weights);
}

bool moe_check_rows(moe_tensor *rows, const moe_plan *plan) {
  return moe_check_float(rows, "the rows") &&
         MOE_CHECK(rows->shape.ndim == 2 && moe_last_size(rows) > 0, "the rows must be [rows, width], not %s",
                   moe_shape_text(rows->shape)) &&
         MOE_CHECK(rows->shape.size[0] == plan->max_rows,
                   "there are %lld rows, but the plan has %lld; they must come from route.dispatch with the same plan",
                   (long long)rows->shape.size[0], (long long)plan->max_rows) &&
         moe_check_same_device(MOE_LIST(rows, plan->kept));
}

moe_tensor *moe_combine(moe_tensor *rows, const moe_plan *plan) {
  if (!moe_check_rows(rows, plan)) return NULL;
  moe_tensor *t[SAVED] = {rows, plan->weights};
  moe_plan_sizes sizes = moe_unpack_plan(plan, t + PLAN);
  moe_tensor *y = sum_by_token(moe_routes_of(sizes, t + PLAN, plan->weights), rows);
  moe_node *node = moe_record("combine", combine_backward, y, t, PLAN);
  if (!plan->weights->requires_grad) t[ROWS] = NULL;  // Only the weights' gradient needs them.
  moe_save(node, t, SAVED);
  moe_remember(node, &sizes, sizeof sizes);
  return y;
}
