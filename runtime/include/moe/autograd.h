// Reverse-mode differentiation. An operation whose input needs a gradient records a node; the nodes reachable from a
// result are its tape. Edges point only towards inputs, and saved tensors have no history, so there are no cycles.
#pragma once
#include "moe/tensor.h"

bool moe_grad_enabled(void);
bool moe_set_grad_enabled(bool enabled);  // Returns the old setting.

bool moe_set_requires_grad(moe_tensor *leaf, bool required);

// Runs the tape behind `roots` in reverse order of creation, and adds to the leaves' gradients. `grads`, or one of
// them, may be NULL for a root of one element. Each node releases what it saved as it runs, unless `retain_graph`.
bool moe_backward(moe_tensor *const *roots, moe_tensor *const *grads, int count, bool retain_graph);

// Puts the gradient of `roots` for each of `inputs` into `found`, or NULL where they do not depend on it. No leaf's own
// gradient changes. Unless an input is a leaf, the nodes that are older than all the inputs do not run.
bool moe_gradients(moe_tensor *const *roots, moe_tensor *const *grads, int count, bool retain_graph,
                   moe_tensor *const *inputs, int input_count, moe_tensor **found);

// Has backward passes add up the gradient of a tensor that is no leaf, for moe_grad.
bool moe_retain_grad(moe_tensor *tensor);

// Gets a tensor's whole gradient from one backward pass, and returns the one to use instead.
typedef moe_tensor *moe_grad_hook(void *context, moe_tensor *grad);

// `context` is an object, which is retained. NULL removes the hook.
bool moe_set_grad_hook(moe_tensor *tensor, moe_grad_hook *hook, void *context);

// The backward of `weight` times a loss. Without a weight there is no gradient, but the collectives behind the loss
// still run, and pass on what the other ranks send.
bool moe_backward_weighted(moe_tensor *loss, moe_tensor *weight);

// Has each backward pass call `watcher` before its first node, and whenever a leaf's gradient is complete. NULL ends
// that.
void moe_watch_leaves(void (*watcher)(void *context), void *context);

// What the backward passes between these two add to any leaf is multiplied by `scale` at the end, unless it has been
// reduced between ranks meanwhile. The end also tidies up after a failure.
bool moe_begin_accumulation(void);
bool moe_end_accumulation(moe_tensor *scale);

// A leaf's gradient as a dense tensor, or NULL. A list of rows is added up, and stays dense from then on.
moe_tensor *moe_grad(moe_tensor *leaf);

// NULL clears it. No memory is touched: the next gradient to arrive takes the place. Between a reduction and the next
// step or backward pass, the new gradient is taken to have the scale of a reduced one.
bool moe_set_grad(moe_tensor *leaf, moe_tensor *grad);

// moe_grad refuses a leaf that holds only a shard of its reduced gradient. This gives it a gradient of its own shape
// instead, which counts as this rank's own, and which the next reduction turns into the same result. Returns whether
// there was a shard.
bool moe_unshard_grad(moe_tensor *leaf);

// ---- Activation checkpointing

// moe_backward for a backward function that has recomputed its node's forward pass. Nodes older than that node made
// tensors from outside the pass, which others may use too, so they are left to the enclosing backward pass.
bool moe_backward_recomputed(moe_tensor *const *roots, moe_tensor *const *grads, int count);

// The contents that some tensors had at one time. Nothing is copied until one is changed in place.
typedef struct moe_snapshots moe_snapshots;

moe_snapshots *moe_new_snapshots(void);

// Between these two, moe_snapshot_tensor adds to the list each tensor that existed at the beginning. They may nest.
void moe_begin_snapshots(moe_snapshots *list);
void moe_end_snapshots(void);
void moe_snapshot_tensor(const moe_tensor *tensor);

// The present contents of the same tensors.
moe_snapshots *moe_retake_snapshots(const moe_snapshots *earlier);

// False if a tensor has changed and no copy was made: it is a parameter, or an optimizer or a graph has written it.
bool moe_can_restore_snapshots(const moe_snapshots *list);

// Gives the tensors that were copied their contents and their versions back.
bool moe_restore_snapshots(const moe_snapshots *list);

// ---- Defining an operation

typedef struct moe_node moe_node;

// `grad` is the gradient of the first result. It runs in a scope of its own, with recording off.
typedef void moe_backward_function(moe_node *node, moe_tensor *grad);

// Returns NULL, and leaves the results as they are, unless recording is on and an input needs a gradient. The results
// are new tensors; those that are not floats get no history. An input may be NULL.
moe_node *moe_record(const char *name, moe_backward_function *backward, moe_tensor *result, moe_tensor *const *inputs,
                     int input_count);

// With `always`, the node is recorded whatever its inputs need, and runs even when no gradient reaches it: a
// collective must, or its peers wait for ever.
moe_node *moe_record_many(const char *name, moe_backward_function *backward, moe_tensor *const *results,
                          int result_count, moe_tensor *const *inputs, int input_count, bool always);

// What a node keeps for its backward. These three do nothing for a NULL node.
void moe_save(moe_node *node, moe_tensor *const *tensors, int count);  // Once. Entries may be NULL.
void moe_remember(moe_node *node, const void *settings, size_t bytes);
void moe_keep(moe_node *node, void *object);

moe_tensor *moe_saved(moe_node *node, int index);  // Fails if it has been changed in place.
bool moe_has_saved(const moe_node *node);
const void *moe_remembered(const moe_node *node);
void *moe_kept(const moe_node *node);

int moe_input_count(const moe_node *node);
int moe_result_count(const moe_node *node);
moe_tensor *moe_result_grad(const moe_node *node, int index);  // Zeros if none has arrived.
bool moe_wants(const moe_node *node, int input);
moe_shape moe_input_shape(const moe_node *node, int input);  // Only for an input that is wanted.

// Gives an input its gradient, which is first summed over broadcast dimensions and converted to the input's type.
void moe_send(moe_node *node, int input, moe_tensor *grad);

// The same for a gradient that is zero outside the rows `ids`, int64 [n], in which -1 is no row. A leaf keeps it as a
// list, so the ids must never change.
void moe_send_rows(moe_node *node, int input, moe_tensor *ids, moe_tensor *rows);

// If the input is a leaf that has a dense gradient: that gradient, for a kernel to add to instead of sending.
moe_tensor *moe_grad_so_far(const moe_node *node, int input);
