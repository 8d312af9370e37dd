// Moving rows between a table and its cache.
//
// On a GPU only the step between a staging area and the slots is queued behind the device's work. The long way, over
// the bus, is taken on the side stream: arriving rows at once, and leaving rows when the next look-up starts.

#include "embedding/internal.h"

static bool is_staged(const moe_cache *cache) { return cache->side_stream != cache->device; }

static int64_t piece_of(const moe_cache *cache, int64_t rows) {
  return cache->buffer_rows > 0 && cache->buffer_rows < rows ? cache->buffer_rows : rows;
}

static bool takes_part(const moe_plane *plane, moe_direction direction) {
  return direction == MOE_ARRIVING || moe_is_behind(plane);
}

static void destroy_transfer(void *object) {
  moe_row_transfer *transfer = object;
  moe_release(transfer->side_ids);
  moe_release(transfer->device_slots);
  moe_release(transfer->buffer);
}

moe_row_transfer *moe_row_transfer_new(moe_cache *cache, moe_direction direction, int64_t max_rows) {
  moe_row_transfer *transfer =
      moe_object_new(sizeof *transfer + 2 * (size_t)max_rows * sizeof(int64_t), destroy_transfer);
  if (!transfer) return NULL;
  transfer->ids = (int64_t *)(transfer + 1);
  transfer->slots = transfer->ids + max_rows;
  if (!is_staged(cache)) return transfer;
  int64_t widest = 0;
  for (moe_plane *plane = cache->planes; plane; plane = plane->next) {
    if (!takes_part(plane, direction)) continue;
    moe_assign(&plane->staged[direction],
               moe_empty(MOE_SHAPE(max_rows, plane->width), plane->dtype, cache->side_stream));
    if (moe_row_bytes(plane) > widest) widest = moe_row_bytes(plane);
  }
  transfer->device_slots = moe_retain(moe_empty(MOE_SHAPE(max_rows), MOE_INT64, cache->device));
  if (cache->pinned)
    transfer->side_ids = moe_retain(moe_empty(MOE_SHAPE(max_rows), MOE_INT64, cache->side_stream));
  else
    transfer->buffer =
        moe_retain(moe_empty(MOE_SHAPE(piece_of(cache, max_rows), widest), MOE_UINT8, moe_device_named("cpu")));
  return moe_failed() ? NULL : transfer;
}

// One end of a move: an array, and the list of rows in it or NULL.
typedef struct {
  void *array;
  const int64_t *rows;
} end;

// `far` is the end that is nearer to the table.
static bool move(moe_device *device, const moe_plane *plane, moe_direction direction, int64_t count, end far,
                 end near) {
  end to = direction == MOE_ARRIVING ? near : far, from = direction == MOE_ARRIVING ? far : near;
  moe_move_rows_args args = {count, moe_row_bytes(plane), to.array, to.rows, from.array, from.rows};
  return MOE_LAUNCH(device, move_rows, args);
}

// Between the table and the slots, or on a GPU the staging area.
static void carry_piece(const moe_plane *plane, const moe_row_transfer *transfer, moe_direction direction,
                        int64_t first, int64_t count) {
  moe_device *side_stream = plane->cache->side_stream, *cpu = moe_device_named("cpu");
  end table = {plane->mapping.memory, transfer->ids + first};
  if (!is_staged(plane->cache)) {
    move(side_stream, plane, direction, count, table, (end){moe_data(plane->rows), transfer->slots + first});
    return;
  }
  char *staged = (char *)moe_data(plane->staged[direction]) + first * moe_row_bytes(plane);
  void *buffer = moe_data(transfer->buffer);
  size_t bytes = (size_t)(count * moe_row_bytes(plane));
  if (plane->pinned) {
    table = (end){plane->pinned, (const int64_t *)moe_data(transfer->side_ids) + first};
    move(side_stream, plane, direction, count, table, (end){staged, NULL});
  } else if (direction == MOE_ARRIVING) {
    if (move(cpu, plane, direction, count, table, (end){buffer, NULL}))
      moe_device_check(side_stream, side_stream->backend->upload(&side_stream->stream, staged, buffer, bytes));
  } else if (moe_device_check(side_stream,
                              side_stream->backend->download(&side_stream->stream, buffer, staged, bytes))) {
    move(cpu, plane, direction, count, table, (end){buffer, NULL});
  }
}

static void carry(moe_cache *cache, const moe_row_transfer *transfer, moe_direction direction) {
  if (moe_failed() || !transfer || transfer->count == 0) return;
  moe_cache_traffic *traffic = direction == MOE_ARRIVING ? &cache->stats.loaded : &cache->stats.stored;
  double start = moe_seconds();
  if ((direction == MOE_LEAVING || transfer->side_ids) && !moe_prepare_wait(cache->side_stream)) return;
  if (transfer->side_ids) moe_upload(transfer->side_ids, transfer->ids, transfer->count);
  for (moe_plane *plane = cache->planes; plane; plane = plane->next)
    for (int64_t first = 0, count; takes_part(plane, direction) && first < transfer->count && !moe_failed();
         first += count) {
      count = piece_of(cache, transfer->count - first);
      carry_piece(plane, transfer, direction, first, count);
      traffic->bytes += count * moe_row_bytes(plane);
      traffic->elements += count * plane->width;
      traffic->transfers++;
    }
  // The host may use the table as soon as this returns.
  if (transfer->side_ids)
    moe_device_check(cache->side_stream, cache->side_stream->backend->synchronize(&cache->side_stream->stream));
  traffic->rows += transfer->count;
  traffic->seconds += moe_seconds() - start;
}

// Between the staging area and the slots.
static void shelve(moe_cache *cache, const moe_row_transfer *transfer, moe_direction direction) {
  if (!transfer || !moe_upload(transfer->device_slots, transfer->slots, transfer->count)) return;
  for (moe_plane *plane = cache->planes; plane; plane = plane->next)
    if (takes_part(plane, direction))
      move(cache->device, plane, direction, transfer->count, (end){moe_data(plane->staged[direction]), NULL},
           (end){moe_data(plane->rows), moe_data(transfer->device_slots)});
}

static void drop_staging(moe_cache *cache, moe_direction direction) {
  for (moe_plane *plane = cache->planes; plane; plane = plane->next) moe_assign(&plane->staged[direction], NULL);
}

bool moe_exchange(moe_cache *cache, moe_row_transfer *leaving, moe_row_transfer *arriving) {
  if (moe_failed()) return false;
  if (!is_staged(cache)) carry(cache, leaving, MOE_LEAVING);
  carry(cache, arriving, MOE_ARRIVING);
  if (!is_staged(cache)) return !moe_failed();
  moe_wait_for(cache->device, cache->side_stream);
  shelve(cache, leaving, MOE_LEAVING);
  shelve(cache, arriving, MOE_ARRIVING);
  moe_wait_for(cache->side_stream, cache->device);
  drop_staging(cache, MOE_ARRIVING);
  moe_assign(&cache->in_flight, leaving);
  return !moe_failed();
}

bool moe_settle(moe_cache *cache) {
  carry(cache, cache->in_flight, MOE_LEAVING);
  if (moe_failed()) return false;
  moe_assign(&cache->in_flight, NULL);
  drop_staging(cache, MOE_LEAVING);
  return true;
}
