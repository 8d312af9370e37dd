// Capture and replay, for lua/moe/cuda_graph/init.lua.
#include "ops/graph.h"

#include "binding.h"

#define GRAPH "moe.Graph"

static int can_capture(lua_State *L) {
  moe_device *device = opt_device(L, 1);
  lua_pushboolean(L, device && moe_can_capture(device));
  return 1;
}

static int begin_capture(lua_State *L) {
  moe_device *device = opt_device(L, 1);
  if (device) moe_begin_capture(device);
  return 0;
}

static int begin_host_capture(lua_State *L) {
  moe_device *device = opt_device(L, 1);
  if (device) moe_begin_host_capture(device);
  return 0;
}

static int end_capture(lua_State *L) { return push_object(L, GRAPH, moe_end_capture()); }

static int cancel_capture(lua_State *L) {
  moe_cancel_capture();
  return 0;
}

// (graph) -> "fits", "differs" or "stale"
static int check_graph(lua_State *L) {
  static const char *const names[] = {"fits", "differs", "stale"};
  const moe_graph *graph = arg_object(L, 1, GRAPH);
  if (graph) lua_pushstring(L, names[moe_check_graph(graph)]);
  return 1;
}

static int replay(lua_State *L) {
  moe_replay(arg_object(L, 1, GRAPH));
  return 0;
}

static int alias(lua_State *L) { return push_tensor(L, moe_alias(arg_tensor(L, 1))); }

void open_graph(lua_State *L) {
  static const binding methods[] = {{0}};
  static const binding functions[] = {
      {"can_capture", can_capture, 0},
      {"begin_capture", begin_capture, 0},
      {"begin_host_capture", begin_host_capture, 0},
      {"graph", end_capture, 0},
      {"cancel_capture", cancel_capture, 0},
      {"check_graph", check_graph, 0},
      {"replay", replay, 0},
      {"alias", alias, 0},
      {0},
  };
  define_type(L, GRAPH, "Graph", methods);
  set_bindings(L, functions);
}
