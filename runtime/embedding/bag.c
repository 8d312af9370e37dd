// The bags of a call, and their gradient. Backward needs only ids, so it does not matter where the rows are by then.
#include "embedding/internal.h"

static bool check_weights(const moe_tensor *weights, moe_shape shape, moe_bag_mode mode) {
  return MOE_CHECK(!weights || mode == MOE_BAG_SUM, "per_sample_weights need mode 'sum'") &&
         moe_check_float(weights, "per_sample_weights") && moe_check_shape_is(weights, shape, "per_sample_weights");
}

static bool check_call(moe_bag_call call, moe_bag_settings settings) {
  return moe_check_integer(call.ids, "the indices") && moe_check_integer(call.offsets, "the offsets") &&
         MOE_CHECK(call.ids->shape.ndim == 1 || call.ids->shape.ndim == 2,
                   "the indices must have 1 or 2 dimensions, not shape %s", moe_shape_text(call.ids->shape)) &&
         MOE_CHECK(call.ids->shape.ndim == 2 || call.offsets, "indices of 1 dimension need offsets") &&
         MOE_CHECK(call.ids->shape.ndim == 1 || !call.offsets,
                   "indices of 2 dimensions take no offsets: each row is a bag") &&
         MOE_CHECK(!call.offsets || call.offsets->shape.ndim == 1, "the offsets must have 1 dimension, not shape %s",
                   moe_shape_text(call.offsets->shape)) &&
         MOE_CHECK(!call.offsets || moe_count(call.offsets) > 0 || !(settings.has_end_marker || moe_count(call.ids)),
                   "the offsets are empty, but must start with 0") &&
         check_weights(call.weights, call.ids->shape, settings.mode);
}

moe_tensor *moe_bag_bounds(moe_tensor *table, moe_bag_call call, moe_bag_settings settings) {
  if (!check_call(call, settings)) return NULL;
  bool marked = call.offsets && settings.has_end_marker;
  int64_t bags = (call.offsets ? call.offsets : call.ids)->shape.size[0] - marked, count = moe_count(call.ids);
  if (!MOE_CHECK(bags <= MOE_MAX_TABLE_ROWS && count <= MOE_MAX_TABLE_ROWS,
                 "a call has at most %d ids and as many bags", MOE_MAX_TABLE_ROWS))
    return NULL;
  if (moe_cache_of(table) && !moe_check_not_capturing("a cached look-up")) return NULL;
  moe_device *device = call.offsets ? call.offsets->device : moe_working_device(table);
  moe_tensor *bounds = moe_empty(MOE_SHAPE(bags + 1), MOE_INT32, device);
  moe_bag_bounds_args args = {bags, count, moe_data(moe_plain(call.offsets, MOE_INT64)), marked, moe_data(bounds)};
  // A cache is about to change, so it waits for the verdict.
  if (MOE_LAUNCH(device, bag_bounds, args) && call.offsets && moe_cache_of(table) && moe_prepare_wait(device) &&
      moe_device_check(device, device->backend->synchronize(&device->stream)))
    moe_check_idle(device);
  return moe_to_device(bounds, moe_working_device(table));
}

// `list` [distinct], with -1 in the place of the padding id.
static moe_tensor *without_padding(moe_tensor *list, const moe_lookup *lookup, int64_t padding) {
  if (padding < 0) return list;
  return moe_where(moe_binary(MOE_MAP_EQ, lookup->ids, moe_integer(padding)), moe_integer(-1), list);
}

// ---- Backward

enum { WEIGHTS, FIRST_TABLE };
enum { BAG_OF_ENTRY, SHARES, WINNERS, ROWS_SEEN };

// What a node keeps.
typedef struct {
  moe_object object;
  moe_lookup *lookup;
  moe_cache *cache;
  moe_bag_settings settings;
  int table_count;
  struct {
    int member;  // In the cache.
    int64_t rows;
  } tables[];
} bag_record;

static void destroy_record(void *object) {
  bag_record *record = object;
  moe_release(record->lookup);
  moe_release(record->cache);
}

