// Reading and writing by index. All of it rests on two kernels, gather and scatter, and each is the other's backward.
#include "ops/internal.h"
#include "ops/quantized.h"
#include "ops/snapshot.h"

// `ids` has either the shape of `picked`, or one id for each of its slices along `dim`.
static moe_index_args index_args(moe_tensor *table, int dim, moe_tensor *ids, moe_tensor *picked,
                                 moe_fault_kind fault) {
  if (moe_failed()) return (moe_index_args){0};
  moe_axis axis = moe_axis_of(picked->shape, dim);
  bool by_slice = ids->shape.ndim == 1;
  return (moe_index_args){
      .axis = moe_axis_of(table->shape, dim),
      .count = axis.size,
      .dtype = table->dtype,
      .table = moe_data(table),
      .picked = moe_data(picked),
      .ids = moe_data(moe_plain(ids, MOE_INT64)),
      .id_strides = {by_slice ? 0 : axis.size * axis.inner, by_slice ? 1 : axis.inner, !by_slice},
      .fault = fault,
  };
}

moe_tensor *moe_take_rows(moe_tensor *table, int dim, moe_tensor *ids, moe_fault_kind fault) {
  if (moe_failed()) return NULL;
  moe_shape shape = ids->shape.ndim == 1 ? moe_shape_with(table->shape, dim, ids->shape.size[0]) : ids->shape;
  moe_tensor *picked = moe_empty(shape, table->dtype, table->device);
  moe_index_args args = index_args(table, dim, ids, picked, fault);
  return MOE_LAUNCH_OVER(picked, gather, args) ? picked : NULL;
}

static bool put(moe_tensor *table, int dim, moe_tensor *ids, moe_tensor *source, bool add, moe_fault_kind fault) {
  if (moe_failed()) return false;
  moe_index_args args = index_args(table, dim, ids, moe_plain(source, table->dtype), fault);
  args.add = add;
  table->storage->version++;
  return MOE_LAUNCH_OVER(source, scatter, args);
}

bool moe_add_rows(moe_tensor *table, int dim, moe_tensor *ids, moe_tensor *rows, moe_fault_kind fault) {
  return put(table, dim, ids, rows, true, fault);
}

// ---- Reading

void moe_gather_backward(moe_node *node, moe_tensor *grad) {
  if (!moe_wants(node, 0)) return;
  moe_tensor *table = moe_zeros(moe_input_shape(node, 0), MOE_FLOAT32, grad->device);
  moe_add_rows(table, *(const int *)moe_remembered(node), moe_saved(node, 0), grad, MOE_FAULT_NONE);
  moe_send(node, 0, table);
}

static void rows_backward(moe_node *node, moe_tensor *grad) {
  moe_send_rows(node, 0, moe_copy_as(moe_saved(node, 0), MOE_INT64), grad);
}

static moe_tensor *take(moe_tensor *x, int dim, moe_tensor *ids, moe_fault_kind fault,
                        moe_backward_function *backward) {
  moe_tensor *out = moe_take_rows(moe_packed(x), dim, ids, fault);
  moe_node *node = moe_record("gather", backward, out, &x, 1);
  moe_save(node, &ids, 1);
  moe_remember(node, &dim, sizeof dim);
  return out;
}

static bool check_index(moe_tensor *x, int dim, moe_tensor *index) {
  return moe_check_dim(x, dim) && moe_check_integer(index, "the index") && moe_check_same_device(MOE_LIST(x, index));
}

static bool check_list(const moe_tensor *index) {
  return MOE_CHECK(index->shape.ndim == 1, "the index must have one dimension, not shape %s",
                   moe_shape_text(index->shape));
}

// Cuts `x` down to the index's sizes, in every dimension but `except`.
static moe_tensor *trim(moe_tensor *x, const moe_tensor *index, int except) {
  moe_shape shape = x->shape;
  bool fits = shape.ndim == index->shape.ndim;
  for (int d = 0; fits && d < shape.ndim; d++) {
    fits = d == except || index->shape.size[d] <= shape.size[d];
    if (d != except && index->shape.size[d] < shape.size[d]) x = moe_narrow(x, d, 0, index->shape.size[d]);
  }
  return MOE_CHECK(fits, "an index of shape %s does not fit a tensor of shape %s", moe_shape_text(index->shape),
                   moe_shape_text(shape))
             ? x
             : NULL;
}

