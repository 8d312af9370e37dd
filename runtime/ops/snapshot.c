// Copy-on-write snapshots of the tensors that a computation reads, for activation checkpointing.
#include "ops/snapshot.h"

#include <stdlib.h>

#include "ops/internal.h"

// A storage's contents at one version. Until something overwrites them, the storage points here and `copy` is NULL.
typedef struct moe_snapshot {
  moe_object object;
  moe_storage *storage;
  uint64_t version;
  moe_tensor *copy;
  bool is_parameter;
} moe_snapshot;

struct moe_snapshots {
  moe_object object;
  moe_snapshot **entries;
  size_t count, room;
  uint64_t epoch;        // Storages that are as new as this need no entry: they have one, or were made since.
  moe_snapshots *outer;  // While it is open: the list that was open before.
};

static moe_snapshots *open_list;

static void destroy_snapshot(void *object) {
  moe_snapshot *snapshot = object;
  if (snapshot->storage->snapshot == snapshot) snapshot->storage->snapshot = NULL;
  moe_release(snapshot->storage);
  moe_release(snapshot->copy);
}

static void destroy_list(void *object) {
  moe_snapshots *list = object;
  for (size_t i = 0; i < list->count; i++) moe_release(list->entries[i]);
  free(list->entries);
}

static moe_snapshot *pending(const moe_storage *storage) {
  return storage->snapshot && storage->snapshot->version == storage->version ? storage->snapshot : NULL;
}

static void add(moe_snapshots *list, moe_storage *storage, bool is_parameter) {
  if (moe_failed()) return;
  if (list->count == list->room) {
    moe_snapshot **larger = realloc(list->entries, (2 * list->room + 16) * sizeof(moe_snapshot *));
    if (!larger) {
      moe_fail(MOE_OUT_OF_MEMORY, "out of host memory");
      return;
    }
    list->entries = larger;
    list->room = 2 * list->room + 16;
  }
  moe_snapshot *snapshot = pending(storage);
  if (!snapshot) {
    if (!(snapshot = moe_object_new(sizeof *snapshot, destroy_snapshot))) return;
    *snapshot = (moe_snapshot){snapshot->object, moe_retain(storage), storage->version, NULL, is_parameter};
    storage->snapshot = snapshot;
  }
  list->entries[list->count++] = moe_retain(snapshot);
}

moe_snapshots *moe_new_snapshots(void) { return moe_object_new(sizeof(moe_snapshots), destroy_list); }

void moe_begin_snapshots(moe_snapshots *list) {
  list->epoch = moe_advance_storage_epoch();
  list->outer = open_list;
  open_list = moe_retain(list);
}

void moe_end_snapshots(void) {
  moe_snapshots *list = open_list;
  if (!list) return;
  open_list = list->outer;
  list->outer = NULL;
  moe_release(list);
}

// A cached table is skipped, as its version also rises when rows are written back.
void moe_snapshot_tensor(const moe_tensor *tensor) {
  if (!open_list || !tensor || !tensor->storage || tensor->storage->cached_on) return;
  moe_storage *storage = tensor->storage;
  if (storage->epoch >= open_list->epoch) return;
  for (moe_snapshots *list = open_list; list && storage->epoch < list->epoch; list = list->outer)
    add(list, storage, tensor->placement != NULL);
  storage->epoch = open_list->epoch;
}

static moe_tensor *bytes_of(moe_storage *storage) {
  return moe_view_of_storage(storage, MOE_SHAPE((int64_t)storage->bytes), MOE_UINT8);
}

static bool take_copy(moe_snapshot *snapshot) {
  if (!snapshot) return !moe_failed();
  moe_assign(&snapshot->copy, moe_copy_as(bytes_of(snapshot->storage), MOE_UINT8));
  if (snapshot->copy) snapshot->storage->snapshot = NULL;
  return !moe_failed();
}

// Outside a computation a parameter is not copied: loading a model must not double it for the sake of an unused tape.
bool moe_prepare_write(moe_storage *storage) {
  moe_snapshot *snapshot = storage ? pending(storage) : NULL;
  return take_copy(snapshot && (open_list || !snapshot->is_parameter) ? snapshot : NULL);
}

moe_snapshots *moe_retake_snapshots(const moe_snapshots *earlier) {
  moe_snapshots *list = moe_new_snapshots();
  for (size_t i = 0; list && i < earlier->count; i++)
    add(list, earlier->entries[i]->storage, earlier->entries[i]->is_parameter);
  return moe_failed() ? NULL : list;
}

bool moe_can_restore_snapshots(const moe_snapshots *list) {
  for (size_t i = 0; i < list->count; i++)
    if (!list->entries[i]->copy && list->entries[i]->version != list->entries[i]->storage->version) return false;
  return true;
}

bool moe_restore_snapshots(const moe_snapshots *list) {
  for (size_t i = 0; !moe_failed() && i < list->count; i++) {
    moe_snapshot *snapshot = list->entries[i];
    if (!snapshot->copy || !take_copy(pending(snapshot->storage))) continue;
    if (moe_map(MOE_MAP_COPY, bytes_of(snapshot->storage), &snapshot->copy, 1))
      snapshot->storage->version = snapshot->version;
  }
  return !moe_failed();
}
