// The backward pass: ordering the tape, and carrying gradients along its edges.
#include <stdio.h>
#include <stdlib.h>

#include "autograd/node.h"
#include "ops/internal.h"
#include "ops/leaves.h"

// ---- Edges

static void add_to_result(moe_result_slot *slot, moe_tensor *grad) {
  moe_tensor *sum = grad;
  if (slot->grad && moe_is_sole_owner(slot->grad))
    sum = moe_update(MOE_MAP_ADD, slot->grad, grad);
  else if (slot->grad)
    sum = moe_is_sole_owner(grad) ? moe_update(MOE_MAP_ADD, grad, slot->grad) : moe_add(slot->grad, grad);
  moe_assign(&slot->grad, sum);
}

static void post(moe_edge *edge, moe_tensor *grad) {
  const moe_tensor *leaf = edge->leaf;
  moe_result_slot to = edge->node ? edge->node->results[edge->output]
                                  : (moe_result_slot){leaf->shape, MOE_FLOAT32, .device = leaf->device};
  moe_assign(&edge->sent, moe_to_device(moe_sum_to_shape(grad, to.shape, to.dtype), to.device));
}

void moe_send(moe_node *node, int input, moe_tensor *grad) {
  if (moe_wants(node, input)) post(&node->inputs[input], grad);
}

void moe_send_rows(moe_node *node, int input, moe_tensor *ids, moe_tensor *rows) {
  if (!moe_wants(node, input)) return;
  moe_edge *edge = &node->inputs[input];
  if (edge->node || moe_has_grad_hook(edge->leaf) || moe_compute_device(edge->leaf) != rows->device) {
    post(edge, moe_densify(moe_input_shape(node, input), ids, rows));
    return;
  }
  moe_assign(&edge->sent, moe_to_dtype(rows, MOE_FLOAT32));
  moe_assign(&edge->sent_ids, ids);
}

static void deliver(moe_edge *edge) {
  moe_scope scope = moe_scope_open();
  if (edge->sent && !moe_failed()) {
    if (edge->leaf)
      moe_add_to_leaf(edge->leaf, edge->sent, edge->sent_ids);
    else
      add_to_result(&edge->node->results[edge->output], edge->sent);
  }
  moe_assign(&edge->sent, NULL);
  moe_assign(&edge->sent_ids, NULL);
  moe_scope_close(scope);
}

moe_tensor *moe_grad_so_far(const moe_node *node, int input) {
  moe_tensor *leaf = node->inputs[input].leaf;
  if (!moe_wants(node, input) || !leaf || !leaf->grad || leaf->grad_ids || leaf->device != node->results[0].device ||
      moe_has_grad_hook(leaf))
    return NULL;
  moe_make_grad_local(leaf);
  leaf->grad->storage->version++;
  return leaf->grad;
}

moe_tensor *moe_result_grad(const moe_node *node, int index) {
  const moe_result_slot *slot = &node->results[index];
  return slot->grad ? slot->grad : moe_zeros(slot->shape, slot->dtype, slot->device);
}

// ---- The tape

typedef struct tape {
  moe_node **nodes;
  size_t count, room;
  size_t expanded, started;  // How many nodes have had their inputs scheduled, and how many have begun to run.
  struct tape *enclosing;    // For a recomputed forward pass: the tape whose running node it belongs to.
} tape;

static tape *running_tape;

// Nodes up to this one in the order of creation do not run. It is the last whose results get their whole gradients.
static uint64_t last_skipped;

// A recomputed pass owns only nodes that are newer than the node that it recomputes.
static tape *owner_of(tape *t, const moe_node *node) {
  while (t->enclosing && node->sequence < t->enclosing->nodes[t->enclosing->started - 1]->sequence) t = t->enclosing;
  return t;
}

static int inputs_to_reach(const moe_node *node) { return node->sequence > last_skipped ? node->input_count : 0; }

