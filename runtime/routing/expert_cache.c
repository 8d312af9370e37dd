// The expert cache. An entry is one expert's part of one weight. A host keeps it resident by mapping its pages of the
// file, and any other device by holding a copy, which a side stream brings in.
//
// A kernel walks through the experts that have rows, a run at a time, and does each run's part of the work that it
// would do anyway. So nothing here can change a result.
#include "routing/expert_cache.h"

#include <stdlib.h>

#include "core/side_stream.h"
#include "core/slots.h"
#include "io/mapped.h"
#include "moe/files.h"
#include "ops/internal.h"
#include "ops/quantized.h"

// The most that a host loads for one run, so that the next one's reading overlaps its work.
enum { RUN_BYTES = 32 << 20 };

typedef struct {
  moe_tensor *rows;  // Those of the whole weight.
  const char *start;
  int64_t bytes;
  int32_t slot;       // -1 unless it counts as resident.
  bool is_mapped;     // On a host: its pages have arrived.
  moe_storage *copy;  // On any other device.
} entry;

struct moe_expert_cache {
  moe_object object;
  moe_device *device;
  entry *entries;
  int64_t count;
  moe_slots slots;
  bool is_uploading;  // The device has not yet waited for the side stream's last copy.
  moe_expert_cache_stats stats;
};

static void destroy_cache(void *object) {
  moe_expert_cache *cache = object;
  for (int64_t id = 0; id < cache->count; id++) {
    moe_release(cache->entries[id].rows);
    moe_release(cache->entries[id].copy);
  }
  free(cache->entries);
  moe_slots_free(&cache->slots);
}

moe_expert_cache *moe_expert_cache_new(moe_device *device, int64_t bytes) {
  if (!MOE_CHECK(bytes > 0, "an expert cache needs at least one byte")) return NULL;
  moe_expert_cache *cache = moe_object_new(sizeof *cache, destroy_cache);
  if (!cache) return NULL;
  cache->device = device;
  cache->slots.by_uses = cache->slots.by_age = true;
  cache->stats.capacity_bytes = bytes;
  return cache;
}

moe_expert_cache *moe_expert_cache_of(const moe_tensor *weight) {
  const moe_stored_weight *stored = moe_stored_weight_of(weight);
  return stored ? stored->cache : NULL;
}

moe_expert_cache_stats moe_expert_cache_report(const moe_expert_cache *cache) { return cache->stats; }

static bool is_host(const moe_expert_cache *cache) { return cache->device->backend->is_host; }

static bool reserve(moe_expert_cache *cache, int64_t count) {
  if (!MOE_CHECK(count <= INT32_MAX, "an expert cache holds at most 2^31 - 1 matrices")) return false;
  entry *larger = realloc(cache->entries, (size_t)count * sizeof *larger);
  if (!larger) return moe_fail(MOE_OUT_OF_MEMORY, "out of host memory");
  cache->entries = larger;
  return moe_slots_reserve(&cache->slots, count);
}

bool moe_cache_stored_rows(moe_expert_cache *cache, moe_tensor *leaf, moe_weight_encoding encoding, moe_tensor *rows) {
  if (!moe_check_stored_rows(leaf, encoding, rows) ||
      !MOE_CHECK(leaf->shape.ndim == 3 && moe_count(leaf) > 0, "a cached weight is [experts, outputs, inputs], not %s",
                 moe_shape_text(leaf->shape)) ||
      !MOE_CHECK(leaf->device == cache->device, "the experts are on %s, but their cache is on %s", leaf->device->name,
                 cache->device->name) ||
      !MOE_CHECK(rows->device->backend->is_host && (!is_host(cache) || moe_is_mapped(rows)),
                 "cached experts lie in a mapped file, or for a GPU in host memory"))
    return false;
  const int64_t experts = leaf->shape.size[0], bytes = moe_count(rows) / experts * (int64_t)moe_dtype_size(rows->dtype);
  const char *start = moe_data(rows);
  moe_stored_weight *stored =
      reserve(cache, cache->count + experts) ? moe_store_weight(leaf, encoding, rows, cache) : NULL;
  if (!stored) return false;
  stored->first_entry = cache->count;
  for (int64_t e = 0; e < experts; e++)
    cache->entries[cache->count++] = (entry){moe_retain(stored->rows), start + e * bytes, bytes, -1, false, NULL};
  cache->stats.total_bytes += experts * bytes;
  if (is_host(cache)) moe_close_window(start, (size_t)(experts * bytes), false, false);
  return true;
}

