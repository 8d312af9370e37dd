// Embedding bags, and the CachedEmbeddingBag userdata, which is a table's cache.
#include "binding.h"

#define CACHED_BAG "moe.CachedEmbeddingBag"

static int64_t opt_id(lua_State *L, int index) { return lua_isnil(L, index) ? -1 : arg_integer(L, index); }

static moe_bag_settings arg_settings(lua_State *L, int index) {
  static const char *const modes[] = {"sum", "mean", "max", NULL};
  return (moe_bag_settings){
      .mode = (moe_bag_mode)arg_choice(L, field(L, index, "mode"), modes),
      .has_end_marker = opt_flag(L, field(L, index, "include_last_offset"), false),
      .padding = opt_id(L, field(L, index, "padding_idx")),
      .by_frequency = opt_flag(L, field(L, index, "scale_grad_by_freq"), false),
      .sparse = opt_flag(L, field(L, index, "sparse"), false),
  };
}

// (table, ids, offsets?, weights?, settings)
static int bounds(lua_State *L) {
  moe_bag_call call = {arg_tensor(L, 2), opt_tensor(L, 3), opt_tensor(L, 4)};
  return push_tensor(L, moe_bag_bounds(arg_tensor(L, 1), call, arg_settings(L, 5)));
}

// (table, ids, counted)
static int look_up(lua_State *L) {
  return push_object(L, LOOKUP, moe_look_up(arg_tensor(L, 1), arg_tensor(L, 2), opt_flag(L, 3, true)));
}

// (table, lookup, bounds, weights?, settings)
static int bag(lua_State *L) {
  return push_tensor(L, moe_embedding_bag(arg_tensor(L, 1), arg_object(L, 2, LOOKUP), arg_tensor(L, 3),
                                          opt_tensor(L, 4), arg_settings(L, 5)));
}

static int lookup_rows(lua_State *L) {
  return push_tensor(L, moe_lookup_rows(arg_tensor(L, 2), arg_object(L, 1, LOOKUP)));
}

static int scale_rows(lua_State *L) {
  moe_scale_rows(arg_tensor(L, 2), arg_object(L, 1, LOOKUP), arg_tensor(L, 3));
  return 0;
}

// ---- Cached tables

static int empty_bag(lua_State *L) {
  *(void **)lua_newuserdata(L, sizeof(void *)) = NULL;
  luaL_setmetatable(L, CACHED_BAG);
  return 1;
}

// (request, empty bag) -> the table, whose cache the bag now holds
static int new_table(lua_State *L) {
  void **handle = luaL_testudata(L, 2, CACHED_BAG);
  if (!handle) fail_argument(L, 2, CACHED_BAG);
  static const char *const strategies[] = {"dataset", "lfu", NULL};
  int path = field(L, 1, "path"), group = field(L, 1, "group");
  moe_tensor *table = moe_cached_table_new((moe_table_request){
      .placement = {.whole = arg_shape(L, field(L, 1, "whole")),
                    .dim = 1,
                    .first = arg_integer(L, field(L, 1, "first")) - 1,
                    .blocks = 1,
                    .replicas = lua_isnil(L, group) ? NULL : arg_object(L, group, GROUP)},
      .width = arg_integer(L, field(L, 1, "length")),
      .dtype = arg_dtype(L, field(L, 1, "dtype")),
      .values = opt_tensor(L, field(L, 1, "_weight")),
      .bound = (float)arg_number(L, field(L, 1, "bound")),
      .zero_row = opt_id(L, field(L, 1, "padding_idx")),
      .path = lua_isnil(L, path) ? NULL : arg_string(L, path),
      .reuse = opt_flag(L, field(L, 1, "reuse"), false),
      .pinned = opt_flag(L, field(L, 1, "pin_weight"), false),
      .device = opt_device(L, field(L, 1, "device")),
      .cache_rows = arg_integer(L, field(L, 1, "cache_rows")),
      .warm_rows = arg_integer(L, field(L, 1, "warm_rows")),
      .buffer_rows = arg_integer(L, field(L, 1, "buffer_size")),
      .eviction = (moe_eviction)arg_choice(L, field(L, 1, "evict_strategy"), strategies),
      .frequencies = opt_tensor(L, field(L, 1, "ids_freq_mapping")),
  });
  if (handle && table) moe_assign(handle, moe_cache_of(table));
  return push_tensor(L, table);
}

