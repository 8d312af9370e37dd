// Naming the operation that is running, and measuring operations. A back end shows the names to its own profiler.
#pragma once
#include <stdbool.h>
#include <stdint.h>

// These nest. `name` lasts as long as the process, and `depth` is what the matching moe_enter returned.
int moe_enter(const char *name, bool backward);
void moe_leave(int depth);

// An operation that did some work. Only `seconds` includes the operations within it.
typedef struct {
  const char *name;
  bool backward;
  double start, seconds, own_seconds;
  int64_t bytes;  // Taken from a device's pool, for results and for scratch.
  int64_t kernels;
} moe_measurement;

enum { MOE_MAX_MEASUREMENTS = 1 << 20, MOE_MOST_MEASUREMENTS = MOE_MAX_MEASUREMENTS };  // The second is an alias.

// Until the stop, every operation waits for its device, so that the time of the work is its own.
bool moe_start_profile(void);

// The measurements in the order in which they ended, owned by the scope. Fails if there were too many.
const moe_measurement *moe_stop_profile(int *count);

double moe_seconds(void);  // A monotonic clock.
