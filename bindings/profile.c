// Profiles. lua/moe/monitor/profile.lua adds them up.
#include "binding.h"

static int start(lua_State *L) {
  moe_start_profile();
  return 0;
}

static void set_seconds(lua_State *L, const char *name, double value) {
  lua_pushnumber(L, value);
  lua_setfield(L, -2, name);
}

static int stop(lua_State *L) {
  int count;
  const moe_measurement *list = moe_stop_profile(&count);
  lua_createtable(L, count, 0);
  for (int i = 0; i < count; i++) {
    lua_createtable(L, 0, 6);
    lua_pushfstring(L, list[i].backward ? "%s backward" : "%s", list[i].name);
    lua_setfield(L, -2, "name");
    set_seconds(L, "start", list[i].start);
    set_seconds(L, "seconds", list[i].seconds);
    set_seconds(L, "own_seconds", list[i].own_seconds);
    set_number(L, "bytes", list[i].bytes);
    set_number(L, "kernels", list[i].kernels);
    lua_rawseti(L, -2, i + 1);
  }
  return 1;
}

void open_profile(lua_State *L) {
  static const binding functions[] = {{"start_profile", start, 0}, {"stop_profile", stop, 0}, {0}};
  set_bindings(L, functions);
}
