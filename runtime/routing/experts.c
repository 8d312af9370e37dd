// Stacked experts. All their arithmetic is one kernel each way; this file lays the weights out for it.
#include <string.h>

#include "autograd/node.h"
#include "routing/expert_cache.h"
#include "routing/saved_plan.h"

// The tensors of one call: the experts' own, then the other inputs, then what backward needs besides.
enum {
  X = MOE_EXPERT_TENSORS,
  WEIGHTS,
  INPUTS,
  PREACTIVATION = INPUTS,
  HIDDEN_KEY,
  OUTPUT_KEY,
  PLAN,
  SAVED = PLAN + MOE_PLAN_TENSORS,
};

typedef struct {
  moe_experts_settings settings;
  moe_plan_sizes plan;
} call;

static bool check_tensors(moe_tensor *const t[MOE_EXPERT_TENSORS], moe_experts_settings settings) {
  static const char *const names[] = {"w_gate", "b_gate", "w_up", "b_up", "w_down", "b_down"};
  const moe_tensor *down = t[MOE_W_DOWN];
  if (!MOE_CHECK(down && t[MOE_W_UP] && (t[MOE_W_GATE] || !t[MOE_B_GATE]), "a matrix is missing") ||
      !moe_check_float(down, "w_down") ||
      !MOE_CHECK(down->shape.ndim == 3 && moe_count(down) > 0,
                 "w_down must have shape [experts, d_model, d_ff], not %s", moe_shape_text(down->shape)))
    return false;
  moe_clamping clamping = settings.clamping;
  if (!MOE_CHECK(clamping.limit == 0 || (clamping.limit > 0 && clamping.alpha > 0 && t[MOE_W_GATE] && !settings.halves),
                 "clamping needs a gate matrix, and a limit and an alpha above 0"))
    return false;
  int64_t experts = down->shape.size[0], d_model = down->shape.size[1], d_ff = down->shape.size[2];
  int activated = t[MOE_W_GATE] ? MOE_W_GATE : MOE_W_UP;
  for (int i = 0; i < MOE_EXPERT_TENSORS; i += 2) {
    int64_t out = i == MOE_W_DOWN ? d_model : i == activated && settings.halves ? 2 * d_ff : d_ff;
    moe_check_shape_is(t[i], MOE_SHAPE(experts, out, i == MOE_W_DOWN ? d_ff : d_model), names[i]);
    moe_check_shape_is(t[i + 1], MOE_SHAPE(experts, out), names[i + 1]);
    (void)MOE_CHECK(!t[i] || (moe_encoding_of(t[i]) == moe_encoding_of(down) &&
                              moe_expert_cache_of(t[i]) == moe_expert_cache_of(down)),
                    "%s and w_down must be quantized and cached alike", names[i]);
  }
  for (int i = 0; i < MOE_EXPERT_TENSORS; i++) moe_check_dtype(t[i], down->dtype, names[i]);
  return moe_check_same_device(t, MOE_EXPERT_TENSORS);
}

static void destroy_experts(void *object) {
  for (int i = 0; i < MOE_EXPERT_TENSORS; i++) moe_release(((moe_experts *)object)->tensors[i]);
}

moe_experts *moe_experts_new(moe_tensor *const tensors[MOE_EXPERT_TENSORS], moe_experts_settings settings) {
  moe_experts *experts = check_tensors(tensors, settings) ? moe_object_new(sizeof *experts, destroy_experts) : NULL;
  if (!experts) return NULL;
  for (int i = 0; i < MOE_EXPERT_TENSORS; i++) experts->tensors[i] = moe_retain(tensors[i]);
  experts->settings = settings;
  return experts;
}

// Splits the weights, or their gradients, into the kernel's up projections. Returns how many there are.
static int up_projections(moe_tensor *const t[MOE_EXPERT_TENSORS], bool gated, bool fused_gate_up, int64_t d_ff,
                          moe_projection *up) {
  moe_tensor *const *activated = t + (gated ? MOE_W_GATE : MOE_W_UP);
  int count = 0;
  if (fused_gate_up) up[count++] = moe_projection_of(activated, d_ff);
  up[count++] = moe_projection_of(activated, 0);
  if (gated) up[count++] = moe_projection_of(t + MOE_W_UP, 0);
  return count;
}

