// Groups of ranks and their collectives. The ranks of a group must start the same collectives in the same order. They
// compare what they have started before any data moves, so a mistake is an error on every rank and not a hang.
#pragma once
#include "moe/tensor.h"
#include "moe/transport.h"

// It lasts as long as the process. Read the first four fields freely.
typedef struct moe_group {
  moe_object object;
  char name[32];
  int rank, size;
  const int *members;  // Their ranks in the world.

  moe_host_comm *host_comm;
  moe_device *gpu;         // The one that its GPU tensors are on, once there has been one.
  moe_gpu_comm *gpu_comm;  // NULL where they pass through host memory.
  struct moe_group *next;
} moe_group;

// All the ranks of the job. The first call starts MPI, unless the process is alone.
moe_group *moe_world(void);

// Called by all ranks of `parent`, with the same `colors`, one for each. Those of one color form a group.
moe_group *moe_group_split(moe_group *parent, const int64_t *colors, const char *name);

// "none" for one rank, "mpi", "nccl", or "mpi through host memory". The first call for a GPU is a collective.
const char *moe_group_transport(moe_group *group, moe_device *device);

// Whether the transport "mpi" or "nccl" is installed. It fails for one that is, but cannot be loaded.
bool moe_has_transport(const char *name);

// How long a rank waits for the others.
void moe_set_timeout(double seconds);
double moe_timeout(void);

// Tells the other ranks that this one has given up what they were doing together. Each gets an error with `cause` from
// the first collective that this rank has not joined, and passes it on. After that the collectives work again.
void moe_abandon(const char *cause);
uint32_t moe_times_abandoned(void);

typedef struct {
  int64_t collectives;
  int64_t bytes_sent;     // To other ranks. A reduction counts as a ring would send it.
  double seconds_waited;  // By the host.
} moe_traffic;

moe_traffic moe_traffic_so_far(void);

// ---- Collectives. Parts are runs of the first dimension.

typedef enum {
  MOE_BARRIER,
  MOE_ALL_REDUCE,
  MOE_BROADCAST,
  MOE_ALL_GATHER,
  MOE_REDUCE_SCATTER,
  MOE_ALL_TO_ALL,
} moe_collective_kind;

typedef struct {
  moe_collective_kind kind;
  moe_reduction reduction;  // Of an all-reduce. Only a sum has a gradient.
  int root;                 // Of a broadcast.
  // The rows for each rank (reduce-scatter, all-to-all) and from each (all-gather, all-to-all). NULL means equal parts.
  const int64_t *send_sizes, *receive_sizes;
  const char *purpose;  // For messages; ranks must agree on it. May be NULL.
  bool background;      // Whether it should advance before it is waited for. The same goes for its backward.
  bool in_place;        // For an all-reduce of a contiguous float32 tensor that has no history.
  // Whether a GPU's experts leave NCCL some multiprocessors until the wait. It slows them, so it suits only a transfer
  // that lasts about as long as the work before its wait.
  bool needs_room;
} moe_collective;

typedef struct moe_handle moe_handle;

// `x` is NULL for a barrier, and must not change before the wait. Sums are taken in float32 or a wide integer.
//
// The backward is the adjoint collective, and runs on all ranks if one of them needs it. It starts at the place of
// the wait and ends at the place of the start, so what overlaps in one pass does in the other.
moe_handle *moe_collective_start(moe_group *group, moe_collective collective, moe_tensor *x);
moe_tensor *moe_collective_wait(moe_handle *handle);

static inline moe_tensor *moe_all_reduce(moe_group *group, moe_tensor *x, moe_reduction how, const char *purpose) {
  moe_collective collective = {.kind = MOE_ALL_REDUCE, .reduction = how, .purpose = purpose};
  return moe_collective_wait(moe_collective_start(group, collective, x));
}

static inline moe_tensor *moe_all_gather(moe_group *group, moe_tensor *x, const int64_t *sizes, const char *purpose) {
  moe_collective collective = {.kind = MOE_ALL_GATHER, .receive_sizes = sizes, .purpose = purpose};
  return moe_collective_wait(moe_collective_start(group, collective, x));
}
