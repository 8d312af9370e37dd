// A device from inside the runtime: its kernels and its pool.
#pragma once
#include "core/launches.h"
#include "core/pool.h"
#include "moe/backend.h"
#include "moe/device.h"
#include "moe/profile.h"
#include "moe/random.h"
#include "moe/status.h"

struct moe_device {
  moe_stream stream;  // First, so that a stream leads back to its device.
  const moe_backend *backend;
  char name[48];
  moe_pool pool;
  moe_device *side_stream;          // See side_stream.h.
  moe_scope launch_scope;           // Owns the running kernel's scratch memory.
  moe_launches *captured_launches;  // While a host is captured, its kernels are listed here and not run.
  struct {
    moe_tensor *counter;  // A random stream's last key, on the device.
    uint64_t value;       // What the counter holds once the queued work is done.
  } random[MOE_RANDOM_STREAMS];
  char suspects[256];         // The policies run since the last wait, for the message of a routing fault.
  bool (*before_wait)(void);  // Set once its queue may depend on another rank.
  moe_device *next;
};

// A stream with the runtime's callbacks, for a back end to open.
moe_stream moe_new_stream(int index);

// Runs a kernel unless something has failed, and says whether all is well. `args` is an lvalue built beforehand.
#define MOE_LAUNCH(device, kernel, args) \
  (moe_begin_launch(device) && moe_end_launch(device, MOE_RUN_OR_LIST(device, kernel, args)))

#define MOE_RUN_OR_LIST(device, kernel, args)                                                      \
  (!(device)->backend->kernel ? "the back end's table lacks the kernel '" #kernel "'"              \
   : (device)->captured_launches                                                                   \
       ? moe_launches_add((device)->captured_launches, MOE_KERNEL_##kernel, &(args), sizeof(args)) \
       : (device)->backend->kernel(&(device)->stream, &(args)))

bool moe_begin_launch(moe_device *device);
bool moe_end_launch(moe_device *device, moe_result result);

// Turns a back end's result into the status.
bool moe_device_check(moe_device *device, moe_result result);

// Comes before each wait for the device, and fails where that would wait for ever.
bool moe_prepare_wait(moe_device *device);

// ---- Profiles (profile.c)

void moe_note_work(int64_t bytes, int64_t kernels);
const char *moe_running_operation(void);  // Lasts as long as the process.
const char *moe_running_name(void);       // The same, and whether it is a backward pass.

// ---- Faults (fault.c)

// Fails if the device is known to have met a fault. Never waits.
bool moe_check_fault(moe_device *device);

// The same, for a device that has just been waited for.
bool moe_check_idle(moe_device *device);

void moe_suspect(moe_device *device, const char *policy);
