// libFuzzer's entry points, which hand each input to main.lua. The lines of Lua that run count as coverage.
#include <lauxlib.h>
#include <lua.h>
#include <lualib.h>
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/device.h"

int luaopen_moe_core(lua_State *L);
int luaopen_moe_codecs(lua_State *L);
int luaopen_moe_unicode(lua_State *L);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);

enum { COUNTER_BITS = 15 };
enum { TEST = 1, MUTATE };  // Where main.lua's two functions stay on the stack.

__attribute__((used, section("__libfuzzer_extra_counters"))) static uint8_t counters[1 << COUNTER_BITS];
static uint32_t previous_line;
static lua_State *state;

// Counts each step from one line to another. A function's first and last line stand for its file, as they are cheaper.
static void count_line(lua_State *L, lua_Debug *frame) {
  lua_getinfo(L, "S", frame);
  uint32_t line = (uint32_t)((frame->linedefined * 1021 + frame->lastlinedefined) * 1021 + frame->currentline);
  line *= 0x9e3779b1;
  uint8_t *counter = &counters[(line ^ previous_line >> 1) >> (32 - COUNTER_BITS)];
  if (*counter < UINT8_MAX) ++*counter;
  previous_line = line;
}

// LuaJIT's own allocator would hide its strings from AddressSanitizer, and their sizes from libFuzzer.
static void *allocate(void *unused, void *block, size_t old_size, size_t size) {
  if (size) return realloc(block, size);
  free(block);
  return NULL;
}

// The runtime is not instrumented, so it does not mark where a tensor ends in its block.
static void poison_block(moe_stream *stream, void *block, size_t used, size_t capacity) {
  __asan_poison_memory_region(block, capacity);
  __asan_unpoison_memory_region(block, used);
}

static void guard_tensors(void) {
  static moe_backend guarded;
  moe_device *cpu = moe_device_named("cpu");
  guarded = *cpu->backend;
  guarded.poison_block = poison_block;
  cpu->backend = &guarded;
}

static void check(int status) {
  if (status == 0) return;
  fprintf(stderr, "%s\n", lua_tostring(state, -1));
  abort();
}

int LLVMFuzzerInitialize(int *count, char ***arguments) {
  static const luaL_Reg modules[] = {
      {"moe.core", luaopen_moe_core}, {"moe.codecs", luaopen_moe_codecs}, {"moe.unicode", luaopen_moe_unicode}, {0}};
  guard_tensors();
  state = lua_newstate(allocate, NULL);
  luaL_openlibs(state);
  luaL_register(state, "package.preload", modules);
  lua_settop(state, 0);
  check(luaL_dofile(state, "spec/fuzz/main.lua"));
  return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  lua_pushvalue(state, TEST);
  lua_pushlstring(state, (const char *)data, size);
  previous_line = 0;
  lua_sethook(state, count_line, LUA_MASKLINE, 0);
  check(lua_pcall(state, 1, 0, 0));
  lua_sethook(state, NULL, 0, 0);
  return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
  lua_pushvalue(state, MUTATE);
  lua_pushlstring(state, (const char *)data, size);
  lua_pushnumber(state, seed);
  check(lua_pcall(state, 2, 1, 0));
  size_t length = 0;
  const char *mutant = lua_tolstring(state, -1, &length);
  if (mutant && length <= max_size)
    memcpy(data, mutant, length);
  else
    length = LLVMFuzzerMutate(data, size, max_size);
  lua_pop(state, 1);
  return length;
}
