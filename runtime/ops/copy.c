// The elementwise kernel's launcher, and all that is a copy: fills, conversions, transfers and changes in place.
#include <math.h>

#include "ops/internal.h"
#include "ops/snapshot.h"

static moe_operand operand_of(const moe_tensor *tensor, moe_shape shape, moe_dtype number_dtype) {
  moe_operand operand = {.data = moe_data(tensor), .dtype = tensor->storage ? tensor->dtype : number_dtype};
  operand.real = (float)tensor->real;
  operand.integer = tensor->integer;
  int missing = shape.ndim - tensor->shape.ndim;
  for (int d = 0; d < tensor->shape.ndim; d++)
    operand.strides[missing + d] = tensor->shape.size[d] == 1 ? 0 : tensor->strides[d];
  return operand;
}

// Drops dimensions of size 1, and joins neighbours that every operand walks as one.
static void merge_dimensions(moe_map_args *args, moe_shape shape) {
  moe_operand *operands[] = {&args->out, &args->in[0], &args->in[1], &args->in[2]};
  for (int d = 0; d < shape.ndim; d++) {
    if (shape.size[d] == 1) continue;
    bool joins = args->ndim > 0;
    for (int i = 0; joins && i <= args->inputs; i++)
      joins = operands[i]->strides[args->ndim - 1] == operands[i]->strides[d] * shape.size[d];
    if (!joins) args->shape[args->ndim++] = 1;
    args->shape[args->ndim - 1] *= shape.size[d];
    for (int i = 0; i <= args->inputs; i++) operands[i]->strides[args->ndim - 1] = operands[i]->strides[d];
  }
  if (args->ndim > 0) return;
  args->shape[args->ndim++] = 1;
  for (int i = 0; i <= args->inputs; i++) operands[i]->strides[0] = operands[i]->data != NULL;
}

void moe_inherit_unreduced(moe_tensor *out, moe_tensor *const *inputs, int count) {
  if (moe_failed()) return;
  bool is_unreduced = out->storage->is_unreduced && !moe_fills_storage(out);
  for (int i = 0; i < count; i++) is_unreduced |= inputs[i]->storage && inputs[i]->storage->is_unreduced;
  out->storage->is_unreduced = is_unreduced;
}

moe_tensor *moe_map(moe_map_op op, moe_tensor *out, moe_tensor *const *inputs, int count) {
  if (moe_failed() || !out) return NULL;
  if (moe_count(out) == 0) return out;
  // A number passes for the type of the operand beside it. Copied to integers it keeps its own, and so all its digits.
  moe_dtype shared = op == MOE_MAP_COPY && !moe_dtype_is_float(out->dtype) ? inputs[0]->dtype : out->dtype;
  for (int i = 0; i < count && i < 2; i++)
    if (inputs[i]->storage) shared = inputs[i]->dtype;
  moe_map_args args = {.op = op, .inputs = count, .out = operand_of(out, out->shape, shared)};
  for (int i = 0; i < count; i++) args.in[i] = operand_of(inputs[i], out->shape, shared);
  merge_dimensions(&args, out->shape);
  moe_inherit_unreduced(out, inputs, count);
  return MOE_LAUNCH(out->device, map, args) ? out : NULL;
}

moe_tensor *moe_copy_as(moe_tensor *x, moe_dtype dtype) {
  return moe_failed() ? NULL : moe_map(MOE_MAP_COPY, moe_empty(x->shape, dtype, x->device), &x, 1);
}

moe_tensor *moe_plain(moe_tensor *x, moe_dtype dtype) {
  if (!x || moe_failed()) return NULL;
  if (x->dtype != dtype || !moe_is_contiguous(x)) return moe_copy_as(x, dtype);
  return x->requires_grad ? moe_detach(x) : x;
}

moe_tensor *moe_packed(moe_tensor *x) { return x ? moe_plain(x, x->dtype) : NULL; }

bool moe_check_fits(double value, moe_dtype dtype) {
  double end = ldexp(1, moe_traits(dtype)->digits), start = moe_traits(dtype)->is_signed ? -end : 0;
  return MOE_CHECK(moe_dtype_is_float(dtype) || (value >= start && value < end && value == floor(value)),
                   "%s cannot hold %.15g", moe_dtype_name(dtype), value);
}

static bool check_number(const moe_tensor *number, moe_dtype dtype) {
  return !moe_failed() && (number->dtype == dtype || moe_check_fits(number->real, dtype));
}

moe_tensor *moe_full(moe_shape shape, moe_tensor *number, moe_dtype dtype, moe_device *device) {
  if (!check_number(number, dtype)) return NULL;
  return moe_map(MOE_MAP_COPY, moe_empty(shape, dtype, device), &number, 1);
}

moe_tensor *moe_zeros(moe_shape shape, moe_dtype dtype, moe_device *device) {
  return moe_full(shape, moe_number(0), dtype, device);
}

