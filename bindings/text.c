// Text files, their records, and hashed n-grams.
#include <string.h>

#include "binding.h"
#include "io/blocks.h"
#include "io/utf8.h"

#define LINES "moe.Lines"

enum { MAX_FIELDS = 1 << 16 };

int push_problem(lua_State *L) {
  const char *problem = NULL;
  moe_take_status(&problem);
  lua_pushnil(L);
  lua_pushstring(L, problem);
  return 2;
}

const char *arg_bytes(lua_State *L, int index, size_t *length) {
  return lua_type(L, index) == LUA_TSTRING ? lua_tolstring(L, index, length) : arg_string(L, index);
}

static const char *opt_encoding(lua_State *L, int index) {
  return lua_isnoneornil(L, index) ? NULL : arg_string(L, index);
}

// (path, encoding?)
static int open_lines(lua_State *L) {
  return push_object(L, LINES, moe_lines_open_as(arg_string(L, 1), opt_encoding(L, 2)));
}

// (lines) -> the next line; or nothing after the last
static int next_line(lua_State *L) {
  size_t length = 0;
  const char *line = moe_next_line(arg_object(L, 1, LINES), &length);
  if (!line) return 0;
  lua_pushlstring(L, line, length);
  return 1;
}

// (lines, bytes) -> the next block, the number of its first line, and the offset in the file unless all has been read;
// or nothing after the last; or nil and a message
static int next_block(lua_State *L) {
  moe_text_block block = moe_next_block(arg_object(L, 1, LINES), (size_t)arg_integer(L, 2));
  if (!block.text) return moe_failed() ? push_problem(L) : 0;
  lua_pushlstring(L, block.text, block.length);
  lua_pushnumber(L, (double)block.first_line);
  if (block.offset < 0) return 2;
  lua_pushnumber(L, (double)block.offset);
  return 3;
}

// (lines). Frees its buffers, which Lua's collector does not count.
static int close_lines(lua_State *L) {
  if (arg_object(L, 1, LINES)) moe_assign(lua_touserdata(L, 1), NULL);
  return 0;
}

// (path, max bytes, encoding?) -> its lines, each with a newline
static int read_text(lua_State *L) {
  size_t length = 0;
  const char *text = moe_read_text_as(arg_string(L, 1), opt_encoding(L, 3), (size_t)arg_integer(L, 2), &length);
  if (!text) return 0;
  lua_pushlstring(L, text, length);
  return 1;
}

// How many bytes one U+FFFD replaces: all of a character that is cut short, as in Python and Rust, or else one.
static size_t invalid_size(const char *text, size_t length) {
  for (size_t size = length < 3 ? length : 3; size > 1; size--) {
    char completed[4] = {'\x80', '\x80', '\x80', '\x80'};
    memcpy(completed, text, size);
    if (moe_character_size(completed, sizeof completed) > size) return size;
  }
  return 1;
}

// (bytes) -> valid UTF-8
static int repair_utf8(lua_State *L) {
  size_t length = 0;
  const char *text = arg_bytes(L, 1, &length);
  if (moe_failed()) return 0;
  luaL_Buffer repaired;
  luaL_buffinit(L, &repaired);
  for (size_t at = 0; at < length;) {
    size_t valid = moe_utf8_prefix(text + at, length - at);
    luaL_addlstring(&repaired, text + at, valid);
    at += valid;
    if (at == length) break;
    luaL_addstring(&repaired, "\xef\xbf\xbd");
    at += invalid_size(text + at, length - at);
  }
  luaL_pushresult(&repaired);
  return 1;
}

// (lines, batch size, buckets) -> labels, counts, ids
static int read_clicks(lua_State *L) {
  moe_clicks clicks = moe_read_clicks(arg_object(L, 1, LINES), arg_integer(L, 2), arg_integer(L, 3));
  return push_pair(L, clicks.labels, clicks.counts) && push_tensor(L, clicks.ids) ? 3 : 0;
}

// (text, offset, delimiter) -> the record's fields, the next record's offset; or nil and a message
static int read_record(lua_State *L) {
  size_t length = 0;
  const char *text = arg_bytes(L, 1, &length);
  int64_t offset = arg_integer(L, 2);
  char delimiter = *arg_string(L, 3);
  if (!MOE_CHECK(offset >= 0 && (size_t)offset <= length, "the offset lies outside the text")) return 0;
  const char *at = text + offset;
  lua_newtable(L);
  for (int count = 1; MOE_CHECK(count <= MAX_FIELDS, "the line has over %d fields", MAX_FIELDS); count++) {
    moe_field field = moe_next_field(&at, text + length, delimiter);
    lua_pushlstring(L, field.start, field.length);
    if (field.quoted && memchr(field.start, '"', field.length)) {
      luaL_gsub(L, lua_tostring(L, -1), "\"\"", "\"");
      lua_remove(L, -2);
    }
    lua_rawseti(L, -2, count);
    if (field.last) break;
  }
  if (moe_failed()) return push_problem(L);
  lua_pushnumber(L, (double)(at - text));
  return 2;
}

static int arg_run_length(lua_State *L, int index) {
  int64_t length = arg_integer(L, index);
  return length < INT16_MAX ? (int)length : INT16_MAX;
}

// (bytes, bounds, chosen, settings) -> ids, offsets
static int hash_ngrams(lua_State *L) {
  moe_ngram_settings settings = {
      .buckets = arg_integer(L, field(L, 4, "buckets")),
      .words = arg_run_length(L, field(L, 4, "word_ngrams")),
      .least_characters = arg_run_length(L, field(L, 4, "min_chars")),
      .most_characters = arg_run_length(L, field(L, 4, "max_chars")),
  };
  moe_ngrams ngrams = moe_hash_ngrams(arg_tensor(L, 1), arg_tensor(L, 2), arg_tensor(L, 3), settings);
  return push_pair(L, ngrams.ids, ngrams.offsets);
}

void open_text(lua_State *L) {
  static const binding methods[] = {{"next_line", next_line, 0},
                                    {"next_block", next_block, 0},
                                    {"close", close_lines, 0},
                                    {"read_clicks", read_clicks, 0},
                                    {0}};
  static const binding functions[] = {
      {"open_text", open_lines, 0},    {"read_text", read_text, 0}, {"repair_utf8", repair_utf8, 0},
      {"read_record", read_record, 0}, {"ngrams", hash_ngrams, 0},  {0},
  };
  define_type(L, LINES, "Lines", methods);
  set_bindings(L, functions);
}
