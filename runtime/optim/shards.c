#include "optim/shards.h"

#include "autograd/grad_state.h"
#include "embedding/internal.h"
#include "embedding/update.h"
#include "ops/snapshot.h"
#include "optim/buckets.h"

static int64_t row_length(const moe_tensor *leaf) {
  return leaf->shape.ndim == 2 && moe_count(leaf) > 0 ? leaf->shape.size[1] : 1;
}

bool moe_check_bounds(moe_sharded_leaf s) {
  if (!s.bounds || moe_failed()) return !moe_failed();
  int replicas = moe_replicas(s.leaf)->size;
  bool fits = s.bounds->dtype == MOE_INT64 && s.bounds->device->backend->is_host && moe_is_contiguous(s.bounds) &&
              moe_count(s.bounds) == replicas + 1 && moe_is_contiguous(s.leaf) && !moe_cache_device(s.leaf);
  const int64_t *bounds = moe_data(s.bounds);
  for (int r = 0; fits && r < replicas; r++) fits = bounds[r] <= bounds[r + 1] && bounds[r] % row_length(s.leaf) == 0;
  return MOE_CHECK(fits && bounds[0] == 0 && bounds[replicas] == moe_count(s.leaf),
                   "the optimizer's shards no longer match its parameters; make the optimizer last");
}

moe_range moe_shard_range(moe_sharded_leaf s, int rank) {
  const int64_t *bounds = moe_data(s.bounds);
  return bounds ? (moe_range){bounds[rank], bounds[rank + 1] - bounds[rank]} : (moe_range){0, moe_count(s.leaf)};
}

static moe_range own_range(moe_sharded_leaf s) { return moe_shard_range(s, moe_replicas(s.leaf)->rank); }

moe_tensor *moe_elements_of(const moe_tensor *tensor, moe_range range) {
  if (moe_failed()) return NULL;
  return moe_narrow(moe_view(moe_detach(tensor), MOE_SHAPE(moe_count(tensor))), 0, range.first, range.count);
}

static moe_range own_rows(moe_sharded_leaf s) {
  moe_range range = own_range(s);
  int64_t width = row_length(s.leaf);
  return (moe_range){range.first / width, range.count / width};
}

static moe_tensor *where_own(moe_range rows, moe_tensor *ids, moe_tensor *values) {
  moe_tensor *none = moe_integer(-1);
  moe_tensor *unless_before = moe_where(moe_binary(MOE_MAP_LT, ids, moe_integer(rows.first)), none, values);
  return moe_where(moe_binary(MOE_MAP_LT, ids, moe_integer(rows.first + rows.count)), unless_before, none);
}

moe_tensor *moe_rows_in_shard(moe_sharded_leaf s, moe_tensor *ids) {
  if (!MOE_CHECK(s.leaf->shape.ndim == 2, "under a sharded optimizer only a matrix can have a sparse gradient"))
    return NULL;
  return where_own(own_rows(s), ids, moe_sub(ids, moe_integer(own_rows(s).first)));
}

moe_tensor *moe_own_shard(moe_sharded_leaf s) {
  moe_tensor *leaf = s.leaf, *held = moe_grad_bounds(leaf);
  if (!MOE_CHECK(!held || held == s.bounds, "the gradient has been reduced for another optimizer's shards") ||
      !moe_check_bounds(s) || !moe_merge_grad_rows(leaf))
    return NULL;
  moe_range range = own_range(s);
  moe_shape shape = leaf->shape.ndim == 2 ? moe_shape_with(leaf->shape, 0, own_rows(s).count) : MOE_SHAPE(range.count);
  moe_tensor *shard = moe_detach(moe_view(moe_elements_of(leaf, range), shape));
  if (leaf->grad_ids) {
    moe_tensor *ids = moe_rows_in_shard(s, leaf->grad_ids);
    if (ids) moe_grad_state_of(ids)->has_distinct_ids = true;
    moe_hold_grad(shard, leaf->grad, ids);
  } else if (leaf->grad) {
    moe_hold_grad(shard, moe_view(held ? moe_detach(leaf->grad) : moe_elements_of(leaf->grad, range), shape), NULL);
  }
  return moe_failed() ? NULL : shard;
}

// ---- Gathering

// Each row has one owner, so the sum of what the replicas own is exact.
static void gather_rows(moe_sharded_leaf s) {
  moe_tensor *table = moe_detach(s.leaf), *ids = s.leaf->grad_ids;
  moe_tensor *values = moe_take_rows(table, 0, where_own(own_rows(s), ids, ids), MOE_FAULT_NONE);
  values = moe_all_reduce(moe_replicas(s.leaf), values, MOE_REDUCE_SUM, "the updated rows of a table");
  if (!moe_failed() && moe_prepare_write(table->storage) && moe_move_rows(table, ids, values, NULL))
    table->storage->version++;
}

static bool travel_together(const moe_tensor *a, const moe_tensor *b) {
  return moe_replicas(a) == moe_replicas(b) && a->dtype == b->dtype;
}

// Takes the members out of `leaves`, and leaves NULL in their places.
static int fill_buckets(moe_sharded_leaf *leaves, int count, size_t bucket_bytes, moe_bucket *buckets) {
  moe_sharded_leaf *next = moe_temporary((size_t)count, sizeof *next);
  int filled = 0;
  for (int first = 0; next && first < count; first++) {
    const moe_tensor *model = leaves[first].leaf;
    if (!model) continue;
    moe_bucket *b = &buckets[filled++];
    *b = (moe_bucket){moe_replicas(model), next, 0, model->dtype};
    size_t bytes = 0;
    for (int i = first; i < count; i++) {
      if (!leaves[i].leaf || !travel_together(model, leaves[i].leaf)) continue;
      bytes += (size_t)moe_count(leaves[i].leaf) * moe_dtype_size(model->dtype);
      if (b->count > 0 && bytes > bucket_bytes) break;
      *next++ = leaves[i];
      b->count++;
      leaves[i].leaf = NULL;
    }
  }
  return filled;
}

bool moe_gather_shards(moe_gather_request request) {
  size_t room = (size_t)request.count;
  moe_sharded_leaf *dense = moe_temporary(room, sizeof *dense);
  moe_bucket *buckets = moe_temporary(room, sizeof *buckets);
  moe_handle **handles = moe_temporary(room, sizeof(moe_handle *));
  int dense_count = 0;
  for (int i = 0; i < request.count && moe_check_bounds(request.leaves[i]); i++)
    if (request.after_step && request.leaves[i].leaf->grad_ids)
      gather_rows(request.leaves[i]);
    else
      dense[dense_count++] = request.leaves[i];
  if (moe_failed()) return false;
  int count = fill_buckets(dense, dense_count, request.bucket_bytes, buckets);
  for (int started = 0, finished = 1 - MOE_BUCKETS_IN_FLIGHT; finished < count; started++, finished++) {
    moe_scope scope = moe_scope_open();
    if (started < count) handles[started] = moe_retain(moe_start_gathering(buckets[started]));
    if (finished >= 0) {
      moe_finish_gathering(buckets[finished], handles[finished]);
      moe_release(handles[finished]);
    }
    moe_scope_close(scope);
  }
  return !moe_failed();
}
