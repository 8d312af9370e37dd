// The way into the runtime and out again: scopes and errors.
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "binding.h"

#define LIBRARY_SOURCE "moe.library_source"

enum { MAX_NESTED = 200 };  // Calls inside backward functions. LuaJIT does not guard the C stack.

// Lua drops a finalizer that it has no stack to call, which would leak a tensor. So a call needs this many free slots,
// and runaway recursion ends while there is still room.
enum { MIN_FREE_SLOTS = 8 * LUA_MINSTACK };

// The upvalues of a bound function.
enum { ENTRY = 1, FUNCTION, MAX_ARGUMENTS, ON_MORE_ARGUMENTS };

static lua_State *thread;
static const binding *running;
static int nested;

lua_State *current_thread(void) { return thread; }
int call_variant(void) { return running->variant; }

lua_State *set_current_thread(lua_State *L) {
  lua_State *before = thread;
  thread = L;
  return before;
}

// ---- Raising

bool is_library_source(lua_State *L, const char *source) {
  lua_getfield(L, LUA_REGISTRYINDEX, LIBRARY_SOURCE);
  size_t length = 0;
  const char *library = lua_tolstring(L, -1, &length);
  lua_pop(L, 1);
  return library && strncmp(source, library, length) == 0;
}

// Raises the message on top of the stack, placed at the user's line rather than at one of the library's.
static int raise_for_caller(lua_State *L) {
  lua_Debug frame;
  for (int level = 1; lua_getstack(L, level, &frame) && lua_getinfo(L, "Sl", &frame); level++)
    if (frame.currentline > 0 && !is_library_source(L, frame.source)) {
      lua_pushfstring(L, "%s:%d: ", frame.short_src, frame.currentline);
      lua_pushvalue(L, -2);
      lua_concat(L, 2);
      break;
    }
  return lua_error(L);
}

static int raise_message(lua_State *L) {
  luaL_checkstring(L, 1);
  lua_settop(L, 1);
  return raise_for_caller(L);
}

static int set_library_source(lua_State *L) {
  lua_settop(L, 1);
  lua_setfield(L, LUA_REGISTRYINDEX, LIBRARY_SOURCE);
  return 0;
}

// ---- Calling

// Lua itself may raise inside a binding: when its heap or its stack is full, or from a finalizer. Returns whether it
// has.
static bool run_protected(lua_State *L, const binding *entry) {
  const binding *outer_entry = running;
  lua_pushvalue(L, lua_upvalueindex(FUNCTION));
  lua_insert(L, 1);
  lua_State *outer_thread = set_current_thread(L);
  running = entry;
  nested++;
  moe_scope scope = moe_scope_open();
  size_t held = held_arguments();
  int depth = moe_enter(entry->name, false), raised = lua_pcall(L, lua_gettop(L) - 1, LUA_MULTRET, 0);
  moe_leave(depth);
  moe_scope_close(scope);
  release_arguments(held);
  nested--;
  running = outer_entry;
  set_current_thread(outer_thread);
  return raised != 0;
}

typedef struct {
  moe_status status;
  char text[MOE_MESSAGE_BYTES];
} failure;

static void take_failure(failure *taken) {
  const char *text;
  taken->status = moe_take_status(&text);
  if (taken->status != MOE_OK) snprintf(taken->text, sizeof taken->text, "%s", text);
}

static void report_extra_arguments(lua_State *L) {
  int count = lua_gettop(L);
  luaL_checkstack(L, count + 1, "too many arguments");
  lua_pushvalue(L, lua_upvalueindex(ON_MORE_ARGUMENTS));
  for (int i = 1; i <= count; i++) lua_pushvalue(L, i);
  lua_call(L, count, 0);
  lua_settop(L, (int)lua_tointeger(L, lua_upvalueindex(MAX_ARGUMENTS)));
}

static int dispatch(lua_State *L) {
  const binding *entry = lua_touserdata(L, lua_upvalueindex(ENTRY));
  if (lua_gettop(L) > lua_tointeger(L, lua_upvalueindex(MAX_ARGUMENTS))) report_extra_arguments(L);
  if (is_reclaiming()) return luaL_error(L, "%s: cannot be called from a finalizer while memory is short", entry->name);
  if (nested == MAX_NESTED) return luaL_error(L, "%s: backward functions nest over %d deep", entry->name, MAX_NESTED);
  luaL_checkstack(L, MIN_FREE_SLOTS, entry->name);
  collect_if_due(L);
  failure outer, own;
  take_failure(&outer);  // There is one if this is a finalizer, inside a call that has failed.
  bool raised = run_protected(L, entry);
  take_failure(&own);
  // It may come out anywhere, so no `propagate_errors` of the caller's can be counted on to tell the other ranks.
  if (own.status == MOE_LATE_FAULT) moe_abandon(own.text);
  if (outer.status != MOE_OK) moe_fail(outer.status, "%s", outer.text);

  if (raised) return lua_error(L);
  if (own.status == MOE_OK) return lua_gettop(L);
  lua_settop(L, 0);
  lua_pushfstring(L, "%s: %s", entry->name, own.text);
  return raise_for_caller(L);
}

void set_bindings(lua_State *L, const binding *list) {
  for (; list->name; list++) {
    lua_pushlightuserdata(L, (void *)list);
    lua_pushcfunction(L, list->function);
    lua_pushinteger(L, INT_MAX);
    lua_pushnil(L);
    lua_pushcclosure(L, dispatch, ON_MORE_ARGUMENTS);
    lua_setfield(L, -2, list->name);
  }
}

// (bound function, count, on_more). A call with more arguments first passes them all to `on_more`, which may raise.
static int limit_arguments(lua_State *L) {
  luaL_argcheck(L, lua_tocfunction(L, 1) == dispatch, 1, "not a function of moe.core");
  luaL_argcheck(L, luaL_checkinteger(L, 2) >= 0, 2, "negative");
  luaL_checktype(L, 3, LUA_TFUNCTION);
  lua_settop(L, 3);
  lua_setupvalue(L, 1, ON_MORE_ARGUMENTS);
  lua_setupvalue(L, 1, MAX_ARGUMENTS);
  return 0;
}

void open_calls(lua_State *L) {
  lua_pushcfunction(L, limit_arguments);
  lua_setfield(L, -2, "limit_arguments");
  lua_pushcfunction(L, raise_message);
  lua_setfield(L, -2, "raise");
  lua_pushcfunction(L, set_library_source);
  lua_setfield(L, -2, "set_library_source");
}
