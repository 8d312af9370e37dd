#include "core/side_stream.h"

#include <stdlib.h>
#include <string.h>

moe_device *moe_side_stream(moe_device *device) {
  if (moe_failed()) return NULL;
  if (device->backend->is_host) return device;
  if (device->side_stream) return device->side_stream;
  moe_device *side_stream = calloc(1, sizeof *side_stream);
  if (!side_stream) {
    moe_fail(MOE_OUT_OF_MEMORY, "out of host memory");
    return NULL;
  }
  side_stream->stream = moe_new_stream(device->stream.index);
  side_stream->backend = device->backend;
  side_stream->pool.limit = SIZE_MAX;
  memcpy(side_stream->name, device->name, sizeof side_stream->name);
  if (moe_device_check(side_stream, side_stream->backend->open(&side_stream->stream)))
    return device->side_stream = side_stream;
  free(side_stream);
  return NULL;
}

void moe_wait_for(moe_device *waiter, moe_device *other) {
  if (waiter == other) return;
  if (!waiter->before_wait) waiter->before_wait = other->before_wait;  // It now depends on whatever the other does.
  moe_device_check(waiter, waiter->backend->wait_for(&waiter->stream, &other->stream));
}

bool moe_upload(moe_tensor *to, const void *host, int64_t count) {
  if (moe_failed() || count == 0) return !moe_failed();
  size_t bytes = (size_t)count * moe_dtype_size(to->dtype);
  return moe_device_check(to->device, to->device->backend->upload(&to->device->stream, moe_data(to), host, bytes));
}