moe_tensor *moe_gather(moe_tensor *x, int dim, moe_tensor *index) {
  if (!check_index(x, dim, index)) return NULL;
  return take(trim(x, index, dim), dim, index, MOE_FAULT_GATHER, moe_gather_backward);
}

moe_tensor *moe_index_select(moe_tensor *x, int dim, moe_tensor *index) {
  if (!check_index(x, dim, index) || !check_list(index)) return NULL;
  return take(x, dim, index, MOE_FAULT_INDEX_SELECT, moe_gather_backward);
}

static moe_tensor *flat(moe_tensor *x) { return moe_failed() ? NULL : moe_reshape(x, MOE_SHAPE(moe_count(x))); }

// The shape of `x` with one more dimension at the end.
static moe_shape extended(moe_tensor *x, int64_t size) {
  moe_tensor *view = moe_unsqueeze(x, x->shape.ndim);
  return view ? moe_shape_with(view->shape, x->shape.ndim, size) : MOE_SCALAR_SHAPE;
}

moe_tensor *moe_embedding(moe_tensor *ids, moe_tensor *table, bool sparse) {
  if (!MOE_CHECK(table->shape.ndim == 2, "the table must have shape [rows, width], not %s",
                 moe_shape_text(table->shape)) ||
      !moe_check_integer(ids, "the ids") || !moe_check_same_device(MOE_LIST(ids, table)))
    return NULL;
  if (moe_encoding_of(table) != MOE_UNQUANTIZED)
    return moe_view(moe_take_quantized_rows(table, moe_plain(flat(ids), MOE_INT64)),
                    extended(ids, moe_last_size(table)));
  moe_grad_state_of(table)->gets_sparse_grad |= sparse;
  moe_tensor *rows = take(table, 0, flat(ids), MOE_FAULT_EMBEDDING, sparse ? rows_backward : moe_gather_backward);
  return moe_view(rows, extended(ids, moe_last_size(table)));
}

// ---- Writing

typedef struct {
  int dim;
  bool add;
} scattering;

static void scatter_backward(moe_node *node, moe_tensor *grad) {
  const scattering *s = moe_remembered(node);
  moe_tensor *ids = moe_saved(node, 0);
  if (moe_wants(node, 1)) moe_send(node, 1, moe_take_rows(moe_packed(grad), s->dim, ids, MOE_FAULT_NONE));
  if (moe_wants(node, 0) && !s->add) {
    moe_tensor *zeros = moe_zeros(ids->shape, grad->dtype, grad->device);
    grad = moe_clone(grad);
    put(grad, s->dim, ids, zeros, false, MOE_FAULT_NONE);
  }
  moe_send(node, 0, grad);
}

static moe_tensor *scatter(moe_tensor *x, scattering s, moe_tensor *ids, moe_tensor *source) {
  if (moe_failed() || !moe_check_dtype(source, x->dtype, "the source") || !moe_check_same_device(MOE_LIST(x, source)))
    return NULL;
  moe_tensor *out = moe_copy_as(x, s.add ? moe_traits(x->dtype)->sum_type : x->dtype);
  put(out, s.dim, ids, source, s.add, MOE_FAULT_SCATTER);
  out = moe_plain(out, x->dtype);
  moe_node *node = moe_record("scatter", scatter_backward, out, MOE_LIST(x, source));
  moe_save(node, &ids, 1);
  moe_remember(node, &s, sizeof s);
  return out;
}

moe_tensor *moe_scatter(moe_tensor *x, int dim, moe_tensor *index, moe_tensor *source, bool add) {
  if (!check_index(x, dim, index) ||
      !moe_check_shape_is(index, moe_shape_with(x->shape, dim, index->shape.size[dim]), "the index"))
    return NULL;
  source = source->storage ? trim(source, index, -1) : moe_full(index->shape, source, x->dtype, x->device);
  return scatter(x, (scattering){dim, add}, index, source);
}

