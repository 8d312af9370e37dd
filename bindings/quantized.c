// Quantized weights, mapped files and the expert cache.
#include <lualib.h>
#include <stdio.h>

#include "binding.h"

#define EXPERT_CACHE "moe.ExpertCache"

// nil is no quantization.
static moe_weight_encoding opt_encoding(lua_State *L, int index) {
  if (lua_isnoneornil(L, index)) return MOE_UNQUANTIZED;
  const char *names[MOE_WEIGHT_ENCODINGS] = {0};
  for (int i = 1; i < MOE_WEIGHT_ENCODINGS; i++) names[i - 1] = moe_encoding_name((moe_weight_encoding)i);
  return (moe_weight_encoding)(1 + arg_choice(L, index, names));
}

static int encoding(lua_State *L) {
  moe_weight_encoding found = moe_encoding_of(arg_weight(L, 1));
  lua_pushstring(L, found == MOE_UNQUANTIZED ? NULL : moe_encoding_name(found));
  return 1;
}

// (encoding, inputs)
static int row_bytes(lua_State *L) {
  moe_weight_encoding named = opt_encoding(L, 1);
  lua_pushnumber(L, (double)moe_layout_of_row(named, arg_integer(L, 2)).bytes);
  return 1;
}

static int stored_rows(lua_State *L) { return push_tensor(L, moe_stored_rows(arg_weight(L, 1))); }

// (values, encoding)
static int quantize_rows(lua_State *L) {
  return push_tensor(L, moe_quantize_rows(arg_tensor(L, 1), opt_encoding(L, 2)));
}

// (rows, encoding, inputs, dtype)
static int dequantize_rows(lua_State *L) {
  return push_tensor(L, moe_dequantize_rows(arg_tensor(L, 1), opt_encoding(L, 2), arg_integer(L, 3), arg_dtype(L, 4)));
}

// (leaf, encoding?, rows, cache?)
static int set_stored_rows(lua_State *L) {
  moe_tensor *leaf = arg_weight(L, 1), *rows = arg_tensor(L, 3);
  moe_weight_encoding named = opt_encoding(L, 2);
  if (lua_isnoneornil(L, 4))
    moe_set_stored_rows(leaf, named, rows);
  else
    moe_cache_stored_rows(arg_object(L, 4, EXPERT_CACHE), leaf, named, rows);
  return 0;
}

enum { WIDEN, REPACK };

// (bytes, bits, rows, columns, block rows, block columns, first row, scales, dtype or encoding)
static int from_blocks(lua_State *L) {
  moe_quantized_rows quantized = {.bits = (int)arg_integer(L, 2),
                                  .rows = arg_integer(L, 3),
                                  .columns = arg_integer(L, 4),
                                  .block_rows = arg_integer(L, 5),
                                  .block_columns = arg_integer(L, 6),
                                  .first_row = arg_integer(L, 7),
                                  .scales = arg_tensor(L, 8)};
  quantized.bytes = arg_bytes(L, 1, &quantized.length);
  return push_tensor(L, call_variant() == WIDEN ? moe_dequantize(quantized, arg_dtype(L, 9))
                                                : moe_repack_rows(quantized, opt_encoding(L, 9)));
}

// ---- Mapped files

// (file, path, offset, shape, dtype)
static int map_file(lua_State *L) {
  FILE **file = luaL_testudata(L, 1, LUA_FILEHANDLE);
  if (!MOE_CHECK(file && *file, "expected an open file")) return 0;
  return push_tensor(
      L, moe_map_file(fileno(*file), arg_string(L, 2), arg_integer(L, 3), arg_shape(L, 4), arg_dtype(L, 5)));
}

// (tensor, folder)
static int map_copy(lua_State *L) { return push_tensor(L, moe_map_copy(arg_tensor(L, 1), arg_string(L, 2))); }

static int is_mapped(lua_State *L) {
  const moe_tensor *t = arg_tensor(L, 1);
  lua_pushboolean(L, t && moe_is_mapped(t));
  return 1;
}

static int drop_pages(lua_State *L) {
  moe_drop_pages(arg_tensor(L, 1));
  return 0;
}

static int checksum(lua_State *L) {
  lua_pushnumber(L, moe_checksum(arg_tensor(L, 1)));
  return 1;
}

// ---- The expert cache

// (bytes, device)
static int new_expert_cache(lua_State *L) {
  return push_object(L, EXPERT_CACHE, moe_expert_cache_new(opt_device(L, 2), arg_integer(L, 1)));
}

// (weight) -> the counts of its cache, and a number that tells that from other caches; or nothing
static int expert_cache_stats(lua_State *L) {
  const moe_expert_cache *cache = moe_expert_cache_of(arg_weight(L, 1));
  if (!cache) return 0;
  moe_expert_cache_stats stats = moe_expert_cache_report(cache);
  lua_newtable(L);
  set_number(L, "hits", stats.hits);
  set_number(L, "misses", stats.misses);
  set_number(L, "evictions", stats.evictions);
  set_number(L, "loaded_bytes", stats.loaded_bytes);
  set_number(L, "resident_bytes", stats.resident_bytes);
  set_number(L, "peak_bytes", stats.peak_bytes);
  set_number(L, "capacity_bytes", stats.capacity_bytes);
  set_number(L, "total_bytes", stats.total_bytes);
  lua_pushnumber(L, (double)(uintptr_t)cache);
  return 2;
}

static int is_cached(lua_State *L) {
  lua_pushboolean(L, moe_expert_cache_of(arg_weight(L, 1)) != NULL);
  return 1;
}

void open_quantized(lua_State *L) {
  static const binding methods[] = {{0}};
  static const binding functions[] = {
      {"encoding", encoding, 0},
      {"row_bytes", row_bytes, 0},
      {"stored_rows", stored_rows, 0},
      {"quantize_rows", quantize_rows, 0},
      {"dequantize_rows", dequantize_rows, 0},
      {"set_stored_rows", set_stored_rows, 0},
      {"dequantize", from_blocks, WIDEN},
      {"repack_rows", from_blocks, REPACK},
      {"map_file", map_file, 0},
      {"map_copy", map_copy, 0},
      {"is_mapped", is_mapped, 0},
      {"drop_pages", drop_pages, 0},
      {"checksum", checksum, 0},
      {"new_expert_cache", new_expert_cache, 0},
      {"expert_cache_stats", expert_cache_stats, 0},
      {"is_cached", is_cached, 0},
      {0},
  };
  define_type(L, EXPERT_CACHE, "ExpertCache", methods);
  set_bindings(L, functions);
}
