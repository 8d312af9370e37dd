// The tape's nodes, shared by recording (node.c) and the backward pass (backward.c).
#pragma once
#include "autograd/grad_state.h"
#include "moe/autograd.h"

// Leads to a leaf, to a result of another node, or nowhere.
typedef struct {
  moe_tensor *leaf;
  moe_node *node;
  int output;
  moe_tensor *sent, *sent_ids;  // Waiting for the backward function's temporaries to go.
} moe_edge;

typedef struct {
  moe_shape shape;
  moe_dtype dtype;
  moe_device *device;
  moe_tensor *grad;       // The sum so far, during a backward pass.
  moe_grad_state *state;  // The result's own, if its gradient is watched.
} moe_result_slot;

typedef struct {
  moe_tensor *tensor;
  uint64_t version;
} moe_saved_slot;

struct moe_node {
  moe_object object;
  const char *name;
  moe_backward_function *backward;
  uint64_t sequence;
  bool always, scheduled, is_released;
  int input_count, result_count, saved_count;
  moe_edge *inputs;
  moe_result_slot *results;
  moe_saved_slot *saved;
  void *settings, *kept;
};

// Releases what the node saved, after which it cannot run again.
void moe_release_saved(moe_node *node);
