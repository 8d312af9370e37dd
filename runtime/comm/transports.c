// Opening the transports, choosing one for a group's device, and closing them at exit.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "comm/internal.h"
#include "core/library.h"

const moe_host_transport *moe_mpi;
const moe_gpu_transport *moe_nccl;

bool moe_check_transport(const char *name, moe_result result) {
  if (result) moe_fail(MOE_RANK_ERROR, "%s: %s", name, result);
  return !moe_failed();
}

// A transfer that cannot end means a rank that hangs, which would keep this one from ending too. NCCL closes last, once
// MPI has heard that every rank has all its data.
static void close_transports(int status, void *opener) {
  static bool closed;
  if (closed || (intptr_t)opener != getpid()) return;
  closed = true;
  (void)fflush(NULL);  // An abort would lose the rank's last words.
  int verdict = status & 0xff ? status & 0xff : !(moe_await_gpu_transfers() && moe_await_host_transfers());
  if (moe_mpi) moe_mpi->close(verdict);
  if (moe_nccl) moe_nccl->close();
}

// Exit handlers run newest first. So this follows each library's start, to come before that library's own handlers.
static void close_at_exit(void) {
  on_exit(close_transports, (void *)(intptr_t)getpid());  // NOLINT(performance-no-int-to-ptr)
}

bool moe_has_transport(const char *name) {
  bool is_mpi = strcmp(name, "mpi") == 0;
  return moe_load_library(name, is_mpi ? "moe_mpi_entry" : "moe_nccl_entry", is_mpi) != NULL;
}

// ---- MPI

// Open MPI's plugins do not link libmpi themselves, so its symbols must be global.
moe_host_comm *moe_open_mpi(moe_job *job) {
  const moe_host_transport *mpi = moe_load_library("mpi", "moe_mpi_entry", true);
  moe_host_comm *comm = NULL;
  int launched = job->size;
  if (!MOE_CHECK(mpi, "this is one of %d ranks, but the MPI transport is not built; ./run -n 2 builds it", launched) ||
      !moe_check_transport("MPI", mpi->open(moe_timeout(), &comm, &job->rank, &job->size)))
    return NULL;
  moe_mpi = mpi;
  close_at_exit();
  return MOE_CHECK(job->size == launched,
                   "%d ranks were started, but MPI finds %d; use the mpirun of the MPI that luamoe was built with, or "
                   "srun --mpi=pmix",
                   launched, job->size)
             ? comm
             : NULL;
}

// ---- GPUs

typedef struct {
  char machine[80], gpu[MOE_GPU_NAME];  // No name means that the rank has no NCCL.
  char comm_id[MOE_COMM_ID];
} gpu_card;

// MOE_GPU_TRANSPORT=mpi avoids NCCL. MOE_GPU_TRANSPORT=nccl insists on it, even for one rank.
static bool is_chosen(const char *transport) {
  const char *chosen = getenv("MOE_GPU_TRANSPORT");
  return chosen && strcmp(chosen, transport) == 0;
}

// The transport may be built on a machine that lacks libnccl. MPI can do its work, but slowly, so there is a warning.
static const moe_gpu_transport *load_nccl(void) {
  static bool is_unloadable;
  if (is_unloadable || moe_failed()) return NULL;
  const moe_gpu_transport *nccl = moe_load_library("nccl", "moe_nccl_entry", false);
  if (!moe_failed() || is_chosen("nccl")) return nccl;
  const char *warning;
  moe_blame("tensors will go between GPUs by MPI, through host memory");
  moe_take_status(&warning);
  moe_warn(warning);
  is_unloadable = true;
  return NULL;
}

static gpu_card own_card(const moe_group *group, moe_device *device) {
  gpu_card card = {0};
  if (is_chosen("mpi") || !device->backend->native_stream) return card;
  if (!moe_nccl) moe_nccl = load_nccl();
  if (!moe_nccl) return card;
  gethostname(card.machine, sizeof card.machine - 1);
  moe_check_transport("NCCL", moe_nccl->name_gpu(device->stream.index, card.gpu));
  if (group->rank == 0 && !moe_failed()) moe_check_transport("NCCL", moe_nccl->new_id(card.comm_id));
  return card;
}

// NCCL refuses two ranks on one GPU.
static bool suit_nccl(const gpu_card *cards, int count) {
  for (int i = 0; i < count; i++) {
    if (!*cards[i].gpu) return false;
    for (int j = 0; j < i; j++)
      if (memcmp(&cards[i], &cards[j], offsetof(gpu_card, comm_id)) == 0) return false;
  }
  return true;
}

static void connect_gpus(moe_group *group, moe_device *device) {
  gpu_card own = own_card(group, device);
  moe_tensor *card = moe_from_host(&own, MOE_SHAPE(1, sizeof own), MOE_UINT8, moe_device_named("cpu"));
  const gpu_card *cards = moe_data(moe_all_gather(group, card, NULL, "the first use of a GPU"));
  if (moe_failed()) return;
  if (!suit_nccl(cards, group->size)) {
    (void)MOE_CHECK(!is_chosen("nccl"), "MOE_GPU_TRANSPORT is nccl, but a rank has no NCCL, or two share a GPU");
    return;
  }
  void *compute = device->backend->native_stream(&device->stream);
  if (!moe_check_transport("NCCL", moe_nccl->join(device->stream.index, compute, cards->comm_id, group->rank,
                                                  group->size, &group->gpu_comm)))
    return;
  device->before_wait = moe_await_gpu_transfers;
  close_at_exit();
}

bool moe_reaches(moe_group *group, moe_device *device) {
  if (moe_failed()) return false;
  if (device->backend->is_host) return group->size > 1;
  if (!group->gpu && (group->size > 1 || is_chosen("nccl"))) {
    connect_gpus(group, device);
    if (!moe_failed()) group->gpu = device;
  }
  return group->gpu_comm && MOE_CHECK(device == group->gpu, "the group '%s' sends from %s, so it cannot from %s",
                                      group->name, group->gpu->name, device->name);
}

const char *moe_group_transport(moe_group *group, moe_device *device) {
  bool direct = moe_reaches(group, device);
  if (moe_failed()) return NULL;
  if (direct) return device->backend->is_host ? "mpi" : "nccl";
  return group->size > 1 ? "mpi through host memory" : "none";
}
