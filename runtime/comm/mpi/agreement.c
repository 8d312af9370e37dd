// The consistency check of a collective. Before a transfer, each rank sends every other a control message that says
// what it has called. So a transfer runs on all the ranks or on none, and a rank that waits knows for whom.
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

typedef struct {
  control_kind kind;
  uint32_t epoch;
  moe_call_descriptor descriptor;
} control_message;

typedef struct pending_send {
  control_message content;
  uint64_t number;
  int count;
  struct pending_send *next;
  MPI_Request sends[];
} pending_send;

static pending_send *pending_sends;
static uint64_t control_count;

uint64_t send_control(moe_host_comm *comm, control_kind kind, uint32_t epoch, const moe_call_descriptor *descriptor) {
  pending_send *pending = calloc(1, sizeof *pending + (size_t)comm->size * sizeof(MPI_Request));
  if (!pending) return 0;
  pending->number = ++control_count;
  pending->content.kind = kind;
  pending->content.epoch = epoch;
  pending->content.descriptor = *descriptor;
  int bytes = (int)(offsetof(control_message, descriptor.text) + strlen(descriptor->text) + 1);
  for (int rank = 0; rank < comm->size; rank++)
    if (rank != comm->rank && MPI_Isend(&pending->content, bytes, MPI_BYTE, rank, CONTROL_TAG, comm->handle,
                                        &pending->sends[pending->count]) == MPI_SUCCESS)
      pending->count++;
  pending->next = pending_sends;
  pending_sends = pending;
  return pending->count == comm->size - 1 ? pending->number : 0;
}

bool all_control_sent(void) {
  for (pending_send **place = &pending_sends; *place;) {
    pending_send *pending = *place;
    int gone = 0;
    MPI_Testall(pending->count, pending->sends, &gone, MPI_STATUSES_IGNORE);
    if (gone) {
      *place = pending->next;
      free(pending);
    } else {
      place = &pending->next;
    }
  }
  return !pending_sends;
}

bool is_control_pending(uint64_t number) {
  const pending_send *pending = pending_sends;
  while (pending && pending->number != number) pending = pending->next;
  return pending != NULL;
}

static bool receive_control(moe_host_comm *comm, int rank, control_message *read) {
  peer *from = &comm->peers[rank];
  int arrived = 0;
  if (!from->ended) MPI_Iprobe(rank, CONTROL_TAG, comm->handle, &arrived, MPI_STATUS_IGNORE);
  if (!arrived ||
      MPI_Recv(read, sizeof *read, MPI_BYTE, rank, CONTROL_TAG, comm->handle, MPI_STATUS_IGNORE) != MPI_SUCCESS)
    return false;
  from->ended = read->kind == ENDS;
  if (read->kind == ABANDONS) {
    from->epoch = read->epoch + 1;
    snprintf(from->cause, sizeof from->cause, "%s", read->descriptor.text);
  }
  return true;
}

void refuse(moe_request *request, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(request->cause, sizeof request->cause, format, values);
  va_end(values);
  request->progress.stage = MOE_REFUSED;
}

// The first difference is noted, but the others are heard out: their control messages belong to this request.
static void compare(moe_request *request, int rank, const moe_call_descriptor *theirs) {
  request->heard[rank] = true;
  request->descriptor.balance += theirs->balance;
  request->progress.wants_grad |= theirs->wants_grad;
  if (!*request->cause && strcmp(theirs->text, request->descriptor.text) != 0)
    snprintf(request->cause, sizeof request->cause, "rank %d has called %s instead",
             request->comm->peers[rank].world_rank, theirs->text);
}

// Control messages of an epoch that this rank has left are skipped.
static void hear(moe_request *request, int rank) {
  const peer *from = &request->comm->peers[rank];
  uint32_t epoch = request->progress.epoch;
  control_message read;
  while (!request->heard[rank] && from->epoch <= epoch && receive_control(request->comm, rank, &read))
    if (read.kind == CALLS && read.epoch == epoch) compare(request, rank, &read.descriptor);
  if (request->heard[rank]) return;
  request->progress.abandoned = from->epoch > epoch;
  if (request->progress.abandoned)
    refuse(request, "%s", from->cause);
  else if (from->ended)
    refuse(request, "rank %d has ended without calling it", from->world_rank);
}

bool hear_ranks(moe_request *request) {
  bool all = true;
  for (int rank = 0; rank < request->comm->size && request->progress.stage != MOE_REFUSED; rank++) {
    hear(request, rank);
    all = all && request->heard[rank];
  }
  if (!all) return false;
  if (*request->cause)
    request->progress.stage = MOE_REFUSED;
  else if (request->descriptor.balance != 0)
    refuse(request, "the ranks disagree about the sizes: a part that one sends is not as long as another expects");
  return request->progress.stage != MOE_REFUSED;
}

bool all_have_ended(moe_host_comm *comm) {
  bool all = true;
  for (int rank = 0; rank < comm->size; rank++) {
    if (rank == comm->rank) continue;
    for (control_message unread; receive_control(comm, rank, &unread);) continue;
    all = all && comm->peers[rank].ended;
  }
  return all;
}
