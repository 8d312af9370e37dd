#include "moe/dlpack.h"

#include <dlpack/dlpack.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/tensor.h"
#include "moe/ops.h"

enum { DL_BOOL = 6 };  // kDLBool, which headers before 0.8 lack.

static DLDataType dlpack_type(moe_dtype dtype) {
  const moe_dtype_traits *traits = moe_traits(dtype);
  uint8_t code = traits->is_signed ? kDLInt : kDLUInt;
  if (traits->kind == MOE_KIND_BOOL) code = DL_BOOL;
  if (traits->kind == MOE_KIND_FLOAT) code = dtype == MOE_BFLOAT16 ? kDLBfloat : kDLFloat;
  return (DLDataType){code, (uint8_t)(8 * traits->size), 1};
}

// DLPack 1.0 added this struct. Its layout is fixed for all of major version 1.
#ifndef DLPACK_FLAG_BITMASK_READ_ONLY
#define DLPACK_FLAG_BITMASK_READ_ONLY 1
struct DLManagedTensorVersioned {
  struct {
    uint32_t major, minor;
  } version;
  void *manager_ctx;
  void (*deleter)(struct DLManagedTensorVersioned *self);
  uint64_t flags;
  DLTensor dl_tensor;
};
#endif
typedef struct DLManagedTensorVersioned versioned_tensor;

enum { MAJOR_VERSION = 1 };

// ---- Export

static void delete_export(DLManagedTensor *managed) {
  moe_release(managed->manager_ctx);
  free(managed);
}

static void delete_versioned_export(versioned_tensor *managed) {
  moe_release(managed->manager_ctx);
  free(managed);
}

// One of our exports comes back as the view that it was, so that changes in place are still counted. Its struct is
// never freed, so that a second use of the pointer is an error. A list through `shape` keeps leak checkers quiet.
static moe_tensor *reimport(void *managed, void **context, DLTensor *described) {
  static void *volatile reimported;
  if (!MOE_CHECK(*context, "this pointer has been used already")) return NULL;
  moe_tensor *view = moe_detach(*context);
  if (!view) return NULL;
  moe_assign((void *)context, NULL);
  described->shape = reimported;
  reimported = managed;
  return view;
}

// Waits for the device, and returns `bytes` of zeroed memory for the struct. `*view` is then retained for the struct.
static void *begin_export(moe_tensor *tensor, size_t bytes, moe_tensor **view, DLTensor *described) {
  *view = moe_detach(tensor);
  void *data = moe_data(*view);
  if (!MOE_CHECK((*view)->device, "a number has no memory to share")) return NULL;
  moe_device *device = (*view)->device;
  if (!moe_prepare_wait(device) || !moe_device_check(device, device->backend->synchronize(&device->stream)) ||
      !moe_check_idle(device))
    return NULL;
  void *managed = calloc(1, bytes);
  if (!managed) {
    moe_fail(MOE_OUT_OF_MEMORY, "out of host memory");
    return NULL;
  }
  *described = (DLTensor){
      .data = data,
      .device = {device->backend->is_host ? kDLCPU : kDLCUDA, device->stream.index},
      .ndim = (*view)->shape.ndim,
      .dtype = dlpack_type((*view)->dtype),
      .shape = (*view)->shape.size,
      .strides = (*view)->strides,
  };
  moe_retain(*view);
  return managed;
}

DLManagedTensor *moe_to_dlpack(moe_tensor *tensor) {
  moe_tensor *view;
  DLTensor described;
  DLManagedTensor *managed = begin_export(tensor, sizeof *managed, &view, &described);
  if (managed) *managed = (DLManagedTensor){.dl_tensor = described, .manager_ctx = view, .deleter = delete_export};
  return managed;
}

versioned_tensor *moe_to_dlpack_versioned(moe_tensor *tensor) {
  moe_tensor *view;
  DLTensor described;
  versioned_tensor *managed = begin_export(tensor, sizeof *managed, &view, &described);
  if (!managed) return NULL;
  *managed = (versioned_tensor){
      .version = {MAJOR_VERSION, 0}, .manager_ctx = view, .deleter = delete_versioned_export, .dl_tensor = described};
  return managed;
}

// ---- Import

// Owns one of the two kinds of struct, once the import has succeeded.
typedef struct {
  moe_object object;
  moe_device *device;
  DLManagedTensor *managed;
  versioned_tensor *versioned;
} import;

// The owner may reuse the memory at once, so kernels that are still queued must finish first.
static void call_deleter(void *object) {
  import *imported = object;
  if (!imported->managed && !imported->versioned) return;
  imported->device->backend->synchronize(&imported->device->stream);
  if (imported->managed && imported->managed->deleter) imported->managed->deleter(imported->managed);
  if (imported->versioned && imported->versioned->deleter) imported->versioned->deleter(imported->versioned);
}

