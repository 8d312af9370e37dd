// Looking ids up in a cache. The side stream finds the distinct ids and reads their entries in the directory, and the
// host chooses the slots of those that are missing.
#include <stdlib.h>
#include <string.h>

#include "embedding/internal.h"

static uint64_t next_epoch(void) {
  static uint64_t epoch;
  return ++epoch;
}

static moe_tensor *host_list(int64_t count, moe_dtype dtype) {
  return moe_empty(MOE_SHAPE(count), dtype, moe_device_named("cpu"));
}

// ---- Making one

static void destroy_cache(void *object) {
  moe_cache *cache = object;
  moe_slots_free(&cache->slots);
  moe_release(cache->directory);
  moe_release(cache->in_flight);
  for (int m = 0; m < cache->member_count; m++) moe_note_gradient(&cache->members[m], NULL, NULL, -1);
  free(cache->members);
  free(cache->folder);
}

// The counts and their ids, by place.
static moe_selection sort_frequencies(moe_tensor *frequencies, int64_t rows) {
  if (!frequencies || !moe_check_integer(frequencies, "the frequencies") ||
      !moe_check_shape_is(frequencies, MOE_SHAPE(rows), "the frequencies"))
    return (moe_selection){0};
  moe_selection sorted =
      moe_topk(moe_plain(moe_to_device(frequencies, moe_device_named("cpu")), MOE_INT64), rows, 0, true);
  const int64_t *counts = moe_data(sorted.values);
  (void)MOE_CHECK(counts[rows - 1] >= 0, "the frequencies must not be negative, but one is %lld",
                  (long long)counts[rows - 1]);
  return sorted;
}

// The warm rows get their slots here, and are loaded as any plane's are when it is first used.
static void fill_directory(moe_cache *cache, const moe_table_request *request) {
  moe_selection sorted = sort_frequencies(request->frequencies, cache->rows);
  const int64_t *ids = moe_data(sorted.indices), *counts = moe_data(sorted.values);
  moe_tensor *directory = host_list(cache->rows, MOE_INT32);
  if (!moe_slots_reserve(&cache->slots, cache->capacity)) return;
  int32_t *entries = moe_data(directory);
  for (int32_t place = (int32_t)cache->rows - 1; place >= 0; place--) {
    int32_t id = ids ? (int32_t)ids[place] : place;
    entries[id] =
        place < request->warm_rows ? moe_slots_admit(&cache->slots, id, place, counts ? counts[place] : 0) : ~place;
  }
  moe_assign(&cache->directory, moe_to_device(directory, cache->side_stream));
}

moe_cache *moe_cache_new(const moe_table_request *request) {
  moe_cache *cache = moe_object_new(sizeof *cache, destroy_cache);
  if (!cache) return NULL;
  if (!(cache->members = calloc(1, sizeof *cache->members))) {
    moe_fail(MOE_OUT_OF_MEMORY, "out of host memory");
    return NULL;
  }
  cache->member_count = 1;
  cache->device = request->device;
  cache->side_stream = moe_side_stream(request->device);
  cache->rows = request->placement.whole.size[0];
  cache->capacity = request->cache_rows;
  cache->buffer_rows = request->buffer_rows;
  cache->pinned = request->pinned;
  cache->folder = request->path ? moe_folder_of(request->path) : NULL;
  cache->slots.by_uses = request->eviction == MOE_EVICT_LFU;
  cache->slots.by_age = cache->slots.by_uses && !request->frequencies;
  cache->epoch = next_epoch();
  fill_directory(cache, request);
  return moe_failed() ? NULL : cache;
}

// ---- Changing the directory

typedef struct {
  int64_t count;
  moe_tensor *ids, *entries;            // On the host.
  moe_tensor *side_ids, *side_entries;  // The same, unless the side stream is a GPU's.
} amendment;

