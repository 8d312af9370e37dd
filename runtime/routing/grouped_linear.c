// A linear layer with a matrix for each expert, on rows in expert order.
#include "routing/expert_cache.h"
#include "routing/saved_plan.h"

// What a node saves. The first INPUTS of them get gradients.
enum { WEIGHT, BIAS, ROWS, INPUTS, PLAN = INPUTS, SAVED = PLAN + MOE_PLAN_TENSORS };

static moe_grouped_linear_args linear_args(moe_tensor *const t[SAVED], moe_plan_sizes sizes) {
  if (moe_failed()) return (moe_grouped_linear_args){0};
  moe_tensor *pair[] = {moe_packed(t[WEIGHT]), moe_packed(t[BIAS])};
  return (moe_grouped_linear_args){
      .routes = moe_routes_of(sizes, t + PLAN, NULL),
      .inputs = t[WEIGHT]->shape.size[2],
      .outputs = t[WEIGHT]->shape.size[1],
      .dtype = t[ROWS]->dtype,
      .weight_format = {moe_encoding_of(t[WEIGHT]), t[WEIGHT]->dtype},
      .projection = moe_projection_of(pair, 0),
      .in = moe_data(moe_packed(t[ROWS])),
  };
}

static void grouped_linear_backward(moe_node *node, moe_tensor *grad) {
  moe_tensor *t[SAVED], *grads[INPUTS] = {0};
  for (int i = 0; i < SAVED; i++) t[i] = moe_saved(node, i);

  // When the weight and the bias have a gradient already, the kernel adds to it, and no second copy is made.
  bool accumulate = true;
  for (int i = WEIGHT; i <= BIAS; i++)
    if (moe_wants(node, i) && !(grads[i] = moe_grad_so_far(node, i))) accumulate = false;
  int first_new = accumulate ? ROWS : WEIGHT;
  for (int i = first_new; i < INPUTS; i++)
    if (moe_wants(node, i)) grads[i] = moe_empty(t[i]->shape, i == ROWS ? grad->dtype : MOE_FLOAT32, grad->device);

  moe_grouped_linear_backward_args args = {
      .forward = linear_args(t, *(const moe_plan_sizes *)moe_remembered(node)),
      .grad_out = moe_data(moe_packed(grad)),
      .grad_in = moe_data(grads[ROWS]),
      .grad_projection = moe_projection_of(grads, 0),
      .accumulate = accumulate,
  };
  moe_expert_walk walk;
  moe_begin_walk(&walk, t[WEIGHT], t[PLAN + MOE_PLAN_OFFSETS]);
  (void)MOE_LAUNCH(grad->device, grouped_linear_backward, args);
  if (!moe_end_walk(&walk)) return;
  for (int i = first_new; i < INPUTS; i++) moe_send(node, i, grads[i]);
}

static bool check_weight(moe_tensor *rows, moe_tensor *weight, moe_tensor *bias, const moe_plan *plan) {
  return moe_check_dtype(weight, rows->dtype, "the weight, like the rows,") &&
         moe_check_dtype(bias, rows->dtype, "the bias, like the rows,") &&
         MOE_CHECK(weight->shape.ndim == 3 && moe_count(weight) > 0,
                   "the weight must be [experts, outputs, inputs], not %s", moe_shape_text(weight->shape)) &&
         MOE_CHECK(plan->experts == weight->shape.size[0], "the plan is for %lld experts, but the weight has %lld",
                   (long long)plan->experts, (long long)weight->shape.size[0]) &&
         MOE_CHECK(moe_last_size(rows) == moe_last_size(weight),
                   "the rows have shape %s, but a weight of shape %s needs a width of %lld",
                   moe_shape_text(rows->shape), moe_shape_text(weight->shape), (long long)moe_last_size(weight)) &&
         moe_check_shape_is(bias, moe_shape_without(weight->shape, 2), "the bias") &&
         moe_check_same_device(MOE_LIST(rows, weight, bias));
}

moe_tensor *moe_grouped_linear(moe_tensor *rows, moe_tensor *weight, moe_tensor *bias, const moe_plan *plan) {
  if (!moe_check_rows(rows, plan) || !check_weight(rows, weight, bias, plan)) return NULL;
  moe_tensor *t[SAVED] = {weight, bias, rows};
  moe_plan_sizes sizes = moe_unpack_plan(plan, t + PLAN);
  moe_tensor *out = moe_empty(MOE_SHAPE(plan->max_rows, weight->shape.size[1]), rows->dtype, rows->device);
  moe_grouped_linear_args args = linear_args(t, sizes);
  args.out = moe_data(out);
  moe_expert_walk walk;
  moe_begin_walk(&walk, weight, plan->offsets);
  (void)MOE_LAUNCH(rows->device, grouped_linear, args);
  if (!moe_end_walk(&walk)) return NULL;
  moe_node *node = moe_record("grouped_linear", grouped_linear_backward, out, t, INPUTS);
  moe_save(node, t, SAVED);
  moe_remember(node, &sizes, sizeof sizes);
  return out;
}