// ---- Entries coming and going

static bool is_resident(const moe_expert_cache *cache, int64_t id, const moe_tensor *rows) {
  return id >= 0 && id < cache->count && cache->entries[id].rows == rows && cache->entries[id].slot >= 0;
}

// Of the entries that this step has not touched, the one that has served the fewest rows since it came.
static void evict_one(moe_expert_cache *cache) {
  int32_t id = cache->slots.slots[moe_slots_evict(&cache->slots, 1, cache->slots.call)->slot].id;
  entry *gone = &cache->entries[id];
  gone->slot = -1;
  gone->is_mapped = false;
  moe_assign(&gone->copy, NULL);
  if (is_host(cache))
    moe_close_window(gone->start, (size_t)gone->bytes, is_resident(cache, id - 1, gone->rows),
                     is_resident(cache, id + 1, gone->rows));
  cache->stats.resident_bytes -= gone->bytes;
  cache->stats.evictions++;
}

// The block may have served work that is still queued, so the side stream waits for that.
static bool start_upload(moe_expert_cache *cache, int64_t id) {
  moe_scope scope = moe_scope_open();
  moe_device *side = moe_side_stream(cache->device);
  moe_storage *copy = moe_storage_new(cache->device, (size_t)cache->entries[id].bytes);
  entry *wanted = &cache->entries[id];
  if (copy && (!moe_is_mapped(wanted->rows) || moe_populate_bytes(wanted->start, copy->bytes))) {
    moe_wait_for(side, cache->device);
    cache->is_uploading = true;
    if (moe_device_check(side, side->backend->upload(&side->stream, copy->data, wanted->start, copy->bytes)))
      wanted->copy = moe_retain(copy);
  }
  moe_scope_close(scope);
  return !moe_failed();
}

static void start_loading(moe_expert_cache *cache, int64_t id, int64_t uses) {
  moe_expert_cache_stats *stats = &cache->stats;
  const int64_t bytes = cache->entries[id].bytes;
  while (stats->resident_bytes + bytes > stats->capacity_bytes) evict_one(cache);
  if (is_host(cache))
    moe_open_window(cache->entries[id].start, (size_t)bytes);
  else if (!start_upload(cache, id))
    return;
  cache->entries[id].slot = moe_slots_admit(&cache->slots, (int32_t)id, (int32_t)id, uses);
  stats->misses++;
  stats->loaded_bytes += bytes;
  stats->resident_bytes += bytes;
  if (stats->resident_bytes > stats->peak_bytes) stats->peak_bytes = stats->resident_bytes;
}

static void finish_uploads(moe_expert_cache *cache) {
  if (cache->is_uploading) moe_wait_for(cache->device, cache->device->side_stream);
  cache->is_uploading = false;
}

static void finish_mapping(moe_expert_cache *cache, int64_t id) {
  entry *wanted = &cache->entries[id];
  if (wanted->is_mapped || moe_failed()) return;
  wanted->is_mapped = moe_populate_bytes(wanted->start, (size_t)wanted->bytes);
}

// ---- Walking through the experts

static moe_expert_walk *current_walk;

// The weights that a kernel reads together. Two projections may be the halves of one.
typedef struct {
  const moe_expert_walk *walk;
  int64_t first_entries[MOE_MAX_PROJECTIONS + 1];
  int count;
  int64_t expert_bytes;
} request;

static request new_request(const moe_expert_walk *walk, const moe_projection *maps, int count) {
  request r = {walk, {maps->cache_entry - 1}, 1, walk->cache->entries[maps->cache_entry - 1].bytes};
  for (int f = 1; f < count; f++) {
    int64_t first = maps[f].cache_entry - 1;
    if (r.first_entries[r.count - 1] == first) continue;
    r.first_entries[r.count++] = first;
    r.expert_bytes += walk->cache->entries[first].bytes;
  }
  return r;
}

static int64_t rows_of(const request *r, int64_t expert) {
  return r->walk->offsets[expert + 1] - r->walk->offsets[expert];
}