static amendment amendment_for(const moe_cache *cache, int64_t count) {
  amendment a = {.ids = host_list(count, MOE_INT64), .entries = host_list(count, MOE_INT32)};
  bool shared = cache->side_stream->backend->is_host;
  a.side_ids = shared ? a.ids : moe_empty(MOE_SHAPE(count), MOE_INT64, cache->side_stream);
  a.side_entries = shared ? a.entries : moe_empty(MOE_SHAPE(count), MOE_INT32, cache->side_stream);
  return a;
}

static void amend(amendment *a, int32_t id, int32_t entry) {
  ((int64_t *)a->ids->storage->data)[a->count] = id;
  ((int32_t *)a->entries->storage->data)[a->count++] = entry;
}

static bool apply(moe_cache *cache, const amendment *a) {
  if (a->side_ids != a->ids) {
    moe_upload(a->side_ids, moe_data(a->ids), a->count);
    moe_upload(a->side_entries, moe_data(a->entries), a->count);
  }
  return moe_move_rows(cache->directory, a->side_ids, a->side_entries, NULL);
}

// Strikes out rows that have lost their slots, and lists the dirty ones if there can be any.
static void see_off(moe_cache *cache, const moe_candidate *evicted, int64_t count, amendment *a,
                    moe_row_transfer *leaving) {
  for (int64_t i = 0; i < count; i++) {
    if (i + MOE_SLOTS_AHEAD < count) moe_slots_prefetch(&cache->slots, evicted[i + MOE_SLOTS_AHEAD].slot);
    moe_slot *slot = &cache->slots.slots[evicted[i].slot];
    amend(a, slot->id, ~evicted[i].place);
    if (leaving && slot->dirty) moe_row_transfer_add(leaving, slot->id, evicted[i].slot);
    *slot = (moe_slot){.id = -1};
  }
  if (count > 0) cache->epoch = next_epoch();
}

// ---- Looking up

// A call's distinct ids, on the host.
typedef struct {
  int64_t count;
  const int64_t *ids;
  const int32_t *entries;  // The directory's.
  const int32_t *starts;   // NULL if the call is not counted.
  int64_t *slots;          // To be filled in.
} wanted_rows;

static int64_t uses_of(const wanted_rows *wanted, int64_t u) {
  return wanted->starts ? wanted->starts[u + 1] - wanted->starts[u] : 0;
}

// Positions among the wanted rows, rising.
typedef struct {
  int32_t *hits, *misses;
  int64_t hit_count, miss_count;
} verdicts;

// A hit is a coin toss, so each position is written to both lists, and only the counts depend on it.
static verdicts sort_out(const wanted_rows *wanted) {
  verdicts v = {.hits = moe_data(host_list(wanted->count, MOE_INT32)),
                .misses = moe_data(host_list(wanted->count, MOE_INT32))};
  for (int32_t u = 0, count = moe_failed() ? 0 : (int32_t)wanted->count; u < count; u++) {
    v.hits[u - v.miss_count] = v.misses[v.miss_count] = u;
    v.miss_count += wanted->entries[u] < 0;
  }
  v.hit_count = wanted->count - v.miss_count;
  return v;
}

static void note_hits(moe_slots *s, const wanted_rows *wanted, verdicts v) {
  for (int64_t i = 0; i < v.hit_count; i++) {
    if (i + MOE_SLOTS_AHEAD < v.hit_count) moe_slots_prefetch(s, wanted->entries[v.hits[i + MOE_SLOTS_AHEAD]]);
    int32_t u = v.hits[i];
    moe_slots_touch(s, wanted->slots[u] = wanted->entries[u], uses_of(wanted, u));
  }
}

static void count_call(moe_cache_stats *stats, const wanted_rows *wanted, verdicts v, int64_t write_backs) {
  int64_t misses = v.miss_count, missed_lookups = 0;
  for (int64_t i = 0; i < misses; i++) missed_lookups += uses_of(wanted, v.misses[i]);
  stats->calls++;
  stats->lookups += wanted->starts[wanted->count];
  stats->missed_lookups += missed_lookups;
  stats->last = (moe_cache_counts){wanted->count - misses, misses, write_backs};
  stats->total.hits += stats->last.hits;
  stats->total.misses += misses;
  stats->total.write_backs += write_backs;
}

