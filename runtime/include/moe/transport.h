// What carries bytes between ranks: libmoe_mpi.so for host memory and libmoe_nccl.so for GPUs. Like a back end, each is
// loaded on first use, links to nothing of the runtime, and is called from one thread.
#pragma once
#include "moe/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { MOE_REDUCE_SUM, MOE_REDUCE_MIN, MOE_REDUCE_MAX } moe_reduction;

typedef struct {
  int64_t offset, bytes;
} moe_span;

typedef enum {
  MOE_TRANSFER_NOTHING,
  MOE_TRANSFER_REDUCE,     // out = `reduction` over the ranks' `in`, which may be `out`. float32, int32 or int64.
  MOE_TRANSFER_BROADCAST,  // Every rank's `out` becomes the root's.
  MOE_TRANSFER_EXCHANGE,   // sends[r] of `in` goes to rank r, and what r sends arrives in receives[r] of `out`.
  MOE_TRANSFER_GATHER,     // An exchange in which every rank sends all of `in` to all, and all have the same size.
} moe_transfer_kind;

// It stays valid, with all that it points to, until the transfer has ended.
typedef struct {
  moe_transfer_kind kind;
  const void *in;
  void *out;
  int64_t count;  // Elements of `out`.
  moe_dtype dtype;
  moe_reduction reduction;
  int root;
  const moe_span *sends, *receives;
} moe_transfer;

// ---- Host memory

enum { MOE_CALL_TEXT = 400 };

// What a rank tells the others before any data moves. A transfer runs only if all the texts are equal and the balances
// add up to 0, and otherwise fails on every rank.
typedef struct {
  uint64_t balance;
  bool wants_grad;
  char text[MOE_CALL_TEXT];
} moe_call_descriptor;

typedef struct {
  enum { MOE_AWAITING_RANKS, MOE_MOVING, MOE_DONE, MOE_REFUSED } stage;
  bool wants_grad;    // Whether any rank's descriptor said so.
  uint32_t epoch;     // At its start.
  const char *cause;  // Why it was refused.
  bool abandoned;     // Whether that is the cause that another rank gave.
} moe_progress;

typedef struct moe_host_comm moe_host_comm;  // A group's communicator. It lasts as long as the process.
typedef struct moe_request moe_request;

typedef struct {
  // MPI's start cannot be called off, so if the others have not come by the timeout, this says so and ends the process.
  moe_result (*open)(double timeout, moe_host_comm **world, int *rank, int *size);
  // All ranks of `parent` call it. `members` are the world ranks of this one's part; a part of one needs no
  // communicator.
  moe_result (*split)(moe_host_comm *parent, const int *members, int size, moe_host_comm **part);

  moe_request *(*start)(moe_host_comm *comm, const moe_call_descriptor *descriptor,
                        const moe_transfer *transfer);  // NULL: no memory.
  moe_progress (*poll)(moe_request *request);
  bool (*has_heard)(const moe_request *request, int rank);
  void (*run_progress_thread)(void);      // Lets a thread drive what has been started, until all of it has ended.
  void (*release)(moe_request *request);  // Once it is done or refused.

  // Ends this rank's epoch. Whatever another rank starts in that epoch, and this one has not, is refused with `cause`.
  void (*abandon)(const char *cause);
  uint32_t (*epoch)(void);

  // A rank that ends well waits for the others to end. One that does not takes the job with it.
  void (*close)(int exit_status);
} moe_host_transport;

// ---- GPU memory. All transfers of a GPU run on one stream of their own, in the order in which they start.

enum { MOE_GPU_NAME = 32, MOE_COMM_ID = 128 };

typedef struct moe_gpu_comm moe_gpu_comm;  // A group's communicator.

typedef struct {
  moe_result (*name_gpu)(int index, char name[MOE_GPU_NAME]);  // Unique on its machine.
  moe_result (*new_id)(char id[MOE_COMM_ID]);
  // Waits for the other ranks, with no deadline. All communicators are of one GPU, so name_gpu refuses a second.
  moe_result (*join)(int index, void *compute_stream, const char id[MOE_COMM_ID], int rank, int size,
                     moe_gpu_comm **comm);

  // Starts once the compute stream has done what it holds now. `event` stands for the transfer's end.
  moe_result (*start)(moe_gpu_comm *comm, const moe_transfer *transfer, void **event);
  moe_result (*precede_compute)(moe_gpu_comm *comm, void *event);  // Holds the compute stream back, but not the host.
  moe_result (*poll)(moe_gpu_comm *comm, void *event, bool *done);
  void (*release)(moe_gpu_comm *comm, void *event);

  void (*close)(void);  // Ends all communicators at once, with whatever they have not finished.
} moe_gpu_transport;

// Each returns NULL unless `version` is the MOE_BACKEND_VERSION that it was built for.
__attribute__((visibility("default"))) const moe_host_transport *moe_mpi_entry(int version);
__attribute__((visibility("default"))) const moe_gpu_transport *moe_nccl_entry(int version);

#ifdef __cplusplus
}
#endif
