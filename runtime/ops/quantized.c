// Quantized weights: their stored rows, and the dense layers that read them.
#include "ops/quantized.h"

#include <string.h>

#include "ops/internal.h"

static moe_shape with_last_size(moe_shape shape, int64_t size) { return moe_shape_with(shape, shape.ndim - 1, size); }

static moe_shape shape_of_rows(moe_shape values, moe_weight_encoding encoding) {
  return with_last_size(values, moe_layout_of_row(encoding, values.size[values.ndim - 1]).bytes);
}

static bool check_matrix(const moe_tensor *values) {
  return moe_check_float(values, "a weight") &&
         MOE_CHECK(values->shape.ndim >= 2 && moe_count(values) > 0,
                   "only matrices with elements can be quantized, not shape %s", moe_shape_text(values->shape));
}

moe_tensor *moe_stored_rows(moe_tensor *weight) {
  if (moe_failed()) return NULL;
  const moe_stored_weight *stored = moe_stored_weight_of(weight);
  return moe_detach(stored ? stored->rows : moe_packed(weight));
}

moe_tensor *moe_quantize_rows(moe_tensor *values, moe_weight_encoding encoding) {
  if (!check_matrix(values) || !MOE_CHECK(encoding == MOE_INT8 || encoding == MOE_INT4,
                                          "weights cannot be quantized to %s", moe_encoding_name(encoding)))
    return NULL;
  moe_device *cpu = moe_device_named("cpu");
  moe_tensor *rows = moe_empty(shape_of_rows(values->shape, encoding), MOE_UINT8, cpu);
  moe_dequantize_args args = {
      .rows = moe_leading_count(values->shape),
      .inputs = moe_last_size(values),
      .format = {encoding, values->dtype},
      .weight = moe_data(rows),
      .values = moe_data(moe_to_device(moe_packed(values), cpu)),
  };
  return MOE_LAUNCH(cpu, quantize, args) ? rows : NULL;
}

static bool check_rows(const moe_tensor *rows, moe_shape values, moe_weight_encoding encoding) {
  return moe_check_dtype(rows, MOE_UINT8, "quantized rows") &&
         moe_check_shape_is(rows, shape_of_rows(values, encoding), "quantized rows") &&
         MOE_CHECK(
             moe_is_contiguous(rows) && (uintptr_t)moe_data(rows) % (rows->device->backend->is_host ? 2 : 16) == 0,
             "quantized rows must be contiguous and aligned");
}

moe_tensor *moe_dequantize_rows(moe_tensor *rows, moe_weight_encoding encoding, int64_t inputs, moe_dtype dtype) {
  if (!MOE_CHECK(encoding != MOE_UNQUANTIZED && rows->shape.ndim > 0 && inputs > 0 && moe_dtype_is_float(dtype),
                 "these are no quantized rows") ||
      !moe_check_shape(with_last_size(rows->shape, inputs)) ||
      !check_rows(rows, with_last_size(rows->shape, inputs), encoding))
    return NULL;
  moe_tensor *values = moe_empty(with_last_size(rows->shape, inputs), dtype, rows->device);
  moe_dequantize_args args = {
      moe_leading_count(rows->shape), inputs, {encoding, dtype}, moe_data(rows), moe_data(values)};
  return MOE_LAUNCH_OVER(values, dequantize, args) ? values : NULL;
}

// ---- Replacing a leaf's contents

bool moe_check_stored_rows(const moe_tensor *leaf, moe_weight_encoding encoding, const moe_tensor *rows) {
  if (!moe_check_not_capturing("quantizing") || !MOE_CHECK(!leaf->node, "only a leaf can be changed in place") ||
      !MOE_CHECK(!moe_cache_device(leaf), "a cached table cannot be quantized") ||
      !MOE_CHECK(!leaf->grad_state || !leaf->grad_state->is_accumulating,
                 "a leaf cannot be replaced while its gradient is being accumulated"))
    return false;
  if (encoding != MOE_UNQUANTIZED) return check_matrix(leaf) && check_rows(rows, leaf->shape, encoding);
  return moe_check_dtype(rows, leaf->dtype, "the values") && moe_check_shape_is(rows, leaf->shape, "the values") &&
         MOE_CHECK(moe_is_contiguous(rows), "the values must be contiguous");
}

