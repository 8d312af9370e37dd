// Cached tables and their optimizers' state, as tensors over planes.
#include <stdlib.h>

#include "embedding/internal.h"
#include "ops/random.h"

enum { DRAWN_AT_ONCE = 1 << 20 };

// ---- Planes

static void unpin(moe_plane *plane) {
  moe_device *side_stream = plane->cache->side_stream;
  if (plane->pinned) side_stream->backend->unpin(&side_stream->stream, plane->mapping.memory);
  plane->pinned = NULL;
}

static bool pin(moe_plane *plane) {
  moe_device *side_stream = plane->cache->side_stream;
  if (moe_failed() || !plane->cache->pinned || !side_stream->backend->pin) return !moe_failed();
  return moe_device_check(side_stream, side_stream->backend->pin(&side_stream->stream, plane->mapping.memory,
                                                                 plane->mapping.bytes, &plane->pinned));
}

static void destroy_plane(void *object) {
  moe_plane *plane = object;
  for (moe_plane **link = &plane->cache->planes; *link; link = &(*link)->next)
    if (*link == plane) {
      *link = plane->next;
      break;
    }
  unpin(plane);
  moe_mapping_close(&plane->mapping);
  moe_release(plane->rows);
  moe_release(plane->staged[MOE_ARRIVING]);
  moe_release(plane->staged[MOE_LEAVING]);
  moe_release(plane->cache);
  free(plane->taken);
}

moe_tensor *moe_plane_new(moe_cache *cache, moe_table_layout layout, const char *path, bool reuse) {
  const int64_t width = layout.width;
  const moe_dtype dtype = layout.dtype;
  moe_plane *plane = moe_object_new(sizeof *plane, destroy_plane);
  if (!plane) return NULL;
  plane->lazy.materialize = moe_materialize_plane;
  plane->cache = moe_retain(cache);
  plane->dtype = dtype;
  plane->width = width;
  plane->version = UINT64_MAX;
  plane->rows = moe_retain(moe_empty(MOE_SHAPE(cache->slots.room, width), dtype, cache->device));
  moe_mapping_open(&plane->mapping, layout, path, reuse);
  pin(plane);
  plane->storage = moe_storage_borrow(moe_device_named("cpu"), plane->mapping.memory, plane);
  if (!plane->storage) return NULL;
  plane->storage->bytes = plane->mapping.bytes;
  plane->storage->cached_on = cache->device;
  moe_tensor *tensor = moe_parameter_from(moe_view_of_storage(plane->storage, MOE_SHAPE(cache->rows, width), dtype));
  if (!tensor) return NULL;
  plane->next = cache->planes;
  cache->planes = plane;
  return tensor;
}

moe_plane *moe_plane_of(const moe_tensor *tensor) {
  return tensor && moe_cache_device(tensor) ? tensor->storage->lender : NULL;
}

moe_cache *moe_cache_of(const moe_tensor *table) { return moe_plane_of(table) ? moe_plane_of(table)->cache : NULL; }

moe_device *moe_working_device(const moe_tensor *tensor) { return moe_compute_device(tensor); }

bool moe_check_same_working_device(moe_tensor *const *tensors, int count) {
  for (int i = 1; i < count && !moe_failed(); i++) {
    const moe_device *first = moe_working_device(tensors[0]), *other = moe_working_device(tensors[i]);
    (void)MOE_CHECK(other == first, "the tensors are on different devices, %s and %s", first->name, other->name);
  }
  return !moe_failed();
}

bool moe_hold_planes(moe_cache *cache) {
  for (moe_plane *plane = moe_failed() ? NULL : cache->planes; plane; plane = plane->next)
    moe_view_of_storage(plane->storage, MOE_SHAPE(0), plane->dtype);
  return !moe_failed();
}

// ---- Tables

// A few rows at a time, as the table may be larger than memory. It starts as zeros.
void moe_draw_rows(moe_tensor *table, float bound, uint64_t key) {
  if (moe_failed() || bound == 0) return;
  const moe_placement *placement = table->placement;
  int64_t rows = table->shape.size[0], width = table->shape.size[1], step = DRAWN_AT_ONCE / width + 1;
  int64_t whole_width = placement->whole.size[1], start = placement->first * (placement->dim == 0 ? whole_width : 1);
  for (int64_t first = 0; first < rows && !moe_failed(); first += step) {
    moe_scope scope = moe_scope_open();
    moe_tensor *piece = moe_narrow(moe_detach(table), 0, first, rows - first < step ? rows - first : step);
    moe_tensor *drawn = piece ? moe_empty(piece->shape, MOE_FLOAT32, table->device) : NULL;
    moe_random_args args = {
        .kind = MOE_RANDOM_UNIFORM,
        .dtype = MOE_FLOAT32,
        .key = &key,
        .count = drawn ? moe_count(drawn) : 0,
        .first = start + first * whole_width,
        .run = width,
        .run_stride = whole_width,
        .shift = -bound,
        .scale = 2 * bound,
        .out = moe_data(drawn),
    };
    if (MOE_LAUNCH(table->device, random, args)) moe_copy(piece, drawn);
    moe_scope_close(scope);
  }
}

