// Rows are evicted by the thousand and in no order, so the queue is sorted only as far as a quickselect leaves it, and
// keeps its cuts for the next call: the quickheap of Paredes and Navarro. Unlike a heap it reads memory in sequence.
#include "core/slots.h"

#include <stdlib.h>

#include "moe/status.h"

static bool grow(void *array, int64_t count, size_t size) {
  void *larger = realloc(*(void **)array, (size_t)count * size);
  if (larger) *(void **)array = larger;
  return larger || moe_fail(MOE_OUT_OF_MEMORY, "out of host memory for %lld slots", (long long)count);
}

bool moe_slots_reserve(moe_slots *s, int64_t room) {
  if (moe_failed() || room <= s->room) return !moe_failed();
  if (!grow(&s->slots, room, sizeof *s->slots) || !grow(&s->queue, room, sizeof *s->queue)) return false;
  for (; s->room < room; s->room++) {
    s->slots[s->room] = (moe_slot){.id = -1};
    s->queue[s->room] = (moe_candidate){.slot = (int32_t)s->room};
  }
  return true;
}

void moe_slots_free(moe_slots *s) {
  free(s->slots);
  free(s->queue);
}

static uint64_t worth_of(const moe_slots *s, const moe_slot *slot) {
  return (s->by_uses ? (uint64_t)slot->uses << 32 : 0) | (s->by_age ? slot->last_call : 0);
}

// When the numbers run out, every row counts as equally old.
void moe_slots_begin_call(moe_slots *s) {
  if (s->call == UINT32_MAX - 1) {
    for (moe_candidate *entry = s->queue; entry < s->queue + s->used; entry++) {
      s->slots[entry->slot].last_call = 0;
      entry->worth = worth_of(s, &s->slots[entry->slot]);
    }
    s->call = s->cut_count = 0;
  }
  s->call++;
}

static bool goes_before(moe_candidate a, moe_candidate b) {
  return (a.worth < b.worth) | ((a.worth == b.worth) & (a.place > b.place));
}

// Each part that the entry passes hands its first entry to its own end, to make room.
static void enqueue(moe_slots *s, moe_candidate entry) {
  int64_t at = s->used++;
  for (int c = s->cut_count - 1; c >= 0 && !goes_before(entry, s->cuts[c].bound); c--) {
    s->queue[at] = s->queue[s->cuts[c].start];
    at = s->cuts[c].start++;
  }
  s->queue[at] = entry;
}

static int64_t last_part_size(const moe_slots *s) {
  return s->used - (s->cut_count ? s->cuts[s->cut_count - 1].start : 0);
}

// Each entry moves as one vector. If it were stored field by field, the next swap's load would have to wait.
static void swap_entries(moe_candidate *a, moe_candidate *b) {
  typedef char whole __attribute__((vector_size(sizeof(moe_candidate)), aligned(1), may_alias));
  whole first = *(whole *)a;
  *(whole *)a = *(whole *)b;
  *(whole *)b = first;
}

static void cut_last_part(moe_slots *s) {
  s->pivot_state = s->pivot_state * 6364136223846793005u + 1442695040888963407u;
  int64_t size = last_part_size(s), start = s->used - size;
  moe_candidate *queue = s->queue, pivot = queue[start + (int64_t)((s->pivot_state >> 32) % (uint64_t)size)];
  for (int64_t at = start, end = s->used; at < end; at++) {
    bool stays_ahead = !goes_before(queue[at], pivot);
    swap_entries(&queue[at], &queue[start]);
    start += stays_ahead;
  }
  if (start == s->used) return;
  s->cut_count -= s->cut_count == MOE_MAX_CUTS;  // Forgetting a cut only costs time.
  s->cuts[s->cut_count++] = (moe_cut){start, pivot};
}

int32_t moe_slots_admit(moe_slots *s, int32_t id, int32_t place, int64_t uses) {
  int32_t slot = s->queue[s->used].slot;
  s->slots[slot] = (moe_slot){.id = id};
  moe_slots_touch(s, slot, uses);
  enqueue(s, (moe_candidate){worth_of(s, &s->slots[slot]), place, slot});
  return slot;
}

// Takes off the queue one of the `wanted` entries of least worth, and leaves it just after the end.
static const moe_slot *dequeue(moe_slots *s, int64_t wanted) {
  for (;;) {
    while (last_part_size(s) == 0) s->cut_count--;
    while (last_part_size(s) > wanted) cut_last_part(s);
    moe_candidate entry = s->queue[--s->used];
    if (s->used >= MOE_SLOTS_AHEAD) moe_slots_prefetch(s, s->queue[s->used - MOE_SLOTS_AHEAD].slot);
    const moe_slot *slot = &s->slots[entry.slot];
    if (entry.worth == worth_of(s, slot)) return slot;
    entry.worth = worth_of(s, slot);
    enqueue(s, entry);
  }
}

const moe_candidate *moe_slots_evict(moe_slots *s, int64_t count, uint32_t held_from) {
  int64_t end = s->used, loose = 0, held = 0;
  while (loose < count && s->used > 0) {
    uint32_t last_call = dequeue(s, count - loose)->last_call;
    loose += last_call < held_from;
    held += last_call >= held_from && last_call != s->call;
  }
  while (s->cut_count > 0 && last_part_size(s) < count) s->cut_count--;  // Every new entry would pass these.
  if (end - s->used == loose) return s->queue + s->used;

  // Of the entries taken, the last come first here. Those that stay go back.
  int64_t staying = held - (count - loose);
  for (int64_t at = s->used; at < end; at++) {
    moe_candidate entry = s->queue[at];
    uint32_t last_call = s->slots[entry.slot].last_call;
    if (last_call != s->call && (last_call < held_from || staying-- <= 0)) continue;
    s->queue[at] = s->queue[s->used];
    enqueue(s, entry);
  }
  return s->queue + s->used;
}

const moe_candidate *moe_slots_clear(moe_slots *s) {
  s->used = s->cut_count = 0;
  return s->queue;
}
