// What the operations share. Nothing here records a gradient unless it says so.
#pragma once
#include "autograd/grad_state.h"
#include "moe/autograd.h"
#include "moe/graph.h"
#include "moe/ops.h"
#include "moe/registry.h"

// MOE_LAUNCH, unless `tensor` is empty: the kernel might still walk its 2^40 rows of nothing.
#define MOE_LAUNCH_OVER(tensor, kernel, args) \
  (!moe_failed() && (moe_count(tensor) == 0 || MOE_LAUNCH((tensor)->device, kernel, args)))

// Runs the elementwise kernel. The inputs broadcast to `out`, and already have the types that the kernel wants.
moe_tensor *moe_map(moe_map_op op, moe_tensor *out, moe_tensor *const *inputs, int count);

// A new contiguous tensor.
moe_tensor *moe_copy_as(moe_tensor *x, moe_dtype dtype);

// Contiguous, of the given type and without history, copied only if need be. NULL stays NULL.
moe_tensor *moe_plain(moe_tensor *x, moe_dtype dtype);

// The same in the tensor's own type.
moe_tensor *moe_packed(moe_tensor *x);

// Undoes broadcasting.
moe_tensor *moe_sum_to_shape(moe_tensor *x, moe_shape shape, moe_dtype dtype);

// Views or copies `x` [..., n] as [rows, n].
moe_tensor *moe_as_rows(moe_tensor *x);

// The slices `ids` [n] of a contiguous table along `dim`: read, or added to in place.
moe_tensor *moe_take_rows(moe_tensor *table, int dim, moe_tensor *ids, moe_fault_kind fault);
bool moe_add_rows(moe_tensor *table, int dim, moe_tensor *ids, moe_tensor *rows, moe_fault_kind fault);

// Replaces a leaf's gradient with one that shares its memory with nothing else. `ids` is NULL for a dense one.
void moe_hold_grad(moe_tensor *leaf, moe_tensor *grad, moe_tensor *ids);

// Marks a result as unreduced if one of its operands is (see moe_storage).
void moe_inherit_unreduced(moe_tensor *out, moe_tensor *const *inputs, int count);

// Undoes the reduction of a gradient between ranks, so that this rank's own may be added to it.
void moe_make_grad_local(moe_tensor *leaf);

// The backward function of whatever picks elements by index. The node saves the indices and remembers the dimension.
void moe_gather_backward(moe_node *node, moe_tensor *grad);

// moe_linear, recorded, where a float32 weight may also meet a bfloat16 `x`. The result has the weight's type.
moe_tensor *moe_linear_mixed(moe_tensor *x, moe_tensor *weight, moe_tensor *bias);

// Describes [batch, heads, positions, head_dim] to a kernel, copying only if the last stride is not 1.
moe_heads moe_heads_of(moe_tensor *x);

// Such a tensor, stored as [batch, positions, heads, head_dim], so that joining the heads afterwards copies nothing.
moe_tensor *moe_empty_heads(const moe_tensor *like);

// Checks a rate, and draws a key for it. NULL, without a failure, for a rate of 0.
moe_tensor *moe_dropout_key(double rate, moe_device *device);

static inline moe_dropout_mask moe_mask_of(const moe_tensor *key, double rate) {
  return (moe_dropout_mask){moe_data(key), (float)rate};
}