static bool check_request(const moe_table_request *r) {
  moe_shape whole = r->placement.whole;
  return MOE_CHECK(whole.ndim == 2 && whole.size[0] >= 1 && whole.size[0] <= MOE_MAX_TABLE_ROWS,
                   "a table is a matrix of 1 to %d rows, not of shape %s", MOE_MAX_TABLE_ROWS, moe_shape_text(whole)) &&
         moe_check_shape(whole) &&
         MOE_CHECK(r->placement.dim == 1 && r->placement.blocks == 1 && !r->placement.ids && r->placement.first >= 0 &&
                       r->width >= 1 && r->width <= whole.size[1] - r->placement.first,
                   "the columns do not lie within shape %s", moe_shape_text(whole)) &&
         MOE_CHECK(moe_dtype_is_float(r->dtype), "a table is float32 or bfloat16, not %s", moe_dtype_name(r->dtype)) &&
         moe_check_shape_is(r->values, whole, "the given table") && moe_check_float(r->values, "the given table") &&
         MOE_CHECK(r->cache_rows >= 1 && r->cache_rows <= whole.size[0], "the cache must have 1 to %lld rows, not %lld",
                   (long long)whole.size[0], (long long)r->cache_rows) &&
         MOE_CHECK(r->warm_rows <= r->cache_rows, "more rows are to be warmed than the cache has") &&
         MOE_CHECK(r->zero_row < whole.size[0], "the row of zeros is not in the table") &&
         MOE_CHECK(!(r->path && r->pinned), "a table in a file cannot be pinned") &&
         MOE_CHECK(!(r->reuse && r->values), "a table cannot both be given and be reused from its file");
}

moe_tensor *moe_cached_table_new(moe_table_request request) {
  if (!check_request(&request)) return NULL;
  const int64_t *whole = request.placement.whole.size;
  moe_table_layout layout = {request.dtype, whole[0], request.width, request.placement.first, whole[1]};
  moe_tensor *table = moe_plane_new(moe_cache_new(&request), layout, request.path, request.reuse);
  if (!moe_place(table, request.placement)) return NULL;
  moe_grad_state_of(table)->gets_sparse_grad = true;
  if (request.values) {
    moe_copy(moe_detach(table), moe_narrow(moe_detach(request.values), 1, request.placement.first, request.width));
  } else {
    uint64_t key = moe_advance_stream(MOE_STREAM_INITIAL);  // Also when unused: later parameters depend on it.
    if (!moe_plane_of(table)->mapping.reused) {
      moe_draw_rows(table, request.bound, key);
      if (request.zero_row >= 0) moe_copy(moe_select(moe_detach(table), 0, request.zero_row), moe_number(0));
    }
  }
  moe_mapping_complete(&moe_plane_of(table)->mapping);
  return moe_failed() ? NULL : table;
}

moe_tensor *moe_table_state_new(moe_tensor *table, int64_t width, float value) {
  moe_cache *cache = moe_cache_of(table);
  if (!MOE_CHECK(cache && width >= 1, "expected a cached table, and a width of at least 1")) return NULL;
  moe_tensor *state =
      table->is_stacked
          ? moe_stacked_state_new(table, width)
          : moe_plane_new(cache, (moe_table_layout){MOE_FLOAT32, cache->rows, width, 0, width}, cache->folder, false);
  if (state) state->requires_grad = false;
  if (value != 0) moe_copy(state, moe_number(value));
  return moe_failed() ? NULL : state;
}

bool moe_cache_move(moe_tensor *table, moe_device *device) {
  moe_cache *cache = moe_cache_of(table);
  if (!MOE_CHECK(cache, "expected a cached table")) return false;
  bool stays = cache->device == device;  // The tables of a stack are moved one by one, and the first takes the cache.
  moe_device *side_stream = moe_side_stream(device);
  if (!stays) moe_write_back(cache);
  moe_tensor *directory = moe_to_device(cache->directory, side_stream);
  moe_tensor *grad = table->grad ? moe_to_device(table->grad, device) : NULL;
  moe_tensor *grad_ids = table->grad_ids ? moe_to_device(table->grad_ids, device) : NULL;
  if (moe_failed()) return false;
  moe_assign(&table->grad, grad);
  moe_assign(&table->grad_ids, grad_ids);
  if (stays) return true;
  for (moe_plane *plane = cache->planes; plane; plane = plane->next) {
    unpin(plane);
    moe_assign(&plane->rows, NULL);
    plane->version = UINT64_MAX;
    plane->storage->cached_on = device;
  }
  cache->device = device;
  cache->side_stream = side_stream;
  moe_assign(&cache->directory, directory);
  for (moe_plane *plane = cache->planes; plane; plane = plane->next) pin(plane);
  cache->pinned = cache->pinned && !moe_failed();
  for (moe_plane *plane = cache->planes; plane && !cache->pinned; plane = plane->next) unpin(plane);
  return !moe_failed();
}
