// The part of a tokenizer that runs for each word. Ids come back packed, as little-endian integers in a string.
#include "encode.h"

#include <lauxlib.h>
#include <string.h>

#include "io/utf8.h"
#include "words.h"

#define MODEL "moe.BPE"
#define STEPS "moe.PreTokenizer"

static bool flag_of(lua_State *L, int table, const char *name) {
  lua_getfield(L, table, name);
  bool flag = lua_toboolean(L, -1);
  lua_pop(L, 1);
  return flag;
}

static int32_t integer_at(lua_State *L, int list, size_t position) {
  lua_rawgeti(L, list, (int)position);
  int32_t value = (int32_t)lua_tointeger(L, -1);
  lua_pop(L, 1);
  return value;
}

// (ids by token, the left, right and merged id of each merge in one list, options) -> model
static int new_model(lua_State *L) {
  for (int i = 1; i <= 3; i++) luaL_checktype(L, i, LUA_TTABLE);
  lua_getfield(L, 3, "unk_id");
  bpe_settings settings = {
      .merges = lua_objlen(L, 2) / 3,
      .byte_fallback = flag_of(L, 3, "byte_fallback"),
      .fuse_unk = flag_of(L, 3, "fuse_unk"),
      .ignore_merges = flag_of(L, 3, "ignore_merges"),
      .has_distinct_ids = flag_of(L, 3, "has_distinct_ids"),
      .has_unk = flag_of(L, 3, "unk_token"),
      .unk_id = (int32_t)luaL_optinteger(L, -1, -1),
  };
  for (lua_pushnil(L); lua_next(L, 1); lua_pop(L, 1), settings.tokens++) {
    luaL_checktype(L, -2, LUA_TSTRING);
    settings.token_bytes += lua_objlen(L, -2);
  }
  luaL_argcheck(L, settings.token_bytes <= MAX_TEXT_BYTES, 1, "the vocabulary is over 1 GiB");
  bpe *model = bpe_init(lua_newuserdata(L, bpe_size(&settings)), &settings);
  luaL_setmetatable(L, MODEL);
  for (lua_pushnil(L); lua_next(L, 1); lua_pop(L, 1))
    bpe_add_token(model, lua_tostring(L, -2), lua_objlen(L, -2), (int32_t)lua_tointeger(L, -1));
  for (size_t at = 1; at <= 3 * settings.merges; at += 3)
    bpe_add_merge(model, (bpe_merge){integer_at(L, 2, at), integer_at(L, 2, at + 1), integer_at(L, 2, at + 2)});
  return 1;
}

// (model) -> the three ids of each merge, packed in 4 bytes each
static int packed_merges(lua_State *L) {
  size_t count;
  const bpe_merge *merges = bpe_merges(luaL_checkudata(L, 1, MODEL), &count);
  lua_pushlstring(L, (const char *)merges, count * sizeof *merges);
  return 1;
}

// The fields stay on the stack.
static int choice_of(lua_State *L, int table, const char *name, const char *const *names) {
  lua_getfield(L, table, name);
  return luaL_checkoption(L, -1, NULL, names);
}

static step read_step(lua_State *L, int table) {
  static const char *const kinds[] = {"Split", "PrefixSpace", "ByteLevel", "Metaspace", NULL};
  static const char *const behaviors[] = {"Isolated",       "Removed",    "MergedWithPrevious",
                                          "MergedWithNext", "Contiguous", NULL};
  static const char *const schemes[] = {"always", "first", "never", NULL};
  step s = {.kind = (step_kind)choice_of(L, table, "kind", kinds)};
  if (s.kind == SPLIT) {
    s.behavior = (split_behavior)choice_of(L, table, "behavior", behaviors);
    s.invert = flag_of(L, table, "invert");
    lua_getfield(L, table, "pattern");
    s.pattern = luaL_checkudata(L, -1, PATTERN);
  } else if (s.kind == METASPACE) {
    s.scheme = (prepend_scheme)choice_of(L, table, "scheme", schemes);
    lua_getfield(L, table, "mark");
    s.mark = luaL_checklstring(L, -1, &s.mark_length);
  }
  return s;
}