static int64_t skip_idle(const request *r, int64_t expert) {
  while (expert < r->walk->experts && rows_of(r, expert) == 0) expert++;
  return expert;
}

// Where a run from `first` ends if it has at most `most` experts with rows.
static int64_t end_of_run(const request *r, int64_t first, int64_t most) {
  int64_t end = first, missing = 0;
  for (; most > 0 && missing < RUN_BYTES && skip_idle(r, end) < r->walk->experts; most--, end++) {
    end = skip_idle(r, end);
    for (int i = 0; i < r->count; i++) {
      const entry *each = &r->walk->cache->entries[r->first_entries[i] + end];
      if (each->slot < 0) missing += each->bytes;
    }
  }
  return end;
}

typedef enum { KEEP, COUNT_HIT, LOAD, MAP } action;

// Returns how many of the experts have rows.
static int64_t for_each_entry(const request *r, int64_t first, int64_t end, action what) {
  moe_expert_cache *cache = r->walk->cache;
  int64_t experts = 0;
  for (int64_t e = skip_idle(r, first); e < end; e = skip_idle(r, e + 1), experts++)
    for (int i = 0; i < r->count && !moe_failed(); i++) {
      const int64_t id = r->first_entries[i] + e, slot = cache->entries[id].slot;
      if (what == MAP) finish_mapping(cache, id);
      if (what == LOAD && slot < 0) start_loading(cache, id, rows_of(r, e));
      if (what == KEEP && slot >= 0) moe_slots_touch(&cache->slots, slot, 0);
      if (what == COUNT_HIT && slot >= 0) {
        moe_slots_touch(&cache->slots, slot, rows_of(r, e));
        cache->stats.hits++;
      }
    }
  return experts;
}

// Those that are there are touched first, so that none of them makes room for the others.
static int64_t start_run(const request *r, int64_t first, int64_t most) {
  int64_t end = end_of_run(r, first, most);
  for_each_entry(r, first, end, COUNT_HIT);
  for_each_entry(r, first, end, LOAD);
  return end;
}

// A run takes half of the cache at most, and leaves the rest to the next, which is fetched meanwhile.
static bool next_experts(moe_stream *stream, const moe_projection *maps, int count, moe_expert_run *run) {
  moe_expert_cache *cache = current_walk->cache;
  const request r = new_request(current_walk, maps, count);
  const int64_t room = cache->stats.capacity_bytes / r.expert_bytes, most = is_host(cache) && room > 1 ? room / 2 : 1;
  if (!MOE_CHECK(room > 0, "the expert cache has %lld bytes, but one expert takes %lld",
                 (long long)cache->stats.capacity_bytes, (long long)r.expert_bytes))
    return false;
  moe_slots_begin_call(&cache->slots);
  run->first = skip_idle(&r, run->end);
  run->end = run->ahead > run->first ? run->ahead : start_run(&r, run->first, most);
  for_each_entry(&r, run->first, run->end, KEEP);
  if (is_host(cache))
    for_each_entry(&r, run->first, run->end, MAP);
  else
    finish_uploads(cache);
  if (room > 1) run->ahead = start_run(&r, run->end, most);
  for (int f = 0; f < count && !is_host(cache) && run->first < run->end && !moe_failed(); f++)
    run->weights[f] = (char *)cache->entries[maps[f].cache_entry - 1 + run->first].copy->data + maps[f].cache_offset;
  return !moe_failed();
}

void moe_begin_walk(moe_expert_walk *walk, const moe_tensor *weight, moe_tensor *offsets) {
  *walk = (moe_expert_walk){.cache = moe_failed() ? NULL : moe_expert_cache_of(weight), .outer = current_walk};
  current_walk = walk;
  if (!walk->cache || !moe_check_not_capturing("a call of cached experts")) return;
  int32_t *on_host = moe_temporary((size_t)moe_count(offsets), sizeof *on_host);
  moe_to_host(offsets, on_host);
  walk->offsets = on_host;
  walk->experts = moe_count(offsets) - 1;
  walk->cache->device->stream.next_experts = next_experts;
}

bool moe_end_walk(const moe_expert_walk *walk) {
  current_walk = walk->outer;
  if (walk->cache) finish_uploads(walk->cache);
  return !moe_failed();
}
