// core.ops: the operations that have registered themselves (see moe/registry.h).
#include "moe/registry.h"

#include <math.h>

#include "binding.h"

static moe_argument read_argument(lua_State *L, int index, moe_argument_kind kind) {
  bool absent = lua_isnoneornil(L, index);
  switch (kind) {
    case MOE_ARG_TENSOR: return (moe_argument){.tensor = arg_tensor(L, index)};
    case MOE_ARG_OPTIONAL_TENSOR: return (moe_argument){.tensor = opt_tensor(L, index)};
    case MOE_ARG_WEIGHT: return (moe_argument){.tensor = arg_weight(L, index)};
    case MOE_ARG_NUMBER: return (moe_argument){.number = arg_number(L, index)};
    case MOE_ARG_OPTIONAL_NUMBER: return (moe_argument){.number = absent ? NAN : arg_number(L, index)};
    case MOE_ARG_INTEGER: return (moe_argument){.integer = arg_integer(L, index)};
    case MOE_ARG_OPTIONAL_INTEGER: return (moe_argument){.integer = absent ? 0 : arg_integer(L, index)};
    case MOE_ARG_FLAG: return (moe_argument){.flag = opt_flag(L, index, false)};
  }
  __builtin_unreachable();
}

// The call's variant is the operation's position in the list.
static int call_operation(lua_State *L) {
  const moe_operation *operation = moe_operations();
  for (int i = 0; i < call_variant(); i++) operation = operation->next;
  moe_argument arguments[MOE_MAX_ARGUMENTS];
  for (int i = 0; i < operation->argument_count; i++) arguments[i] = read_argument(L, i + 1, operation->kinds[i]);
  no_more_arguments(L, operation->argument_count);
  if (moe_failed()) return 0;
  if (operation->call) return push_tensor(L, operation->call(arguments));
  moe_output_and_state results = operation->call_with_state(arguments);
  return push_pair(L, results.output, results.state);
}

void open_registry(lua_State *L) {
  size_t count = 0;
  for (const moe_operation *operation = moe_operations(); operation; operation = operation->next) count++;
  binding *list = lua_newuserdata(L, (count + 1) * sizeof *list);
  (void)luaL_ref(L, LUA_REGISTRYINDEX);  // The bound functions point into the list, so it is kept for good.
  int position = 0;
  for (const moe_operation *operation = moe_operations(); operation; operation = operation->next, position++)
    list[position] = (binding){operation->name, call_operation, position};
  list[position] = (binding){0};

  lua_newtable(L);
  set_bindings(L, list);
  lua_setfield(L, -2, "ops");
}
