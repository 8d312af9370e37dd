#include "core/tensor.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/capture.h"

static void destroy_tensor(void *object) {
  moe_tensor *tensor = object;
  moe_release(tensor->storage);
  moe_release(tensor->node);
  moe_release(tensor->grad);
  moe_release(tensor->grad_ids);
  moe_release(tensor->grad_state);
  if (tensor->placement) moe_release(tensor->placement->ids);
  if (tensor->placement) moe_release(tensor->placement->rows.ids);
  free(tensor->placement);
}

moe_tensor *moe_view_of_storage(moe_storage *storage, moe_shape shape, moe_dtype dtype) {
  moe_tensor *tensor = moe_object_new(sizeof *tensor, destroy_tensor);
  if (!tensor) return NULL;
  tensor->storage = moe_retain(storage);
  tensor->device = storage ? storage->device : NULL;
  tensor->dtype = dtype;
  tensor->shape = shape;
  int64_t stride = 1;
  for (int d = shape.ndim - 1; d >= 0; stride *= shape.size[d--]) tensor->strides[d] = stride;
  return tensor;
}

moe_tensor *moe_empty(moe_shape shape, moe_dtype dtype, moe_device *device) {
  if (!moe_check_shape(shape)) return NULL;
  return moe_view_of_storage(moe_storage_new(device, (size_t)moe_shape_count(shape) * moe_dtype_size(dtype)), shape,
                             dtype);
}

moe_tensor *moe_empty_like(const moe_tensor *tensor) {
  return moe_failed() ? NULL : moe_empty(tensor->shape, tensor->dtype, tensor->device);
}

static moe_tensor *constant(moe_dtype dtype, double real, int64_t integer) {
  moe_tensor *number = moe_view_of_storage(NULL, MOE_SCALAR_SHAPE, dtype);
  if (!number) return NULL;
  number->real = real;
  number->integer = integer;
  return number;
}

moe_tensor *moe_integer(int64_t value) { return constant(MOE_INT64, (double)value, value); }
moe_tensor *moe_boolean(bool value) { return constant(MOE_BOOL, value, value); }

moe_tensor *moe_number(double value) {
  bool whole = fabs(value) < 0x1p63 && value == floor(value);
  return whole ? constant(MOE_INT64, value, (int64_t)value) : constant(MOE_FLOAT32, value, 0);
}

moe_tensor *moe_detach(const moe_tensor *tensor) {
  if (moe_failed()) return NULL;
  if (!tensor->storage) return constant(tensor->dtype, tensor->real, tensor->integer);
  moe_tensor *alias = moe_view_of_storage(tensor->storage, tensor->shape, tensor->dtype);
  if (!alias) return NULL;
  memcpy(alias->strides, tensor->strides, sizeof alias->strides);
  alias->offset = tensor->offset;
  return alias;
}

int64_t moe_count(const moe_tensor *tensor) { return moe_shape_count(tensor->shape); }
int64_t moe_last_size(const moe_tensor *tensor) { return tensor->shape.size[tensor->shape.ndim - 1]; }
uint64_t moe_version(const moe_tensor *tensor) { return tensor->storage ? tensor->storage->version : 0; }

bool moe_is_contiguous(const moe_tensor *tensor) {
  int64_t stride = 1;
  for (int d = tensor->shape.ndim - 1; d >= 0; stride *= tensor->shape.size[d--])
    if (tensor->shape.size[d] != 1 && tensor->strides[d] != stride) return moe_count(tensor) == 0;
  return true;
}

bool moe_fills_storage(const moe_tensor *tensor) {
  return moe_is_contiguous(tensor) &&
         (size_t)moe_count(tensor) * moe_dtype_size(tensor->dtype) == tensor->storage->bytes;
}

moe_device *moe_cache_device(const moe_tensor *tensor) {
  moe_device *device = tensor->placement ? tensor->storage->cached_on : NULL;
  return device && (tensor->is_stacked || moe_fills_storage(tensor)) ? device : NULL;
}

moe_device *moe_compute_device(const moe_tensor *tensor) {
  moe_device *cache_device = moe_cache_device(tensor);
  return cache_device ? cache_device : tensor->device;
}

bool moe_is_sole_owner(const moe_tensor *tensor) {
  return tensor->object.references == 1 && tensor->storage->object.references == 1 && !tensor->storage->lender &&
         moe_fills_storage(tensor);
}

