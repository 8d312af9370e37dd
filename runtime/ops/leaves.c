// Leaves' gradients: holding them, adding to them, and setting them aside for a while.
#include "ops/leaves.h"

#include "ops/internal.h"

moe_tensor *moe_densify(moe_shape shape, moe_tensor *ids, moe_tensor *rows) {
  if (moe_failed()) return NULL;
  moe_tensor *dense = moe_zeros(shape, MOE_FLOAT32, rows->device);
  return moe_add_rows(dense, 0, ids, rows, MOE_FAULT_NONE) ? dense : NULL;
}

void moe_hold_grad(moe_tensor *leaf, moe_tensor *grad, moe_tensor *ids) {
  if (moe_failed()) return;
  moe_capture_leaf(leaf);
  moe_assign(&leaf->grad, grad);
  moe_assign(&leaf->grad_ids, ids);
}

moe_tensor *moe_grad(moe_tensor *leaf) {
  if (leaf && leaf->node) return leaf->grad_state && !moe_failed() ? leaf->grad_state->retained : NULL;
  if (!MOE_CHECK(!leaf->grad_ids || !moe_cache_device(leaf),
                 "a cached table's gradient is a list of rows, and cannot be made dense; see grad_rows") ||
      !MOE_CHECK(!moe_grad_bounds(leaf),
                 "under shard_optimizer this rank holds only a shard of the gradient; call "
                 "optimizer:reduce_gradients() on all ranks before reading it"))
    return NULL;
  moe_capture_leaf(leaf);
  if (leaf->grad_ids) moe_hold_grad(leaf, moe_densify(leaf->shape, leaf->grad_ids, leaf->grad), NULL);
  return moe_failed() ? NULL : leaf->grad;
}

bool moe_set_grad(moe_tensor *leaf, moe_tensor *grad) {
  if (!MOE_CHECK(!grad || !leaf->node, "only a leaf holds a gradient") || (grad && !moe_check_float(leaf, "a leaf")) ||
      !moe_check_shape_is(grad, leaf->shape, "the gradient") || !moe_check_float(grad, "the gradient") ||
      !moe_check_same_device(MOE_LIST(leaf, grad)))
    return false;
  moe_hold_grad(leaf, grad ? moe_copy_as(grad, MOE_FLOAT32) : NULL, NULL);
  moe_grad_state *state = leaf->grad_state;
  if (moe_failed() || !state) return !moe_failed();
  moe_assign(&state->retained, NULL);
  state->local_scale = grad ? state->assigned_scale : 0;
  state->is_assigned = grad != NULL;
  state->is_from_backward = false;
  return true;
}

// The other replicas' shards fill the zeros when the gradients are added up again.
static void pad_shard(moe_tensor *leaf) {
  moe_tensor *shard = leaf->grad, *whole = moe_zeros(MOE_SHAPE(moe_count(leaf)), MOE_FLOAT32, shard->device);
  moe_copy(moe_narrow(whole, 0, shard->grad_state->shard_first, moe_count(shard)), shard);
  moe_hold_grad(leaf, moe_view(whole, leaf->shape), NULL);
}

void moe_make_grad_local(moe_tensor *leaf) {
  moe_grad_state *state = moe_grad_state_of(leaf);
  moe_capture_leaf(leaf);
  if (moe_grad_bounds(leaf)) pad_shard(leaf);
  if (leaf->grad && state->local_scale > 1) moe_update(MOE_MAP_MUL, leaf->grad, moe_number(state->local_scale));
  if (!moe_failed()) state->local_scale = 0;
  state->is_from_backward = true;
}

bool moe_unshard_grad(moe_tensor *leaf) {
  if (moe_failed() || !moe_grad_bounds(leaf)) return false;
  moe_make_grad_local(leaf);
  return true;
}

// A leaf's gradient is changed in place later, so it must share its memory with nothing.
static moe_tensor *exclusive(moe_tensor *grad) {
  return moe_is_sole_owner(grad) ? grad : moe_copy_as(grad, grad->dtype);
}

static void add_to_leaf(moe_tensor *leaf, moe_tensor *grad, moe_tensor *ids) {
  moe_make_grad_local(leaf);
  if (!leaf->grad)
    moe_hold_grad(leaf, exclusive(grad), ids);
  else if (ids && leaf->grad_ids)
    moe_hold_grad(leaf, moe_cat(MOE_LIST(leaf->grad, grad), 0), moe_cat(MOE_LIST(leaf->grad_ids, ids), 0));
  else if (ids)
    moe_add_rows(leaf->grad, 0, ids, grad, MOE_FAULT_NONE);
  else
    moe_update(MOE_MAP_ADD, moe_grad(leaf), grad);
}

void moe_add_to_leaf(moe_tensor *leaf, moe_tensor *grad, moe_tensor *ids) {
  moe_grad_state *state = moe_grad_state_of(leaf);
  if (moe_has_grad_hook(leaf) && !ids)
    moe_assign(&state->arriving, state->arriving ? moe_add(state->arriving, grad) : grad);
  else
    add_to_leaf(leaf, grad, ids);
}

