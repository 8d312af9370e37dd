// Devices, and the memory on them.
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "moe/kernel_choice.h"

typedef struct moe_device moe_device;

// "cpu", "cuda", "cuda:N", or the name of another back end (see moe/backend.h). A device is opened on first use and
// lasts as long as the process. Among several ranks, "cuda" is the GPU of this one.
moe_device *moe_device_named(const char *name);

// MOE_DEVICE if that is set, else the GPU if there is one, else the CPU.
moe_device *moe_default_device(void);
void moe_set_default_device(moe_device *device);

const char *moe_device_name(const moe_device *device);

// How many devices a back end has; 0 if it is not installed.
int moe_device_count(const char *name);

// Waits for every open device, and fails if one has met a fault.
bool moe_synchronize(void);

// For the caller to read and change.
moe_kernel_settings *moe_device_settings(moe_device *device);

// Lists a device's fast paths, and returns how many there are. It checks those that have not been used yet.
int moe_device_fast_paths(moe_device *device, moe_fast_path list[MOE_MAX_FAST_PATHS]);

typedef struct {
  size_t used;    // Bytes in live tensors.
  size_t peak;    // The most that `used` has been.
  size_t cached;  // Bytes kept for reuse.
} moe_memory;

moe_memory moe_device_memory(const moe_device *device);
size_t moe_memory_used(void);  // On all devices.
void moe_reset_peak_memory(moe_device *device);
void moe_empty_cache(moe_device *device);

// Past `bytes` of used and cached memory the device counts as full. SIZE_MAX, the default, is no limit.
void moe_set_memory_limit(moe_device *device, size_t bytes);

// `reclaim` is called when a device is full, to release whatever the caller can: a garbage collection.
void moe_set_reclaimer(void (*reclaim)(void));

// For a garbage collector, which notes each of its collections: whether the use of some device has since grown by half
// of the room that it had left.
bool moe_some_device_is_filling(void);
void moe_note_collection(void);