// A node that an enclosing pass has scheduled is left to it: this pass only adds to its gradient.
static void schedule(tape *t, moe_node *node) {
  if (!node || node->scheduled ||
      !MOE_CHECK(!node->is_released || node->sequence <= last_skipped,
                 "%s has released what it saved in an earlier backward; give that one retain_graph", node->name))
    return;
  t = owner_of(t, node);
  if (t->count == t->room) {
    moe_node **larger = realloc(t->nodes, (2 * t->room + 256) * sizeof(moe_node *));
    if (!larger) {
      moe_fail(MOE_OUT_OF_MEMORY, "out of host memory");
      return;
    }
    t->room = 2 * t->room + 256;
    t->nodes = larger;
  }
  node->scheduled = true;
  t->nodes[t->count++] = moe_retain(node);
  for (const moe_edge *edge = node->inputs; edge < node->inputs + inputs_to_reach(node); edge++) {
    if (edge->leaf) moe_grad_state_of(edge->leaf)->pending_nodes++;
    if (edge->leaf) moe_reach_leaf(edge->leaf);
  }
}

static void (*watcher)(void *context);
static void *watcher_context;

void moe_watch_leaves(void (*new_watcher)(void *context), void *context) {
  watcher = new_watcher;
  watcher_context = context;
}

static void show_watcher(const tape *t) {
  int collectives = 0;
  for (size_t i = 0; i < t->count; i++) {
    collectives += t->nodes[i]->always;
    for (const moe_edge *edge = t->nodes[i]->inputs; edge < t->nodes[i]->inputs + t->nodes[i]->input_count; edge++)
      if (edge->leaf) moe_grad_state_of(edge->leaf)->ready_after = 1 + collectives;
  }
  watcher(watcher_context);
}

static void count_down(moe_tensor *leaf) {
  if (!leaf || --moe_grad_state_of(leaf)->pending_nodes > 0) return;
  moe_finish_leaf(leaf);
  moe_grad_state_of(leaf)->is_ready = true;
  if (watcher) watcher(watcher_context);
}

static int newest_first(const void *left, const void *right) {
  uint64_t a = (*(moe_node *const *)left)->sequence, b = (*(moe_node *const *)right)->sequence;
  return (a < b) - (a > b);
}

// Schedules all that lies behind the newly scheduled nodes, and puts those that have yet to run in order.
static void expand(tape *t) {
  if (t->expanded == t->count) return;
  for (; t->expanded < t->count; t->expanded++)
    for (int i = 0; i < inputs_to_reach(t->nodes[t->expanded]); i++) schedule(t, t->nodes[t->expanded]->inputs[i].node);
  qsort(t->nodes + t->started, t->count - t->started, sizeof(moe_node *), newest_first);
}

static void show_to_watchers(moe_result_slot *slot) {
  if (!slot->state || !slot->grad || moe_failed()) return;
  moe_scope scope = moe_scope_open();
  moe_grad_state *state = slot->state;
  moe_assign(&slot->grad, moe_hooked_grad(state, slot->grad));
  if (state->retains_grad && !moe_failed())
    moe_assign(&state->retained, state->retained ? moe_add(state->retained, slot->grad) : moe_clone(slot->grad));
  moe_scope_close(scope);
}

// After a failure this only tidies up.
static void run_node(moe_node *node, bool retain_graph) {
  for (int i = 0; i < node->result_count && node->sequence >= last_skipped; i++) show_to_watchers(&node->results[i]);
  bool due = node->always;
  for (int i = 0; i < node->result_count; i++) due = due || node->results[i].grad;
  if (!moe_failed() && node->sequence > last_skipped) {
    moe_scope scope = moe_scope_open();
    int depth = moe_enter(node->name, true);
    moe_tensor *grad = due ? moe_result_grad(node, 0) : NULL;
    if (grad) node->backward(node, grad);
    moe_leave(depth);
    moe_scope_close(scope);
    if (moe_failed())
      moe_blame(node->name);
    else if (!retain_graph)
      moe_release_saved(node);
  }
  // With these gone, a gradient that was passed on unchanged has one owner again and can be added to in place.
  for (int i = 0; i < node->result_count; i++) moe_assign(&node->results[i].grad, NULL);
  for (int i = 0; i < node->input_count; i++) deliver(&node->inputs[i]);
  for (int i = 0; i < inputs_to_reach(node); i++) count_down(node->inputs[i].leaf);
  node->scheduled = false;
  moe_release(node);
}