// (list of steps) -> pre-tokenizer. It keeps the list, which must not change, for the patterns and the marks.
static int new_pre_tokenizer(lua_State *L) {
  luaL_checktype(L, 1, LUA_TTABLE);
  lua_settop(L, 1);
  size_t count = lua_objlen(L, 1);
  step *steps = lua_newuserdata(L, count * sizeof *steps);
  for (size_t i = 0; i < count; i++) {
    lua_rawgeti(L, 1, (int)i + 1);
    steps[i] = read_step(L, 3);
    lua_settop(L, 2);
  }
  luaL_setmetatable(L, STEPS);
  lua_pushvalue(L, 1);
  lua_setfenv(L, 2);
  return 1;
}

static void push_packed(lua_State *L, array *ids, size_t width) {
  char *bytes = ids->items;
  for (size_t i = 1; i < ids->count && width == 2; i++) memcpy(bytes + 2 * i, bytes + 4 * i, 2);
  lua_pushlstring(L, bytes ? bytes : "", ids->count * width);
}

// (model, pre-tokenizer, text, head, bytes for each id, max bytes) -> the ids; or nil and a character that has none; or
// nil, the position of a step that has failed, and its pattern's error unless it has made over `max bytes`
static int encode(lua_State *L) {
  encoding e = {.model = luaL_checkudata(L, 1, MODEL), .steps = luaL_checkudata(L, 2, STEPS)};
  e.step_count = (int)(lua_objlen(L, 2) / sizeof(step));
  piece text = {.head = (size_t)luaL_checkinteger(L, 4)};
  text.text = luaL_checklstring(L, 3, &text.length);
  size_t width = luaL_checkinteger(L, 5) == 2 ? 2 : 4, max_bytes = (size_t)luaL_checknumber(L, 6);
  e.max_bytes = max_bytes < MAX_TEXT_BYTES ? max_bytes : MAX_TEXT_BYTES;
  luaL_argcheck(L, text.length <= MAX_TEXT_BYTES, 3, "the text is over 1 GiB");
  luaL_argcheck(L, moe_utf8_prefix(text.text, text.length) == text.length, 3, "the text is not UTF-8");
  bool is_done = encode_words(&e, text);
  if (is_done) push_packed(L, &e.out.ids, width);
  bpe_free_output(&e.out);
  if (is_done) return 1;
  if (!e.failed_step && !e.out.unknown_bytes) return luaL_error(L, "not enough memory");
  lua_pushnil(L);
  if (e.failed_step)
    lua_pushinteger(L, e.failed_step);
  else
    lua_pushlstring(L, e.out.unknown, e.out.unknown_bytes);
  if (!e.pattern_error) return 2;
  OnigUChar cause[ONIG_MAX_ERROR_MESSAGE_LEN];
  onig_error_code_to_str(cause, e.pattern_error, &(OnigErrorInfo){0});
  lua_pushstring(L, (const char *)cause);
  return 3;
}

// (ids of 4 bytes each) -> them as a list
static int unpack_ids(lua_State *L) {
  size_t length;
  const char *packed = luaL_checklstring(L, 1, &length);
  int count = (int)(length / sizeof(int32_t));
  lua_createtable(L, count, 0);
  for (int i = 0; i < count; i++) {
    int32_t id;
    memcpy(&id, packed + (size_t)i * sizeof id, sizeof id);
    lua_pushinteger(L, id);
    lua_rawseti(L, -2, i + 1);
  }
  return 1;
}

void open_encoding(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"new_model", new_model}, {"packed_merges", packed_merges}, {"new_pre_tokenizer", new_pre_tokenizer},
      {"encode", encode},       {"unpack_ids", unpack_ids},       {0},
  };
  luaL_newmetatable(L, MODEL);
  luaL_newmetatable(L, STEPS);
  lua_pop(L, 2);
  luaL_setfuncs(L, functions, 0);
}
