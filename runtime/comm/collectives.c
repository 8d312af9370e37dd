// Collectives on tensors: their shapes, the transfers that they become, and their gradients.
#include <stdio.h>
#include <string.h>

#include "comm/internal.h"
#include "ops/random.h"

// A collective that has been checked, with the size of every part. It outlives the call, for the backward.
typedef struct {
  moe_object object;
  moe_group *group;
  moe_collective collective;
  char purpose[96];
  moe_handle *adjoint;  // Between the two halves of the backward.
  int64_t sizes[];      // The rows sent to each rank, then those received from each.
} operation;

struct moe_handle {
  moe_object object;
  operation *operation;
  moe_pending_op *op;
  moe_tensor *input;  // An alias, which must stay at `version`.
  uint64_t version;
  moe_tensor *arriving, *result;
  moe_tensor *started;  // Stands for the start on the tape.
};

static void destroy_operation(void *object) { moe_release(((operation *)object)->adjoint); }

static void destroy_handle(void *object) {
  moe_handle *handle = object;
  void *parts[] = {handle->operation, handle->op, handle->input, handle->arriving, handle->result, handle->started};
  for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) moe_release(parts[i]);
}

// ---- Sizes

static bool has_parts(moe_collective_kind kind) { return kind >= MOE_ALL_GATHER; }

static int64_t total(const int64_t *sizes, int count) {
  int64_t sum = 0;
  for (int i = 0; i < count; i++) {
    if (!MOE_CHECK(sizes[i] >= 0 && sizes[i] <= MOE_MAX_ELEMENTS - sum, "a part cannot have size %lld",
                   (long long)sizes[i]))
      return 0;
    sum += sizes[i];
  }
  return sum;
}

static bool find_sizes(operation *op, const moe_tensor *x) {
  moe_collective c = op->collective;
  int ranks = op->group->size, self = op->group->rank;
  int64_t rows = x->shape.size[0], *sent = op->sizes, *received = op->sizes + ranks;
  bool gathers = c.kind == MOE_ALL_GATHER;
  if (!MOE_CHECK(x->shape.ndim > 0, "a scalar has no parts; give it a dimension") ||
      !MOE_CHECK(gathers || c.send_sizes || rows % ranks == 0, "%lld rows make no %d equal parts; give their sizes",
                 (long long)rows, ranks))
    return false;
  for (int r = 0; r < ranks; r++) sent[r] = gathers ? rows : c.send_sizes ? c.send_sizes[r] : rows / ranks;
  for (int r = 0; r < ranks; r++) received[r] = c.receive_sizes ? c.receive_sizes[r] : sent[self];
  total(received, ranks);
  int64_t listed = gathers ? rows : total(sent, ranks);
  return MOE_CHECK(listed == rows, "the sizes add up to %lld, but there are %lld rows", (long long)listed,
                   (long long)rows) &&
         MOE_CHECK(sent[self] == received[self], "this rank's own part has %lld rows, but the sizes say %lld",
                   (long long)sent[self], (long long)received[self]);
}

static operation *new_operation(moe_group *group, moe_collective c, const moe_tensor *x) {
  if (!MOE_CHECK(c.root >= 0 && c.root < group->size, "the root is %d, but the group has ranks 0 to %d", c.root,
                 group->size - 1))
    return NULL;
  operation *op = moe_object_new(sizeof *op + 2 * (size_t)group->size * sizeof(int64_t), destroy_operation);
  if (!op) return NULL;
  op->group = group;
  op->collective = c;
  snprintf(op->purpose, sizeof op->purpose, "%s", c.purpose ? c.purpose : "");
  if (x && has_parts(c.kind) && !find_sizes(op, x)) return NULL;
  if (c.send_sizes || c.receive_sizes) {
    op->collective.send_sizes = op->sizes;
    op->collective.receive_sizes = op->sizes + group->size;
  }
  return op;
}

// ---- Starting

