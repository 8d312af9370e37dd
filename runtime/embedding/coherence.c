// Keeping a table and its cache in step, when one of them is read or changed as a whole.
#include "embedding/internal.h"

// Bounds the staging memory.
enum { MAX_ROWS = 1 << 16 };

void moe_begin_change(moe_cache *cache) {
  for (moe_plane *plane = cache->planes; plane; plane = plane->next) {
    moe_assign(&plane->storage->lazy, plane);
    plane->version = ++plane->storage->version;
  }
}

// Loads every row that the cache holds, or stores every dirty one.
static bool transfer_all(moe_cache *cache, moe_direction direction) {
  const moe_slots *s = &cache->slots;
  for (int64_t next = 0; next < s->used && !moe_failed();) {
    moe_scope scope = moe_scope_open();
    moe_row_transfer *transfer = moe_row_transfer_new(cache, direction, s->used < MAX_ROWS ? s->used : MAX_ROWS);
    for (; transfer && next < s->used && transfer->count < MAX_ROWS; next++) {
      int32_t slot = s->queue[next].slot;
      if (direction == MOE_ARRIVING || s->slots[slot].dirty) moe_row_transfer_add(transfer, s->slots[slot].id, slot);
    }
    moe_exchange(cache, direction == MOE_LEAVING ? transfer : NULL, direction == MOE_ARRIVING ? transfer : NULL);
    moe_settle(cache);
    moe_scope_close(scope);
  }
  return !moe_failed();
}

bool moe_write_back(moe_cache *cache) {
  if (!moe_hold_planes(cache) || !moe_settle(cache)) return false;
  bool behind = false;
  for (moe_plane *plane = cache->planes; plane; plane = plane->next) behind = behind || moe_is_behind(plane);
  if (behind && !transfer_all(cache, MOE_LEAVING)) return false;
  for (int64_t slot = 0; slot < cache->slots.room; slot++) cache->slots.slots[slot].dirty = false;
  for (moe_plane *plane = cache->planes; plane; plane = plane->next) moe_assign(&plane->storage->lazy, NULL);
  return true;
}

bool moe_materialize_plane(const moe_lazy_contents *lazy, moe_storage *storage) {
  moe_plane *plane = storage->lender;
  moe_assign(&storage->lazy, plane);  // The reader has taken it off, and puts it back if this fails.
  moe_scope scope = moe_scope_open();
  bool well = moe_write_back(plane->cache);
  moe_scope_close(scope);
  moe_assign(&storage->lazy, NULL);
  return well;
}

static void fit_rows(moe_plane *plane) {
  const moe_cache *cache = plane->cache;
  if (plane->rows && plane->rows->shape.size[0] >= cache->slots.room) return;
  moe_tensor *rows = moe_empty(MOE_SHAPE(cache->slots.room, plane->width), plane->dtype, cache->device);
  if (plane->rows) moe_copy(moe_narrow(rows, 0, 0, plane->rows->shape.size[0]), plane->rows);
  if (!moe_failed()) moe_assign(&plane->rows, rows);
}

bool moe_refresh(moe_cache *cache) {
  bool stale = false;
  for (moe_plane *plane = cache->planes; plane; plane = plane->next) {
    fit_rows(plane);
    stale = stale || plane->version != plane->storage->version;
  }
  if (!stale || !moe_write_back(cache) || !transfer_all(cache, MOE_ARRIVING)) return !moe_failed();
  for (moe_plane *plane = cache->planes; plane; plane = plane->next) plane->version = plane->storage->version;
  return true;
}
