// When to collect garbage. Lua sees a tensor as a few bytes, so left alone it would never hurry to free one.
#include "binding.h"

enum { MIN_HEADROOM = 16 << 20, MAX_HOST_GROWTH = 32 << 20, MAX_ROUNDS = 1024 };

static size_t collect_at = MIN_HEADROOM;

// A quarter of what is in use. On the host, whose kernels are slow beside a collection, a large model earns no more
// room for garbage than a middling one.
static size_t allowed_growth(size_t used) {
  const moe_device *host = used / 4 > MAX_HOST_GROWTH && !moe_failed() ? moe_device_named("cpu") : NULL;
  size_t on_host = host ? moe_device_memory(host).used : 0;
  return on_host / 4 > MAX_HOST_GROWTH ? (used - on_host) / 4 + MAX_HOST_GROWTH : used / 4;
}

// A collection takes time in proportion to Lua's heap, so a large heap earns more room between two of them.
static size_t next_limit(lua_State *L) {
  size_t used = moe_memory_used(), heap = (size_t)lua_gc(L, LUA_GCCOUNT, 0) << 10;
  return used + allowed_growth(used) + 4 * heap + MIN_HEADROOM;
}

static bool references_dropped, reclaiming;

void drop_reference(int reference) {
  luaL_unref(current_thread(), LUA_REGISTRYINDEX, reference);
  references_dropped = true;
}

// A dying node lets go of its Lua function, whose upvalues may hold the node before it: each round frees one such link.
static int collect(lua_State *L) {
  int rounds = 0;
  do {
    references_dropped = false;
    lua_gc(L, LUA_GCCOLLECT, 0);
  } while (references_dropped && ++rounds < MAX_ROUNDS);
  collect_at = next_limit(L);
  moe_note_collection();
  return 0;
}

void collect_if_due(lua_State *L) {
  if (moe_memory_used() > collect_at || moe_some_device_is_filling())
    collect(L);
  else if (moe_memory_used() < collect_at / 4 && next_limit(L) < collect_at)
    collect_at = next_limit(L);
}

// The last resort, in the middle of an operation: an error must not unwind through it, nor a finalizer re-enter it.
static void reclaim(void) {
  reclaiming = true;
  if (lua_cpcall(current_thread(), collect, NULL) != 0) lua_pop(current_thread(), 1);
  reclaiming = false;
}

bool is_reclaiming(void) { return reclaiming; }
void open_collector(void) { moe_set_reclaimer(reclaim); }
