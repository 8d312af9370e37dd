// LayerNorm and RMSNorm.
#include "ops/internal.h"

static moe_norm_args norm_args(moe_tensor *x, moe_tensor *gain, moe_tensor *mean, moe_tensor *rstd) {
  if (moe_failed()) return (moe_norm_args){0};
  return (moe_norm_args){
      .rows = moe_leading_count(x->shape),
      .size = moe_last_size(x),
      .dtype = x->dtype,
      .in = moe_data(moe_packed(x)),
      .gain = moe_data(moe_plain(gain, x->dtype)),
      .mean = moe_data(mean),
      .rstd = moe_data(rstd),
  };
}

static void norm_backward(moe_node *node, moe_tensor *grad) {
  moe_tensor *grads[3] = {moe_empty_like(grad)};
  for (int i = 1; i < 3; i++)
    if (moe_wants(node, i)) grads[i] = moe_empty(MOE_SHAPE(moe_last_size(grad)), MOE_FLOAT32, grad->device);
  moe_norm_backward_args args = {
      .forward = norm_args(moe_saved(node, 0), moe_saved(node, 1), moe_saved(node, 2), moe_saved(node, 3)),
      .grad_out = moe_data(moe_packed(grad)),
      .grad_in = moe_data(grads[0]),
      .grad_gain = moe_data(grads[1]),
      .grad_bias = moe_data(grads[2]),
  };
  if (!MOE_LAUNCH(grad->device, norm_backward, args)) return;
  for (int i = 0; i < 3; i++) moe_send(node, i, grads[i]);
}

static moe_tensor *norm(moe_tensor *x, moe_tensor *gain, moe_tensor *bias, float eps, bool centred) {
  if (!moe_check_float(x, "the input") ||
      !MOE_CHECK(x->shape.ndim > 0 && moe_last_size(x) > 0, "shape %s has no last dimension to normalize",
                 moe_shape_text(x->shape)) ||
      !MOE_CHECK(eps >= 0, "eps must be at least 0, not %g", eps) || !moe_check_float(gain, "the weight") ||
      !moe_check_float(bias, "the bias") || !moe_check_shape_is(gain, MOE_SHAPE(moe_last_size(x)), "the weight") ||
      !moe_check_shape_is(bias, MOE_SHAPE(moe_last_size(x)), "the bias") ||
      !moe_check_same_device(MOE_LIST(x, gain, bias)))
    return NULL;
  moe_tensor *out = moe_empty_like(x),
             *rstd = moe_empty(MOE_SHAPE(moe_leading_count(x->shape)), MOE_FLOAT32, x->device);
  moe_tensor *mean = centred ? moe_empty_like(rstd) : NULL;
  moe_norm_args args = norm_args(x, gain, mean, rstd);
  args.eps = eps;
  args.bias = moe_data(moe_plain(bias, x->dtype));
  args.out = moe_data(out);
  if (!MOE_LAUNCH(x->device, norm, args)) return NULL;
  moe_save(moe_record(centred ? "layer_norm" : "rms_norm", norm_backward, out, MOE_LIST(x, gain, bias)),
           MOE_LIST(x, gain, mean, rstd));
  return out;
}

moe_tensor *moe_layer_norm(moe_tensor *x, moe_tensor *gain, moe_tensor *bias, float eps) {
  return norm(x, gain, bias, eps, true);
}

moe_tensor *moe_rms_norm(moe_tensor *x, moe_tensor *gain, float eps) { return norm(x, gain, NULL, eps, false); }

static moe_tensor *call_layer_norm(const moe_argument *a) {
  return moe_layer_norm(a[0].tensor, a[1].tensor, a[2].tensor, (float)a[3].number);
}
MOE_REGISTER(layer_norm, MOE_ARG_TENSOR, MOE_ARG_OPTIONAL_TENSOR, MOE_ARG_OPTIONAL_TENSOR, MOE_ARG_NUMBER)

static moe_tensor *call_rms_norm(const moe_argument *a) {
  return moe_rms_norm(a[0].tensor, a[1].tensor, (float)a[2].number);
}
MOE_REGISTER(rms_norm, MOE_ARG_TENSOR, MOE_ARG_OPTIONAL_TENSOR, MOE_ARG_NUMBER)