// All memory is taken before the first change, so that running out of it leaves the cache as it was.
static bool make_resident(moe_cache *cache, const wanted_rows *wanted) {
  moe_slots *s = &cache->slots;
  verdicts v = sort_out(wanted);
  int64_t misses = v.miss_count, room = wanted->count > cache->capacity ? wanted->count : cache->capacity;
  int64_t evictions = s->used + misses > room ? s->used + misses - room : 0;
  if (!moe_slots_reserve(s, room) || !moe_settle(cache) || !moe_refresh(cache)) return false;
  amendment changes = amendment_for(cache, evictions + misses);
  moe_row_transfer *leaving = moe_row_transfer_new(cache, MOE_LEAVING, evictions);
  moe_row_transfer *arriving = moe_row_transfer_new(cache, MOE_ARRIVING, misses);
  if (moe_failed()) return false;

  moe_slots_begin_call(s);
  note_hits(s, wanted, v);
  uint32_t held_from = cache->prefetching && cache->first_unfinished < s->call ? cache->first_unfinished : s->call;
  see_off(cache, moe_slots_evict(s, evictions, held_from), evictions, &changes, leaving);
  for (int64_t i = 0; i < misses; i++) {
    if (s->used + MOE_SLOTS_AHEAD < s->room) moe_slots_prefetch(s, s->queue[s->used + MOE_SLOTS_AHEAD].slot);
    int32_t u = v.misses[i], id = (int32_t)wanted->ids[u],
            slot = moe_slots_admit(s, id, ~wanted->entries[u], uses_of(wanted, u));
    amend(&changes, id, slot);
    moe_row_transfer_add(arriving, id, wanted->slots[u] = slot);
  }
  if (wanted->starts) count_call(&cache->stats, wanted, v, leaving->count);
  return apply(cache, &changes) && moe_exchange(cache, leaving, arriving);
}

static moe_tensor *on_host(moe_tensor *x) {
  return moe_failed() || x->device->backend->is_host ? x : moe_to_device(x, moe_device_named("cpu"));
}

// `ids` are the look-up's, and like `starts` are on the side stream.
static bool find_slots(moe_cache *cache, moe_lookup *lookup, moe_tensor *ids, moe_tensor *starts) {
  if (moe_failed()) return false;
  moe_tensor *entries = moe_empty(ids->shape, MOE_INT32, cache->side_stream),
             *slots = host_list(moe_count(ids), MOE_INT64);
  moe_move_rows(entries, NULL, cache->directory, ids);
  wanted_rows wanted = {moe_count(ids), moe_data(lookup->host_ids), moe_data(on_host(entries)),
                        starts ? moe_data(on_host(starts)) : NULL, moe_data(slots)};
  if (moe_failed() || !make_resident(cache, &wanted)) return false;
  moe_tensor *rows = moe_to_device(slots, cache->device);
  if (!rows) return false;
  moe_assign(&lookup->host_slots, slots);
  moe_assign(&lookup->rows, rows);
  lookup->epoch = cache->epoch;
  return true;
}

// Copies between a device and its side stream, whose memory is otherwise ordered for that one alone.
static moe_tensor *hand_over(moe_tensor *x, moe_device *to) {
  if (moe_failed() || x->device == to) return x;
  moe_wait_for(to, x->device);
  moe_tensor *copy = moe_map(MOE_MAP_COPY, moe_empty(x->shape, x->dtype, to), &x, 1);
  moe_wait_for(x->device, to);
  return copy;
}

moe_lookup *moe_cache_look_up(moe_cache *cache, moe_tensor *ids, moe_fault_kind fault, bool counted) {
  if (!moe_check_not_capturing("a cached look-up")) return NULL;
  if (!moe_hold_planes(cache)) return NULL;
  ids = ids->device == cache->device ? hand_over(ids, cache->side_stream) : moe_to_device(ids, cache->side_stream);
  moe_lookup *lookup = moe_group_ids(ids, cache->rows, fault, true);
  if (!lookup) return NULL;
  moe_assign(&lookup->host_ids, on_host(lookup->ids));
  find_slots(cache, lookup, lookup->ids, counted ? lookup->starts : NULL);
  lookup->call = cache->slots.call;
  moe_tensor **parts[] = {&lookup->ids, &lookup->starts, &lookup->order, &lookup->members};
  for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) moe_assign(parts[i], hand_over(*parts[i], cache->device));
  return moe_failed() ? NULL : lookup;
}

