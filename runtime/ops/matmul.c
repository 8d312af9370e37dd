// Dense matmuls.
#include "ops/internal.h"
#include "ops/quantized.h"

// Describes [rows, columns] or [batch, rows, columns] to the kernel, copying only if neither stride is 1.
static moe_matrix matrix_of(moe_tensor *x) {
  if (moe_failed()) return (moe_matrix){0};
  int r = x->shape.ndim - 2, c = r + 1;
  int64_t rows = x->shape.size[r], columns = x->shape.size[c], batch_stride = r ? x->strides[0] : 0;
  if (moe_count(x) == 0) return (moe_matrix){moe_data(x), 0, columns ? columns : 1, false};
  if ((columns == 1 || x->strides[c] == 1) && (rows == 1 || x->strides[r] >= columns))
    return (moe_matrix){moe_data(x), batch_stride, rows == 1 ? columns : x->strides[r], false};
  if ((rows == 1 || x->strides[r] == 1) && (columns == 1 || x->strides[c] >= rows))
    return (moe_matrix){moe_data(x), batch_stride, columns == 1 ? rows : x->strides[c], true};
  return matrix_of(moe_copy_as(x, x->dtype));
}

static moe_tensor *flipped(moe_tensor *x) {
  return moe_failed() ? NULL : moe_transpose(moe_detach(x), x->shape.ndim - 2, x->shape.ndim - 1);
}

// out (+)= a b + bias, for two matrices or two equal batches of them. The types of two matrices may be mixed.
static moe_tensor *multiply_into(moe_tensor *out, bool accumulate, moe_tensor *a, moe_tensor *b, moe_tensor *bias) {
  if (moe_failed()) return NULL;
  moe_gemm_args args = {
      .batch = a->shape.ndim == 3 ? a->shape.size[0] : 1,
      .m = a->shape.size[a->shape.ndim - 2],
      .n = moe_last_size(b),
      .k = moe_last_size(a),
      .dtype = a->dtype,
      .out_dtype = out->dtype,
      .a = matrix_of(a),
      .b = matrix_of(b),
      .bias = moe_data(moe_packed(bias)),
      .out = moe_data(out),
      .accumulate = accumulate,
  };
  if (a->dtype == b->dtype && (out->dtype == a->dtype || out->dtype == MOE_FLOAT32))
    return MOE_LAUNCH(out->device, gemm, args) ? out : NULL;
  moe_mixed_gemm_args mixed = {.gemm = args, .a_dtype = a->dtype, .b_dtype = b->dtype};
  mixed.gemm.dtype = MOE_FLOAT32;
  return MOE_LAUNCH(out->device, mixed_gemm, mixed) ? out : NULL;
}

static moe_tensor *multiply(moe_tensor *a, moe_tensor *b, moe_dtype dtype) {
  if (moe_failed()) return NULL;
  moe_tensor *out = moe_empty(moe_shape_with(a->shape, a->shape.ndim - 1, moe_last_size(b)), dtype, a->device);
  return multiply_into(out, false, a, b, NULL);
}

// ---- linear

static moe_tensor *input_gradient(moe_tensor *grad, moe_tensor *weight, moe_dtype dtype) {
  if (moe_encoding_of(weight) == MOE_UNQUANTIZED) return multiply(grad, weight, dtype);
  moe_tensor *out = moe_empty(MOE_SHAPE(grad->shape.size[0], moe_last_size(weight)), weight->dtype, grad->device);
  return moe_multiply_quantized(out, grad, weight, NULL, true);
}

static void linear_backward(moe_node *node, moe_tensor *grad) {
  moe_tensor *rows = moe_as_rows(moe_packed(grad)), *x = moe_saved(node, 0), *weight = moe_saved(node, 1);
  const moe_dtype *x_dtype = moe_remembered(node);
  if (moe_wants(node, 0)) moe_send(node, 0, moe_view(input_gradient(rows, weight, *x_dtype), moe_input_shape(node, 0)));
  if (moe_wants(node, 1)) {
    moe_tensor *so_far = moe_grad_so_far(node, 1), *inputs = moe_as_rows(x);
    if (so_far)
      multiply_into(so_far, true, flipped(rows), inputs, NULL);
    else
      moe_send(node, 1, multiply(flipped(rows), inputs, MOE_FLOAT32));
  }
  moe_send(node, 2, rows);
}

