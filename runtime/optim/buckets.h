// A bucket is several leaves whose gradients, or values, travel between their replicas in one collective.
#pragma once
#include "moe/optimizer.h"

typedef struct {
  moe_group *group;
  const moe_sharded_leaf *members;  // Either all have bounds, or none has.
  int count;
  moe_dtype dtype;  // In which it travels.
} moe_bucket;

// How many buckets are under way before the oldest is waited for. Each holds twice its size meanwhile.
enum { MOE_BUCKETS_IN_FLIGHT = 2 };

// The elements that a leaf takes in a bucket that is not sharded.
int64_t moe_slot_size(const moe_tensor *leaf);

// A member without a dense gradient adds zeros.
moe_handle *moe_start_summing(moe_bucket bucket);

// Each member's float32 sum: in its shape, or for one with bounds this rank's shard as a vector.
moe_tensor **moe_finish_summing(moe_bucket bucket, moe_handle *handle);

// Each replica's shard of the members' values goes to all the others.
moe_handle *moe_start_gathering(moe_bucket bucket);
void moe_finish_gathering(moe_bucket bucket, moe_handle *handle);
