// Transfers under way: starting them, waiting with a deadline, and keeping their memory until they end.
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "comm/internal.h"

struct moe_pending_op {
  moe_object object;
  moe_group *group;
  moe_call_descriptor descriptor;
  moe_transfer transfer;
  moe_tensor *in, *out;
  moe_request *request;  // MPI's, until it has ended.
  void *event;           // NCCL's.
  bool wants_grad, has_room;
  moe_pending_op *next;
  moe_span spans[];
};

static moe_pending_op *under_way;  // The oldest first. The list owns a reference to each.
static double timeout = 300;
static moe_traffic traffic;
static char gpu_failure[2 * MOE_CALL_TEXT];  // Once NCCL has been stopped, why.

void moe_set_timeout(double seconds) { timeout = seconds; }
double moe_timeout(void) { return timeout; }
moe_traffic moe_traffic_so_far(void) { return traffic; }
uint32_t moe_times_abandoned(void) { return moe_mpi ? moe_mpi->epoch() : 0; }

void moe_abandon(const char *cause) {
  char text[MOE_CALL_TEXT];
  snprintf(text, sizeof text, "rank %d has failed: %.*s", moe_mpi ? moe_world()->rank : 0, MOE_CALL_TEXT - 32, cause);
  if (moe_mpi) moe_mpi->abandon(text);
}

static int transfers_with_room;

// A block of NCCL takes most of a multiprocessor's registers. How many it launches is not known, unless it is limited.
void moe_reserve_room(moe_pending_op *op) {
  enum { ESTIMATED_BLOCKS = 16, MAX_BLOCKS = 64 };
  if (!op->event) return;
  const char *limit = getenv("NCCL_MAX_CTAS");
  long blocks = limit ? strtol(limit, NULL, 10) : 0;
  op->out->device->stream.reserved_multiprocessors =
      blocks > 0 && blocks <= MAX_BLOCKS ? (int)blocks : ESTIMATED_BLOCKS;
  op->has_room = true;
  transfers_with_room++;
}

static void drop_tensors(void *object) {
  moe_pending_op *op = object;
  if (op->has_room && --transfers_with_room == 0) op->out->device->stream.reserved_multiprocessors = 0;
  op->has_room = false;
  moe_assign(&op->in, NULL);
  moe_assign(&op->out, NULL);
}

static void destroy_op(void *object) {
  moe_pending_op *op = object;
  drop_tensors(op);
  if (op->request) moe_mpi->release(op->request);
}

static bool fail(const moe_pending_op *op, const char *cause) {
  return moe_fail(MOE_RANK_ERROR, "%s in the group '%s': %s", op->descriptor.text, op->group->name, cause);
}

// ---- The GPU's side

static bool stop_nccl(const moe_pending_op *op, const char *cause) {
  snprintf(gpu_failure, sizeof gpu_failure, "NCCL was stopped in %s: %s", op->descriptor.text, cause);
  for (moe_pending_op *other = under_way; other; other = other->next) {
    if (other->event) moe_nccl->release(other->group->gpu_comm, other->event);
    other->event = NULL;
  }
  moe_nccl->close();
  return fail(op, cause);
}

static bool check_nccl(const moe_pending_op *op, moe_result result) { return !result || stop_nccl(op, result); }

// Returns the transfer that the GPU is busy with, or NULL.
static moe_pending_op *poll_gpu(void) {
  for (moe_pending_op *op = under_way; op; op = op->next) {
    if (!op->event) continue;
    bool done = false;
    if (!check_nccl(op, moe_nccl->poll(op->group->gpu_comm, op->event, &done))) return NULL;
    if (!done) return op;
    moe_nccl->release(op->group->gpu_comm, op->event);
    op->event = NULL;
  }
  return NULL;
}

bool moe_await_gpu_transfers(void) {
  double deadline = moe_seconds() + timeout;
  for (moe_pending_op *busy; !moe_failed() && (busy = poll_gpu()); sched_yield())
    if (moe_seconds() > deadline) stop_nccl(busy, "the GPU has not finished it within the timeout");
  return !moe_failed();
}

// ---- The host's side

static void describe_delay(const moe_pending_op *op, char *text, size_t room) {
  enum { MAX_NAMED = 8 };
  char ranks[MAX_NAMED * 12 + 8] = "";
  int missing = 0;
  for (int rank = 0; rank < op->group->size; rank++) {
    if (moe_mpi->has_heard(op->request, rank) || missing++ > MAX_NAMED) continue;
    char *end = ranks + strlen(ranks);
    snprintf(end, 12, missing > MAX_NAMED ? ", ..." : missing > 1 ? ", %d" : "%d", op->group->members[rank]);
  }
  if (missing == 0)
    snprintf(text, room, "the data has not arrived after %g s", timeout);
  else
    snprintf(text, room, "%s %s %s not called it after %g s; the limit is the option `timeout`, or MOE_TIMEOUT",
             missing > 1 ? "ranks" : "rank", ranks, missing > 1 ? "have" : "has", timeout);
}

// A short wait spins. A long one for other ranks sleeps, and leaves them the core.
static moe_progress await_end(const moe_pending_op *op) {
  for (double started = moe_seconds();;) {
    moe_progress progress = moe_mpi->poll(op->request);
    double waited = moe_seconds() - started;
    if (progress.stage >= MOE_DONE || waited > timeout) {
      traffic.seconds_waited += waited;
      moe_note_work(0, 0);
      return progress;
    }
    if (poll_gpu() || progress.stage == MOE_MOVING || waited < 2e-3)
      sched_yield();
    else
      nanosleep(&(struct timespec){.tv_nsec = waited < 0.1 ? 50000 : 1000000}, NULL);
  }
}