moe_tensor *moe_index_add(moe_tensor *x, int dim, moe_tensor *index, moe_tensor *source) {
  if (!check_index(x, dim, index) || !check_list(index) ||
      !moe_check_shape_is(source, moe_shape_with(x->shape, dim, moe_count(index)), "the source"))
    return NULL;
  return scatter(x, (scattering){dim, true}, index, source);
}

moe_tensor *moe_index_copy(moe_tensor *to, int dim, moe_tensor *index, moe_tensor *source) {
  bool fits = check_index(to, dim, index) && check_list(index) && moe_check_dtype(source, to->dtype, "the source") &&
              moe_check_shape_is(source, moe_shape_with(to->shape, dim, moe_count(index)), "the source") &&
              moe_check_same_device(MOE_LIST(to, source)) &&
              MOE_CHECK(moe_is_contiguous(to) && to->storage != source->storage && to->storage != index->storage,
                        "the destination must be contiguous, and share no memory with the index or the source") &&
              MOE_CHECK(!moe_grad_enabled() || !(to->requires_grad || source->requires_grad),
                        "a change in place has no gradient; use no_grad");
  return fits && moe_prepare_write(to->storage) && put(to, dim, index, source, false, MOE_FAULT_SCATTER) ? to : NULL;
}

static moe_tensor *ones_like(const moe_tensor *ids) {
  return moe_failed() ? NULL : moe_full(ids->shape, moe_number(1), MOE_INT64, ids->device);
}

moe_tensor *moe_one_hot(moe_tensor *ids, int64_t classes) {
  if (!moe_check_integer(ids, "the ids")) return NULL;
  moe_tensor *column = moe_unsqueeze(ids, ids->shape.ndim),
             *out = moe_zeros(extended(ids, classes), MOE_INT64, ids->device);
  return put(out, ids->shape.ndim, column, ones_like(column), false, MOE_FAULT_ONE_HOT) ? out : NULL;
}

moe_tensor *moe_count_ids(moe_tensor *ids, int64_t limit) {
  if (!moe_check_integer(ids, "the ids")) return NULL;
  moe_tensor *list = flat(ids), *counts = moe_zeros(MOE_SHAPE(limit), MOE_INT64, ids->device);
  return moe_add_rows(counts, 0, list, ones_like(list), MOE_FAULT_NONE) ? counts : NULL;
}

moe_tensor *moe_nonzero(moe_tensor *x) {
  moe_tensor *mask = flat(moe_binary(MOE_MAP_NE, x, moe_boolean(false)));
  int64_t found = 0;
  if (!moe_to_host(moe_sum(mask, MOE_ALL_DIMS, false), &found)) return NULL;
  moe_tensor *ranks = moe_where(mask, moe_sub(moe_cumsum(mask, 0), moe_number(1)), moe_number(-1));
  moe_tensor *places = moe_empty(MOE_SHAPE(found), MOE_INT64, x->device);
  put(places, 0, ranks, moe_arange(moe_count(x), x->device), false, MOE_FAULT_NONE);
  moe_tensor *out = moe_empty(MOE_SHAPE(found, x->shape.ndim), MOE_INT64, x->device);
  for (int d = x->shape.ndim - 1; d >= 0; d--) {
    moe_tensor *size = moe_integer(x->shape.size[d]);
    moe_copy(moe_select(out, 1, d), moe_binary(MOE_MAP_REMAINDER, places, size));
    places = moe_binary(MOE_MAP_FLOOR_DIVIDE, places, size);
  }
  return moe_failed() ? NULL : out;
}

static moe_tensor *call_count_ids(const moe_argument *a) { return moe_count_ids(a[0].tensor, a[1].integer); }
MOE_REGISTER(count_ids, MOE_ARG_TENSOR, MOE_ARG_INTEGER)

static moe_tensor *call_embedding(const moe_argument *a) { return moe_embedding(a[0].tensor, a[1].tensor, a[2].flag); }
MOE_REGISTER(embedding, MOE_ARG_TENSOR, MOE_ARG_WEIGHT, MOE_ARG_FLAG)
