// A GPU's side stream: a second queue on the same hardware, with a pool of its own, for work that need not wait its
// turn.
#pragma once
#include "core/tensor.h"

// A host device is its own side stream.
moe_device *moe_side_stream(moe_device *device);

// Whatever `waiter` is given from now on starts after all that `other` has been given. The host does not wait. A pool
// reuses memory in the order of its own queue alone, so work on the other's memory goes between two of these, one each
// way. It acts after a failure too, so that the second is never lost.
void moe_wait_for(moe_device *waiter, moe_device *other);

// Fills the first `count` elements of a contiguous tensor from host memory.
bool moe_upload(moe_tensor *to, const void *host, int64_t count);
