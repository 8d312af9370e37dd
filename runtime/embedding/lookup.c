// Grouping a call's entries by id, and reaching the rows of those ids.
#include "embedding/internal.h"

static void destroy_lookup(void *object) {
  moe_lookup *lookup = object;
  moe_tensor *parts[] = {lookup->ids,  lookup->starts,   lookup->order,     lookup->members,
                         lookup->rows, lookup->host_ids, lookup->host_slots};
  for (size_t i = 0; i < sizeof parts / sizeof(moe_tensor *); i++) moe_release(parts[i]);
}

moe_lookup *moe_group_ids(moe_tensor *ids, int64_t limit, moe_fault_kind fault, bool exact) {
  if (!MOE_CHECK(moe_count(ids) <= MOE_MAX_TABLE_ROWS, "a call has at most %d ids, not %lld", MOE_MAX_TABLE_ROWS,
                 (long long)moe_count(ids)))
    return NULL;
  int64_t count = moe_count(ids), kept = count;
  moe_device *device = ids->device;
  moe_tensor *found = moe_empty(MOE_SCALAR_SHAPE, MOE_INT64, device);
  moe_tensor *distinct = moe_empty(MOE_SHAPE(count), MOE_INT64, device);
  moe_tensor *starts = moe_empty(MOE_SHAPE(count + 1), MOE_INT32, device);
  moe_tensor *order = moe_empty(MOE_SHAPE(count), MOE_INT32, device), *members = moe_empty_like(order);
  moe_distinct_args args = {
      .count = count,
      .limit = limit,
      .ids = moe_data(moe_plain(ids, MOE_INT64)),
      .fault = fault,
      .found = moe_data(found),
      .distinct = moe_data(distinct),
      .starts = moe_data(starts),
      .order = moe_data(order),
      .members = moe_data(members),
  };
  if (MOE_LAUNCH(device, distinct, args) && exact) moe_to_host(found, &kept);
  moe_lookup *lookup = moe_object_new(sizeof *lookup, destroy_lookup);
  if (!lookup) return NULL;
  lookup->shape = ids->shape;
  lookup->limit = limit;
  lookup->ids = moe_retain(moe_narrow(distinct, 0, 0, kept));
  lookup->starts = moe_retain(moe_narrow(starts, 0, 0, kept + 1));
  lookup->order = moe_retain(order);
  lookup->members = moe_retain(members);
  lookup->rows = moe_retain(lookup->ids);
  return moe_failed() ? NULL : lookup;
}

