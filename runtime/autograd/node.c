#include "autograd/node.h"

#include <stdlib.h>
#include <string.h>

#include "moe/graph.h"

static bool recording = true;

bool moe_grad_enabled(void) { return recording; }

bool moe_set_grad_enabled(bool enabled) {
  bool before = recording;
  recording = enabled;
  return before;
}

bool moe_set_requires_grad(moe_tensor *leaf, bool required) {
  if (!MOE_CHECK(!leaf->node || required, "only a leaf can stop requiring a gradient; use :detach()") ||
      (required && !(moe_check_float(leaf, "a tensor that requires a gradient") && moe_check_readable(leaf))))
    return false;
  leaf->requires_grad = required;
  return true;
}

// The state through which the backward pass finds what watches a tensor's gradient.
static moe_grad_state *watched_state(moe_tensor *tensor) {
  if (!MOE_CHECK(tensor->requires_grad, "the tensor does not require a gradient")) return NULL;
  moe_grad_state *state = moe_grad_state_of(tensor);
  if (moe_failed()) return NULL;
  if (tensor->node) moe_assign(&tensor->node->results[tensor->output].state, state);
  return state;
}

bool moe_retain_grad(moe_tensor *tensor) {
  moe_grad_state *state = watched_state(tensor);
  if (state) state->retains_grad = tensor->node != NULL;
  return state;
}

bool moe_set_grad_hook(moe_tensor *tensor, moe_grad_hook *hook, void *context) {
  if (!MOE_CHECK(!moe_cache_device(tensor), "a cached table's gradient is a list of rows, and takes no hook"))
    return false;
  moe_grad_state *state = context ? watched_state(tensor) : moe_grad_state_of(tensor);
  if (moe_failed()) return false;
  state->hook = hook;
  moe_assign(&state->hook_context, context);
  return true;
}

void moe_release_saved(moe_node *node) {
  node->is_released = node->is_released || node->saved || node->kept;
  for (int i = 0; node->saved && i < node->saved_count; i++) moe_release(node->saved[i].tensor);
  free(node->saved);
  node->saved = NULL;
  node->saved_count = 0;
  moe_assign(&node->kept, NULL);
  // A hook often refers to its own tensor, and so to this node.
  for (int i = 0; i < node->result_count; i++)
    if (node->results[i].state) moe_assign(&node->results[i].state->hook_context, NULL);
}

static void destroy_node(void *object) {
  moe_node *node = object;
  moe_release_saved(node);
  for (int i = 0; i < node->result_count; i++) moe_release(node->results[i].state);
  for (int i = 0; i < node->input_count; i++) {
    moe_release(node->inputs[i].leaf);
    moe_release(node->inputs[i].node);
  }
  free(node->settings);
}

moe_node *moe_record_many(const char *name, moe_backward_function *backward, moe_tensor *const *results,
                          int result_count, moe_tensor *const *inputs, int input_count, bool always) {
  static uint64_t sequence;
  if (moe_failed() || !recording) return NULL;
  bool needed = always;
  for (int i = 0; i < input_count; i++) {
    moe_tensor *input = inputs[i];
    needed = needed || (input && input->requires_grad);
    if (input && !input->node && (input->requires_grad || input->placement)) moe_capture_leaf(input);
  }
  if (!needed) return NULL;
  // The backward pass counts its way through these even after a failure, so it must find them there.
  for (int i = 0; i < input_count; i++)
    if (inputs[i] && inputs[i]->requires_grad && !inputs[i]->node) moe_grad_state_of(inputs[i]);

  size_t bytes =
      sizeof(moe_node) + (size_t)input_count * sizeof(moe_edge) + (size_t)result_count * sizeof(moe_result_slot);
  moe_node *node = moe_object_new(bytes, destroy_node);
  if (!node) return NULL;
  node->name = name;
  node->backward = backward;
  node->sequence = ++sequence;
  node->always = always;
  node->input_count = input_count;
  node->result_count = result_count;
  node->inputs = (moe_edge *)(node + 1);
  node->results = (moe_result_slot *)(node->inputs + input_count);
  for (int i = 0; i < input_count; i++) {
    moe_tensor *input = inputs[i];
    if (input && input->node)
      node->inputs[i] = (moe_edge){.node = moe_retain(input->node), .output = input->output};
    else if (input && input->requires_grad)
      node->inputs[i].leaf = moe_retain(input);
  }
  for (int i = 0; i < result_count; i++) {
    moe_tensor *result = results[i];
    node->results[i] = (moe_result_slot){.shape = result->shape, .dtype = result->dtype, .device = result->device};
    if (!moe_dtype_is_float(result->dtype)) continue;
    result->requires_grad = true;
    result->node = moe_retain(node);
    result->output = i;
  }
  return node;
}

moe_node *moe_record(const char *name, moe_backward_function *backward, moe_tensor *result, moe_tensor *const *inputs,
                     int input_count) {
  if (moe_failed() || !moe_dtype_is_float(result->dtype)) return NULL;
  return moe_record_many(name, backward, &result, 1, inputs, input_count, false);
}

static void *allocate(size_t bytes) {
  void *memory = calloc(1, bytes);
  if (!memory) moe_fail(MOE_OUT_OF_MEMORY, "out of host memory");
  return memory;
}

void moe_save(moe_node *node, moe_tensor *const *tensors, int count) {
  if (!node || !(node->saved = allocate((size_t)count * sizeof *node->saved))) return;
  node->saved_count = count;
  for (int i = 0; i < count; i++)
    if (tensors[i]) node->saved[i] = (moe_saved_slot){moe_retain(moe_detach(tensors[i])), moe_version(tensors[i])};
}

void moe_remember(moe_node *node, const void *settings, size_t bytes) {
  if (node && (node->settings = allocate(bytes))) memcpy(node->settings, settings, bytes);
}

void moe_keep(moe_node *node, void *object) {
  if (node) moe_assign(&node->kept, object);
}

moe_tensor *moe_saved(moe_node *node, int index) {
  moe_saved_slot slot = node->saved[index];
  bool intact = MOE_CHECK(!slot.tensor || moe_version(slot.tensor) == slot.version,
                          "a tensor of shape %s that it saved has been changed in place since",
                          moe_shape_text(slot.tensor->shape));
  return intact ? slot.tensor : NULL;
}

bool moe_has_saved(const moe_node *node) { return node->saved != NULL; }
const void *moe_remembered(const moe_node *node) { return node->settings; }
void *moe_kept(const moe_node *node) { return node->kept; }
int moe_input_count(const moe_node *node) { return node->input_count; }
int moe_result_count(const moe_node *node) { return node->result_count; }

bool moe_wants(const moe_node *node, int input) {
  const moe_edge *edge = &node->inputs[input];
  return !moe_failed() &&
         (edge->node || (edge->leaf && edge->leaf->requires_grad && !edge->leaf->grad_state->is_unwanted));
}

moe_shape moe_input_shape(const moe_node *node, int input) {
  const moe_edge *edge = &node->inputs[input];
  return edge->leaf ? edge->leaf->shape : edge->node->results[edge->output].shape;
}
