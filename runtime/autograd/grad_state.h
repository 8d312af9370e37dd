// Autograd's bookkeeping for a leaf, or for a result whose gradient is watched. Most tensors never get any.
#pragma once
#include "core/tensor.h"
#include "moe/autograd.h"

typedef struct moe_grad_state {
  moe_object object;
  bool gets_sparse_grad;  // It has been used by an operation whose gradient is a list of rows.
  bool has_distinct_ids;  // Only for the ids of such a list: no id but -1 comes twice.

  // Only for a reduced gradient that is this rank's shard of the whole, as a vector: the bounds of all the shards, and
  // the first element of this one.
  moe_tensor *shard_bounds;
  int64_t shard_first;

  // 0 while the gradient is this rank's own. Once it has been averaged between ranks, the factor that turns it back
  // into this rank's contribution.
  float local_scale;
  float assigned_scale;   // From a reduction to the next step or backward pass: the `local_scale` of a gradient set by
                          // hand.
  bool is_assigned;       // The gradient has been set by hand since the last reduction.
  bool is_from_backward;  // A backward pass has added to the gradient since it was last read, set or reduced.

  moe_grad_hook *hook;
  void *hook_context;
  moe_tensor *arriving;  // For a leaf with a hook: the running backward pass's gradient so far.
  bool retains_grad;     // For a result: whether its gradients are added up in `retained`.
  moe_tensor *retained;

  int set_aside_by;  // The depth of the innermost moe_gradients that has taken the gradient out, or 0.
  bool is_unwanted;  // That call does not ask for this parameter's gradient.

  int pending_nodes;  // The nodes of the running backward pass that have yet to add to the gradient.
  bool is_ready;      // Set when `pending_nodes` reaches 0, and cleared by whoever watches the leaves.
  int ready_after;    // 1 + the collectives that the watched backward pass runs before the gradient is ready.

  bool is_accumulating;  // The running accumulation has taken the earlier gradient out, and will add it back.
  bool is_captured;      // The running capture has listed the leaf.
  float captured_scale;  // Its `local_scale` at that moment.
} moe_grad_state;

bool moe_has_grad_hook(const moe_tensor *tensor);

// NULL unless the leaf holds only a shard of its gradient.
moe_tensor *moe_grad_bounds(const moe_tensor *leaf);

// Made on first use. If that fails, or something has failed before, the result is a throwaway one.
moe_grad_state *moe_grad_state_of(moe_tensor *leaf);
