// How a kernel tells the host of a bad id, without the host waiting to ask.
//
// The thread that turns `raised` on is the only one to write the mailbox. The host empties the mailbox and then queues
// the turning off, so the two never write at once, and all work queued before the host knew sees the fault.
#pragma once
#include "common/grid.cuh"
#include "moe/kernels.h"

struct Faults {
  int *raised;                  // In device memory.
  volatile moe_fault *mailbox;  // In pinned host memory; full when its kind is set.

  INLINE void raise(moe_fault_kind kind, int64_t id = 0, int64_t limit = 0) const {
    if (kind == MOE_FAULT_NONE || atomicCAS(raised, 0, 1) != 0) return;
    mailbox->id = id;
    mailbox->limit = limit;
    __threadfence_system();
    mailbox->kind = kind;
  }

  // Whether 0 <= id < limit. Raises the fault if not.
  INLINE bool admits(moe_fault_kind kind, int64_t id, int64_t limit) const {
    if (id >= 0 && id < limit) return true;
    raise(kind, id, limit);
    return false;
  }
};