moe_tensor *moe_arange(int64_t count, moe_device *device) {
  return moe_sub(moe_cumsum(moe_full(MOE_SHAPE(count), moe_number(1), MOE_INT64, device), 0), moe_number(1));
}

// moe_send undoes any change of type or device.
static void copy_backward(moe_node *node, moe_tensor *grad) { moe_send(node, 0, grad); }

static moe_tensor *recorded_copy(moe_tensor *out, moe_tensor *x) {
  moe_record("copy", copy_backward, out, &x, 1);
  return out;
}

moe_tensor *moe_clone(moe_tensor *x) { return moe_failed() ? NULL : recorded_copy(moe_copy_as(x, x->dtype), x); }

moe_tensor *moe_contiguous(moe_tensor *x) { return moe_failed() ? NULL : moe_is_contiguous(x) ? x : moe_clone(x); }

moe_tensor *moe_to_dtype(moe_tensor *x, moe_dtype dtype) {
  if (moe_failed()) return NULL;
  return x->dtype == dtype || !x->storage ? x : recorded_copy(moe_copy_as(x, dtype), x);
}

bool moe_to_host(moe_tensor *tensor, void *host) {
  const void *data = moe_data(moe_packed(tensor));
  if (moe_failed()) return false;
  moe_device *device = tensor->device;
  size_t bytes = (size_t)moe_count(tensor) * moe_dtype_size(tensor->dtype);
  if (bytes == 0) return moe_check_fault(device);
  return moe_prepare_wait(device) &&
         moe_device_check(device, device->backend->download(&device->stream, host, data, bytes)) &&
         moe_check_idle(device);
}

moe_tensor *moe_to_device(moe_tensor *x, moe_device *device) {
  if (moe_failed()) return NULL;
  if (x->device == device || !x->storage) return x;
  if (x->device->backend->is_host)
    return recorded_copy(moe_from_host(moe_data(moe_packed(x)), x->shape, x->dtype, device), x);
  moe_tensor *staged = moe_empty(x->shape, x->dtype, device->backend->is_host ? device : moe_device_named("cpu"));
  moe_to_host(x, moe_data(staged));
  return recorded_copy(moe_to_device(staged, device), x);
}

static bool prepare_to_write(const moe_tensor *to, const moe_tensor *from) {
  moe_shape joint;
  if (!MOE_CHECK(!moe_grad_enabled() || !(to->requires_grad || from->requires_grad),
                 "a change in place has no gradient; use the form without '_', or no_grad") ||
      !MOE_CHECK(!(to->storage->is_replicated && from->storage && from->storage->is_unreduced),
                 "the parameter would change by this rank's own gradient, and its replicas would drift apart; call "
                 "moe.parallel.reduce_gradients before reading the gradients, or use an optimizer") ||
      !moe_broadcast_shapes(to->shape, from->shape, &joint) ||
      !MOE_CHECK(moe_same_shape(joint, to->shape), "shape %s does not fit into %s", moe_shape_text(from->shape),
                 moe_shape_text(to->shape)))
    return false;
  for (int d = 0; d < to->shape.ndim && moe_count(to) > 0; d++)
    if (!MOE_CHECK(to->strides[d] > 0 || to->shape.size[d] == 1,
                   "the elements of an expanded tensor share memory; clone it first"))
      return false;
  return moe_prepare_write(to->storage);
}

static moe_tensor *apart_from(const moe_tensor *to, moe_tensor *from) {
  return !moe_failed() && from->storage == to->storage ? moe_copy_as(from, from->dtype) : from;
}

static moe_tensor *changed(moe_tensor *tensor) {
  if (tensor) tensor->storage->version++;
  return tensor;
}

moe_tensor *moe_copy(moe_tensor *to, moe_tensor *from) {
  if (!prepare_to_write(to, from) || (!from->storage && !check_number(from, to->dtype))) return NULL;
  from = apart_from(to, moe_to_device(from, to->device));
  moe_data(from);
  if (!moe_failed() && moe_fills_storage(to)) moe_assign(&to->storage->lazy, NULL);
  return changed(moe_map(MOE_MAP_COPY, to, &from, 1));
}

moe_tensor *moe_update(moe_map_op op, moe_tensor *to, moe_tensor *from) {
  if (!prepare_to_write(to, from) || !moe_check_same_device(MOE_LIST(to, from)) ||
      !MOE_CHECK(moe_dtype_is_float(to->dtype) || !(moe_dtype_is_float(from->dtype) || op == MOE_MAP_DIV),
                 "the result is a float, which a tensor of %s cannot hold", moe_dtype_name(to->dtype)))
    return NULL;
  if (from->storage && moe_promote_types(from->dtype, to->dtype) != to->dtype)
    return moe_copy(to, moe_binary(op, to, from));  // Round only once.
  return changed(moe_map(op, to, MOE_LIST(to, apart_from(to, moe_to_dtype(from, to->dtype)))));
}