// As in "all_reduce of float32 [8, 4] on a GPU for the gradients". Ragged parts leave the number of rows out.
static moe_call_descriptor describe_call(const operation *op, const moe_tensor *x) {
  static const char *const names[] = {"barrier",    "all_reduce",     "broadcast",
                                      "all_gather", "reduce_scatter", "all_to_all"};
  static const char *const reductions[] = {"", " (min)", " (max)"};
  moe_collective c = op->collective;
  moe_call_descriptor descriptor = {.wants_grad = x && x->requires_grad && moe_grad_enabled()};
  char root[24] = "", tensor[256] = "";
  if (c.kind == MOE_BROADCAST) snprintf(root, sizeof root, " from %d", c.root);
  if (x)
    snprintf(tensor, sizeof tensor, " of %s %s%s%s", moe_dtype_name(x->dtype), c.send_sizes ? "rows " : "",
             moe_shape_text(c.send_sizes ? moe_shape_without(x->shape, 0) : x->shape),
             x->device->backend->is_host ? "" : " on a GPU");
  snprintf(descriptor.text, sizeof descriptor.text, "%s%s%s%s%s%s", names[c.kind], reductions[c.reduction], root,
           tensor, *op->purpose ? " for " : "", op->purpose);
  return descriptor;
}

// The sender of a part adds this to its balance, and the receiver takes it off again.
static uint64_t fingerprint(int from, int to, int64_t rows) {
  return moe_scramble(moe_scramble((uint64_t)from << 32 | (uint64_t)to) + (uint64_t)rows);
}

static moe_tensor *lay_out_parts(const operation *op, moe_tensor *in, moe_call_descriptor *descriptor,
                                 moe_transfer *transfer) {
  int ranks = op->group->size, self = op->group->rank;
  bool gathers = op->collective.kind == MOE_ALL_GATHER;
  const int64_t *sent = op->sizes, *received = op->sizes + ranks;
  moe_tensor *out = moe_empty(moe_shape_with(in->shape, 0, total(received, ranks)), in->dtype, in->device);
  moe_span *spans = moe_temporary(2 * (size_t)ranks, sizeof *spans);
  if (!spans) return NULL;
  int64_t row_bytes = moe_axis_of(in->shape, 0).inner * (int64_t)moe_dtype_size(in->dtype), read = 0, written = 0;
  for (int r = 0; r < ranks; read += gathers ? 0 : sent[r], written += received[r++]) {
    spans[r] = (moe_span){read * row_bytes, sent[r] * row_bytes};
    spans[ranks + r] = (moe_span){written * row_bytes, received[r] * row_bytes};
    descriptor->balance += fingerprint(self, r, sent[r]) - fingerprint(r, self, received[r]);
  }
  transfer->kind = gathers && !op->collective.send_sizes ? MOE_TRANSFER_GATHER : MOE_TRANSFER_EXCHANGE;
  transfer->sends = spans;
  transfer->receives = spans + ranks;
  return out;
}

// `device` is where the transport can reach the data.
static void send_off(moe_handle *handle, moe_tensor *x, moe_device *device) {
  const operation *op = handle->operation;
  moe_collective c = op->collective;
  moe_call_descriptor descriptor = describe_call(op, x);
  moe_transfer transfer = {.reduction = c.reduction, .root = c.root};
  moe_tensor *in = NULL, *out = NULL;
  if (!x) {
    transfer.kind = MOE_TRANSFER_NOTHING;
  } else if (c.kind == MOE_BROADCAST) {
    transfer.kind = MOE_TRANSFER_BROADCAST;
    out = moe_empty(x->shape, x->dtype, device);
    if (op->group->rank == c.root) moe_copy(out, handle->input);
  } else if (c.kind == MOE_ALL_REDUCE) {
    transfer.kind = MOE_TRANSFER_REDUCE;
    in = moe_to_device(moe_plain(handle->input, moe_traits(x->dtype)->sum_type), device);
    out = c.in_place || in != handle->input ? in : moe_empty_like(in);
  } else if ((in = moe_to_device(moe_packed(handle->input), device))) {
    out = lay_out_parts(op, in, &descriptor, &transfer);
  }
  if (moe_failed()) return;
  moe_assign(&handle->arriving, out);
  moe_assign(&handle->op, moe_start_pending(op->group, descriptor, transfer, in, out, c.background));
  if (handle->op && c.needs_room) moe_reserve_room(handle->op);
}

static void finish_adjoint(moe_node *node, moe_tensor *unused);