static moe_experts_args experts_args(moe_tensor *const t[SAVED], call c) {
  if (moe_failed()) return (moe_experts_args){0};
  moe_tensor *packed[X + 1];
  for (int i = 0; i <= X; i++) packed[i] = moe_packed(t[i]);
  moe_experts_args args = {
      .routes = moe_routes_of(c.plan, t + PLAN, t[WEIGHTS]),
      .d_model = moe_last_size(t[X]),
      .d_ff = moe_last_size(t[MOE_W_DOWN]),
      .dtype = t[X]->dtype,
      .weight_format = {moe_encoding_of(t[MOE_W_DOWN]), t[MOE_W_DOWN]->dtype},
      .activation = c.settings.activation,
      .clamping = c.settings.clamping,
      .down = moe_projection_of(packed + MOE_W_DOWN, 0),
      .hidden_dropout = moe_mask_of(t[HIDDEN_KEY], c.settings.hidden_dropout),
      .output_dropout = moe_mask_of(t[OUTPUT_KEY], c.settings.output_dropout),
      .x = moe_data(packed[X]),
      .preactivation = moe_data(t[PREACTIVATION]),
  };
  args.projections = up_projections(packed, t[MOE_W_GATE], c.settings.halves, args.d_ff, args.up);
  return args;
}

// Makes the gradients that are not NULL in `grads`.
static bool launch_backward(moe_tensor *const t[SAVED], call c, moe_tensor *grad, moe_tensor *const grads[INPUTS],
                            bool accumulate) {
  moe_experts_backward_args args = {
      .forward = experts_args(t, c),
      .grad_y = moe_data(moe_packed(grad)),
      .grad_x = moe_data(grads[X]),
      .grad_weights = moe_data(grads[WEIGHTS]),
      .grad_down = moe_projection_of(grads + MOE_W_DOWN, 0),
      .accumulate = accumulate,
  };
  up_projections(grads, t[MOE_W_GATE], c.settings.halves, args.forward.d_ff, args.grad_up);
  moe_expert_walk walk;
  moe_begin_walk(&walk, t[MOE_W_DOWN], t[PLAN + MOE_PLAN_OFFSETS]);
  (void)MOE_LAUNCH(grad->device, experts_backward, args);
  return moe_end_walk(&walk);
}

// What a call's backward leaves for the node that makes the gradient of w_down.
typedef struct {
  moe_object object;
  call call;
  moe_tensor *saved[SAVED], *grad;
} deferral;

static void clear_deferral(void *object) {
  deferral *later = object;
  for (int i = 0; i < SAVED; i++) moe_assign(&later->saved[i], NULL);
  moe_assign(&later->grad, NULL);
}

static void deferred_backward(moe_node *node, moe_tensor *unused) {
  deferral *later = moe_kept(node);
  if (moe_wants(node, 0)) {
    moe_tensor *sum = moe_grad_so_far(node, 0), *grads[INPUTS] = {0};
    grads[MOE_W_DOWN] = sum ? sum : moe_empty(moe_input_shape(node, 0), MOE_FLOAT32, later->grad->device);
    if (launch_backward(later->saved, later->call, later->grad, grads, sum != NULL) && !sum)
      moe_send(node, 0, grads[MOE_W_DOWN]);
  }
  clear_deferral(later);
}

moe_tensor *moe_experts_defer(const moe_experts *experts) {
  if (moe_failed()) return NULL;
  moe_tensor *down = experts->tensors[MOE_W_DOWN], *mark = moe_empty(MOE_SHAPE(0), MOE_FLOAT32, down->device);
  moe_node *node = moe_record("experts", deferred_backward, mark, &down, 1);
  if (node) moe_keep(node, moe_object_new(sizeof(deferral), clear_deferral));
  return node && !moe_failed() ? mark : NULL;
}

static deferral *deferral_of(moe_tensor *mark) {
  deferral *later = mark->node && mark->node->backward == deferred_backward ? moe_kept(mark->node) : NULL;
  return MOE_CHECK(later, "the mark must come from moe_experts_defer, and its tape must not have run") ? later : NULL;
}

