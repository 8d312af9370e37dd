// Which id each slot of a cache holds, and which goes next. This is the host's side, and moves no row.
// The caches of tables and of experts both use it.
//
// An id's place is its position in the order of falling frequency, or without frequencies the id itself. The row of
// least worth goes first, and of equals the one with the highest place.
#pragma once
#include <stdbool.h>
#include <stdint.h>

typedef struct {
  int32_t id;          // -1 when free.
  uint32_t uses;       // Since it was loaded.
  uint32_t last_call;  // The last that used it.
  bool dirty;          // Whether the table's row is out of date.
} moe_slot;

// A worth only rises, so an entry is left as it is on a hit, and brought up to date when its turn comes.
typedef struct {
  uint64_t worth;
  int32_t place, slot;
} moe_candidate;

// The entries from `start` on all go before `bound`, and those before `start` do not.
typedef struct {
  int64_t start;
  moe_candidate bound;
} moe_cut;

enum { MOE_MAX_CUTS = 64 };

typedef struct {
  bool by_uses, by_age;  // What worth is made of, in that order.
  int64_t room, used;
  moe_slot *slots;             // [room]
  moe_candidate *queue;        // [room]: the `used` slots, with the next to go at their end, and then the free ones.
  moe_cut cuts[MOE_MAX_CUTS];  // Rising. Between two of them the queue is in no order.
  int cut_count;
  uint64_t pivot_state;
  uint32_t call;  // The current one.
} moe_slots;

bool moe_slots_reserve(moe_slots *s, int64_t room);
void moe_slots_free(moe_slots *s);

// A loop over slots that lie anywhere asks for the one this many turns ahead.
enum { MOE_SLOTS_AHEAD = 32 };

static inline void moe_slots_prefetch(const moe_slots *s, int64_t slot) { __builtin_prefetch(&s->slots[slot], 0, 2); }

void moe_slots_begin_call(moe_slots *s);

static inline void moe_slots_touch(moe_slots *s, int64_t slot, int64_t uses) {
  moe_slot *touched = &s->slots[slot];
  touched->uses = uses < UINT32_MAX - touched->uses ? touched->uses + (uint32_t)uses : UINT32_MAX;
  touched->last_call = s->call;
}

// Returns the slot. One must be free.
int32_t moe_slots_admit(moe_slots *s, int32_t id, int32_t place, int64_t uses);

// Frees `count` slots that the current call has not touched, and last of all those touched since call `held_from`.
// Returns their entries. These and the slots stay as they were until the next change.
const moe_candidate *moe_slots_evict(moe_slots *s, int64_t count, uint32_t held_from);

// The same for all of them.
const moe_candidate *moe_slots_clear(moe_slots *s);