static int64_t count_below(const moe_tensor *rising, int64_t id) {
  const int64_t *ids = moe_data(rising);
  int64_t low = 0, high = moe_count(rising);
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (ids[middle] < id)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

moe_lookup *moe_lookup_between(const moe_lookup *lookup, int64_t first, int64_t end) {
  moe_lookup *part = moe_object_new(sizeof *part, destroy_lookup);
  if (!part) return NULL;
  int64_t start = count_below(lookup->host_ids, first), count = count_below(lookup->host_ids, end) - start;
  *part = (moe_lookup){
      .object = part->object,
      .shape = lookup->shape,
      .limit = lookup->limit,
      .ids = moe_retain(moe_narrow(lookup->ids, 0, start, count)),
      .starts = moe_retain(moe_narrow(lookup->starts, 0, start, count + 1)),
      .order = moe_retain(lookup->order),
      .rows = moe_retain(moe_narrow(lookup->rows, 0, start, count)),
      .host_ids = moe_retain(moe_narrow(lookup->host_ids, 0, start, count)),
      .host_slots = moe_retain(moe_narrow(lookup->host_slots, 0, start, count)),
      .call = lookup->call,
      .epoch = lookup->epoch,
  };
  return moe_failed() ? NULL : part;
}

moe_tensor *moe_ids_from(const moe_lookup *lookup, int64_t first) {
  if (first == 0) return lookup->ids;
  moe_tensor *ids = moe_empty_like(lookup->host_ids);
  if (!ids) return NULL;
  const int64_t *from = moe_data(lookup->host_ids);
  int64_t *to = moe_data(ids);
  for (int64_t u = 0, count = moe_count(ids); u < count; u++) to[u] = from[u] - first;
  return moe_to_device(ids, lookup->ids->device);
}

static bool check_table(const moe_tensor *table) {
  return moe_check_float(table, "the table") &&
         MOE_CHECK(!table->is_stacked, "the table shares the cache of a collection, and only that can look it up") &&
         MOE_CHECK(table->shape.ndim == 2 && moe_count(table) > 0 && table->shape.size[0] <= MOE_MAX_TABLE_ROWS,
                   "the table must be a matrix of 1 to %d rows that is not empty, not of shape %s", MOE_MAX_TABLE_ROWS,
                   moe_shape_text(table->shape));
}

moe_lookup *moe_look_up(moe_tensor *table, moe_tensor *ids, bool counted) {
  if (!check_table(table) || !moe_check_integer(ids, "the indices")) return NULL;
  if (moe_cache_of(table)) return moe_cache_look_up(moe_cache_of(table), ids, MOE_FAULT_EMBEDDING, counted);
  return moe_group_ids(moe_to_device(ids, table->device), table->shape.size[0], MOE_FAULT_EMBEDDING,
                       table->device->backend->is_host);
}

moe_tensor *moe_rows_for(moe_tensor *table, moe_lookup *lookup) {
  moe_plane *plane = moe_plane_of(table);
  if (!check_table(table) ||
      !MOE_CHECK(lookup->limit == table->shape.size[0] && lookup->ids->device == moe_working_device(table) &&
                     !plane == !lookup->host_ids,
                 "the ids were looked up in another table, or on another device"))
    return NULL;
  return !plane ? moe_packed(table) : moe_cache_revisit(plane->cache, lookup) ? plane->rows : NULL;
}

bool moe_move_rows(moe_tensor *to, moe_tensor *to_rows, moe_tensor *from, moe_tensor *from_rows) {
  if (moe_failed()) return false;
  moe_move_rows_args args = {
      .count = moe_count(to_rows ? to_rows : from_rows),
      .row_bytes = (to->shape.ndim > 1 ? moe_last_size(to) : 1) * (int64_t)moe_dtype_size(to->dtype),
      .to = moe_data(to),
      .to_rows = moe_data(to_rows),
      .from = moe_data(from),
      .from_rows = moe_data(from_rows),
  };
  return MOE_LAUNCH(to->device, move_rows, args);
}

moe_tensor *moe_lookup_rows(moe_tensor *table, moe_lookup *lookup) {
  moe_tensor *matrix = moe_rows_for(table, lookup);
  return matrix ? moe_take_rows(matrix, 0, lookup->rows, MOE_FAULT_NONE) : NULL;
}

// A row whose factor is 1 stays clean, and is not written back.
static void mark_scaled(moe_cache *cache, const moe_lookup *lookup, moe_tensor *factors) {
  const float *values = moe_data(moe_to_device(factors, moe_device_named("cpu")));
  const int64_t *slots = moe_data(lookup->host_slots);
  if (moe_failed()) return;
  moe_begin_change(cache);
  for (int64_t u = 0, count = moe_count(factors); u < count; u++)
    if (values[u] != 1) cache->slots.slots[slots[u]].dirty = true;
}

bool moe_scale_rows(moe_tensor *table, moe_lookup *lookup, moe_tensor *factors) {
  moe_tensor *matrix = moe_rows_for(table, lookup);
  if (!MOE_CHECK(moe_is_contiguous(table), "the rows of a table can be scaled only if it is contiguous") ||
      !moe_check_shape_is(factors, lookup->ids->shape, "the factors"))
    return false;
  factors = moe_plain(factors, MOE_FLOAT32);
  moe_tensor *scaled = moe_plain(moe_mul(moe_lookup_rows(table, lookup), moe_unsqueeze(factors, 1)), table->dtype);
  if (moe_cache_of(table))
    mark_scaled(moe_cache_of(table), lookup, factors);
  else
    table->storage->version++;
  return moe_move_rows(matrix, lookup->rows, scaled, NULL);
}
