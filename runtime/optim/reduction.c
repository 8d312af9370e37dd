// Adding up gradients between the ranks that hold the same parameter.
//
// A bucket that leaves during the backward pass takes its gradients out of their leaves. Whatever arrives there later,
// as under recompute, is sent afterwards and added. So a wrong guess that a gradient is complete costs only time.
#include "comm/internal.h"
#include "moe/embedding.h"
#include "optim/buckets.h"
#include "optim/shards.h"

// What the ranks tell each other about a leaf. Each learns the largest value.
enum { TRAINED, IS_SPARSE, READY_AFTER, MINUS_READY_AFTER, HAS_DENSE, HAS_ROWS, IS_NEW, WENT_EARLY, FLAGS };

typedef struct {
  moe_tensor *leaf, *bounds;
  int32_t *flags;
  moe_tensor *sum;  // What has come back so far, retained. With bounds it is this rank's shard.
} entry;

typedef struct {
  int first, count;     // In the queue.
  int32_t ready_after;  // The latest of its members' and the earlier buckets'.
  moe_handle *handle;
} bucket;

// The leaves of one group of replicas.
typedef struct {
  moe_group *group;
  entry *entries, **queue;
  moe_sharded_leaf *members;  // Of the queue.
  bucket *buckets;
  moe_dtype dtype;  // In which they travel.
  int count, bucket_count, buckets_sent, buckets_collected;
  int ready;  // How many at the head of the queue have their whole gradient.
} replica_set;

typedef struct {
  replica_set *sets;
  int count;
  size_t bucket_bytes;
  bool planned;  // Whether the early buckets have been agreed.
} replica_sets;

moe_group *moe_replicas(const moe_tensor *leaf) {
  return leaf->placement && leaf->placement->replicas ? leaf->placement->replicas : moe_world();
}

// The last leaves come first, as their gradients do.
static replica_set replica_set_of(moe_group *group, moe_reduction_request request) {
  size_t room = (size_t)request.count;
  replica_set set = {
      .group = group,
      .entries = moe_temporary(room, sizeof(entry)),
      .queue = moe_temporary(room, sizeof(entry *)),
      .members = moe_temporary(room, sizeof(moe_sharded_leaf)),
      .buckets = moe_temporary(room, sizeof(bucket)),
      .dtype = request.as_bfloat16 ? MOE_BFLOAT16 : MOE_FLOAT32,
  };
  int32_t *flags = moe_temporary(room, FLAGS * sizeof *flags);
  for (int i = request.count - 1; flags && i >= 0; i--)
    if (moe_replicas(request.leaves[i]) == group) {
      moe_tensor *bounds = request.bounds ? request.bounds[i] : NULL;
      set.entries[set.count] = (entry){request.leaves[i], bounds, flags + (size_t)set.count * FLAGS, NULL};
      set.count++;
    }
  return set;
}

// The world comes first: it is the one group that is sure to be common to all the ranks.
static replica_sets sort_by_replicas(moe_reduction_request request) {
  replica_sets all = {moe_temporary((size_t)request.count + 1, sizeof(replica_set)), .count = 0};
  for (int i = -1; i < request.count && !moe_failed(); i++) {
    moe_group *group = i < 0 ? moe_world() : moe_replicas(request.leaves[i]);
    bool known = false;
    for (int c = 0; c < all.count; c++) known = known || all.sets[c].group == group;
    if (!known) all.sets[all.count++] = replica_set_of(group, request);
  }
  return all;
}

static void share_flags(replica_set *set, const char *purpose) {
  if (moe_failed() || set->count == 0) return;
  for (entry *e = set->entries; e < set->entries + set->count; e++) {
    moe_tensor *leaf = e->leaf;
    const moe_grad_state *state = moe_grad_state_of(leaf);
    e->flags[TRAINED] = leaf->requires_grad;
    e->flags[IS_SPARSE] = state->gets_sparse_grad;
    e->flags[READY_AFTER] = state->ready_after;
    e->flags[MINUS_READY_AFTER] = -state->ready_after;
    e->flags[HAS_DENSE] = leaf->grad && !leaf->grad_ids;
    e->flags[HAS_ROWS] = leaf->grad_ids != NULL;
    bool has_other_shard = moe_grad_bounds(leaf) && moe_grad_bounds(leaf) != e->bounds;
    e->flags[IS_NEW] = leaf->grad && (state->local_scale == 0 || state->is_assigned || has_other_shard);
  }
  int32_t *flags = set->entries->flags;
  moe_tensor *own = moe_from_host(flags, MOE_SHAPE(set->count, FLAGS), MOE_INT32, moe_device_named("cpu"));
  moe_to_host(moe_all_reduce(set->group, own, MOE_REDUCE_MAX, purpose), flags);
}

// ---- Dense gradients, in buckets

// All ranks must start a bucket between the same two of backward's own collectives.
static bool goes_early(const entry *e) {
  return e->flags[TRAINED] && !e->flags[IS_SPARSE] && e->flags[READY_AFTER] == -e->flags[MINUS_READY_AFTER];
}

