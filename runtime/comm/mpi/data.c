// A transfer as MPI calls. MPI counts in an int, so each call takes one piece.
#include <stdlib.h>
#include <string.h>

#include "internal.h"

static const int64_t PIECE_BYTES = 1 << 28;

const char *error_text(int code) {
  static char text[MPI_MAX_ERROR_STRING];
  int length;
  return MPI_Error_string(code, text, &length) == MPI_SUCCESS ? text : "an unknown error";
}

static int64_t pieces(int64_t bytes) { return (bytes + PIECE_BYTES - 1) / PIECE_BYTES; }
static int piece_at(int64_t done, int64_t bytes) {
  return (int)(bytes - done < PIECE_BYTES ? bytes - done : PIECE_BYTES);
}
static int64_t whole_bytes(const moe_transfer *t) { return t->count * (int64_t)moe_dtype_size(t->dtype); }
static MPI_Request *next_part(moe_request *request) { return &request->parts[request->part_count++]; }

static int reduce(moe_request *request) {
  const moe_transfer *t = request->transfer;
  MPI_Datatype type = t->dtype == MOE_FLOAT32 ? MPI_FLOAT : t->dtype == MOE_INT32 ? MPI_INT32_T : MPI_INT64_T;
  MPI_Op op = t->reduction == MOE_REDUCE_SUM ? MPI_SUM : t->reduction == MOE_REDUCE_MIN ? MPI_MIN : MPI_MAX;
  int error = MPI_SUCCESS;
  for (int64_t done = 0; !error && done < whole_bytes(t); done += PIECE_BYTES)
    error = MPI_Iallreduce(t->in == t->out ? MPI_IN_PLACE : (const char *)t->in + done, (char *)t->out + done,
                           piece_at(done, whole_bytes(t)) / (int)moe_dtype_size(t->dtype), type, op,
                           request->comm->handle, next_part(request));
  return error;
}

static int broadcast(moe_request *request) {
  const moe_transfer *t = request->transfer;
  int error = MPI_SUCCESS;
  for (int64_t done = 0; !error && done < whole_bytes(t); done += PIECE_BYTES)
    error = MPI_Ibcast((char *)t->out + done, piece_at(done, whole_bytes(t)), MPI_BYTE, t->root, request->comm->handle,
                       next_part(request));
  return error;
}

// Each rank starts with its own neighbour, so that they do not all turn to the same one.
static int exchange(moe_request *request) {
  const moe_transfer *t = request->transfer;
  const moe_host_comm *comm = request->comm;
  int self = comm->rank, size = comm->size, error = MPI_SUCCESS;
  for (int distance = 1; distance < size; distance++) {
    int to = (self + distance) % size, from = (self + size - distance) % size;
    moe_span sent = t->sends[to], received = t->receives[from];
    for (int64_t done = 0; !error && done < received.bytes; done += PIECE_BYTES)
      error = MPI_Irecv((char *)t->out + received.offset + done, piece_at(done, received.bytes), MPI_BYTE, from,
                        DATA_TAG, comm->handle, next_part(request));
    for (int64_t done = 0; !error && done < sent.bytes; done += PIECE_BYTES)
      error = MPI_Isend((const char *)t->in + sent.offset + done, piece_at(done, sent.bytes), MPI_BYTE, to, DATA_TAG,
                        comm->handle, next_part(request));
  }
  memcpy((char *)t->out + t->receives[self].offset, (const char *)t->in + t->sends[self].offset,
         (size_t)t->sends[self].bytes);
  return error;
}

// The other ranks have begun, and there is no calling them back.
static void give_up(int error) { MPI_Comm_call_errhandler(MPI_COMM_SELF, error); }

void start_moving(moe_request *request) {
  const moe_transfer *t = request->transfer;
  int64_t most = 1 + pieces(whole_bytes(t));
  for (int rank = 0; t->kind >= MOE_TRANSFER_EXCHANGE && rank < request->comm->size; rank++)
    most += pieces(t->sends[rank].bytes) + pieces(t->receives[rank].bytes);
  request->parts = malloc((size_t)most * sizeof(MPI_Request));
  int error = !request->parts                     ? MPI_ERR_NO_MEM
              : t->kind == MOE_TRANSFER_NOTHING   ? MPI_SUCCESS
              : t->kind == MOE_TRANSFER_REDUCE    ? reduce(request)
              : t->kind == MOE_TRANSFER_BROADCAST ? broadcast(request)
                                                  : exchange(request);
  if (error) give_up(error);
  request->progress.stage = MOE_MOVING;
}

// A send need not advance between calls of MPI. So a rank that went on before its control message had gone could leave
// the others waiting for it, while it waits for them in NCCL.
void keep_moving(moe_request *request) {
  int done = 0, error = MPI_Testall(request->part_count, request->parts, &done, MPI_STATUSES_IGNORE);
  if (error) give_up(error);
  if (done && !is_control_pending(request->control_number)) request->progress.stage = MOE_DONE;
}