moe_tensor *moe_hooked_grad(const moe_grad_state *state, moe_tensor *grad) {
  if (!state->hook_context || moe_failed()) return grad;
  void *context = moe_retain(state->hook_context);  // The hook may remove itself.
  moe_tensor *changed = state->hook(context, grad);
  moe_release(context);
  const char *what = "what a gradient hook returns";
  if (!moe_check_shape_is(changed, grad->shape, what) || !moe_check_float(changed, what) ||
      !moe_check_same_device(MOE_LIST(changed, grad)))
    return NULL;
  return moe_to_dtype(changed, grad->dtype);
}

void moe_finish_leaf(moe_tensor *leaf) {
  moe_grad_state *state = moe_grad_state_of(leaf);
  if (!state->arriving) return;
  moe_scope scope = moe_scope_open();
  moe_tensor *grad = moe_detach(state->arriving);
  moe_assign(&state->arriving, NULL);
  grad = moe_hooked_grad(state, grad);
  if (!moe_failed()) add_to_leaf(leaf, grad, NULL);
  moe_scope_close(scope);
}

// ---- Accumulating

typedef struct earlier_grad {
  moe_object object;
  moe_tensor *leaf, *grad, *ids;
  struct earlier_grad *next;
} earlier_grad;

static bool accumulating;
static earlier_grad *earlier_grads;

static void destroy_earlier_grad(void *object) {
  earlier_grad *earlier = object;
  moe_grad_state_of(earlier->leaf)->is_accumulating = false;
  void *parts[] = {earlier->leaf, earlier->grad, earlier->ids, earlier->next};
  for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) moe_release(parts[i]);
}

static void keep_earlier_grad(moe_tensor *leaf) {
  if (!accumulating || moe_grad_state_of(leaf)->is_accumulating) return;
  moe_make_grad_local(leaf);
  earlier_grad *earlier = moe_object_new(sizeof *earlier, destroy_earlier_grad);
  if (!earlier) return;
  *earlier = (earlier_grad){earlier->object, moe_retain(leaf), leaf->grad, leaf->grad_ids, earlier_grads};
  earlier_grads = moe_retain(earlier);
  leaf->grad = leaf->grad_ids = NULL;
  moe_grad_state_of(leaf)->is_accumulating = true;
}

bool moe_begin_accumulation(void) {
  return MOE_CHECK(!accumulating, "one accumulation cannot run inside another") && (accumulating = true);
}

bool moe_end_accumulation(moe_tensor *scale) {
  accumulating = false;
  for (const earlier_grad *earlier = earlier_grads; earlier && !moe_failed(); earlier = earlier->next) {
    moe_tensor *leaf = earlier->leaf;
    if (leaf->grad && moe_grad_state_of(leaf)->local_scale == 0)
      moe_update(MOE_MAP_MUL, leaf->grad, moe_to_device(scale, leaf->grad->device));
    if (earlier->grad) add_to_leaf(leaf, earlier->grad, earlier->ids);
  }
  moe_assign(&earlier_grads, NULL);
  return !moe_failed();
}

// ---- Isolating

typedef struct set_aside {
  moe_object object;
  moe_tensor *tensor, *grad, *ids;
  moe_grad_state state;
  struct set_aside *next;
} set_aside;

static moe_isolation *isolation;

static void put_aside(moe_tensor *tensor, bool is_wanted) {
  moe_grad_state *state = moe_grad_state_of(tensor);
  if (state->set_aside_by == isolation->depth) return;
  if (!tensor->node) moe_capture_leaf(tensor);
  set_aside *entry = moe_object_new(sizeof *entry, NULL);
  if (!entry) return;
  *entry = (set_aside){entry->object, moe_retain(tensor), tensor->grad, tensor->grad_ids, *state, isolation->list};
  isolation->list = moe_retain(entry);
  tensor->grad = tensor->grad_ids = state->retained = NULL;
  state->local_scale = 0;
  state->set_aside_by = isolation->depth;
  // Any other leaf may be one that a backward function has made, to read its gradient.
  state->is_unwanted = !is_wanted && tensor->placement;
  if (is_wanted) moe_retain_grad(tensor);
}

void moe_begin_isolation(moe_isolation *own, moe_tensor *const *wanted, int count) {
  *own = (moe_isolation){isolation, isolation ? isolation->depth + 1 : 1, NULL};
  isolation = own;
  for (int i = 0; i < count && !moe_failed(); i++) put_aside(wanted[i], true);
}

static void put_back(const set_aside *entry) {
  moe_tensor *tensor = entry->tensor;
  moe_grad_state *state = tensor->grad_state;
  moe_release(tensor->grad);
  moe_release(tensor->grad_ids);
  moe_release(state->retained);
  tensor->grad = entry->grad;
  tensor->grad_ids = entry->ids;
  state->retained = entry->state.retained;
  state->retains_grad = entry->state.retains_grad;
  state->local_scale = entry->state.local_scale;
  state->is_from_backward = entry->state.is_from_backward;
  state->set_aside_by = entry->state.set_aside_by;
  state->is_unwanted = entry->state.is_unwanted;
  moe_release(tensor);
}

void moe_end_isolation(moe_isolation *own) {
  while (own->list) {
    set_aside *entry = own->list;
    own->list = entry->next;
    put_back(entry);
    moe_release(entry);
  }
  isolation = own->outer;
}

void moe_reach_leaf(moe_tensor *leaf) {
  moe_grad_state_of(leaf)->assigned_scale = 0;
  if (isolation)
    put_aside(leaf, false);
  else
    keep_earlier_grad(leaf);
}