const char *moe_encoding_name(moe_weight_encoding encoding) {
  static const char *const names[] = {"unquantized", "int8", "int4", "mxfp4", "fp8", "fp8_32"};
  static_assert(sizeof names / sizeof *names == MOE_WEIGHT_ENCODINGS, "each encoding needs a name");
  return names[encoding];
}

moe_weight_encoding moe_encoding_of(const moe_tensor *tensor) {
  const moe_stored_weight *stored = moe_stored_weight_of(tensor);
  return stored ? stored->encoding : MOE_UNQUANTIZED;
}

bool moe_check_readable(const moe_tensor *tensor) {
  const moe_stored_weight *stored = moe_stored_weight_of(tensor);
  return !stored || moe_fail(MOE_INVALID,
                             "the weight of shape %s is %s%s, so it is frozen and only a layer can read it; "
                             ":dequantize() gives its values",
                             moe_shape_text(tensor->shape), stored->encoding ? "quantized to " : "in an expert cache",
                             stored->encoding ? moe_encoding_name(stored->encoding) : "");
}

void *moe_data(const moe_tensor *tensor) {
  if (!tensor || !tensor->storage || !moe_check_readable(tensor)) return NULL;
  moe_storage *storage = tensor->storage;
  moe_lazy_contents *lazy = storage->lazy;
  if (moe_running_capture) moe_capture_storage(storage, false);
  if (lazy && moe_check_not_capturing("a parameter's first use")) {
    storage->lazy = NULL;
    if (lazy->materialize(lazy, storage))
      moe_release(lazy);
    else
      storage->lazy = lazy;
  }
  return (char *)storage->data + (moe_count(tensor) ? (size_t)tensor->offset * moe_dtype_size(tensor->dtype) : 0);
}

moe_tensor *moe_from_host(const void *host, moe_shape shape, moe_dtype dtype, moe_device *device) {
  if (!moe_check_not_capturing("a copy from the host")) return NULL;
  moe_tensor *tensor = moe_empty(shape, dtype, device);
  if (!tensor || moe_count(tensor) == 0) return tensor;
  moe_result result = device->backend->upload(&device->stream, moe_data(tensor), host, tensor->storage->bytes);
  return moe_device_check(device, result) ? tensor : NULL;
}

bool moe_check_float(const moe_tensor *tensor, const char *what) {
  return MOE_CHECK(!tensor || moe_dtype_is_float(tensor->dtype), "%s must be float32 or bfloat16, not %s", what,
                   moe_dtype_name(tensor->dtype));
}

bool moe_check_integer(const moe_tensor *tensor, const char *what) {
  return MOE_CHECK(!tensor || (!moe_dtype_is_float(tensor->dtype) && tensor->dtype != MOE_BOOL),
                   "%s must be int64, int32 or uint8, not %s", what, moe_dtype_name(tensor->dtype));
}

bool moe_check_dtype(const moe_tensor *tensor, moe_dtype dtype, const char *what) {
  return MOE_CHECK(!tensor || tensor->dtype == dtype, "%s must be %s, not %s", what, moe_dtype_name(dtype),
                   moe_dtype_name(tensor->dtype));
}

bool moe_check_shape_is(const moe_tensor *tensor, moe_shape shape, const char *what) {
  return MOE_CHECK(!tensor || moe_same_shape(tensor->shape, shape), "%s must have shape %s, not %s", what,
                   moe_shape_text(shape), moe_shape_text(tensor->shape));
}

bool moe_check_same_device(moe_tensor *const *tensors, int count) {
  const moe_device *first = NULL;
  for (int i = 0; i < count && !moe_failed(); i++) {
    const moe_device *device = tensors[i] ? tensors[i]->device : NULL;
    if (!first) first = device;
    if (device && device != first)
      moe_fail(MOE_INVALID, "the tensors are on different devices, %s and %s; move one with :to(device)", first->name,
               device->name);
  }
  return !moe_failed();
}

bool moe_check_dim(const moe_tensor *tensor, int dim) {
  return MOE_CHECK(dim >= 0 && dim < tensor->shape.ndim, "a tensor of shape %s has no such dimension",
                   moe_shape_text(tensor->shape));
}
