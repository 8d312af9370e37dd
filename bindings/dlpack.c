// Tensors from and to pointers to DLManagedTensor or DLManagedTensorVersioned.
#include <string.h>

#include "binding.h"

static int to_dlpack(lua_State *L) {
  lua_pushlightuserdata(L, moe_to_dlpack(arg_tensor(L, 1)));
  return 1;
}

static int to_dlpack_versioned(lua_State *L) {
  lua_pushlightuserdata(L, moe_to_dlpack_versioned(arg_tensor(L, 1)));
  return 1;
}

// (a light userdata, or a cdata of type void *)
static int from_dlpack(lua_State *L) {
  void *managed = NULL;
  if (lua_islightuserdata(L, 1))
    managed = lua_touserdata(L, 1);
  else if (strcmp(luaL_typename(L, 1), "cdata") == 0)
    managed = *(void *const *)lua_topointer(L, 1);
  else
    fail_argument(L, 1, "a pointer to a DLManagedTensor");
  return push_tensor(L, moe_from_dlpack(managed));
}

void open_dlpack(lua_State *L) {
  static const binding methods[] = {{"to_dlpack", to_dlpack, 0}, {"to_dlpack_versioned", to_dlpack_versioned, 0}, {0}};
  static const binding functions[] = {{"from_dlpack", from_dlpack, 0}, {0}};
  set_tensor_methods(L, methods);
  set_bindings(L, functions);
}