static bool check_root(moe_tensor *root, moe_tensor *grad) {
  return MOE_CHECK(root->requires_grad,
                   "the tensor does not require a gradient: none of its inputs did, or it was "
                   "computed under no_grad") &&
         MOE_CHECK(grad || moe_count(root) == 1,
                   "a tensor of shape %s needs an explicit gradient; only one of a "
                   "single element does not",
                   moe_shape_text(root->shape)) &&
         moe_check_shape_is(grad, root->shape, "the gradient") && moe_check_float(grad, "the gradient") &&
         moe_check_same_device(MOE_LIST(root, grad));
}

static void seed(moe_tensor *root, moe_tensor *grad) {
  moe_edge edge = {.leaf = root->node ? NULL : root, .node = root->node, .output = root->output};
  if (edge.leaf) moe_reach_leaf(root);
  moe_scope scope = moe_scope_open();
  post(&edge, grad ? moe_detach(grad) : moe_full(root->shape, moe_number(1), root->dtype, root->device));
  moe_scope_close(scope);
  deliver(&edge);
  if (edge.leaf && moe_grad_state_of(root)->pending_nodes == 0) moe_finish_leaf(root);
}

static bool run_tape(moe_tensor *const *roots, moe_tensor *const *grads, int count, bool retain_graph, bool seeded,
                     tape *enclosing) {
  tape t = {.enclosing = enclosing}, *outer = running_tape;
  for (int i = 0; i < count && !moe_failed(); i++)
    if (check_root(roots[i], grads ? grads[i] : NULL)) schedule(&t, roots[i]->node);
  for (tape *each = &t; each; each = each->enclosing) expand(each);

  bool was_recording = moe_set_grad_enabled(false);
  if (watcher) show_watcher(&t);
  for (int i = 0; seeded && i < count && !moe_failed(); i++) seed(roots[i], grads ? grads[i] : NULL);
  running_tape = &t;
  while (t.started < t.count) run_node(t.nodes[t.started++], retain_graph);
  running_tape = outer;
  free(t.nodes);
  moe_set_grad_enabled(was_recording);
  return !moe_failed();
}

bool moe_backward(moe_tensor *const *roots, moe_tensor *const *grads, int count, bool retain_graph) {
  return run_tape(roots, grads, count, retain_graph, true, NULL);
}

bool moe_gradients(moe_tensor *const *roots, moe_tensor *const *grads, int count, bool retain_graph,
                   moe_tensor *const *inputs, int input_count, moe_tensor **found) {
  uint64_t oldest = UINT64_MAX, outer_skipped = last_skipped;
  for (int i = 0; i < input_count && MOE_CHECK(inputs[i]->requires_grad, "input %d does not require a gradient", i + 1);
       i++) {
    uint64_t sequence = inputs[i]->node ? inputs[i]->node->sequence : 0;
    oldest = sequence < oldest ? sequence : oldest;
  }
  if (moe_failed()) return false;
  void (*outer_watcher)(void *) = watcher;
  moe_isolation isolation;
  moe_begin_isolation(&isolation, inputs, input_count);
  watcher = NULL;
  last_skipped = oldest;
  run_tape(roots, grads, count, retain_graph, true, NULL);
  last_skipped = outer_skipped;
  watcher = outer_watcher;
  for (int i = 0; i < input_count && !moe_failed(); i++) {
    moe_tensor *grad = moe_grad(inputs[i]);
    found[i] = grad ? moe_detach(grad) : NULL;
  }
  moe_end_isolation(&isolation);
  return !moe_failed();
}

bool moe_backward_recomputed(moe_tensor *const *roots, moe_tensor *const *grads, int count) {
  return run_tape(roots, grads, count, false, true, running_tape);
}

bool moe_backward_weighted(moe_tensor *loss, moe_tensor *weight) {
  if (moe_failed() || (!weight && !loss->requires_grad)) return !moe_failed();
  return run_tape(&loss, &weight, 1, false, weight != NULL, NULL);
}
