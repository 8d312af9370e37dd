#include "optim/rowwise.h"

#include "embedding/internal.h"
#include "ops/leaves.h"

// Where a matrix's rows lie in the whole, if it is split by rows as well as by columns. Otherwise NULL.
static moe_tensor *held_rows(const moe_tensor *leaf, moe_device *device) {
  const moe_placement *placement = leaf->placement;
  if (!placement->rows.length) return NULL;
  return placement->rows.ids ? moe_to_device(placement->rows.ids, device)
                             : moe_add(moe_arange(placement->rows.length, device), moe_integer(placement->rows.first));
}

static int64_t whole_width(const moe_tensor *leaf) {
  return (leaf->placement ? leaf->placement->whole : leaf->shape).size[1];
}

static bool lacks_columns(const moe_tensor *leaf) { return leaf->shape.size[1] < whole_width(leaf); }

moe_tensor *moe_rowwise_squares(moe_update_target target) {
  return moe_sum(moe_mul(target.leaf->grad, target.leaf->grad), 1u << 1, true);
}

void moe_join_rowwise_squares(const moe_update_target *targets, moe_tensor **squares, int64_t count) {
  moe_tensor **parts = moe_temporary((size_t)count, sizeof(moe_tensor *));
  int64_t *lengths = moe_temporary((size_t)count, sizeof *lengths);
  int listed = 0;
  for (int64_t i = 0; i < count && !moe_failed(); i++) {
    const moe_tensor *leaf = targets[i].leaf;
    if (!squares[i] || !lacks_columns(leaf)) continue;
    moe_tensor *rows = held_rows(leaf, squares[i]->device);
    lengths[listed] = rows ? leaf->placement->whole.size[0] : moe_count(squares[i]);
    parts[listed] = rows ? moe_densify(MOE_SHAPE(lengths[listed], 1), rows, squares[i]) : squares[i];
    listed++;
  }
  if (listed == 0) return;
  moe_tensor *sum =
      moe_all_reduce(moe_world(), moe_cat(parts, listed, 0), MOE_REDUCE_SUM, "the squares of a gradient's rows");
  parts = moe_split(sum, lengths, listed, 0);
  for (int64_t i = 0; i < count && !moe_failed(); i++) {
    if (!squares[i] || !lacks_columns(targets[i].leaf)) continue;
    moe_tensor *part = *parts++, *rows = held_rows(targets[i].leaf, part->device);
    squares[i] = rows ? moe_index_select(part, 0, rows) : part;
  }
}

moe_tensor *moe_rowwise_sums(moe_update_target target, moe_tensor *squares, moe_tensor *scale) {
  // Between ranks, each column has counted once for every replica of it.
  int64_t terms = whole_width(target.leaf) * (lacks_columns(target.leaf) ? moe_replicas(target.leaf)->size : 1);
  moe_tensor *state = target.tensors.second, *skipped = moe_binary(MOE_MAP_LT, scale, moe_number(0));
  moe_tensor *added =
      moe_where(skipped, moe_number(0), moe_mul(moe_div(squares, moe_integer(terms)), moe_mul(scale, scale)));
  return moe_add(target.rows ? moe_take_rows(state, 0, target.rows, MOE_FAULT_NONE) : state, added);
}

moe_tensor *moe_rowwise_gradient(moe_update_target target, moe_tensor *sums, float eps) {
  return moe_div(target.leaf->grad, moe_add(moe_unary(MOE_MAP_SQRT, sums), moe_number(eps)));
}

void moe_store_rowwise_sums(moe_update_target target, moe_tensor *sums) {
  if (target.rows)
    moe_move_rows(target.tensors.second, target.rows, sums, NULL);
  else
    moe_copy(target.tensors.second, sums);
}