static bool is_in_place(const moe_cache *cache, const moe_lookup *lookup) {
  if (lookup->epoch == cache->epoch) return true;
  const int64_t *ids = moe_data(lookup->host_ids), *slots = moe_data(lookup->host_slots);
  for (int64_t u = 0, count = moe_count(lookup->host_ids); u < count; u++)
    if (slots[u] >= cache->slots.room || cache->slots.slots[slots[u]].id != ids[u]) return false;
  return true;
}

bool moe_cache_revisit(moe_cache *cache, moe_lookup *lookup) {
  if (!moe_check_not_capturing("a cached look-up")) return false;
  if (!moe_hold_planes(cache)) return false;
  if (!is_in_place(cache, lookup))
    return find_slots(cache, lookup, moe_to_device(lookup->host_ids, cache->side_stream), NULL);
  lookup->epoch = cache->epoch;
  return moe_refresh(cache);
}

bool moe_cache_revisit_all(moe_cache *cache, moe_lookup *const *lookups, int count) {
  if (!moe_check_not_capturing("a cached look-up") || !moe_hold_planes(cache)) return false;
  moe_tensor **ids = moe_temporary((size_t)count, sizeof(moe_tensor *));
  if (!ids) return false;
  bool in_place = true;
  for (int i = 0; i < count; i++) {
    ids[i] = lookups[i]->host_ids;
    in_place = in_place && is_in_place(cache, lookups[i]);
  }
  if (in_place) {
    for (int i = 0; i < count; i++) lookups[i]->epoch = cache->epoch;
    return moe_refresh(cache);
  }
  moe_lookup all = {.host_ids = moe_cat(ids, count, 0)};
  find_slots(cache, &all, moe_to_device(all.host_ids, cache->side_stream), NULL);
  for (int64_t i = 0, first = 0; i < count && !moe_failed(); first += moe_count(ids[i++])) {
    moe_tensor *slots = moe_narrow(all.host_slots, 0, first, moe_count(ids[i]));
    moe_tensor *rows = moe_narrow(all.rows, 0, first, moe_count(ids[i]));
    if (moe_failed()) break;
    moe_assign(&lookups[i]->host_slots, slots);
    moe_assign(&lookups[i]->rows, rows);
    lookups[i]->epoch = cache->epoch;
  }
  moe_release(all.host_slots);
  moe_release(all.rows);
  return !moe_failed();
}

// ---- As a whole

bool moe_cache_flush(moe_cache *cache) {
  if (moe_failed() || !moe_write_back(cache)) return false;
  int64_t count = cache->slots.used;
  amendment changes = amendment_for(cache, count);
  if (moe_failed()) return false;
  see_off(cache, moe_slots_clear(&cache->slots), count, &changes, NULL);
  return apply(cache, &changes);
}

void moe_cache_set_prefetching(moe_cache *cache, bool prefetching) {
  if (moe_failed() || cache->prefetching == prefetching) return;
  cache->prefetching = prefetching;
  cache->first_unfinished = cache->slots.call + 1;
}

moe_cache_stats moe_cache_get_stats(const moe_cache *cache) {
  moe_cache_stats stats = cache->stats;
  stats.cached_rows = cache->slots.used;
  stats.bookkeeping_bytes = (int64_t)cache->directory->storage->bytes +
                            cache->slots.room * (int64_t)(sizeof(moe_slot) + sizeof(moe_candidate));
  return stats;
}

void moe_cache_reset_stats(moe_cache *cache) {
  if (!moe_failed()) memset(&cache->stats, 0, sizeof cache->stats);
}