static void experts_backward(moe_node *node, moe_tensor *grad) {
  call c = *(const call *)moe_remembered(node);
  deferral *later = moe_kept(node);
  moe_tensor *t[SAVED], *grads[INPUTS] = {0};
  bool makes[INPUTS];
  for (int i = 0; i < SAVED; i++) t[i] = moe_saved(node, i);
  for (int i = 0; i < INPUTS; i++) makes[i] = moe_wants(node, i) && !(later && i == MOE_W_DOWN);

  // When every weight has a gradient already, the kernel adds to it, and no second copy is made.
  bool accumulate = true;
  for (int i = 0; i < MOE_EXPERT_TENSORS; i++)
    if (makes[i] && !(grads[i] = moe_grad_so_far(node, i))) accumulate = false;
  int first_new = accumulate ? MOE_EXPERT_TENSORS : 0;
  for (int i = first_new; i < INPUTS; i++)
    if (makes[i]) grads[i] = moe_empty(t[i]->shape, i == X ? grad->dtype : MOE_FLOAT32, grad->device);

  grad = moe_packed(grad);
  if (moe_failed() || !launch_backward(t, c, grad, grads, accumulate)) return;
  for (int i = first_new; i < INPUTS; i++)
    if (makes[i]) moe_send(node, i, grads[i]);
  if (!later ||
      !MOE_CHECK(!node->inputs[MOE_W_DOWN].node->results[0].grad, "a deferred gradient's mark serves one call"))
    return;
  for (int i = 0; i < SAVED; i++) moe_assign(&later->saved[i], t[i]);
  moe_assign(&later->grad, grad);
  later->call = c;
  moe_send(node, MOE_W_DOWN, moe_empty(MOE_SHAPE(0), MOE_FLOAT32, grad->device));
}

static bool check_call(const moe_experts *experts, moe_tensor *x, const moe_plan *plan) {
  if (moe_failed() || !check_tensors(experts->tensors, experts->settings)) return false;
  moe_tensor *down = experts->tensors[MOE_W_DOWN];
  return moe_check_dtype(x, down->dtype, "the input, like the experts,") &&
         MOE_CHECK(x->shape.ndim > 0 && moe_last_size(x) == down->shape.size[1],
                   "the input has shape %s, but d_model is %lld", moe_shape_text(x->shape),
                   (long long)down->shape.size[1]) &&
         MOE_CHECK(plan->tokens == moe_leading_count(x->shape), "the plan is for %lld tokens, but the input has %lld",
                   (long long)plan->tokens, (long long)moe_leading_count(x->shape)) &&
         MOE_CHECK(plan->experts == down->shape.size[0], "the plan is for %lld experts, but there are %lld",
                   (long long)plan->experts, (long long)down->shape.size[0]) &&
         moe_check_same_device(MOE_LIST(x, down, plan->kept, plan->weights));
}

moe_tensor *moe_experts_apply(const moe_experts *experts, moe_tensor *x, const moe_plan *plan, moe_experts_call how) {
  if (!check_call(experts, x, plan) || !moe_check_dtype(how.output_key, MOE_INT64, "a key") ||
      !moe_check_shape_is(how.output_key, MOE_SCALAR_SHAPE, "a key") ||
      !moe_check_same_device(MOE_LIST(x, how.output_key)))
    return NULL;
  moe_tensor *t[SAVED] = {[X] = x, [WEIGHTS] = plan->weights};
  call c = {experts->settings, moe_unpack_plan(plan, t + PLAN)};
  memcpy(t, experts->tensors, sizeof experts->tensors);
  t[HIDDEN_KEY] = moe_dropout_key(how.training ? c.settings.hidden_dropout : 0, x->device);
  t[OUTPUT_KEY] = moe_dropout_key(how.training ? c.settings.output_dropout : 0, x->device);
  if (t[OUTPUT_KEY] && how.output_key) t[OUTPUT_KEY] = how.output_key;
  if (how.without_b_down) t[MOE_B_DOWN] = NULL;

  moe_tensor *y = moe_empty_like(x);
  moe_tensor *inputs[INPUTS];
  memcpy(inputs, t, sizeof inputs);
  if (how.deferred) inputs[MOE_W_DOWN] = how.deferred;
  moe_node *node = moe_record("experts", experts_backward, y, inputs, INPUTS);
  if (node && how.deferred) moe_keep(node, deferral_of(how.deferred));
  int projections = 1 + c.settings.halves + (t[MOE_W_GATE] != NULL);
  if (node)
    t[PREACTIVATION] =
        moe_empty(MOE_SHAPE(plan->max_rows, projections, moe_last_size(t[MOE_W_DOWN])), x->dtype, x->device);
  moe_experts_args args = experts_args(t, c);
  args.y = moe_data(y);
  moe_expert_walk walk;
  moe_begin_walk(&walk, t[MOE_W_DOWN], plan->offsets);
  (void)MOE_LAUNCH(x->device, experts, args);
  if (!moe_end_walk(&walk)) return NULL;
  moe_save(node, t, SAVED);
  moe_remember(node, &c, sizeof c);
  return y;
}

moe_expert_gemm moe_set_expert_gemm(moe_device *device, moe_expert_gemm gemm) {
  moe_expert_gemm old = device->stream.settings.expert_gemm;
  device->stream.settings.expert_gemm = gemm;
  return old;
}
