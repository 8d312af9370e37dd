// Lua values from and to json-c's. lua/moe/formats/json.lua describes the rules.
#include "io/json.h"

#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "binding.h"

enum { SLOTS_PER_LEVEL = 8, MAX_SPARSE_LENGTH = 10, NUMBER_BYTES = 32 };

// Replaces the string on top of the stack by one with `to` in the place of each `from`.
static void replace_bytes(lua_State *L, const char *from, size_t from_length, const char *to, size_t to_length) {
  size_t length;
  const char *at = lua_tolstring(L, -1, &length), *end = at + length;
  if (!memchr(at, *from, length)) return;
  luaL_Buffer replaced;
  luaL_buffinit(L, &replaced);
  for (const char *found; (found = memmem(at, (size_t)(end - at), from, from_length)); at = found + from_length) {
    luaL_addlstring(&replaced, at, (size_t)(found - at));
    luaL_addlstring(&replaced, to, to_length);
  }
  luaL_addlstring(&replaced, at, (size_t)(end - at));
  luaL_pushresult(&replaced);
  lua_remove(L, -2);
}

// ---- Reading

static void push_text(lua_State *L, const char *text) {
  lua_pushstring(L, text);
  replace_bytes(L, MOE_JSON_ZERO, 2, "", 1);
}

static void push_value(lua_State *L, json_object *value, int null) {
  luaL_checkstack(L, SLOTS_PER_LEVEL, "JSON");
  switch (json_object_get_type(value)) {
    case json_type_null: lua_pushvalue(L, null); break;
    case json_type_boolean: lua_pushboolean(L, json_object_get_boolean(value)); break;
    case json_type_int:
    case json_type_double: lua_pushnumber(L, json_object_get_double(value)); break;
    case json_type_string: push_text(L, json_object_get_string(value)); break;
    case json_type_array: {
      int length = (int)json_object_array_length(value);
      lua_createtable(L, length, 0);
      for (int i = 0; i < length; i++) {
        push_value(L, json_object_array_get_idx(value, (size_t)i), null);
        lua_rawseti(L, -2, i + 1);
      }
      break;
    }
    case json_type_object: {
      json_object_iter member;
      lua_createtable(L, 0, json_object_object_length(value));
      json_object_object_foreachC(value, member) {
        push_text(L, member.key);
        push_value(L, member.val, null);
        lua_rawset(L, -3);
      }
      break;
    }
  }
}

// (text, null) -> the value; or nil and a message
static int decode(lua_State *L) {
  size_t length = 0;
  const char *text = arg_bytes(L, 1, &length);
  if (moe_failed()) return 0;
  const moe_json *json = moe_json_parse(text, length);
  if (!json) return push_problem(L);
  lua_settop(L, 2);
  push_value(L, json->root, 2);
  return 1;
}

// ---- Writing. `like` is the value at the same place in the template, or NULL. The caller owns each result.

// The fewest digits that give the same number back, with a point whatever the locale. Lua's own 14 digits are tried
// first, because it formats and parses several times as fast as the C library.
static void format_real(lua_State *L, double number, char text[NUMBER_BYTES]) {
  static locale_t plain;
  lua_pushnumber(L, number);
  strncpy(text, lua_tostring(L, -1), NUMBER_BYTES - 1);
  bool is_exact = lua_tonumber(L, -1) == number;
  lua_pop(L, 1);
  for (int digits = 15; !is_exact && digits <= 17; digits++) {
    if (!plain) plain = newlocale(LC_ALL_MASK, "C", NULL);
    locale_t before = uselocale(plain);
    snprintf(text, NUMBER_BYTES, "%.*g", digits, number);
    is_exact = strtod(text, NULL) == number;
    uselocale(before);
  }
  if (!strpbrk(text, ".e")) memcpy(text + strlen(text), ".0", sizeof ".0");
}

static json_object *copy_number(lua_State *L, json_object *number) {
  if (json_object_is_type(number, json_type_int)) return json_object_get(number);
  const char *text = luaL_gsub(L, json_object_get_string(number), MOE_JSON_LONG_INTEGER, "");
  json_object *copy = json_object_new_double_s(json_object_get_double(number), text);
  lua_pop(L, 1);
  return copy;
}