static moe_tensor *sum_by_id(const moe_lookup *lookup, moe_tensor *grad, moe_bag_backward_args args) {
  if (moe_failed()) return NULL;
  args.distinct = moe_count(lookup->ids);
  args.count = moe_count(lookup->order);
  args.width = moe_last_size(grad);
  args.dtype = grad->dtype;
  args.starts = moe_data(lookup->starts);
  args.order = moe_data(lookup->order);
  args.grad_out = moe_data(moe_packed(grad));
  moe_tensor *rows = moe_empty(MOE_SHAPE(args.distinct, args.width), MOE_FLOAT32, grad->device);
  args.grad_rows = moe_data(rows);
  return MOE_LAUNCH(grad->device, bag_backward, args) ? rows : NULL;
}

moe_tensor *moe_sum_by_id(const moe_lookup *lookup, moe_tensor *rows) {
  return sum_by_id(lookup, rows, (moe_bag_backward_args){0});
}

static void send_to_table(moe_node *node, const bag_record *record, int table, moe_tensor *grad) {
  moe_member *member = record->cache ? &record->cache->members[record->tables[table].member] : NULL;
  int64_t first = member ? member->first : 0, rows = record->tables[table].rows;
  moe_lookup *lookup =
      rows < record->lookup->limit ? moe_lookup_between(record->lookup, first, first + rows) : record->lookup;
  if (moe_failed()) return;
  moe_tensor *ids = without_padding(moe_ids_from(lookup, first), lookup, record->settings.padding);
  moe_tensor *sums = sum_by_id(lookup, grad,
                               (moe_bag_backward_args){
                                   .bag_of_entry = moe_data(moe_saved(node, BAG_OF_ENTRY)),
                                   .shares = moe_data(moe_saved(node, SHARES)),
                                   .winners = moe_data(moe_saved(node, WINNERS)),
                                   .by_frequency = record->settings.by_frequency,
                               });
  if (!member && !record->settings.sparse) {
    moe_tensor *dense = moe_zeros(moe_input_shape(node, FIRST_TABLE + table), MOE_FLOAT32, grad->device);
    moe_move_rows(dense, ids, sums, NULL);
    moe_send(node, FIRST_TABLE + table, dense);
    return;
  }
  if (!MOE_CHECK(!member || grad->device == record->cache->device, "the table has moved to another device")) return;
  moe_grad_state_of(ids)->has_distinct_ids = true;
  if (member) moe_note_gradient(member, lookup, ids, record->settings.padding);
  moe_send_rows(node, FIRST_TABLE + table, ids, sums);
}

static void bag_backward(moe_node *node, moe_tensor *grad) {
  const bag_record *record = moe_kept(node);
  grad = moe_packed(grad);
  for (int table = 0; table < record->table_count; table++)
    if (moe_wants(node, FIRST_TABLE + table)) send_to_table(node, record, table, grad);
  if (!moe_wants(node, WEIGHTS)) return;
  moe_tensor *rows = moe_take_rows(moe_saved(node, ROWS_SEEN), 0, record->lookup->members, MOE_FAULT_NONE);
  moe_tensor *grads = moe_take_rows(moe_plain(grad, MOE_FLOAT32), 0, moe_saved(node, BAG_OF_ENTRY), MOE_FAULT_NONE);
  moe_send(node, WEIGHTS, moe_reshape(moe_sum(moe_mul(grads, rows), 1u << 1, false), record->lookup->shape));
}

// ---- Forward