static bool goes_late(const entry *e) { return e->flags[IS_NEW] && e->flags[HAS_DENSE]; }

static void fill_buckets(replica_set *set, bool (*belongs)(const entry *), size_t bucket_bytes) {
  int queued = 0;
  size_t bytes = 0;
  int32_t ready_after = 0;
  set->bucket_count = set->buckets_sent = set->buckets_collected = set->ready = 0;
  for (entry *e = set->entries; e < set->entries + set->count && set->group->size > 1 && !moe_failed(); e++) {
    if (!belongs(e)) continue;
    size_t more = (size_t)moe_slot_size(e->leaf) * sizeof(float);
    if (queued == 0 || bytes + more > bucket_bytes || !e->bounds != !set->queue[queued - 1]->bounds) {
      set->buckets[set->bucket_count++] = (bucket){.first = queued};
      bytes = 0;
    }
    if (e->flags[READY_AFTER] > ready_after) ready_after = e->flags[READY_AFTER];
    set->buckets[set->bucket_count - 1].ready_after = ready_after;
    set->buckets[set->bucket_count - 1].count++;
    set->members[queued] = (moe_sharded_leaf){e->leaf, e->bounds};
    set->queue[queued++] = e;
    bytes += more;
  }
}

static moe_bucket contents_of(const replica_set *set, const bucket *b) {
  return (moe_bucket){set->group, set->members + b->first, b->count, set->dtype};
}

static void send_bucket(replica_set *set) {
  bucket *b = &set->buckets[set->buckets_sent++];
  entry **entries = set->queue + b->first;
  moe_scope scope = moe_scope_open();
  for (int i = 0; i < b->count; i++) moe_unshard_grad(entries[i]->leaf);
  b->handle = moe_retain(moe_start_summing(contents_of(set, b)));
  for (int i = 0; i < b->count && !moe_failed(); i++) {
    moe_tensor *leaf = entries[i]->leaf;
    if (!leaf->grad || leaf->grad_ids) continue;
    entries[i]->flags[WENT_EARLY] = true;
    moe_set_grad(leaf, NULL);
  }
  moe_scope_close(scope);
}

// The oldest. After a failure this only tidies up.
static void collect_bucket(replica_set *set) {
  bucket *b = &set->buckets[set->buckets_collected++];
  moe_scope scope = moe_scope_open();
  moe_tensor **sums = moe_finish_summing(contents_of(set, b), b->handle);
  moe_release(b->handle);
  for (int i = 0; sums && i < b->count; i++) {
    entry *e = set->queue[b->first + i];
    moe_assign(&e->sum, e->sum ? moe_update(MOE_MAP_ADD, sums[i], e->sum) : sums[i]);
  }
  moe_scope_close(scope);
}

// Only a sharded bucket gives memory back when it is collected. Collecting any other may take a second collective,
// which the ranks could not keep in order during the backward pass.
static bool is_crowded(const replica_set *set) {
  return set->buckets_sent - set->buckets_collected > MOE_BUCKETS_IN_FLIGHT &&
         set->queue[set->buckets[set->buckets_collected].first]->bounds;
}

static void collect_buckets(replica_set *set) {
  while (set->buckets_sent < set->bucket_count && !moe_failed()) {
    send_bucket(set);
    while (is_crowded(set)) collect_bucket(set);
  }
  while (set->buckets_collected < set->buckets_sent) collect_bucket(set);
  set->bucket_count = set->buckets_sent = set->buckets_collected = 0;
}

static void send_ready_buckets(void *context) {
  replica_sets *all = context;
  for (replica_set *set = all->sets; !all->planned && set < all->sets + all->count; set++) {
    if (set->group->size > 1) share_flags(set, "the list of parameters");
    fill_buckets(set, goes_early, all->bucket_bytes);
  }
  all->planned = true;
  for (replica_set *set = all->sets; set < all->sets + all->count; set++)
    while (set->buckets_sent < set->bucket_count && !moe_failed()) {
      int end = set->buckets[set->buckets_sent].first + set->buckets[set->buckets_sent].count;
      while (set->ready < end && moe_grad_state_of(set->queue[set->ready]->leaf)->is_ready) set->ready++;
      if (set->ready < end) break;
      send_bucket(set);
      // Ranks may fill the buckets of two groups in different orders. So that no two ranks wait for each other, only
      // the world waits for a bucket that has left since backward's last collective.
      int32_t now = set->buckets[set->buckets_sent - 1].ready_after;
      while (is_crowded(set) && (set == all->sets || set->buckets[set->buckets_collected].ready_after < now))
        collect_bucket(set);
    }
}

static void overlap_with_backward(replica_sets all, moe_reduction_request request) {
  all.bucket_bytes = request.bucket_bytes;
  for (int i = 0; i < request.count; i++) {
    moe_grad_state_of(request.leaves[i])->is_ready = false;
    moe_grad_state_of(request.leaves[i])->ready_after = 0;
  }
  moe_watch_leaves(send_ready_buckets, &all);
  if (request.loss) moe_backward_weighted(request.loss, request.weight);
  moe_watch_leaves(NULL, NULL);
  if (!all.planned) send_ready_buckets(&all);
  for (replica_set *set = all.sets; set < all.sets + all.count; set++) collect_buckets(set);
}

