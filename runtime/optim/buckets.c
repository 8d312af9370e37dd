// A sharded bucket has a part for each replica, with a slot for that replica's shard of each member. Any other bucket
// is one such part, with the members whole.
#include "optim/buckets.h"

#include "ops/internal.h"
#include "optim/shards.h"

enum { SLOT_ALIGNMENT = 16 };  // Elements.

static int64_t aligned(int64_t count) { return (count + SLOT_ALIGNMENT - 1) / SLOT_ALIGNMENT * SLOT_ALIGNMENT; }

int64_t moe_slot_size(const moe_tensor *leaf) { return aligned(moe_count(leaf)); }

static bool is_sharded(moe_bucket b) { return b.members->bounds != NULL; }
static int part_count(moe_bucket b) { return is_sharded(b) ? b.group->size : 1; }

// A lone member has no padding, so that it can be sent from where it lies.
static int64_t slot_size(moe_bucket b, int member, int part) {
  int64_t count = moe_shard_range(b.members[member], part).count;
  return b.count == 1 ? count : aligned(count);
}

// The sizes of the parts, and after them their total.
static int64_t *part_sizes(moe_bucket b) {
  int parts = part_count(b);
  int64_t *sizes = moe_temporary((size_t)parts + 1, sizeof *sizes);
  for (int part = 0; sizes && part < parts; sizes[parts] += sizes[part++])
    for (int i = 0; i < b.count; i++) sizes[part] += slot_size(b, i, part);
  return sizes;
}

// ---- Gradients

static moe_tensor *dense_grad(const moe_tensor *leaf) { return leaf->grad_ids ? NULL : leaf->grad; }

static moe_tensor *pack_gradients(moe_bucket b, int64_t size) {
  const moe_tensor *first = b.members->leaf;
  if (b.count == 1 && dense_grad(first)) return moe_to_dtype(moe_view(first->grad, MOE_SHAPE(size)), b.dtype);
  moe_tensor *buffer = moe_zeros(MOE_SHAPE(size), b.dtype, first->device);
  int64_t at = 0;
  for (int part = 0; part < part_count(b); part++)
    for (int i = 0; i < b.count; at += slot_size(b, i++, part)) {
      moe_range range = moe_shard_range(b.members[i], part);
      moe_tensor *grad = dense_grad(b.members[i].leaf);
      if (grad && range.count > 0) moe_copy(moe_narrow(buffer, 0, at, range.count), moe_elements_of(grad, range));
    }
  return buffer;
}

static int64_t *even_sizes(int64_t total, int count) {
  int64_t *sizes = moe_temporary((size_t)count, sizeof *sizes);
  for (int i = 0; sizes && i < count; i++) sizes[i] = total / count + (i < total % count);
  return sizes;
}

// A reduce-scatter would round its sums to the type that they travel in, so the parts are exchanged and added here.
moe_handle *moe_start_summing(moe_bucket b) {
  const int64_t *sizes = part_sizes(b);
  if (!sizes) return NULL;
  int64_t total = sizes[part_count(b)];
  moe_collective sum = {MOE_ALL_REDUCE, .purpose = "a bucket of gradients", .background = true, .in_place = true};
  if (is_sharded(b) || b.dtype != MOE_FLOAT32) {
    sum.kind = MOE_ALL_TO_ALL;
    sum.in_place = false;
    sum.send_sizes = is_sharded(b) ? sizes : even_sizes(total, b.group->size);
  }
  return moe_collective_start(b.group, sum, pack_gradients(b, total));
}

static moe_tensor *sum_of_parts(moe_tensor *arrived, int count) {
  if (moe_failed()) return NULL;
  int64_t size = moe_count(arrived) / count;
  return moe_sum(moe_to_dtype(moe_view(arrived, MOE_SHAPE(count, size)), MOE_FLOAT32), 1u, false);
}

// The second half of an all-reduce in bfloat16. Every rank gets the same rounded sums.
static moe_tensor *gather_sums(moe_bucket b, moe_tensor *own) {
  const int64_t *sizes = part_sizes(b);
  if (!sizes) return NULL;
  moe_tensor *sums =
      moe_all_gather(b.group, moe_to_dtype(own, b.dtype), even_sizes(*sizes, b.group->size), "summed gradients");
  return moe_to_dtype(sums, MOE_FLOAT32);
}

moe_tensor **moe_finish_summing(moe_bucket b, moe_handle *handle) {
  moe_tensor *buffer = moe_detach(moe_collective_wait(handle));
  if (is_sharded(b) || b.dtype != MOE_FLOAT32) buffer = sum_of_parts(buffer, b.group->size);
  if (!is_sharded(b) && b.dtype != MOE_FLOAT32) buffer = gather_sums(b, buffer);
  moe_tensor **sums = moe_temporary((size_t)b.count, sizeof(moe_tensor *));
  int64_t at = 0;
  for (int i = 0; sums && i < b.count; at += slot_size(b, i++, b.group->rank)) {
    sums[i] = moe_narrow(buffer, 0, at, moe_shard_range(b.members[i], b.group->rank).count);
    if (!is_sharded(b)) sums[i] = moe_view(sums[i], b.members[i].leaf->shape);
  }
  return moe_failed() ? NULL : sums;
}

// ---- Values

static moe_tensor *shard_of_values(moe_sharded_leaf member, int rank) {
  return moe_elements_of(member.leaf, moe_shard_range(member, rank));
}

static moe_tensor *pack_values(moe_bucket b, int64_t size) {
  int rank = b.group->rank;
  if (b.count == 1) return shard_of_values(*b.members, rank);
  moe_tensor *buffer = moe_zeros(MOE_SHAPE(size), b.dtype, b.members->leaf->device);
  int64_t at = 0;
  for (int i = 0; i < b.count; at += slot_size(b, i++, rank)) {
    int64_t count = moe_shard_range(b.members[i], rank).count;
    if (count > 0) moe_copy(moe_narrow(buffer, 0, at, count), shard_of_values(b.members[i], rank));
  }
  return buffer;
}

moe_handle *moe_start_gathering(moe_bucket b) {
  const int64_t *sizes = part_sizes(b);
  if (!sizes) return NULL;
  moe_collective gather = {MOE_ALL_GATHER, .receive_sizes = sizes, .purpose = "a bucket of parameters",
                           .background = true};
  return moe_collective_start(b.group, gather, pack_values(b, sizes[b.group->rank]));
}

void moe_finish_gathering(moe_bucket b, moe_handle *handle) {
  moe_tensor *buffer = moe_collective_wait(handle);
  int64_t at = 0;
  for (int rank = 0; rank < b.group->size && !moe_failed(); rank++)
    for (int i = 0; i < b.count; at += slot_size(b, i++, rank)) {
      int64_t count = moe_shard_range(b.members[i], rank).count;
      if (count > 0 && rank != b.group->rank)
        moe_copy(shard_of_values(b.members[i], rank), moe_narrow(buffer, 0, at, count));
    }
}
