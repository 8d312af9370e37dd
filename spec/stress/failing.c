// Allocations that fail on request, as a Lua module. It is linked into a copy of the runtime, which takes the real
// one's place if it is loaded first.
#include <errno.h>
#include <lauxlib.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

typedef enum { RUNTIME, LUA_HEAP } heap;

static struct {
  heap target;
  long first, last, seen;
} plan;
static long blocks;
static size_t largest = SIZE_MAX;

static bool fails(heap source, size_t bytes) {
  if (source == RUNTIME && bytes > largest) return true;
  return source == plan.target && ++plan.seen >= plan.first && plan.seen <= plan.last;
}

static void *counted(void *block) {
  blocks += block != NULL;
  return block;
}

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's --wrap sets these names.
void *__real_malloc(size_t), *__real_calloc(size_t, size_t), *__real_realloc(void *, size_t), __real_free(void *);
void *__real_mmap(void *, size_t, int, int, int, off_t);
int __real_posix_memalign(void **, size_t, size_t);

void *__wrap_malloc(size_t bytes) { return fails(RUNTIME, bytes) ? NULL : counted(__real_malloc(bytes)); }
void *__wrap_calloc(size_t count, size_t size) {
  return fails(RUNTIME, count * size) ? NULL : counted(__real_calloc(count, size));
}

void *__wrap_realloc(void *block, size_t bytes) {
  return !block ? __wrap_malloc(bytes) : fails(RUNTIME, bytes) ? NULL : __real_realloc(block, bytes);
}

int __wrap_posix_memalign(void **block, size_t alignment, size_t bytes) {
  int error = fails(RUNTIME, bytes) ? ENOMEM : __real_posix_memalign(block, alignment, bytes);
  blocks += !error;
  return error;
}

void *__wrap_mmap(void *address, size_t bytes, int protection, int flags, int file, off_t offset) {
  errno = ENOMEM;
  return fails(RUNTIME, bytes) ? MAP_FAILED : __real_mmap(address, bytes, protection, flags, file, offset);
}

void __wrap_free(void *block) {
  blocks -= block != NULL;
  __real_free(block);
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

static lua_Alloc real_lua_alloc;

static void *lua_alloc(void *state, void *block, size_t old_bytes, size_t bytes) {
  return bytes > old_bytes && fails(LUA_HEAP, bytes) ? NULL : real_lua_alloc(state, block, old_bytes, bytes);
}

// (heap, first, last, fn) -> how many allocations fn asked for, and what pcall would return without its results
static int run(lua_State *L) {
  static const char *const heaps[] = {"runtime", "lua", NULL};
  lua_settop(L, 4);
  plan.target = (heap)luaL_checkoption(L, 1, NULL, heaps);
  plan.first = luaL_checkinteger(L, 2);
  plan.last = luaL_checkinteger(L, 3);
  plan.seen = 0;
  bool raised = lua_pcall(L, 0, 1, 0);
  plan.last = 0;
  lua_pushinteger(L, plan.seen);
  lua_pushboolean(L, !raised);
  lua_pushvalue(L, 4);
  return 3;
}

// (bytes) From now on, any larger allocation of the runtime's fails.
static int refuse_above(lua_State *L) {
  largest = (size_t)luaL_checkinteger(L, 1);
  return 0;
}

// How many blocks of host memory the runtime holds.
static int count_blocks(lua_State *L) {
  lua_pushinteger(L, blocks);
  return 1;
}

__attribute__((visibility("default"))) int luaopen_failing(lua_State *L) {
  static const luaL_Reg functions[] = {{"run", run}, {"refuse_above", refuse_above}, {"blocks", count_blocks}, {0}};
  void *state;
  real_lua_alloc = lua_getallocf(L, &state);
  lua_setallocf(L, lua_alloc, state);
  lua_newtable(L);
  luaL_setfuncs(L, functions, 0);
  return 1;
}
