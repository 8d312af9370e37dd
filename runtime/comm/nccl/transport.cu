// The NCCL transport. Communicators on different streams can deadlock, so all of a process's share one.
#include <cuda_runtime.h>
#include <nccl.h>
#include <stdio.h>
#include <string.h>

#include <new>

#include "moe/transport.h"

struct moe_gpu_comm {
  ncclComm_t handle;
  int size;
  moe_gpu_comm *next;
};

namespace {

static_assert(sizeof(ncclUniqueId) == MOE_COMM_ID);

// The end of a transfer.
struct Event {
  cudaEvent_t event;
  Event *next_idle;
};

struct Gpu {
  int index;
  cudaStream_t compute, stream;
  cudaEvent_t inputs_ready;
  moe_gpu_comm *comms;
  Event *idle;
} gpu;

// One call into the transport. The first failure sticks.
class Call {
 public:
  explicit Call(int index = gpu.index) { check(cudaSetDevice(index)); }

  bool check(cudaError_t error) {
    if (error == cudaSuccess) return !failure_;
    cudaGetLastError();
    return fail("CUDA: ", cudaGetErrorString(error), "");
  }
  // The code alone says little, as in "unhandled system error".
  bool check(ncclResult_t error) {
    return error == ncclSuccess ? !failure_ : fail("", ncclGetErrorString(error), ncclGetLastError(nullptr));
  }
  bool check_memory(const void *made) { return made ? !failure_ : fail("", "out of host memory", ""); }
  moe_result result() const { return failure_; }

 private:
  bool fail(const char *source, const char *text, const char *details) {
    static char message[MOE_CALL_TEXT];
    if (!failure_) snprintf(message, sizeof message, "%s%s%s%s", source, text, *details ? ": " : "", details);
    failure_ = message;
    return false;
  }