static json_object *from_number(lua_State *L, double number, bool is_real, json_object *like) {
  bool like_real = json_object_is_type(like, json_type_double);
  if (!isfinite(number)) return json_object_new_double(number);
  if ((like_real || json_object_is_type(like, json_type_int)) && json_object_get_double(like) == number)
    return copy_number(L, like);
  if (like_real && !strstr(json_object_get_string(like), MOE_JSON_LONG_INTEGER)) is_real = true;
  if (!is_real && number == floor(number) && fabs(number) < 0x1p63) return json_object_new_int64((int64_t)number);
  char text[NUMBER_BYTES] = {0};
  format_real(L, number, text);
  return json_object_new_double_s(number, text);
}

static json_object *from_value(lua_State *L, json_object *like, int depth);

// The length of the table on top of the stack if its keys are positions, with few gaps; otherwise -1.
static int array_length(lua_State *L) {
  int count = 0;
  double last = 0;
  for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1), count++) {
    double key = lua_type(L, -2) == LUA_TNUMBER ? lua_tonumber(L, -2) : 0;
    if (key < 1 || key != floor(key)) {
      lua_pop(L, 2);
      return -1;
    }
    last = fmax(last, key);
  }
  return last > MAX_SPARSE_LENGTH && last > 2.0 * count ? -1 : (int)last;
}

// Gives a new array or object to the scope, so that an error while it is filled leaks nothing.
static json_object *scoped(json_object *container) {
  moe_json *owner = moe_json_new();
  if (!container) moe_fail(MOE_OUT_OF_MEMORY, "out of host memory");
  if (!owner) json_object_put(container);
  return owner ? (owner->root = container) : NULL;
}

static json_object *from_array(lua_State *L, int length, json_object *like, int depth) {
  json_object *array = scoped(json_object_new_array());
  bool has_template = json_object_is_type(like, json_type_array);
  for (int i = 0; i < length && !moe_failed(); i++) {
    lua_rawgeti(L, -1, i + 1);
    json_object_array_add(array,
                          from_value(L, has_template ? json_object_array_get_idx(like, (size_t)i) : NULL, depth));
    lua_pop(L, 1);
  }
  return json_object_get(array);
}

// Replaces the key on top of the stack by its name in json-c.
static const char *name_of_key(lua_State *L) {
  if (!MOE_CHECK(lua_isstring(L, -1), "a %s cannot be a key in JSON", luaL_typename(L, -1))) return "";
  replace_bytes(L, "", 1, MOE_JSON_ZERO, 2);
  return lua_tostring(L, -1);
}

// Adds the member that the table `by_name` has under this name, unless there is none or it has been added.
static void add_member(lua_State *L, json_object *object, int by_name, const char *name, json_object *like, int depth) {
  if (moe_failed() || json_object_object_get_ex(object, name, NULL)) return;
  lua_getfield(L, by_name, name);
  if (!lua_isnil(L, -1)) json_object_object_add(object, name, from_value(L, json_object_object_get(like, name), depth));
  lua_pop(L, 1);
}

static int compare_names(const void *a, const void *b) { return strcmp(*(char *const *)a, *(char *const *)b); }

static json_object *from_object(lua_State *L, json_object *like, int depth) {
  int table = lua_gettop(L), by_name = table + 1;
  size_t count = 0;
  lua_newtable(L);
  for (lua_pushnil(L); lua_next(L, table); count++) {
    lua_pushvalue(L, -2);
    name_of_key(L);
    lua_insert(L, -2);
    lua_rawset(L, by_name);
  }
  json_object *object = scoped(json_object_new_object());
  json_object_iter member;
  if (json_object_is_type(like, json_type_object)) {
    json_object_object_foreachC(like, member) add_member(L, object, by_name, member.key, like, depth);
  }
  if (luaL_getmetafield(L, table, "__jsonorder") && lua_istable(L, -1))
    for (int i = 1; i <= (int)lua_objlen(L, -1); i++) {
      lua_rawgeti(L, -1, i);
      add_member(L, object, by_name, name_of_key(L), like, depth);
      lua_pop(L, 1);
    }
  const char **names = (const char **)moe_temporary(count + 1, sizeof *names);
  if (names) {
    count = 0;
    for (lua_pushnil(L); lua_next(L, by_name); lua_pop(L, 1)) names[count++] = lua_tostring(L, -2);
    qsort((void *)names, count, sizeof *names, compare_names);
    for (size_t i = 0; i < count; i++) add_member(L, object, by_name, names[i], like, depth);
  }
  lua_settop(L, table);
  return json_object_get(object);
}