// A request that has run out of time goes on, since a late rank will take it to have been accepted.
static bool await_host(moe_pending_op *op) {
  moe_progress progress = await_end(op);
  op->wants_grad = progress.wants_grad;
  if (progress.stage == MOE_DONE) return !moe_failed();
  char cause[3 * MOE_CALL_TEXT], passed_on[5 * MOE_CALL_TEXT];
  if (progress.stage == MOE_REFUSED) {
    snprintf(cause, sizeof cause, "%s", progress.cause);
  } else {
    describe_delay(op, cause, sizeof cause);
    moe_mpi->run_progress_thread();
  }
  snprintf(passed_on, sizeof passed_on, "%s: %s", op->descriptor.text, cause);
  if (progress.epoch == moe_mpi->epoch()) {
    if (progress.abandoned)
      moe_mpi->abandon(cause);
    else
      moe_abandon(passed_on);
  }
  return fail(op, cause);
}

bool moe_await_host_transfers(void) {
  for (moe_pending_op *op = under_way; op; op = op->next)
    if (op->request && await_end(op).stage < MOE_DONE) return false;
  return true;
}

// ---- Starting and waiting

static void forget_ended(void) {
  poll_gpu();
  for (moe_pending_op **place = &under_way; *place;) {
    moe_pending_op *op = *place;
    if (op->event || (op->request && moe_mpi->poll(op->request).stage < MOE_DONE)) {
      place = &op->next;
    } else {
      *place = op->next;
      moe_release(op);
    }
  }
}

static void count_traffic(const moe_transfer *t, const moe_group *group) {
  int64_t bytes = t->count * (int64_t)moe_dtype_size(t->dtype);
  traffic.collectives++;
  if (t->kind == MOE_TRANSFER_REDUCE) traffic.bytes_sent += 2 * bytes * (group->size - 1) / group->size;
  if (t->kind == MOE_TRANSFER_BROADCAST && group->rank == t->root) traffic.bytes_sent += bytes;
  for (int rank = 0; t->sends && rank < group->size; rank++)
    if (rank != group->rank) traffic.bytes_sent += t->sends[rank].bytes;
}

static moe_pending_op *new_op(moe_group *group, moe_call_descriptor descriptor, moe_transfer transfer, moe_tensor *in,
                              moe_tensor *out) {
  size_t spans = transfer.sends ? (size_t)group->size : 0;
  transfer.in = moe_data(in);
  transfer.out = moe_data(out);
  moe_pending_op *op = moe_object_new(sizeof *op + 2 * spans * sizeof(moe_span), destroy_op);
  if (!op) return NULL;
  if (spans) {
    transfer.sends = memcpy(op->spans, transfer.sends, spans * sizeof(moe_span));
    transfer.receives = memcpy(op->spans + spans, transfer.receives, spans * sizeof(moe_span));
  }
  transfer.count = out ? moe_count(out) : 0;
  transfer.dtype = out ? out->dtype : MOE_UINT8;
  op->group = group;
  op->descriptor = descriptor;
  op->transfer = transfer;
  op->wants_grad = descriptor.wants_grad;
  op->in = moe_retain(in ? moe_detach(in) : NULL);
  op->out = moe_retain(out ? moe_detach(out) : NULL);
  return moe_failed() ? NULL : op;
}

moe_pending_op *moe_start_pending(moe_group *group, moe_call_descriptor descriptor, moe_transfer transfer,
                                  moe_tensor *in, moe_tensor *out, bool background) {
  static const moe_transfer nothing = {0};
  if (!moe_check_not_capturing("a collective between ranks")) return NULL;
  forget_ended();
  bool on_gpu = out && !out->device->backend->is_host;
  if (on_gpu && *gpu_failure) moe_fail(MOE_RANK_ERROR, "%s", gpu_failure);
  moe_pending_op *op = new_op(group, descriptor, transfer, in, out), **end = &under_way;
  if (!op) return NULL;
  if (group->host_comm &&
      !(op->request = moe_mpi->start(group->host_comm, &descriptor, on_gpu ? &nothing : &op->transfer))) {
    moe_fail(MOE_OUT_OF_MEMORY, "out of host memory");
    return NULL;
  }
  while (*end) end = &(*end)->next;
  *end = moe_retain(op);
  count_traffic(&op->transfer, group);
  // NCCL cannot notice a mismatch, so the hosts agree first. That waits for no GPU.
  if (on_gpu && (!op->request || await_host(op)))
    check_nccl(op, moe_nccl->start(group->gpu_comm, &op->transfer, &op->event));
  else if (!on_gpu && background)
    moe_mpi->run_progress_thread();
  return moe_failed() ? NULL : op;
}

bool moe_wait_pending(moe_pending_op *op) {
  if (moe_failed() || (op->request && !await_host(op))) return false;
  if (*gpu_failure && op->out && !op->out->device->backend->is_host) return fail(op, gpu_failure);
  if (op->event && !check_nccl(op, moe_nccl->precede_compute(op->group->gpu_comm, op->event))) return false;
  drop_tensors(op);
  return op->wants_grad;
}
