// Parameters: leaves that know their place in the whole model.
#include <stdlib.h>
#include <string.h>

#include "ops/internal.h"
#include "ops/quantized.h"
#include "ops/random.h"

typedef struct {
  moe_lazy_contents lazy;
  moe_initializer initializer;
  moe_dtype dtype;
  uint64_t key;
  int64_t count, first, run, run_stride;  // As in moe_random_args.
} initial_values;

// Drawn in float32 whatever the type, so that a bfloat16 model starts as the rounded float32 one.
static bool draw_values(const moe_lazy_contents *lazy, moe_storage *storage) {
  const initial_values *v = (const initial_values *)lazy;
  moe_tensor *target = moe_view_of_storage(storage, MOE_SHAPE(v->count), v->dtype);
  if (v->initializer.kind == MOE_INIT_CONSTANT)
    return moe_map(MOE_MAP_COPY, target, MOE_LIST(moe_number(v->initializer.shift)));
  moe_tensor *drawn = v->dtype == MOE_FLOAT32 ? target : moe_empty(MOE_SHAPE(v->count), MOE_FLOAT32, storage->device);
  moe_random_args args = {
      .kind = v->initializer.kind == MOE_INIT_UNIFORM ? MOE_RANDOM_UNIFORM : MOE_RANDOM_NORMAL,
      .dtype = MOE_FLOAT32,
      .key = moe_data(moe_key_of(v->key, storage->device)),
      .count = v->count,
      .first = v->first,
      .run = v->run,
      .run_stride = v->run_stride,
      .shift = v->initializer.shift,
      .scale = v->initializer.scale,
      .out = moe_data(drawn),
  };
  return MOE_LAUNCH(storage->device, random, args) && (drawn == target || moe_map(MOE_MAP_COPY, target, &drawn, 1));
}

// A scalar counts as one position.
static moe_shape at_least_1d(moe_shape shape) { return shape.ndim ? shape : MOE_SHAPE(1); }

static bool check_slice(moe_placement p, int64_t length) {
  moe_shape whole = at_least_1d(p.whole);
  return moe_check_shape(whole) &&
         MOE_CHECK(p.dim >= 0 && p.dim < whole.ndim && p.blocks >= 1 && whole.size[p.dim] % p.blocks == 0 &&
                       p.first >= 0 && length >= 0 && length <= whole.size[p.dim] / p.blocks - p.first &&
                       (p.whole.ndim || length == 1),
                   "the slice does not lie within shape %s", moe_shape_text(p.whole)) &&
         MOE_CHECK(
             p.rows.length == 0 ||
                 (p.dim > 0 && p.rows.first >= 0 && p.rows.length > 0 && p.rows.length <= whole.size[0] - p.rows.first),
             "the slice's rows do not lie within shape %s, before the dimension that it cuts", moe_shape_text(p.whole));
}

static moe_shape held_shape(moe_placement p, int64_t length) {
  moe_shape shape = moe_shape_with(p.whole, p.dim, length * p.blocks);
  return p.rows.length ? moe_shape_with(shape, 0, p.rows.length) : shape;
}

bool moe_place(moe_tensor *leaf, moe_placement placement) {
  if (!moe_check_float(leaf, "a parameter") || !check_slice(placement, !placement.whole.ndim)) return false;
  int64_t length = at_least_1d(leaf->shape).size[placement.dim] / placement.blocks;
  if (!check_slice(placement, length) || !moe_check_shape_is(leaf, held_shape(placement, length), "the slice") ||
      !moe_check_shape_is(placement.ids, MOE_SHAPE(length), "the ids") ||
      !moe_check_shape_is(placement.rows.ids, MOE_SHAPE(placement.rows.length), "the rows' ids"))
    return false;
  if (!leaf->placement && !(leaf->placement = calloc(1, sizeof placement)))
    return moe_fail(MOE_OUT_OF_MEMORY, "out of host memory");
  moe_assign(&leaf->placement->ids, placement.ids);
  moe_assign(&leaf->placement->rows.ids, placement.rows.ids);
  *leaf->placement = placement;
  return true;
}

static moe_tensor *as_parameter(moe_tensor *tensor, moe_placement placement) {
  return moe_place(tensor, placement) && moe_set_requires_grad(tensor, true) ? tensor : NULL;
}

moe_tensor *moe_parameter_new(moe_placement placement, int64_t length, moe_initializer initializer, moe_dtype dtype,
                              moe_device *device) {
  if (!check_slice(placement, length) ||
      !MOE_CHECK(!placement.ids && !placement.rows.ids, "a new parameter cannot have a list of ids"))
    return NULL;
  moe_tensor *parameter = as_parameter(moe_empty(held_shape(placement, length), dtype, device), placement);
  initial_values *values = moe_object_new(sizeof *values, NULL);
  if (!values) return NULL;
  moe_axis axis = moe_axis_of(at_least_1d(placement.whole), placement.dim);
  values->lazy.materialize = draw_values;
  values->initializer = initializer;
  values->dtype = dtype;
  values->key = moe_advance_stream(MOE_STREAM_INITIAL);
  values->count = moe_count(parameter);
  values->first = placement.first * axis.inner;
  if (placement.rows.length) values->first += placement.rows.first * moe_axis_of(placement.whole, 0).inner;
  values->run = length * axis.inner;
  values->run_stride = axis.size / placement.blocks * axis.inner;
  if (values->count > 0) moe_assign(&parameter->storage->lazy, values);
  return parameter;
}

moe_tensor *moe_parameter_from(moe_tensor *values) {
  if (moe_failed()) return NULL;
  return as_parameter(moe_detach(moe_packed(values)), (moe_placement){.whole = values->shape, .blocks = 1});
}

bool moe_move(moe_tensor *leaf, moe_device *device, moe_dtype dtype) {
  if (!MOE_CHECK(!leaf->node, "only a leaf can be moved in place") ||
      !MOE_CHECK(moe_dtype_is_float(dtype) || !(leaf->requires_grad || leaf->placement || leaf->grad),
                 "a parameter must be float32 or bfloat16, not %s", moe_dtype_name(dtype)))
    return false;
  if (leaf->device == device && leaf->dtype == dtype) return true;
  if (moe_stored_weight_of(leaf)) return moe_move_stored_weight(leaf, device, dtype);
  if (!MOE_CHECK(!moe_cache_device(leaf), "a cached table stays where it is; move its bag instead") ||
      !MOE_CHECK(!leaf->grad_state || !leaf->grad_state->is_accumulating,
                 "a leaf cannot be moved while its gradient is being accumulated"))
    return false;
  moe_unshard_grad(leaf);
  moe_tensor *moved = moe_to_device(moe_plain(leaf, dtype), device);
  moe_tensor *grad = leaf->grad ? moe_to_device(moe_grad(leaf), device) : NULL;
  if (moe_failed()) return false;
  moved->storage->version = moe_version(leaf) + 1;
  moe_assign(&leaf->storage, moved->storage);
  moe_assign(&leaf->grad, grad);
  memcpy(leaf->strides, moved->strides, sizeof leaf->strides);
  leaf->offset = 0;
  leaf->device = device;
  leaf->dtype = dtype;
  return true;
}
