// The short causal convolution.
#include "moe/recurrent_kernels.h"
#include "ops/internal.h"

// What a node saves. The first INPUTS of them get gradients.
enum { X, WEIGHT, BIAS, STATE, STARTS, SAVED, INPUTS = STATE };

static moe_causal_conv_args conv_args(moe_tensor *const t[SAVED], bool silu) {
  if (moe_failed()) return (moe_causal_conv_args){0};
  return (moe_causal_conv_args){
      .batch = t[X]->shape.size[0],
      .positions = t[X]->shape.size[1],
      .channels = t[X]->shape.size[2],
      .width = moe_last_size(t[WEIGHT]),
      .dtype = t[X]->dtype,
      .in = moe_heads_of(moe_unsqueeze(moe_detach(t[X]), 1)),
      .weight = moe_data(moe_packed(t[WEIGHT])),
      .bias = moe_data(moe_plain(t[BIAS], t[X]->dtype)),
      .state = moe_data(moe_plain(t[STATE], t[X]->dtype)),
      .starts = moe_data(moe_plain(t[STARTS], MOE_BOOL)),
      .silu = silu,
  };
}

static void conv_backward(moe_node *node, moe_tensor *grad) {
  moe_tensor *t[SAVED];
  for (int i = 0; i < SAVED; i++) t[i] = moe_saved(node, i);
  moe_causal_conv_backward_args args = {.forward = conv_args(t, *(const bool *)moe_remembered(node))};
  const int64_t width = args.forward.width;
  moe_tensor *grad_in = moe_empty_like(grad);
  moe_tensor *grad_parameters = moe_empty(MOE_SHAPE(width + 1, args.forward.channels), MOE_FLOAT32, grad->device);
  args.grad_out = moe_data(moe_packed(grad));
  args.grad_in = moe_data(grad_in);
  args.grad_parameters = moe_data(grad_parameters);
  if (!MOE_LAUNCH_OVER(grad_parameters, causal_conv_backward, args)) return;
  moe_send(node, X, grad_in);
  if (moe_wants(node, WEIGHT))
    moe_send(node, WEIGHT, moe_clone(moe_transpose(moe_narrow(grad_parameters, 0, 0, width), 0, 1)));
  if (moe_wants(node, BIAS)) moe_send(node, BIAS, moe_clone(moe_select(grad_parameters, 0, width)));
}

static bool check_shapes(const moe_tensor *x, const moe_tensor *weight) {
  return moe_check_float(x, "the input") && moe_check_dtype(weight, x->dtype, "the weight") &&
         MOE_CHECK(x->shape.ndim == 3, "the input must be [batch, positions, channels], not %s",
                   moe_shape_text(x->shape)) &&
         MOE_CHECK(weight->shape.ndim == 2 && weight->shape.size[0] == moe_last_size(x),
                   "the weight must be [%lld, width], not %s", (long long)moe_last_size(x),
                   moe_shape_text(weight->shape)) &&
         MOE_CHECK(moe_last_size(weight) >= 1 && moe_last_size(weight) <= MOE_MAX_CONV_WIDTH,
                   "the width is %lld; allowed are 1 to %d", (long long)moe_last_size(weight), MOE_MAX_CONV_WIDTH);
}

static bool check_options(const moe_tensor *x, moe_shape state, moe_causal_conv_options o) {
  return moe_check_float(o.bias, "the bias") && moe_check_shape_is(o.bias, MOE_SHAPE(moe_last_size(x)), "the bias") &&
         moe_check_float(o.state, "the state") && moe_check_shape_is(o.state, state, "the state") &&
         MOE_CHECK(!o.state || !o.state->requires_grad || !moe_grad_enabled(),
                   "the state gets no gradient; detach it") &&
         moe_check_dtype(o.starts, MOE_BOOL, "starts") &&
         moe_check_shape_is(o.starts, moe_shape_without(x->shape, 2), "starts");
}

moe_output_and_state moe_causal_conv1d(moe_tensor *x, moe_tensor *weight, moe_causal_conv_options options) {
  const moe_output_and_state none = {0};
  if (!check_shapes(x, weight)) return none;
  moe_tensor *t[SAVED] = {x, weight, options.bias, options.state, options.starts};
  const moe_shape state_shape = moe_shape_with(x->shape, 1, moe_last_size(weight) - 1);
  if (!check_options(x, state_shape, options) || !moe_check_same_device(t, SAVED)) return none;

  moe_tensor *out = moe_empty_like(x), *state = moe_empty(state_shape, x->dtype, x->device);
  moe_causal_conv_args args = conv_args(t, options.silu);
  args.out = moe_data(out);
  args.new_state = moe_data(state);
  if (!MOE_LAUNCH_OVER(moe_count(x) ? out : state, causal_conv, args)) return none;
  moe_node *node = moe_record("causal_conv1d", conv_backward, out, t, INPUTS);
  moe_save(node, t, SAVED);
  moe_remember(node, &options.silu, sizeof options.silu);
  return (moe_output_and_state){out, state};
}

static moe_output_and_state call_causal_conv1d(const moe_argument *a) {
  moe_causal_conv_options options = {
      .bias = a[2].tensor, .silu = a[3].flag, .state = a[4].tensor, .starts = a[5].tensor};
  return moe_causal_conv1d(a[0].tensor, a[1].tensor, options);
}
MOE_REGISTER_WITH_STATE(causal_conv1d, MOE_ARG_TENSOR, MOE_ARG_TENSOR, MOE_ARG_OPTIONAL_TENSOR, MOE_ARG_FLAG,
                        MOE_ARG_OPTIONAL_TENSOR, MOE_ARG_OPTIONAL_TENSOR)