// The gradient goes to `leaves`: the table, or those that it is the stack of.
static moe_tensor *pool(moe_tensor *table, moe_tensor *const *leaves, int leaf_count, moe_lookup *lookup,
                        moe_tensor *bounds, moe_tensor *places, moe_tensor *weights, moe_bag_settings settings) {
  moe_tensor *matrix = moe_rows_for(table, lookup);
  if (!matrix || !MOE_CHECK(lookup->members, "a part of a look-up has no bags") ||
      !check_weights(weights, lookup->shape, settings.mode) || !moe_check_dtype(bounds, MOE_INT32, "the bounds") ||
      !moe_check_same_device(MOE_LIST(matrix, bounds)))
    return NULL;
  moe_device *device = matrix->device;
  moe_shape shape = MOE_SHAPE(moe_count(bounds) - 1, moe_last_size(table));
  weights = weights ? moe_to_device(weights, device) : NULL;
  moe_tensor *out = moe_empty(shape, table->dtype, device), *bag_of_entry = moe_empty_like(lookup->members);
  moe_tensor *shares = moe_empty(lookup->members->shape, MOE_FLOAT32, device);
  moe_tensor *winners = settings.mode == MOE_BAG_MAX ? moe_empty(shape, MOE_INT32, device) : NULL;
  moe_bag_args args = {
      .bags = shape.size[0],
      .count = moe_count(lookup->members),
      .width = shape.size[1],
      .mode = settings.mode,
      .dtype = table->dtype,
      .table = moe_data(matrix),
      .rows = moe_data(without_padding(lookup->rows, lookup, settings.padding)),
      .members = moe_data(lookup->members),
      .bounds = moe_data(bounds),
      .weights = moe_data(moe_plain(weights, MOE_FLOAT32)),
      .places = moe_data(places),
      .out = moe_data(out),
      .bag_of_entry = moe_data(bag_of_entry),
      .shares = moe_data(shares),
      .winners = moe_data(winners),
  };
  if (!MOE_LAUNCH(device, bag, args)) return NULL;

  moe_tensor **inputs = moe_temporary(FIRST_TABLE + (size_t)leaf_count, sizeof(moe_tensor *));
  if (!inputs) return NULL;
  inputs[WEIGHTS] = weights;
  for (int i = 0; i < leaf_count; i++) inputs[FIRST_TABLE + i] = leaves[i];
  moe_node *node = moe_record("embedding_bag", bag_backward, out, inputs, FIRST_TABLE + leaf_count);
  moe_cache *cache = moe_cache_of(table);
  moe_grad_state_of(table)->gets_sparse_grad |= settings.sparse;
  if (cache) cache->first_unfinished = lookup->call + !(node && moe_wants(node, FIRST_TABLE));
  bag_record *record =
      node ? moe_object_new(sizeof *record + (size_t)leaf_count * sizeof *record->tables, destroy_record) : NULL;
  if (!record) return moe_failed() ? NULL : out;
  record->lookup = moe_retain(lookup);
  record->cache = moe_retain(cache);
  record->settings = settings;
  record->table_count = leaf_count;
  for (int i = 0; i < leaf_count; i++) {
    record->tables[i].member = cache ? (int)(moe_member_of(leaves[i]) - cache->members) : 0;
    record->tables[i].rows = leaves[i]->shape.size[0];
  }
  moe_keep(node, record);
  moe_tensor *seen = moe_wants(node, WEIGHTS) ? moe_lookup_rows(table, lookup) : NULL;
  moe_save(node, MOE_LIST(bag_of_entry, weights || settings.mode == MOE_BAG_MEAN ? shares : NULL, winners, seen));
  return moe_failed() ? NULL : out;
}

moe_tensor *moe_embedding_bag(moe_tensor *table, moe_lookup *lookup, moe_tensor *bounds, moe_tensor *weights,
                              moe_bag_settings settings) {
  return pool(table, &table, 1, lookup, bounds, NULL, weights, settings);
}

// The bags come feature after feature, so that one table's rows and entries are near each other. The result is wanted
// example after example.
static moe_tensor *places_by_example(moe_stack_call call, int64_t bags) {
  moe_tensor *places = moe_empty(MOE_SHAPE(bags), MOE_INT32, moe_device_named("cpu"));
  int32_t *next = moe_data(places);
  int64_t before = 0;
  for (int b = 0; b < call.batch_count; before += call.batch_sizes[b++]) {
    int64_t examples = call.batch_sizes[b];
    if (!MOE_CHECK(examples >= 0 && examples <= bags / call.features - before, "there are too few bags")) return NULL;
    for (int64_t f = 0; f < call.features; f++)
      for (int64_t e = before; e < before + examples; e++) *next++ = (int32_t)(e * call.features + f);
  }
  return MOE_CHECK(before * call.features == bags, "there are too many bags") ? places : NULL;
}

moe_tensor *moe_stacked_bags(moe_tensor *stack, moe_tensor *const *tables, int count, moe_stack_call call) {
  if (!MOE_CHECK(count > 0 && call.features > 0, "there are no tables, or no features")) return NULL;
  for (int i = 0; i < count; i++)
    if (!(count == 1 && tables[i] == stack) && !moe_check_stacked(tables[i], stack)) return NULL;
  moe_tensor *places = moe_to_device(places_by_example(call, moe_count(call.bounds) - 1), call.bounds->device);
  moe_bag_settings sums = {.mode = MOE_BAG_SUM, .padding = -1, .sparse = true};
  moe_tensor *bags = pool(stack, tables, count, call.lookup, call.bounds, places, call.weights, sums);
  return bags ? moe_view(bags, MOE_SHAPE(bags->shape.size[0] / call.features, call.features * moe_last_size(bags)))
              : NULL;
}
