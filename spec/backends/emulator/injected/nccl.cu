// Mistakes in calls of NCCL, on communicators of one rank.
#include <nccl.h>

#include "harness.cuh"

namespace {

using ::ok;
void ok(ncclResult_t result) { expect(result == ncclSuccess, ncclGetErrorString(result)); }

ncclComm_t new_communicator() {
  ncclUniqueId id;
  ncclComm_t made;
  ok(ncclGetUniqueId(&id));
  ok(ncclCommInitRank(&made, 1, id, 0));
  return made;
}

void reduce(ncclComm_t comm, cudaStream_t on = stream) {
  ok(ncclAllReduce(ones, ones, kCount, ncclFloat32, ncclSum, comm, on));
}

void send_to_self(bool grouped, int peer, int received) {
  ncclComm_t comm = new_communicator();
  float *out = unwritten();
  if (grouped) ok(ncclGroupStart());
  ok(ncclSend(ones, kCount, ncclFloat32, peer, comm, stream));
  if (received) ok(ncclRecv(out, received, ncclFloat32, 0, comm, stream));
  if (grouped) ok(ncclGroupEnd());
  expect_all(out, 1);
}

void abort_two() {
  ncclComm_t first = new_communicator(), second = new_communicator();
  reduce(second);
  if (!bug) ok(ncclGroupStart());
  ok(ncclCommAbort(first));
  ok(ncclCommAbort(second));
  if (!bug) ok(ncclGroupEnd());
}

void use_after_abort() {
  ncclComm_t aborted = new_communicator(), live = new_communicator();
  ok(ncclCommAbort(aborted));
  reduce(bug ? aborted : live);
}

void wait_without_polling() {
  ncclComm_t comm = new_communicator();
  cudaEvent_t ended;
  setenv("CUDA_EMU_NCCL_SECONDS", "0", true);
  cuda_emu_cut_network();
  reduce(comm);
  ok(cudaEventCreateWithFlags(&ended, cudaEventDisableTiming));
  ok(cudaEventRecord(ended, stream));
  if (!bug) {
    for (ncclResult_t failure = ncclSuccess; !failure; ok(ncclCommGetAsyncError(comm, &failure))) cudaEventQuery(ended);
    ok(ncclCommAbort(comm));
  }
  ok(cudaStreamSynchronize(stream));
}

void close_at_exit() {
  static ncclComm_t comm;
  auto close = [] { ncclCommAbort(comm); };
  if (bug) atexit(close);
  comm = new_communicator();
  if (!bug) atexit(close);
}

const Injected injected = {
    {"nccl-send-outside-a-group", [] { send_to_self(!bug, 0, kCount); }},
    {"nccl-no-such-peer", [] { send_to_self(true, bug, kCount); }},
    {"nccl-unmatched-send", [] { send_to_self(true, 0, bug ? 0 : kCount); }},
    {"nccl-unequal-counts", [] { send_to_self(true, 0, kCount - bug); }},
    {"nccl-two-streams", [] { reduce(new_communicator()), reduce(new_communicator(), bug ? new_stream() : stream); }},
    {"nccl-aborts-in-turn", abort_two},
    {"nccl-use-after-abort", use_after_abort},
    {"nccl-wait-without-polling", wait_without_polling},
    {"nccl-closed-after-cuda", close_at_exit},
};

}  // namespace