moe_handle *moe_collective_start(moe_group *group, moe_collective c, moe_tensor *x) {
  if (!MOE_CHECK(!x == (c.kind == MOE_BARRIER), "a barrier takes no tensor, and every other collective does"))
    return NULL;
  operation *op = new_operation(group, c, x);
  moe_handle *handle = moe_object_new(sizeof *handle, destroy_handle);
  if (!handle) return NULL;
  handle->operation = moe_retain(op);
  moe_device *host = moe_device_named("cpu"), *device = x ? x->device : host;
  bool direct = moe_reaches(group, device);
  if (!direct && group->size == 1) {
    moe_assign(&handle->result, !x || c.in_place ? x : moe_clone(c.reduction == MOE_REDUCE_SUM ? x : moe_detach(x)));
    return moe_failed() ? NULL : handle;
  }
  if (x) {
    moe_assign(&handle->input, moe_detach(x));
    handle->version = moe_version(x);
  }
  if (!moe_failed()) send_off(handle, x, direct ? device : host);
  if (x && moe_grad_enabled() && moe_dtype_is_float(x->dtype) && c.reduction == MOE_REDUCE_SUM) {
    moe_assign(&handle->started, moe_empty(MOE_SHAPE(0), MOE_FLOAT32, host));
    moe_keep(moe_record_many("a collective", finish_adjoint, &handle->started, 1, &x, 1, true), op);
  }
  return moe_failed() ? NULL : handle;
}

// ---- Waiting

// The parts are added here, in the order of the ranks, and so travel in their own type.
static moe_tensor *add_parts(const operation *op, moe_tensor *parts) {
  if (moe_failed()) return NULL;
  moe_shape shape = moe_shape_with(parts->shape, 0, op->sizes[op->group->rank]);
  return moe_reshape(moe_sum(moe_view(parts, MOE_SHAPE(op->group->size, moe_shape_count(shape))), 1, false), shape);
}

static void start_adjoint(moe_node *node, moe_tensor *grad);

moe_tensor *moe_collective_wait(moe_handle *handle) {
  if (moe_failed()) return NULL;
  if (!handle->op) return handle->result;
  operation *op = handle->operation;
  bool wants_grad = moe_wait_pending(handle->op);
  moe_tensor *x = handle->input, *result = handle->arriving;
  if (x &&
      MOE_CHECK(moe_version(x) == handle->version, "the tensor has been changed in place while it was being sent")) {
    result = moe_to_device(result, x->device);
    result = moe_to_dtype(op->collective.kind == MOE_REDUCE_SCATTER ? add_parts(op, result) : result, x->dtype);
    if (wants_grad && handle->started)
      moe_keep(moe_record_many("a collective", start_adjoint, &result, 1, &handle->started, 1, true), op);
  }
  if (moe_failed()) return NULL;
  if (result) result->storage->is_unreduced = false;
  moe_assign(&handle->result, result);
  moe_assign(&handle->op, NULL);
  moe_assign(&handle->input, NULL);
  moe_assign(&handle->arriving, NULL);
  return result;
}

// ---- Gradients

static void start_adjoint(moe_node *node, moe_tensor *grad) {
  static const moe_collective_kind adjoints[] = {
      [MOE_ALL_REDUCE] = MOE_ALL_REDUCE,     [MOE_BROADCAST] = MOE_ALL_REDUCE,  [MOE_ALL_GATHER] = MOE_REDUCE_SCATTER,
      [MOE_REDUCE_SCATTER] = MOE_ALL_GATHER, [MOE_ALL_TO_ALL] = MOE_ALL_TO_ALL,
  };
  operation *op = moe_kept(node);
  char purpose[sizeof op->purpose + 24];
  snprintf(purpose, sizeof purpose, "the gradient%s%s", *op->purpose ? " of " : "", op->purpose);
  moe_collective adjoint = {
      .kind = adjoints[op->collective.kind],
      .send_sizes = op->collective.receive_sizes,
      .receive_sizes = op->collective.send_sizes,
      .purpose = purpose,
      .background = op->collective.background,
      .needs_room = op->collective.needs_room,
  };
  moe_assign(&op->adjoint, moe_collective_start(op->group, adjoint, grad));
}

static void finish_adjoint(moe_node *node, moe_tensor *unused) {
  operation *op = moe_kept(node);
  moe_tensor *grad = moe_collective_wait(op->adjoint);
  bool was_ignored = op->collective.kind == MOE_BROADCAST && op->group->rank != op->collective.root;
  if (grad) moe_send(node, 0, was_ignored ? moe_zeros(grad->shape, grad->dtype, grad->device) : grad);
  moe_assign(&op->adjoint, NULL);
}