static json_object *from_table(lua_State *L, json_object *like, int depth) {
  const char *type = "";
  if (luaL_getmetafield(L, -1, "__jsontype")) {
    if (lua_type(L, -1) == LUA_TSTRING) type = lua_tostring(L, -1);  // The metatable keeps it alive.
    lua_pop(L, 1);
  }
  if (strcmp(type, "null") == 0) return NULL;
  if (strcmp(type, "real") == 0) {
    lua_rawgeti(L, -1, 1);
    double number = lua_tonumber(L, -1);
    lua_pop(L, 1);
    return from_number(L, number, true, like);
  }
  if (!MOE_CHECK(depth < MOE_JSON_MAX_DEPTH, "the table holds itself, or nests more than 200 deep")) return NULL;
  luaL_checkstack(L, SLOTS_PER_LEVEL, "JSON");
  int length = array_length(L);
  if (length == 0 && (strcmp(type, "object") == 0 || json_object_is_type(like, json_type_object))) length = -1;
  return length < 0 ? from_object(L, like, depth + 1) : from_array(L, length, like, depth + 1);
}

// Of the value on top of the stack, which stays there.
static json_object *from_value(lua_State *L, json_object *like, int depth) {
  switch (lua_type(L, -1)) {
    case LUA_TNIL: return NULL;
    case LUA_TBOOLEAN: return json_object_new_boolean(lua_toboolean(L, -1));
    case LUA_TNUMBER: return from_number(L, lua_tonumber(L, -1), false, like);
    case LUA_TSTRING: return json_object_new_string_len(lua_tostring(L, -1), (int)lua_objlen(L, -1));
    case LUA_TTABLE: return from_table(L, like, depth);
    default: moe_fail(MOE_INVALID, "a %s cannot be written as JSON", luaL_typename(L, -1)); return NULL;
  }
}

// (value, indent, template?) -> text
static int encode(lua_State *L) {
  int flags = JSON_C_TO_STRING_NOSLASHESCAPE;
  if (lua_toboolean(L, 2)) flags |= JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED;
  size_t length = 0;
  const char *template_text = lua_isnoneornil(L, 3) ? NULL : arg_bytes(L, 3, &length);
  const moe_json *template = template_text ? moe_json_parse(template_text, length) : NULL;
  moe_blame("the template");
  moe_json *json = moe_json_new();
  if (!json) return 0;
  lua_settop(L, 1);
  json->root = from_value(L, template ? template->root : NULL, 0);
  const char *text = json_object_to_json_string_length(json->root, flags, &length);
  if (!text) moe_fail(MOE_OUT_OF_MEMORY, "out of host memory");
  if (moe_failed()) return 0;
  lua_pushlstring(L, text, length);
  replace_bytes(L, MOE_JSON_ZERO, 2, "\\u0000", strlen("\\u0000"));
  return 1;
}

// (text) -> true; or nil and a message
static int check(lua_State *L) {
  size_t length = 0;
  const char *text = arg_bytes(L, 1, &length);
  if (moe_failed()) return 0;
  if (!moe_check_json(text, length)) return push_problem(L);
  lua_pushboolean(L, true);
  return 1;
}

void open_json(lua_State *L) {
  static const binding functions[] = {
      {"decode_json", decode, 0}, {"encode_json", encode, 0}, {"check_json", check, 0}, {0}};
  set_bindings(L, functions);
}