// (table, width, value)
static int new_table_state(lua_State *L) {
  return push_tensor(L, moe_table_state_new(arg_tensor(L, 1), arg_integer(L, 2), (float)arg_number(L, 3)));
}

// (tensor) -> its cache's device, or nothing if it is no cached table
static int cache_device(lua_State *L) {
  const moe_tensor *table = arg_weight(L, 1);
  if (!moe_cache_of(table)) return 0;
  lua_pushstring(L, moe_device_name(moe_working_device(table)));
  return 1;
}

static int move_cache(lua_State *L) {
  moe_cache_move(arg_tensor(L, 1), opt_device(L, 2));
  return 0;
}

static moe_cache *self(lua_State *L) { return arg_object(L, 1, CACHED_BAG); }

static int flush(lua_State *L) {
  moe_cache_flush(self(L));
  return 0;
}

static int set_prefetching(lua_State *L) {
  moe_cache_set_prefetching(self(L), opt_flag(L, 2, true));
  return 0;
}

static int reset_stats(lua_State *L) {
  moe_cache_reset_stats(self(L));
  return 0;
}

static void set_counts(lua_State *L, moe_cache_counts counts) {
  set_number(L, "hits", counts.hits);
  set_number(L, "misses", counts.misses);
  set_number(L, "write_backs", counts.write_backs);
}

static void set_traffic(lua_State *L, const char *name, moe_cache_traffic traffic) {
  lua_newtable(L);
  set_number(L, "rows", traffic.rows);
  set_number(L, "elements", traffic.elements);
  set_number(L, "bytes", traffic.bytes);
  set_number(L, "transfers", traffic.transfers);
  lua_pushnumber(L, traffic.seconds);
  lua_setfield(L, -2, "seconds");
  lua_setfield(L, -2, name);
}

static int stats(lua_State *L) {
  const moe_cache *cache = self(L);
  if (!cache) return 0;
  moe_cache_stats s = moe_cache_get_stats(cache);
  lua_newtable(L);
  set_number(L, "calls", s.calls);
  set_number(L, "lookups", s.lookups);
  set_number(L, "missed_lookups", s.missed_lookups);
  set_number(L, "cached_rows", s.cached_rows);
  set_number(L, "bookkeeping_bytes", s.bookkeeping_bytes);
  set_counts(L, s.total);
  set_traffic(L, "loaded", s.loaded);
  set_traffic(L, "stored", s.stored);
  lua_newtable(L);
  set_counts(L, s.last);
  lua_setfield(L, -2, "last");
  return 1;
}

void open_embedding(lua_State *L) {
  static const binding lookup_methods[] = {{"rows", lookup_rows, 0}, {"scale_rows", scale_rows, 0}, {0}};
  static const binding bag_methods[] = {
      {"flush", flush, 0},
      {"set_prefetching", set_prefetching, 0},
      {"stats", stats, 0},
      {"reset_stats", reset_stats, 0},
      {0},
  };
  static const binding functions[] = {
      {"bags", bounds, 0},
      {"look_up", look_up, 0},
      {"embedding_bag", bag, 0},
      {"empty_bag", empty_bag, 0},
      {"new_table", new_table, 0},
      {"new_table_state", new_table_state, 0},
      {"cache_device", cache_device, 0},
      {"move_cache", move_cache, 0},
      {0},
  };
  define_type(L, LOOKUP, "Lookup", lookup_methods);
  define_type(L, CACHED_BAG, "CachedEmbeddingBag", bag_methods);
  set_bindings(L, functions);
}
