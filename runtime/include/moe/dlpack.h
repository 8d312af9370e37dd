// Sharing tensors with other libraries through DLPack, without a copy. Include <dlpack/dlpack.h> to look inside one.
#pragma once
#include "moe/tensor.h"

struct DLManagedTensor;
struct DLManagedTensorVersioned;

// Waits for the device. The memory lasts until the consumer calls the deleter, which it must do on the runtime's
// thread.
struct DLManagedTensor *moe_to_dlpack(moe_tensor *tensor);
struct DLManagedTensorVersioned *moe_to_dlpack_versioned(moe_tensor *tensor);

// The producer's work on it must have finished. On success the runtime calls the deleter once the last view has gone;
// on failure the caller still owns `managed`. The first also recognizes a versioned struct. Memory that is marked
// read-only is copied.
moe_tensor *moe_from_dlpack(struct DLManagedTensor *managed);
moe_tensor *moe_from_dlpack_versioned(struct DLManagedTensorVersioned *managed);
