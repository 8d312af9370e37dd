// Leaves' gradients, as the backward pass uses them.
#pragma once
#include "autograd/grad_state.h"

moe_tensor *moe_densify(moe_shape shape, moe_tensor *ids, moe_tensor *rows);

// Called for each leaf of a backward pass, before anything is added to it.
void moe_reach_leaf(moe_tensor *leaf);

// `ids` is NULL for a dense gradient.
void moe_add_to_leaf(moe_tensor *leaf, moe_tensor *grad, moe_tensor *ids);

// Called when a backward pass has nothing more for the leaf. It runs the leaf's hook.
void moe_finish_leaf(moe_tensor *leaf);

// Runs a tensor's hook, if it has one.
moe_tensor *moe_hooked_grad(const moe_grad_state *state, moe_tensor *grad);

// A stretch in which backward passes start from no gradients, and after which the earlier ones are back.
typedef struct moe_isolation {
  struct moe_isolation *outer;
  int depth;
  struct set_aside *list;
} moe_isolation;

// Of the parameters, only those among `wanted` get a gradient.
void moe_begin_isolation(moe_isolation *own, moe_tensor *const *wanted, int count);
void moe_end_isolation(moe_isolation *own);