// ---- Lists of rows, which are joined in the order of the ranks

static void gather_rows(moe_group *group, moe_tensor *leaf) {
  moe_device *device = moe_working_device(leaf);
  moe_tensor *ids = leaf->grad_ids ? leaf->grad_ids : moe_empty(MOE_SHAPE(0), MOE_INT64, device);
  moe_tensor *rows = leaf->grad_ids ? leaf->grad : moe_empty(moe_shape_with(leaf->shape, 0, 0), MOE_FLOAT32, device);
  if (moe_failed()) return;
  moe_tensor *count = moe_full(MOE_SHAPE(1), moe_integer(moe_count(ids)), MOE_INT64, moe_device_named("cpu"));
  const int64_t *counts = moe_data(moe_all_gather(group, count, NULL, "the length of a sparse gradient"));
  ids = moe_all_gather(group, ids, counts, "the ids of a sparse gradient");
  moe_hold_grad(leaf, moe_all_gather(group, rows, counts, "a sparse gradient"), ids);
}

// ---- The whole

static void hold_sum(const entry *e, const moe_group *replicas) {
  moe_tensor *leaf = e->leaf, *sum = e->sum, *ids = leaf->grad_ids;
  moe_sharded_leaf sharded = {leaf, e->bounds};
  if (ids && !e->bounds) moe_add_rows(sum, 0, ids, leaf->grad, MOE_FAULT_NONE);
  if (ids && e->bounds && moe_count(sum) > 0)
    moe_add_rows(moe_view(sum, moe_shape_with(leaf->shape, 0, -1)), 0, moe_rows_in_shard(sharded, ids), leaf->grad,
                 MOE_FAULT_NONE);
  if (e->bounds) {
    moe_assign(&moe_grad_state_of(sum)->shard_bounds, moe_failed() ? NULL : e->bounds);
    moe_grad_state_of(sum)->shard_first = moe_shard_range(sharded, replicas->rank).first;
  }
  moe_hold_grad(leaf, sum, NULL);
}

static void mark_reduced(moe_tensor *leaf, const moe_group *replicas) {
  moe_grad_state *state = moe_grad_state_of(leaf);
  state->assigned_scale = (float)moe_world()->size / (float)replicas->size;
  state->local_scale = moe_grad_bounds(leaf) ? (float)moe_world()->size : state->assigned_scale;
  state->is_assigned = state->is_from_backward = false;
  if (leaf->grad) leaf->grad->storage->is_unreduced = false;
}

static void finish(replica_set *set, moe_reduction_request request) {
  share_flags(set, "the list of gradients");
  for (entry *e = set->entries; e < set->entries + set->count && !moe_failed(); e++) {
    if (!e->flags[WENT_EARLY]) moe_assign(&e->sum, NULL);
    if (e->flags[IS_NEW]) moe_make_grad_local(e->leaf);
    if (goes_late(e)) moe_grad(e->leaf);
  }
  fill_buckets(set, goes_late, request.bucket_bytes);
  collect_buckets(set);
  for (entry *e = set->entries; e < set->entries + set->count && !moe_failed(); e++) {
    moe_tensor *leaf = e->leaf;
    if (!e->flags[IS_NEW] && !e->sum) continue;
    if (set->group->size > 1 && e->flags[HAS_ROWS] && !e->flags[HAS_DENSE]) gather_rows(set->group, leaf);
    if (e->sum && !moe_failed()) hold_sum(e, set->group);
    if (moe_scale_grad(leaf, request.scale)) mark_reduced(leaf, set->group);
  }
  for (entry *e = set->entries; e < set->entries + set->count; e++) moe_assign(&e->sum, NULL);
}

bool moe_reduce_gradients(moe_reduction_request request) {
  if (!moe_check_same_working_device(request.leaves, request.count)) return false;
  for (int i = 0; request.bounds && i < request.count; i++)
    if (!moe_check_bounds((moe_sharded_leaf){request.leaves[i], request.bounds[i]})) return false;
  replica_sets all = sort_by_replicas(request);
  if (request.overlap) overlap_with_backward(all, request);
  for (replica_set *set = all.sets; set < all.sets + all.count; set++) finish(set, request);
  return !moe_failed();
}

void moe_mark_unreduced(moe_tensor *leaf, moe_tensor *grad) {
  if (moe_failed() || !grad || !leaf->placement || moe_this_job().size == 1) return;
  if (grad == leaf->grad) {
    // Its mark stands from the first time that it was shown, and the user may have reduced it in place since.
    if (!moe_grad_state_of(leaf)->is_from_backward) return;
    moe_grad_state_of(leaf)->is_from_backward = false;
  }
  const moe_group *replicas = leaf->placement->replicas;
  if (replicas && replicas->size == 1) return;
  leaf->storage->is_replicated = grad->storage->is_unreduced = true;
}
