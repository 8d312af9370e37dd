#include "autograd/grad_state.h"

#include "core/capture.h"

static void destroy_state(void *object) {
  moe_grad_state *state = object;
  moe_release(state->hook_context);
  moe_release(state->arriving);
  moe_release(state->retained);
  moe_release(state->shard_bounds);
}

bool moe_has_grad_hook(const moe_tensor *tensor) { return tensor->grad_state && tensor->grad_state->hook_context; }

moe_tensor *moe_grad_bounds(const moe_tensor *leaf) {
  return leaf && leaf->grad && leaf->grad->grad_state ? leaf->grad->grad_state->shard_bounds : NULL;
}

moe_grad_state *moe_grad_state_of(moe_tensor *leaf) {
  static moe_grad_state throwaway;
  if (!leaf->grad_state) leaf->grad_state = moe_retain(moe_object_new(sizeof(moe_grad_state), destroy_state));
  if (leaf->grad_state) return leaf->grad_state;
  throwaway = (moe_grad_state){0};
  return &throwaway;
}

void moe_capture_leaf(moe_tensor *leaf) {
  if (!moe_running_capture) return;
  moe_grad_state *state = moe_grad_state_of(leaf);
  if (!leaf->grad_state || state->is_captured) return;
  state->is_captured = moe_capture_add_leaf(leaf);
  state->captured_scale = state->local_scale;
}