// The leaf takes the place of `contents`, a contiguous tensor of its shape.
static bool take_over(moe_tensor *leaf, const moe_tensor *contents) {
  if (moe_failed()) return false;
  contents->storage->version = moe_version(leaf) + 1;
  moe_assign(&leaf->storage, contents->storage);
  memcpy(leaf->strides, contents->strides, sizeof leaf->strides);
  leaf->offset = contents->offset;
  leaf->device = contents->device;
  leaf->dtype = contents->dtype;
  return true;
}

static void destroy_stored_weight(void *object) {
  moe_stored_weight *stored = object;
  moe_release(stored->rows);
  moe_release(stored->cache);
}

static bool hold(moe_tensor *leaf, moe_stored_weight *stored, moe_device *device, moe_dtype dtype) {
  moe_storage *storage = moe_storage_borrow(device, NULL, stored);
  if (storage) storage->stored = stored;
  return take_over(leaf, moe_view_of_storage(storage, leaf->shape, dtype));
}

static moe_stored_weight *new_stored_weight(moe_weight_encoding encoding, moe_tensor *rows, moe_expert_cache *cache) {
  moe_stored_weight *stored = moe_object_new(sizeof *stored, destroy_stored_weight);
  if (stored) *stored = (moe_stored_weight){stored->object, encoding, moe_retain(rows), moe_retain(cache), 0};
  return stored;
}

moe_stored_weight *moe_store_weight(moe_tensor *leaf, moe_weight_encoding encoding, moe_tensor *rows,
                                    moe_expert_cache *cache) {
  moe_stored_weight *stored = new_stored_weight(encoding, moe_detach(rows), cache);
  if (!hold(leaf, stored, leaf->device, leaf->dtype)) return NULL;
  leaf->requires_grad = false;
  return moe_set_grad(leaf, NULL) ? stored : NULL;
}

bool moe_set_stored_rows(moe_tensor *leaf, moe_weight_encoding encoding, moe_tensor *rows) {
  if (!moe_check_stored_rows(leaf, encoding, rows)) return false;
  moe_tensor *own = moe_to_device(moe_detach(rows), leaf->device);
  if (encoding != MOE_UNQUANTIZED) return moe_store_weight(leaf, encoding, own, NULL);
  return own && take_over(leaf, own->storage->is_mapped ? moe_copy_as(own, own->dtype) : own);
}

bool moe_move_stored_weight(moe_tensor *leaf, moe_device *device, moe_dtype dtype) {
  moe_stored_weight *stored = moe_stored_weight_of(leaf);
  if (!MOE_CHECK(moe_dtype_is_float(dtype), "a quantized weight stands for float32 or bfloat16, not %s",
                 moe_dtype_name(dtype)) ||
      !MOE_CHECK(!stored->cache || device == leaf->device, "cached experts stay on the device of their cache, %s",
                 leaf->device->name) ||
      !MOE_CHECK(stored->encoding != MOE_UNQUANTIZED, "cached experts that are not quantized keep their type"))
    return false;
  if (device != leaf->device) stored = new_stored_weight(stored->encoding, moe_to_device(stored->rows, device), NULL);
  return hold(leaf, stored, device, dtype);
}

// ---- Dense layers

moe_tensor *moe_multiply_quantized(moe_tensor *out, moe_tensor *in, moe_tensor *weight, moe_tensor *bias,
                                   bool backward) {
  if (!MOE_CHECK(moe_leading_count(in->shape) <= INT32_MAX, "a quantized layer takes at most 2^31 - 1 rows"))
    return NULL;
  moe_quantized_linear_args args = {
      .rows = moe_leading_count(in->shape),
      .inputs = weight->shape.size[1],
      .outputs = weight->shape.size[0],
      .format = {moe_encoding_of(weight), weight->dtype},
      .backward = backward,
      .weight = moe_data(moe_stored_weight_of(weight)->rows),
      .bias = moe_data(moe_packed(bias)),
      .in = moe_data(moe_plain(in, weight->dtype)),
      .out = moe_data(out),
  };
  return MOE_LAUNCH_OVER(out, quantized_linear, args) ? out : NULL;
}

// A bad id gives a row of zero bytes, whose values are zeros in every encoding.
moe_tensor *moe_take_quantized_rows(moe_tensor *table, moe_tensor *ids) {
  const moe_stored_weight *stored = moe_stored_weight_of(table);
  moe_tensor *rows = moe_take_rows(stored->rows, 0, ids, MOE_FAULT_EMBEDDING);
  return moe_dequantize_rows(rows, stored->encoding, moe_last_size(table), table->dtype);
}
