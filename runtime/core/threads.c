#include "core/threads.h"

#include "backends/cpu/pool.h"
#include "moe/device.h"

int moe_cpu_threads(void) { return moe_device_named("cpu") ? cpu_pool_threads() : 1; }
