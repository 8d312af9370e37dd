// The caching allocator, and the storage that it hands out.
#pragma once
#include "moe/device.h"
#include "moe/object.h"

enum { MOE_SIZE_CLASSES = 64 * 8 };

typedef struct moe_block moe_block;
typedef struct moe_storage moe_storage;

// The blocks of one size.
typedef struct {
  moe_block *idle;  // A stack: the block freed last is the likeliest to be in a cache.
  int count;        // Idle or in use.
  int needed;       // How many were in use at once, garbage aside, when a full device last had to make another.
} moe_size_class;

typedef struct {
  moe_size_class classes[MOE_SIZE_CLASSES];
  moe_memory memory;
  size_t limit;
  size_t reserved;   // By others, of the device's capacity.
  size_t available;  // The pool's own bytes and the device's free ones, when it last asked; or 0.
  size_t survivors;  // The fewest bytes in use since the last collection.
} moe_pool;

// Contents that are worked out only if they are read before they are overwritten. See moe_parameter_new.
typedef struct moe_lazy_contents {
  moe_object object;
  bool (*materialize)(const struct moe_lazy_contents *lazy, moe_storage *storage);
} moe_lazy_contents;

struct moe_storage {
  moe_object object;
  moe_device *device;
  void *data;
  size_t bytes;
  uint64_t version;               // Rises with each change in place.
  uint64_t epoch;                 // The storage epoch in which it was made, or last given a snapshot.
  struct moe_snapshot *snapshot;  // One that has no copy of the contents yet, or NULL. Not a reference.
  moe_lazy_contents *lazy;
  moe_block *block;
  size_t capture_entry;   // From 1, in the running capture's list; or 0.
  int64_t graphs;         // How many of its references are theirs.
  void *lender;           // In place of a block: the object that keeps memory from elsewhere alive.
  bool is_unreduced;      // Its values come from this rank's own gradient of a parameter, with no collective since.
  bool is_replicated;     // It is such a parameter, which other ranks hold too.
  moe_device *cached_on;  // For a cached table, the device that holds copies of its rows in use. Otherwise NULL.
  bool is_mapped;         // Its data are a file's pages, and cannot be written.
  // For a quantized or cached weight, which has no data: what stands in for them. It is the lender too.
  struct moe_stored_weight *stored;
};

moe_storage *moe_storage_new(moe_device *device, size_t bytes);
moe_storage *moe_storage_borrow(moe_device *device, void *data, void *lender);  // The caller sets `bytes`.

// Starts a new epoch and returns it. Every storage that exists has a lower one.
uint64_t moe_advance_storage_epoch(void);

// Counts memory that the caller gets elsewhere against the device's capacity. False, with no failure, if it is too
// much.
bool moe_reserve_memory(moe_device *device, size_t bytes);
void moe_unreserve_memory(moe_device *device, size_t bytes);

// Whether use has grown by half of the room that the last collection left.
bool moe_pool_is_filling(const moe_device *device);

// The size of some block in the cache, or 0.
size_t moe_idle_block_bytes(const moe_device *device);