  moe_result failure_ = nullptr;
};

// A rank that fails here does so before the ranks meet. One that failed in `join` would leave the others waiting.
moe_result name_gpu(int index, char name[MOE_GPU_NAME]) {
  if (gpu.stream && gpu.index != index) return "a rank can send from one GPU only";
  Call call(index);
  gpu.index = index;
  call.check(cudaDeviceGetPCIBusId(name, MOE_GPU_NAME, index));
  return call.result();
}

moe_result new_id(char id[MOE_COMM_ID]) {
  Call call;
  ncclUniqueId made;
  if (call.check(ncclGetUniqueId(&made))) memcpy(id, &made, sizeof made);
  return call.result();
}

// NCCL comes first, for the same reason.
moe_result join(int index, void *compute_stream, const char id[MOE_COMM_ID], int rank, int size, moe_gpu_comm **comm) {
  Call call(index);
  ncclUniqueId shared;
  memcpy(&shared, id, sizeof shared);
  ncclComm_t communicator;
  if (!call.check(ncclCommInitRank(&communicator, size, shared, rank))) return call.result();
  gpu.compute = static_cast<cudaStream_t>(compute_stream);
  if (!gpu.inputs_ready) call.check(cudaEventCreateWithFlags(&gpu.inputs_ready, cudaEventDisableTiming));
  // A transfer and the kernel that overlaps it become ready together, and the transfer's blocks must be placed first.
  int least, greatest;
  if (!gpu.stream && call.check(cudaDeviceGetStreamPriorityRange(&least, &greatest)))
    call.check(cudaStreamCreateWithPriority(&gpu.stream, cudaStreamNonBlocking, greatest));
  moe_gpu_comm *made = call.result() ? nullptr : new (std::nothrow) moe_gpu_comm{communicator, size, gpu.comms};
  if (call.check_memory(made))
    *comm = gpu.comms = made;
  else
    ncclCommAbort(communicator);
  return call.result();
}

ncclResult_t reduce(const moe_gpu_comm &comm, const moe_transfer &t) {
  ncclDataType_t type = t.dtype == MOE_FLOAT32 ? ncclFloat32 : t.dtype == MOE_INT32 ? ncclInt32 : ncclInt64;
  ncclRedOp_t op = t.reduction == MOE_REDUCE_SUM ? ncclSum : t.reduction == MOE_REDUCE_MIN ? ncclMin : ncclMax;
  return ncclAllReduce(t.in, t.out, t.count, type, op, comm.handle, gpu.stream);
}

// The ranks have agreed on the sizes, so both ends leave out the same empty parts.
void exchange(Call &call, const moe_gpu_comm &comm, const moe_transfer &t) {
  if (!call.check(ncclGroupStart())) return;
  for (int rank = 0; rank < comm.size; rank++) {
    moe_span sent = t.sends[rank], received = t.receives[rank];
    if (sent.bytes)
      call.check(ncclSend(static_cast<const char *>(t.in) + sent.offset, sent.bytes, ncclUint8, rank, comm.handle,
                          gpu.stream));
    if (received.bytes)
      call.check(ncclRecv(static_cast<char *>(t.out) + received.offset, received.bytes, ncclUint8, rank, comm.handle,
                          gpu.stream));
  }
  call.check(ncclGroupEnd());
}

void enqueue(Call &call, const moe_gpu_comm &comm, const moe_transfer &t) {
  size_t bytes = t.count * moe_dtype_size(t.dtype);
  if (t.kind == MOE_TRANSFER_EXCHANGE)
    exchange(call, comm, t);
  else if (bytes && t.kind == MOE_TRANSFER_REDUCE)
    call.check(reduce(comm, t));
  else if (bytes && t.kind == MOE_TRANSFER_BROADCAST)
    call.check(ncclBroadcast(t.out, t.out, bytes, ncclUint8, t.root, comm.handle, gpu.stream));
  else if (bytes && t.kind == MOE_TRANSFER_GATHER)
    call.check(ncclAllGather(t.in, t.out, bytes / comm.size, ncclUint8, comm.handle, gpu.stream));
}

void add_idle_event(Call &call) {
  auto *made = new (std::nothrow) Event{};
  if (call.check_memory(made) && call.check(cudaEventCreateWithFlags(&made->event, cudaEventDisableTiming)))
    gpu.idle = made;
  else
    delete made;
}

moe_result start(moe_gpu_comm *comm, const moe_transfer *transfer, void **event) {
  Call call;
  if (!gpu.idle) add_idle_event(call);
  if (call.check(cudaEventRecord(gpu.inputs_ready, gpu.compute)) &&
      call.check(cudaStreamWaitEvent(gpu.stream, gpu.inputs_ready)))
    enqueue(call, *comm, *transfer);
  if (call.result() || !call.check(cudaEventRecord(gpu.idle->event, gpu.stream))) return call.result();
  *event = gpu.idle;
  gpu.idle = gpu.idle->next_idle;
  return nullptr;
}

moe_result precede_compute(moe_gpu_comm *, void *event) {
  Call call;
  call.check(cudaStreamWaitEvent(gpu.compute, static_cast<Event *>(event)->event));
  return call.result();
}

// A transfer that has failed usually never ends, but it may.
moe_result poll(moe_gpu_comm *comm, void *event, bool *done) {
  Call call;
  cudaError_t state = cudaEventQuery(static_cast<Event *>(event)->event);
  *done = state == cudaSuccess;
  if (state != cudaErrorNotReady) call.check(state);
  ncclResult_t failure = ncclSuccess;
  if (call.check(ncclCommGetAsyncError(comm->handle, &failure))) call.check(failure);
  return call.result();
}

void release(moe_gpu_comm *, void *event) {
  static_cast<Event *>(event)->next_idle = gpu.idle;
  gpu.idle = static_cast<Event *>(event);
}

// An abort waits for the device, so one at a time would wait for the next communicator's stuck transfer.
// ncclCommDestroy is of no use even at a good end: it waits for the machine's other ranks, which may have aborted.
void close_comms() {
  if (!gpu.comms) return;
  Call call;
  call.check(ncclGroupStart());
  while (moe_gpu_comm *comm = gpu.comms) {
    gpu.comms = comm->next;
    call.check(ncclCommAbort(comm->handle));
    delete comm;
  }
  call.check(ncclGroupEnd());
}

}  // namespace

const moe_gpu_transport *moe_nccl_entry(int version) {
  static const moe_gpu_transport table = {name_gpu, new_id, join, start, precede_compute, poll, release, close_comms};
  return version == MOE_BACKEND_VERSION ? &table : nullptr;
}
