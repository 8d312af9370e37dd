// What the files of comm/ share.
#pragma once
#include "moe/group.h"
#include "moe/job.h"
#include "ops/internal.h"

// ---- Transports (transports.c). Each is NULL until a group has needed it.

extern const moe_host_transport *moe_mpi;
extern const moe_gpu_transport *moe_nccl;

// Turns a transport's result into the status.
bool moe_check_transport(const char *name, moe_result result);

// Starts MPI, and returns the world's communicator. `job` gets the rank that MPI gives.
moe_host_comm *moe_open_mpi(moe_job *job);

// Whether tensors on `device` can be handed to a transport as they are. The first call for a GPU is a collective.
bool moe_reaches(moe_group *group, moe_device *device);

// ---- Transfers under way (pending.c)

typedef struct moe_pending_op moe_pending_op;

// The pending op keeps both tensors for as long as the transport needs them, even if nobody waits for it. Of `transfer`
// it copies the spans and fills in the rest from the tensors, which may be NULL.
moe_pending_op *moe_start_pending(moe_group *group, moe_call_descriptor descriptor, moe_transfer transfer,
                                  moe_tensor *in, moe_tensor *out, bool background);

// Has the kernels of a GPU leave room for the transfer, until it is waited for.
void moe_reserve_room(moe_pending_op *op);

// After this, work on the device may use `out`. Returns whether any rank wants a gradient.
bool moe_wait_pending(moe_pending_op *op);

// These wait, but no longer than the timeout, until all transfers have ended.
bool moe_await_host_transfers(void);
bool moe_await_gpu_transfers(void);
