// How much memory a device has left.
#pragma once
#include "moe/device.h"

// What it could still give, with the blocks that the pool keeps for reuse. SIZE_MAX if its back end cannot tell.
size_t moe_free_memory(moe_device *device);
