// Choosing by order: max, min, topk and sort.
#include "ops/internal.h"

static moe_selection empty_selection(const moe_tensor *x, int dim, int64_t count) {
  moe_shape shape = moe_shape_with(x->shape, dim, count);
  return (moe_selection){moe_empty(shape, x->dtype, x->device), moe_empty(shape, MOE_INT64, x->device)};
}

static moe_selection recorded(const char *name, moe_selection chosen, moe_tensor *x, int dim) {
  moe_node *node = moe_record(name, moe_gather_backward, chosen.values, &x, 1);
  moe_save(node, &chosen.indices, 1);
  moe_remember(node, &dim, sizeof dim);
  return moe_failed() ? (moe_selection){0} : chosen;
}

moe_selection moe_extreme(moe_tensor *x, int dim, bool largest) {
  if (!moe_check_dim(x, dim) ||
      !MOE_CHECK(x->shape.size[dim] > 0, "there is no element to choose: the dimension is empty"))
    return (moe_selection){0};
  moe_selection chosen = empty_selection(x, dim, 1);
  moe_min_max_args args = {
      .axis = moe_axis_of(x->shape, dim),
      .dtype = x->dtype,
      .largest = largest,
      .in = moe_data(moe_packed(x)),
      .values = moe_data(chosen.values),
      .indices = moe_data(chosen.indices),
  };
  return MOE_LAUNCH_OVER(x, min_max, args) ? recorded(largest ? "max" : "min", chosen, x, dim) : (moe_selection){0};
}

moe_selection moe_topk(moe_tensor *x, int64_t k, int dim, bool largest) {
  if (!moe_check_dim(x, dim) || !MOE_CHECK(k >= 0 && k <= x->shape.size[dim], "k is %lld; allowed are 0 to %lld",
                                           (long long)k, (long long)x->shape.size[dim]))
    return (moe_selection){0};
  int last = x->shape.ndim - 1;
  if (dim != last) {
    moe_selection chosen = moe_topk(moe_transpose(x, dim, last), k, last, largest);
    return (moe_selection){moe_transpose(chosen.values, dim, last), moe_transpose(chosen.indices, dim, last)};
  }
  moe_selection chosen = empty_selection(x, last, k);
  moe_sort_args args = {
      .rows = moe_leading_count(x->shape),
      .size = moe_last_size(x),
      .keep = k,
      .dtype = x->dtype,
      .descending = largest,
      .in = moe_data(moe_packed(x)),
      .values = moe_data(chosen.values),
      .indices = moe_data(chosen.indices),
  };
  return MOE_LAUNCH_OVER(chosen.values, sort, args) ? recorded("topk", chosen, x, last) : (moe_selection){0};
}
