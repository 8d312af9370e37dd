// Devices and their memory.
#include <math.h>

#include "binding.h"

// (name?) -> its full name
static int device_name(lua_State *L) {
  moe_device *device = opt_device(L, 1);
  if (device) lua_pushstring(L, moe_device_name(device));
  return 1;
}

static int set_default_device(lua_State *L) {
  moe_set_default_device(moe_device_named(arg_string(L, 1)));
  return 0;
}

static int device_count(lua_State *L) {
  lua_pushinteger(L, moe_device_count(arg_string(L, 1)));
  return 1;
}

static int synchronize(lua_State *L) {
  moe_synchronize();
  return 0;
}

static int memory(lua_State *L) {
  moe_device *device = opt_device(L, 1);
  if (!device) return 0;
  moe_memory now = moe_device_memory(device);
  lua_newtable(L);
  set_number(L, "used", (int64_t)now.used);
  set_number(L, "peak", (int64_t)now.peak);
  set_number(L, "cached", (int64_t)now.cached);
  size_t left = moe_free_memory(device);
  if (left != SIZE_MAX) set_number(L, "free", (int64_t)left);
  return 1;
}

static int reset_memory(lua_State *L) {
  moe_device *device = opt_device(L, 1);
  if (device) (call_variant() ? moe_empty_cache : moe_reset_peak_memory)(device);
  return 0;
}

// (bytes or nil, device?)
static int set_memory_limit(lua_State *L) {
  double bytes = lua_isnoneornil(L, 1) ? INFINITY : arg_number(L, 1);
  moe_device *device = opt_device(L, 2);
  if (MOE_CHECK(bytes >= 0, "the limit must be at least 0 bytes, not %g", bytes))
    moe_set_memory_limit(device, bytes < 0x1p62 ? (size_t)bytes : SIZE_MAX);
  return 0;
}

void open_device(lua_State *L) {
  static const binding functions[] = {
      {"device_name", device_name, 0},
      {"set_default_device", set_default_device, 0},
      {"device_count", device_count, 0},
      {"synchronize", synchronize, 0},
      {"memory", memory, 0},
      {"reset_peak_memory", reset_memory, false},
      {"empty_cache", reset_memory, true},
      {"set_memory_limit", set_memory_limit, 0},
      {0},
  };
  set_bindings(L, functions);
}
