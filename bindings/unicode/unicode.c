// require "moe.unicode": patterns, normal forms and BPE. It is a module of its own, so that only a tokenizer needs
// Oniguruma.
#include <lauxlib.h>
#include <lua.h>
#include <stdlib.h>

#include "encode.h"
#include "io/utf8.h"
#include "pattern.h"

// Returns nil and the cause to Lua.
static int push_failure(lua_State *L, int error, OnigErrorInfo *info) {
  OnigUChar text[ONIG_MAX_ERROR_MESSAGE_LEN];
  onig_error_code_to_str(text, error, info);
  lua_pushnil(L);
  lua_pushstring(L, (const char *)text);
  return 2;
}

// Oniguruma may read past the end of a text that is not valid.
static bool is_valid(const OnigUChar *text, size_t length) {
  return onigenc_is_valid_mbc_string(ONIG_ENCODING_UTF8, text, text + length);
}

// (source) -> pattern; or nil and the cause. The syntax and the options are those of the `tokenizers` package.
static int compile(lua_State *L) {
  size_t length;
  const OnigUChar *source = (const OnigUChar *)luaL_checklstring(L, 1, &length);
  OnigErrorInfo info = {0};
  if (!is_valid(source, length)) return push_failure(L, ONIGERR_INVALID_CODE_POINT_VALUE, &info);
  pattern *p = lua_newuserdata(L, sizeof *p);
  *p = (pattern){.match = onig_region_new(), .limits = onig_new_match_param()};
  luaL_setmetatable(L, PATTERN);
  if (!p->match || !p->limits) return push_failure(L, ONIGERR_MEMORY, &info);
  int result =
      onig_new(&p->regex, source, source + length, ONIG_OPTION_NONE, ONIG_ENCODING_UTF8, ONIG_SYNTAX_ONIGURUMA, &info);
  return result == ONIG_NORMAL ? 1 : push_failure(L, result, &info);
}

static int release(lua_State *L) {
  pattern *p = luaL_checkudata(L, 1, PATTERN);
  if (p->limits) onig_free_match_param(p->limits);
  if (p->match) onig_region_free(p->match, 1);
  if (p->regex) onig_free(p->regex);
  *p = (pattern){0};
  return 0;
}

// (pattern, text) -> the first and last byte of each match, in one list; or nil and the cause
static int find_all(lua_State *L) {
  const pattern *p = luaL_checkudata(L, 1, PATTERN);
  size_t length;
  const char *text = luaL_checklstring(L, 2, &length);
  OnigErrorInfo info = {0};
  luaL_argcheck(L, length <= MAX_TEXT_BYTES, 2, "the text is over 1 GiB");
  if (!is_valid((const OnigUChar *)text, length)) return push_failure(L, ONIGERR_INVALID_CODE_POINT_VALUE, &info);
  lua_newtable(L);
  search found = search_begin(p, text, length);
  for (int count = 0; search_next(&found);) {
    lua_pushinteger(L, found.first + 1);
    lua_rawseti(L, -2, ++count);
    lua_pushinteger(L, found.end);
    lua_rawseti(L, -2, ++count);
  }
  return found.error ? push_failure(L, found.error, &info) : 1;
}

// (text) -> the position of the first byte that is not valid UTF-8, if any
static int find_invalid(lua_State *L) {
  size_t length;
  const char *text = luaL_checklstring(L, 1, &length);
  size_t valid = moe_utf8_prefix(text, length);
  lua_pushnumber(L, (double)valid + 1);
  return valid < length;
}

// (text, form)
static int normalize(lua_State *L) {
  static const char *const forms[] = {"NFC", "NFD", "NFKC", "NFKD", NULL};
  static const int options[] = {UTF8PROC_COMPOSE, UTF8PROC_DECOMPOSE, UTF8PROC_COMPOSE | UTF8PROC_COMPAT,
                                UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT};
  size_t length;
  const char *text = luaL_checklstring(L, 1, &length);
  utf8proc_option_t form = (utf8proc_option_t)(options[luaL_checkoption(L, 2, NULL, forms)] | UTF8PROC_STABLE);
  utf8proc_uint8_t *normal = NULL;
  utf8proc_ssize_t size = utf8proc_map((const utf8proc_uint8_t *)text, (utf8proc_ssize_t)length, &normal, form);
  if (size < 0) return luaL_error(L, "%s", utf8proc_errmsg(size));
  lua_pushlstring(L, (const char *)normal, (size_t)size);
  free(normal);
  return 1;
}

// (text), a character at a time
static int lower(lua_State *L) {
  enum { DOTTED_CAPITAL_I = 0x130 };  // The only one that becomes two.
  size_t length;
  const utf8proc_uint8_t *text = (const utf8proc_uint8_t *)luaL_checklstring(L, 1, &length);
  luaL_Buffer lowered;
  luaL_buffinit(L, &lowered);
  for (size_t at = 0; at < length;) {
    utf8proc_int32_t point;
    utf8proc_uint8_t bytes[4];
    utf8proc_ssize_t size = utf8proc_iterate(text + at, (utf8proc_ssize_t)(length - at), &point);
    if (size < 0) return luaL_error(L, "%s", utf8proc_errmsg(size));
    luaL_addlstring(&lowered, (const char *)bytes, (size_t)utf8proc_encode_char(utf8proc_tolower(point), bytes));
    if (point == DOTTED_CAPITAL_I) luaL_addstring(&lowered, "\xcc\x87");
    at += (size_t)size;
  }
  luaL_pushresult(&lowered);
  return 1;
}

__attribute__((visibility("default"))) int luaopen_moe_unicode(lua_State *L);

int luaopen_moe_unicode(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"compile", compile},     {"find_all", find_all}, {"find_invalid", find_invalid},
      {"normalize", normalize}, {"lower", lower},       {0},
  };
  onig_initialize((OnigEncoding[]){ONIG_ENCODING_UTF8}, 1);
  luaL_newmetatable(L, PATTERN);
  lua_pushcfunction(L, release);
  lua_setfield(L, -2, "__gc");
  luaL_newlib(L, functions);
  open_encoding(L);
  return 1;
}
