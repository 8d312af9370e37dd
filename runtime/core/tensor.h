// Tensor helpers for the runtime's own use.
#pragma once
#include "core/device.h"
#include "moe/quantized.h"
#include "moe/tensor.h"

// A list of tensors as two arguments: the array and its length.
#define MOE_LIST(...) (moe_tensor *[]){__VA_ARGS__}, (int)(sizeof((moe_tensor *[]){__VA_ARGS__}) / sizeof(moe_tensor *))

// The contents of a weight that is quantized or cached. See moe/quantized.h.
typedef struct moe_stored_weight {
  moe_object object;
  moe_weight_encoding encoding;
  moe_tensor *rows;
  moe_expert_cache *cache;  // Or NULL.
  int64_t first_entry;      // In the cache: that of expert 0.
} moe_stored_weight;

// NULL for any other tensor, and for NULL.
static inline moe_stored_weight *moe_stored_weight_of(const moe_tensor *tensor) {
  return tensor && tensor->storage ? tensor->storage->stored : NULL;
}

moe_tensor *moe_empty_like(const moe_tensor *tensor);
moe_tensor *moe_view_of_storage(moe_storage *storage, moe_shape shape, moe_dtype dtype);

// Whether it is contiguous and covers its storage.
bool moe_fills_storage(const moe_tensor *tensor);

// The device that caches the rows of a parameter, or NULL if the tensor is not a cached table.
moe_device *moe_cache_device(const moe_tensor *tensor);

// That device, or else the tensor's own.
moe_device *moe_compute_device(const moe_tensor *tensor);

// Whether nothing else can see its elements, so that they may be overwritten.
bool moe_is_sole_owner(const moe_tensor *tensor);

moe_axis moe_axis_of(moe_shape shape, int dim);
moe_shape moe_shape_with(moe_shape shape, int dim, int64_t size);
moe_shape moe_shape_without(moe_shape shape, int dim);
int64_t moe_last_size(const moe_tensor *tensor);
int64_t moe_leading_count(moe_shape shape);  // The product of all sizes but the last.
bool moe_broadcast_shapes(moe_shape a, moe_shape b, moe_shape *result);

// Checks whose messages speak of the tensor as `what`. They skip NULL, an absent optional argument.
bool moe_check_float(const moe_tensor *tensor, const char *what);
bool moe_check_integer(const moe_tensor *tensor, const char *what);
bool moe_check_dtype(const moe_tensor *tensor, moe_dtype dtype, const char *what);
bool moe_check_shape_is(const moe_tensor *tensor, moe_shape shape, const char *what);
bool moe_check_same_device(moe_tensor *const *tensors, int count);
bool moe_check_dim(const moe_tensor *tensor, int dim);