static moe_device *device_of(DLDevice device) {
  char name[24] = "cpu";
  if (device.device_type == kDLCUDA) snprintf(name, sizeof name, "cuda:%d", device.device_id);
  bool known = device.device_type == kDLCPU || device.device_type == kDLCUDAHost || device.device_type == kDLCUDA;
  if (!MOE_CHECK(known, "DLPack's device type %d is neither the CPU nor CUDA", device.device_type)) return NULL;
  return moe_device_named(name);
}

static moe_dtype dtype_of(DLDataType type) {
  for (int dtype = 0; dtype < MOE_DTYPES; dtype++) {
    DLDataType own = dlpack_type((moe_dtype)dtype);
    if (memcmp(&own, &type, sizeof type) == 0) return (moe_dtype)dtype;
  }
  moe_fail(MOE_INVALID,
           "DLPack's type %d of %d bits cannot be shared; convert it to float32, bfloat16, int64, int32, uint8 or bool",
           type.code, type.bits * type.lanes);
  return MOE_UINT8;
}

// Returns how many elements lie from the first to the last.
static int64_t take_strides(moe_tensor *tensor, const int64_t *strides) {
  int64_t span = 1;
  if (moe_count(tensor) == 0) return 0;
  for (int d = 0; d < tensor->shape.ndim; d++) {
    if (strides && tensor->shape.size[d] > 1) tensor->strides[d] = strides[d];
    if (!MOE_CHECK(tensor->strides[d] >= 0 && tensor->strides[d] <= MOE_MAX_ELEMENTS / tensor->shape.size[d],
                   "the stride %lld is negative or too large; make the tensor contiguous first",
                   (long long)tensor->strides[d]))
      return 0;
    span += (tensor->shape.size[d] - 1) * tensor->strides[d];
  }
  return span;
}

static moe_tensor *view_of(const DLTensor *given, import *owner) {
  moe_shape shape = {.ndim = given->ndim};
  if (!MOE_CHECK(shape.ndim >= 0 && shape.ndim <= MOE_MAX_DIMS, "a tensor has at most %d dimensions, not %d",
                 MOE_MAX_DIMS, shape.ndim))
    return NULL;
  for (int d = 0; d < shape.ndim; d++) shape.size[d] = given->shape[d];
  moe_device *device = device_of(given->device);
  moe_dtype dtype = dtype_of(given->dtype);
  char *data = given->data ? (char *)given->data + given->byte_offset : NULL;
  if (!moe_check_shape(shape) || !MOE_CHECK(data || moe_shape_count(shape) == 0, "the tensor has no data") ||
      !MOE_CHECK((uintptr_t)data % moe_dtype_size(dtype) == 0, "the data is not aligned to its elements"))
    return NULL;

  owner->device = device;
  moe_tensor *tensor = moe_view_of_storage(moe_storage_borrow(device, data, owner), shape, dtype);
  if (tensor) tensor->storage->bytes = (size_t)take_strides(tensor, given->strides) * moe_dtype_size(dtype);
  return moe_failed() ? NULL : tensor;
}

moe_tensor *moe_from_dlpack_versioned(versioned_tensor *managed) {
  if (!MOE_CHECK(managed, "the pointer is NULL") ||
      !MOE_CHECK(managed->version.major == MAJOR_VERSION, "the tensor is of DLPack %u.%u, and only 1.x is supported",
                 managed->version.major, managed->version.minor))
    return NULL;
  if (managed->deleter == delete_versioned_export) return reimport(managed, &managed->manager_ctx, &managed->dl_tensor);
  import *owner = moe_object_new(sizeof *owner, call_deleter);
  moe_tensor *tensor = view_of(&managed->dl_tensor, owner);
  // Any of our tensors can be changed in place.
  if (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) tensor = moe_clone(tensor);
  if (tensor) owner->versioned = managed;
  return tensor;
}

// The versioned struct starts with two small numbers, where the older one has the address of its data.
static bool is_versioned(const void *managed) {
  enum { MAX_VERSION = 63 };
  uint32_t version[2];
  memcpy(version, managed, sizeof version);
  return version[0] >= 1 && version[0] <= MAX_VERSION && version[1] <= MAX_VERSION;
}

moe_tensor *moe_from_dlpack(DLManagedTensor *managed) {
  if (!MOE_CHECK(managed, "the pointer is NULL")) return NULL;
  if (is_versioned(managed)) return moe_from_dlpack_versioned((versioned_tensor *)(void *)managed);
  if (managed->deleter == delete_export) return reimport(managed, &managed->manager_ctx, &managed->dl_tensor);
  import *owner = moe_object_new(sizeof *owner, call_deleter);
  moe_tensor *tensor = view_of(&managed->dl_tensor, owner);
  if (tensor) owner->managed = managed;
  return tensor;
}
