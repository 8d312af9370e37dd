// A graph on the host: the kernels that were launched during a capture, with their arguments.
#pragma once
#include "moe/backend.h"
#include "moe/device.h"

#define MOE_ALL_KERNELS(X) MOE_KERNELS(X) X(quantize, moe_dequantize_args)

#define MOE_KERNEL_ID(name, arguments) MOE_KERNEL_##name,
typedef enum { MOE_ALL_KERNELS(MOE_KERNEL_ID) } moe_kernel_id;
#undef MOE_KERNEL_ID

typedef struct {
  struct moe_launch *list;
  size_t count, room;
} moe_launches;

// Copies the arguments, but nothing that they point to.
moe_result moe_launches_add(moe_launches *launches, moe_kernel_id kernel, const void *args, size_t bytes);

// Stops at the first failure. A profile shows each kernel under the operation that launched it.
bool moe_launches_run(const moe_launches *launches, moe_device *device);

void moe_launches_free(moe_launches *launches);