moe_tensor *moe_linear_mixed(moe_tensor *x, moe_tensor *weight, moe_tensor *bias) {
  if (!moe_check_float(x, "the input") || !moe_check_float(weight, "the weight") ||
      !MOE_CHECK(weight->shape.ndim == 2, "the weight must have shape [out, in], not %s",
                 moe_shape_text(weight->shape)) ||
      !MOE_CHECK(x->shape.ndim > 0 && moe_last_size(x) == moe_last_size(weight),
                 "the input has shape %s, but a weight of shape %s needs a last dimension of %lld",
                 moe_shape_text(x->shape), moe_shape_text(weight->shape), (long long)moe_last_size(weight)) ||
      !moe_check_shape_is(bias, MOE_SHAPE(weight->shape.size[0]), "the bias") ||
      !moe_check_dtype(bias, weight->dtype, "the bias") || !moe_check_same_device(MOE_LIST(x, weight, bias)))
    return NULL;
  moe_tensor *out =
      moe_empty(moe_shape_with(x->shape, x->shape.ndim - 1, weight->shape.size[0]), weight->dtype, x->device);
  out = moe_encoding_of(weight) == MOE_UNQUANTIZED ? multiply_into(out, false, moe_as_rows(x), flipped(weight), bias)
                                                   : moe_multiply_quantized(out, x, weight, bias, false);
  moe_node *node = moe_record("linear", linear_backward, out, MOE_LIST(x, weight, bias));
  moe_save(node, MOE_LIST(weight->requires_grad ? x : NULL, x->requires_grad ? weight : NULL));
  moe_remember(node, &x->dtype, sizeof x->dtype);
  return out;
}

static bool check_same_type(const moe_tensor *a, const moe_tensor *b) {
  return MOE_CHECK(a->dtype == b->dtype, "cannot multiply %s by %s; convert one with :to(dtype)",
                   moe_dtype_name(a->dtype), moe_dtype_name(b->dtype));
}

moe_tensor *moe_linear(moe_tensor *x, moe_tensor *weight, moe_tensor *bias) {
  return check_same_type(x, weight) ? moe_linear_mixed(x, weight, bias) : NULL;
}

// ---- matmul

static void matmul_backward(moe_node *node, moe_tensor *grad) {
  moe_tensor *a = moe_saved(node, 0), *b = moe_saved(node, 1);
  if (moe_wants(node, 0)) moe_send(node, 0, multiply(grad, flipped(b), grad->dtype));
  if (moe_wants(node, 1)) moe_send(node, 1, multiply(flipped(a), grad, MOE_FLOAT32));
}

static moe_tensor *product(moe_tensor *a, moe_tensor *b) {
  if (moe_failed()) return NULL;
  moe_tensor *out = multiply(a, b, a->dtype);
  moe_inherit_unreduced(out, MOE_LIST(a, b));
  moe_save(moe_record("matmul", matmul_backward, out, MOE_LIST(a, b)),
           MOE_LIST(b->requires_grad ? a : NULL, a->requires_grad ? b : NULL));
  return out;
}

static moe_shape batch_shape(moe_shape shape) {
  shape.ndim -= 2;
  return shape;
}

static moe_shape batch_of(moe_shape batch, int64_t rows, int64_t columns) {
  batch.size[batch.ndim++] = rows;
  batch.size[batch.ndim++] = columns;
  return batch;
}

static moe_tensor *as_batch(moe_tensor *x, moe_shape batch, int64_t rows, int64_t columns) {
  return moe_reshape(moe_expand(x, batch_of(batch, rows, columns)), MOE_SHAPE(moe_shape_count(batch), rows, columns));
}

moe_tensor *moe_matmul(moe_tensor *a, moe_tensor *b) {
  if (!moe_check_float(a, "the left side") || !check_same_type(a, b) || !moe_check_same_device(MOE_LIST(a, b)) ||
      !MOE_CHECK(a->shape.ndim > 0 && b->shape.ndim > 0 &&
                     moe_last_size(a) == b->shape.size[b->shape.ndim > 1 ? b->shape.ndim - 2 : 0],
                 "cannot multiply shapes %s and %s", moe_shape_text(a->shape), moe_shape_text(b->shape)))
    return NULL;
  int64_t k = moe_last_size(a), n = moe_last_size(b);
  int last = a->shape.ndim - 1;
  if (b->shape.ndim == 1) return moe_view(moe_matmul(a, moe_unsqueeze(b, 1)), moe_shape_without(a->shape, last));
  if (b->shape.ndim == 2)
    return moe_view(product(moe_reshape(a, MOE_SHAPE(moe_leading_count(a->shape), k)), b),
                    moe_shape_with(a->shape, last, n));
  if (a->shape.ndim == 1)
    return moe_view(moe_matmul(moe_unsqueeze(a, 0), b), moe_shape_without(b->shape, b->shape.ndim - 2));

  moe_shape batch;
  if (!moe_broadcast_shapes(batch_shape(a->shape), batch_shape(b->shape), &batch)) return NULL;
  int64_t m = a->shape.size[last - 1];
  return moe_view(product(as_batch(a, batch, m, k), as_batch(b, batch, k, n)), batch_of(batch, m, n));
}
