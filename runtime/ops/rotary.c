// Rotary positions.
#include "ops/internal.h"

static moe_tensor *rotated(moe_tensor *x, moe_tensor *cosines, moe_tensor *sines, bool interleaved, bool inverse) {
  moe_tensor *out = moe_empty_heads(x);
  if (moe_failed()) return NULL;
  moe_rotary_args args = {
      .batch = x->shape.size[0],
      .heads = x->shape.size[1],
      .positions = x->shape.size[2],
      .head_dim = x->shape.size[3],
      .pairs = moe_last_size(cosines),
      .dtype = x->dtype,
      .in = moe_heads_of(x),
      .out = moe_heads_of(out),
      .cosines = moe_data(moe_plain(cosines, MOE_FLOAT32)),
      .sines = moe_data(moe_plain(sines, MOE_FLOAT32)),
      .angle_batch_stride =
          cosines->shape.ndim == 3 && cosines->shape.size[0] > 1 ? x->shape.size[2] * moe_last_size(cosines) : 0,
      .interleaved = interleaved,
      .inverse = inverse,
  };
  return MOE_LAUNCH_OVER(out, rotary, args) ? out : NULL;
}

static void rotary_backward(moe_node *node, moe_tensor *grad) {
  moe_send(node, 0, rotated(grad, moe_saved(node, 0), moe_saved(node, 1), *(const bool *)moe_remembered(node), true));
}

static bool check_angles(const moe_tensor *x, const moe_tensor *cosines) {
  const moe_shape shape = cosines->shape;
  const long long batch = x->shape.size[0], positions = x->shape.size[2], pairs = moe_last_size(x) / 2;
  bool fits_batch = shape.ndim == 2 || (shape.ndim == 3 && (shape.size[0] == 1 || shape.size[0] == batch));
  return MOE_CHECK(fits_batch && shape.size[shape.ndim - 2] == positions && moe_last_size(cosines) <= pairs,
                   "cos must have shape [%lld, %lld] or [%lld, %lld, %lld], or fewer pairs, not %s", positions, pairs,
                   batch, positions, pairs, moe_shape_text(shape));
}

static moe_tensor *rotary(moe_tensor *x, moe_tensor *cosines, moe_tensor *sines, bool interleaved) {
  if (!moe_check_float(x, "the input") || !moe_check_float(cosines, "cos") || !moe_check_float(sines, "sin") ||
      !MOE_CHECK(x->shape.ndim == 4, "the input must be [batch, heads, positions, head_dim], not %s",
                 moe_shape_text(x->shape)) ||
      !check_angles(x, cosines) || !moe_check_shape_is(sines, cosines->shape, "sin") ||
      !moe_check_same_device(MOE_LIST(x, cosines, sines)) ||
      !MOE_CHECK(!(cosines->requires_grad || sines->requires_grad) || !moe_grad_enabled(),
                 "cos and sin get no gradient; detach them"))
    return NULL;
  moe_tensor *out = rotated(x, cosines, sines, interleaved, false);
  moe_node *node = moe_record("rotary", rotary_backward, out, MOE_LIST(x));
  moe_save(node, MOE_LIST(cosines, sines));
  moe_remember(node, &interleaved, sizeof interleaved);
  return out;
}

moe_tensor *moe_rotary(moe_tensor *x, moe_tensor *cosines, moe_tensor *sines) {
  return rotary(x, cosines, sines, false);
}

moe_tensor *moe_rotary_interleaved(moe_tensor *x, moe_tensor *cosines, moe_tensor *sines) {
  return rotary(x, cosines, sines, true);
}

static moe_tensor *call_rotary(const moe_argument *a) {
  return rotary(a[0].tensor, a[1].tensor, a[2].tensor, a[3].flag);
}
MOE_REGISTER(rotary, MOE_ARG_TENSOR, MOE_ARG_TENSOR, MOE_ARG_TENSOR, MOE_ARG_FLAG)
