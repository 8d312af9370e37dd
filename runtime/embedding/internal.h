// What the files of this folder share.
#pragma once
#include "core/side_stream.h"
#include "core/slots.h"
#include "embedding/mapping.h"
#include "moe/embedding.h"
#include "moe/embedding_collection.h"
#include "ops/internal.h"

struct moe_lookup {
  moe_object object;
  moe_shape shape;  // Of the ids that it was made from.
  int64_t limit;
  // See moe_distinct_args. Where the host knows how many ids are distinct, `ids` has only those.
  moe_tensor *ids, *starts, *order, *members;
  moe_tensor *rows;  // Where each id's row is: `ids` itself, or for a cache its slot when it was last looked for.

  // Only with a cache.
  moe_tensor *host_ids, *host_slots;
  uint32_t call;
  uint64_t epoch;  // The cache's, when the slots were last known to be right.
};

typedef enum { MOE_ARRIVING, MOE_LEAVING } moe_direction;

// One array of a table: the weights, or a state of an optimizer. Its storage owns it, and it owns the cache, so changed
// rows last for as long as anything can read them. While there are any it is its storage's lazy contents, which a read
// materializes and a complete overwrite drops.
typedef struct moe_plane {
  moe_lazy_contents lazy;
  moe_storage *storage;
  moe_cache *cache;
  struct moe_plane *next;
  moe_mapping mapping;
  void *pinned;  // The mapping as a GPU addresses it, or NULL.
  moe_dtype dtype;
  int64_t width;
  uint64_t version;       // The storage's, when `rows` last agreed with it.
  moe_tensor *rows;       // [slots, width], on the device.
  moe_tensor *staged[2];  // By direction: a transfer's rows, on the side stream.
  bool *taken;            // For the states of a stack's tables, by member: whether its rows have been given out.
} moe_plane;

// Rows on their way between the table and their slots. It is made with all the memory that they will need.
typedef struct {
  moe_object object;
  int64_t count;
  int64_t *ids, *slots;
  moe_tensor *side_ids, *device_slots, *buffer;  // Only for a GPU.
} moe_row_transfer;

// A table that a cache serves: the only one, or one of a stack.
typedef struct {
  int64_t first;  // Its first row in the planes. Look-ups count from the planes' first row, and gradients from this.
  // The look-up that its gradient belongs to, if the gradient's list of ids is still `grad_ids`.
  moe_lookup *grad_lookup;
  moe_tensor *grad_ids;
  int64_t grad_padding;
} moe_member;

struct moe_cache {
  moe_object object;
  moe_device *device;
  moe_device *side_stream;  // Finds ids and carries rows while the device computes.
  int64_t rows, capacity, buffer_rows;
  bool pinned;
  char *folder;  // For the files of further planes, or NULL.
  moe_plane *planes;
  moe_member *members;  // In the order of their rows.
  int member_count;

  // int32 [rows], on the side stream: an id's slot, or if it has none the complement of its place.
  moe_tensor *directory;
  moe_slots slots;  // More than `capacity` are in use only after a call with more distinct ids than that.
  uint64_t epoch;   // Changes when a row leaves its slot. No two caches have the same.
  bool prefetching;
  uint32_t first_unfinished;  // The oldest call whose rows are still wanted, when prefetching.

  moe_row_transfer *in_flight;  // Has left its slots, and has not reached the table.
  moe_cache_stats stats;
};

static inline int64_t moe_row_bytes(const moe_plane *plane) {
  return plane->width * (int64_t)moe_dtype_size(plane->dtype);
}

// ---- lookup.c

// Groups ids that are on `device`. With `exact` it waits to learn how many are distinct.
moe_lookup *moe_group_ids(moe_tensor *ids, int64_t limit, moe_fault_kind fault, bool exact);

// The part of a cache's look-up with the ids from `first` to `end` - 1. It has no `members`.
moe_lookup *moe_lookup_between(const moe_lookup *lookup, int64_t first, int64_t end);

// A look-up's ids less `first`, which is 0 unless they are a cache's.
moe_tensor *moe_ids_from(const moe_lookup *lookup, int64_t first);

// The matrix that a look-up's `rows` lead into, once they are right: the table, or its cache.
moe_tensor *moe_rows_for(moe_tensor *table, moe_lookup *lookup);

// to[to_rows] = from[from_rows], where one list may be NULL. See moe_move_rows_args.
bool moe_move_rows(moe_tensor *to, moe_tensor *to_rows, moe_tensor *from, moe_tensor *from_rows);

// ---- bag.c

// For each distinct id, the sum of its entries' rows.
moe_tensor *moe_sum_by_id(const moe_lookup *lookup, moe_tensor *rows);

// ---- update.c

void moe_note_gradient(moe_member *member, moe_lookup *lookup, moe_tensor *ids, int64_t padding);

// ---- table.c

moe_plane *moe_plane_of(const moe_tensor *tensor);

// A new array of a cache's table, as a parameter. See moe_mapping_open.
moe_tensor *moe_plane_new(moe_cache *cache, moe_table_layout layout, const char *path, bool reuse);

// Fills a table with the values that moe_parameter_new would give it, between -bound and bound.
void moe_draw_rows(moe_tensor *table, float bound, uint64_t key);

// Keeps every plane until the scope closes: any allocation may collect garbage, and with it an old optimizer's planes.
bool moe_hold_planes(moe_cache *cache);

// ---- stack.c

moe_member *moe_member_of(const moe_tensor *table);  // Of a cached table.

bool moe_check_stacked(const moe_tensor *table, const moe_tensor *stack);

// See moe_table_state_new. It starts as zeros.
moe_tensor *moe_stacked_state_new(moe_tensor *table, int64_t width);

// ---- cache.c

moe_cache *moe_cache_new(const moe_table_request *request);
moe_lookup *moe_cache_look_up(moe_cache *cache, moe_tensor *ids, moe_fault_kind fault, bool counted);

// Brings back any of a look-up's rows that have left, and corrects its slots.
bool moe_cache_revisit(moe_cache *cache, moe_lookup *lookup);

// The same for look-ups that share no id, whose rows are then all there at once.
bool moe_cache_revisit_all(moe_cache *cache, moe_lookup *const *lookups, int count);

// ---- transfer.c

moe_row_transfer *moe_row_transfer_new(moe_cache *cache, moe_direction direction, int64_t max_rows);

static inline void moe_row_transfer_add(moe_row_transfer *transfer, int64_t id, int64_t slot) {
  transfer->ids[transfer->count] = id;
  transfer->slots[transfer->count++] = slot;
}

// Takes rows out of their slots, and then puts others in. Either may be NULL. It allocates nothing.
bool moe_exchange(moe_cache *cache, moe_row_transfer *leaving, moe_row_transfer *arriving);

// Completes the transfer in flight.
bool moe_settle(moe_cache *cache);

// ---- coherence.c

// Call before changing rows in the cache, and then mark their slots dirty.
void moe_begin_change(moe_cache *cache);

// Materializes a plane's lazy contents: writes its changed rows back.
bool moe_materialize_plane(const moe_lazy_contents *lazy, moe_storage *storage);

bool moe_write_back(moe_cache *cache);

// Gives every plane rows for each slot, and loads them again if the table has been changed from outside.
bool moe_refresh(moe_cache *cache);

// Whether a plane's memory lacks changes that its rows in the cache have.
static inline bool moe_is_behind(const moe_plane *plane) { return plane->storage->lazy == &plane->lazy; }
