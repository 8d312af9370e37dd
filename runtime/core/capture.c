#include "core/capture.h"

#include <stdlib.h>

#include "core/device.h"

moe_capture *moe_running_capture;

// The list with room for one more, or NULL. It doubles whenever its length is a power of two.
static void *with_room(void *list, size_t count, size_t size) {
  void *larger = count & (count - 1) ? list : realloc(list, (count ? 2 * count : 1) * size);
  if (!larger) moe_fail(MOE_OUT_OF_MEMORY, "out of host memory");
  return larger;
}

void moe_capture_storage(moe_storage *storage, bool is_new) {
  moe_capture *capture = moe_running_capture;
  if (!capture || storage->capture_entry || storage->device != capture->device) return;
  moe_captured_storage *list = with_room(capture->storages, capture->storage_count, sizeof *list);
  if (!list) return;
  capture->storages = list;
  bool may_die = is_new && !capture->device->backend->is_host;
  list[capture->storage_count] =
      (moe_captured_storage){may_die ? storage : moe_retain(storage), storage->version, is_new};
  storage->capture_entry = ++capture->storage_count;
}

void moe_capture_death(const moe_storage *storage) {
  if (storage->capture_entry) moe_running_capture->storages[storage->capture_entry - 1].storage = NULL;
}

bool moe_capture_add_leaf(moe_tensor *leaf) {
  moe_capture *capture = moe_running_capture;
  // A leaf that is made during the capture has no earlier gradient, and no replay can see it.
  size_t entry = leaf->storage ? leaf->storage->capture_entry : 0;
  if (entry && capture->storages[entry - 1].is_new) return false;
  moe_captured_leaf *list = with_room(capture->leaves, capture->leaf_count, sizeof *list);
  if (!list) return false;
  capture->leaves = list;
  list[capture->leaf_count++] =
      (moe_captured_leaf){moe_retain(leaf), moe_retain(leaf->grad), moe_retain(leaf->grad_ids)};
  return true;
}

bool moe_check_not_capturing(const char *what) {
  return MOE_CHECK(!moe_running_capture, "%s cannot be captured in a graph; move it out of the graph's function", what);
}

bool moe_check_captured_device(const moe_device *device) {
  const moe_capture *capture = moe_running_capture;
  return MOE_CHECK(!capture || capture->device == device, "work on %s cannot be captured in a graph of %s",
                   device->name, capture->device->name);
}
