// cat and split, each of which is the other's backward.
#include "ops/internal.h"

// Remembered as {dim, the parts' lengths...}.
static void cat_backward(moe_node *node, moe_tensor *grad) {
  const int64_t *layout = moe_remembered(node);
  moe_tensor **parts = moe_split(grad, layout + 1, moe_input_count(node), (int)layout[0]);
  for (int i = 0; parts && i < moe_input_count(node); i++) moe_send(node, i, parts[i]);
}

moe_tensor *moe_cat(moe_tensor *const *parts, int count, int dim) {
  if (!MOE_CHECK(count > 0, "there is nothing to join") || !moe_check_dim(parts[0], dim) ||
      !moe_check_same_device(parts, count))
    return NULL;
  int64_t *layout = moe_temporary((size_t)count + 1, sizeof *layout), total = 0;
  moe_shape shape = parts[0]->shape;
  moe_dtype dtype = MOE_BOOL;
  for (int i = 0; i < count; i++) {
    if (!MOE_CHECK(moe_same_shape(moe_shape_with(parts[i]->shape, dim, shape.size[dim]), shape),
                   "shapes %s and %s differ in more than the joined dimension", moe_shape_text(shape),
                   moe_shape_text(parts[i]->shape)) ||
        !moe_check_shape(MOE_SHAPE(total)))
      return NULL;
    total += layout[i + 1] = parts[i]->shape.size[dim];
    dtype = moe_promote_types(dtype, parts[i]->dtype);
  }
  layout[0] = dim;
  moe_tensor *out = moe_empty(moe_shape_with(shape, dim, total), dtype, parts[0]->device);
  for (int64_t i = 0, first = 0; i < count; first += layout[++i])
    moe_map(MOE_MAP_COPY, moe_narrow(out, dim, first, layout[i + 1]), &parts[i], 1);
  moe_remember(moe_record("cat", cat_backward, out, parts, count), layout, ((size_t)count + 1) * sizeof *layout);
  return moe_failed() ? NULL : out;
}

static void split_backward(moe_node *node, moe_tensor *grad) {
  int count = moe_result_count(node);
  moe_tensor **grads = moe_temporary((size_t)count, sizeof(moe_tensor *));
  if (!grads) return;
  for (int i = 0; i < count; i++) grads[i] = moe_result_grad(node, i);
  moe_send(node, 0, moe_cat(grads, count, *(const int *)moe_remembered(node)));
}

// One node serves all the parts, so that backward writes each element once.
moe_tensor **moe_split(moe_tensor *x, const int64_t *lengths, int count, int dim) {
  if (!moe_check_dim(x, dim)) return NULL;
  moe_tensor **parts = moe_temporary((size_t)count, sizeof(moe_tensor *)), *values = moe_detach(x);
  int64_t total = 0;
  for (int i = 0; i < count && !moe_failed(); total += lengths[i++])
    parts[i] = moe_narrow(values, dim, total, lengths[i]);
  if (!MOE_CHECK(total == x->shape.size[dim], "the lengths add up to %lld, but the dimension has size %lld",
                 (long long)total, (long long)x->shape.size[dim]))
    return NULL;
  moe_remember(moe_record_many("split", split_backward, parts, count, &x, 1, false), &dim, sizeof dim);
  return moe_failed() ? NULL : parts;
}
