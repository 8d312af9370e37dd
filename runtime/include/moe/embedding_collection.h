// Many embedding tables as one: tables that share a cache, and the ids of keyed, ragged features.
#pragma once
#include "moe/embedding.h"

// ---- Stacks
//
// A stack is a cached table whose rows are those of several tables of one width, end to end. One look-up and one cache
// serve them all, and each is a parameter of its own, with its own gradient and optimizer's state.

// The parameter over the rows from `first_row` on, which are zeros so far. It holds `length` positions of its
// placement's dimension, drawn between -bound and bound. Make a stack's tables in the order of their rows, and before
// any optimizer's state.
moe_tensor *moe_stacked_table_new(moe_tensor *stack, int64_t first_row, moe_placement placement, int64_t length,
                                  float bound);

// The bags of some batches, end to end. Within a batch they come feature after feature.
typedef struct {
  moe_lookup *lookup;
  moe_tensor *bounds, *weights;  // As for moe_embedding_bag.
  int64_t features;
  const int64_t *batch_sizes;  // In examples.
  int batch_count;
} moe_stack_call;

// The sums of each example's bags, side by side: [examples, features * width]. The gradients go to `tables`, as lists
// of rows. A table that is in no stack may be its own.
moe_tensor *moe_stacked_bags(moe_tensor *stack, moe_tensor *const *tables, int count, moe_stack_call call);

// The part of a stack's look-up that lies in one table. It serves moe_lookup_rows and moe_scale_rows of the stack.
moe_lookup *moe_lookup_in_table(moe_tensor *stack, moe_tensor *table, moe_lookup *lookup);

// ---- Features, which are on the CPU

// int64 [n + 1]: 0, and then the running sums of n integers.
moe_tensor *moe_offsets_of(moe_tensor *lengths);

typedef struct {
  moe_tensor *ids;      // Key after key, and within a key example after example.
  moe_tensor *offsets;  // [keys * examples + 1]
  int64_t examples;
} moe_features;

// A feature, and the rows of its table that are wanted.
typedef struct {
  const char *name;      // For messages.
  int64_t key;           // Its position among the features.
  int64_t limit;         // The rows of the whole table. Any other id is an error.
  int64_t first, count;  // The ids to keep.
  int64_t first_row;     // What id `first` becomes.
  int64_t padding;       // An id to leave out, or -1.
  bool mean;
} moe_feature_slice;

// A bag for each slice and example, slice after slice.
typedef struct {
  moe_tensor *rows;       // int64 [kept]
  moe_tensor *lengths;    // int64 [slices * examples]
  moe_tensor *positions;  // int64 [kept]: where each entry was among the ids. NULL unless asked for.
  moe_tensor *shares;     // float32 [kept]: 1, or for a mean 1 / the size of the whole bag. NULL if there is no mean.
} moe_sliced_features;

moe_sliced_features moe_slice_features(moe_features features, const moe_feature_slice *slices, int count,
                                       bool with_positions);
