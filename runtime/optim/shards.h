// The shard of a parameter that one of its replicas updates. See moe_sharded_leaf.
#pragma once
#include "moe/optimizer.h"

typedef struct {
  int64_t first, count;
} moe_range;

// Whether the bounds, if there are any, suit the leaf and its replicas.
bool moe_check_bounds(moe_sharded_leaf sharded);

// Without bounds, all the elements.
moe_range moe_shard_range(moe_sharded_leaf sharded, int rank);

// A view of a contiguous tensor, as a vector with no history.
moe_tensor *moe_elements_of(const moe_tensor *tensor, moe_range range);

// Rows of a matrix as rows of this rank's shard of it, or -1 for those of another's.
moe_tensor *moe_rows_in_shard(moe_sharded_leaf sharded, moe_tensor *ids);
