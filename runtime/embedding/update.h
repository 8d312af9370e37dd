// What an optimizer's step needs of tables.
#pragma once
#include "moe/embedding.h"
#include "moe/optimizer.h"

// Adds up the rows of a leaf's gradient that share an id. On a GPU a plain table's list keeps its length, so that
// nothing waits: what is left over has id -1.
bool moe_merge_grad_rows(moe_tensor *leaf);

// Call before a step's moe_begin_update. The tables of a stack share a cache, so their gradients' rows must be brought
// in together, or a later table's would evict an earlier one's.
bool moe_gather_stacked_rows(const moe_parameter_group *groups, int group_count);

// A parameter and its state as kernels see them: for a cached table, its cache.
typedef struct {
  moe_tensor *leaf;
  moe_optimized tensors;
  moe_tensor *rows;  // For a gradient that is a list, the row of `tensors` that each of its rows goes to, or -1.
} moe_update_target;

// Merges the gradient, brings its rows into the cache if there is one, and notes that they are about to change.
moe_update_target moe_begin_update(moe_optimized state);
