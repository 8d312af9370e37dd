#include "io/read_into.h"

#include "ops/internal.h"
#include "ops/snapshot.h"

bool moe_can_read_into(const moe_tensor *tensor, const moe_stored_type *type) {
  return !moe_failed() && tensor->storage && tensor->device->backend->read_file && !type->convert &&
         type->dtype == tensor->dtype && !tensor->requires_grad && moe_is_contiguous(tensor);
}

bool moe_read_into(moe_tensor *tensor, int file, int64_t offset) {
  if (!moe_check_not_capturing("reading a file") || !moe_prepare_write(tensor->storage)) return false;
  if (moe_fills_storage(tensor)) moe_assign(&tensor->storage->lazy, NULL);
  void *data = moe_data(tensor);
  if (moe_failed()) return false;
  moe_inherit_unreduced(tensor, NULL, 0);
  tensor->storage->version++;
  size_t bytes = (size_t)moe_count(tensor) * moe_dtype_size(tensor->dtype);
  moe_result result = tensor->device->backend->read_file(&tensor->device->stream, data, file, offset, bytes);
  return !result || moe_fail(MOE_FILE_ERROR, "%s", result);
}
