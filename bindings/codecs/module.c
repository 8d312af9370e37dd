// require "moe.codecs". It is a module of its own, so that only images need libpng, libjpeg and libexif.
#include <lauxlib.h>
#include <lua.h>
#include <stdio.h>
#include <stdlib.h>

#include "codecs.h"

enum { MAX_PIXELS = 1 << 27, MAX_SIDE = 1 << 16 };

bool check_pixel_count(image *out, size_t height, size_t width, bool could_be_whole) {
  const char *problem = height * width > MAX_PIXELS             ? "and the limit is 2^27 in all"
                        : height > MAX_SIDE || width > MAX_SIDE ? "and the limit is 2^16 to a side"
                        : !could_be_whole                       ? "but too few bytes for them: the file is truncated"
                                                                : NULL;
  if (problem) snprintf(out->cause, sizeof out->cause, "it has %zu x %zu pixels, %s", width, height, problem);
  return !problem;
}

bool allocate_pixels(image *out, size_t height, size_t width, size_t channels) {
  out->height = height;
  out->width = width;
  out->channels = channels;
  out->pixels = malloc(height * width * channels);
  if (!out->pixels) snprintf(out->cause, sizeof out->cause, "out of host memory");
  return out->pixels != NULL;
}

// (bytes, min side?) -> pixels, height, width, channels, orientation; or nil and the cause
static int decode_with(lua_State *L, bool (*decode)(const unsigned char *, size_t, image *)) {
  size_t length;
  const char *bytes = luaL_checklstring(L, 1, &length);
  image out = {.min_side = (size_t)luaL_optinteger(L, 2, 0)};
  bool decoded = decode((const unsigned char *)bytes, length, &out);
  if (decoded) {
    lua_pushlstring(L, (const char *)out.pixels, out.height * out.width * out.channels);
    lua_pushinteger(L, (lua_Integer)out.height);
    lua_pushinteger(L, (lua_Integer)out.width);
    lua_pushinteger(L, (lua_Integer)out.channels);
    lua_pushinteger(L, out.orientation);
  } else {
    lua_pushnil(L);
    lua_pushstring(L, out.cause);
  }
  free(out.pixels);
  return decoded ? 5 : 2;
}

static int png(lua_State *L) { return decode_with(L, decode_png); }
static int jpeg(lua_State *L) { return decode_with(L, decode_jpeg); }

// (pixels, height, width, channels) -> the file's bytes; or nil and the cause
static int write_png(lua_State *L) {
  size_t length;
  image in = {.pixels = (unsigned char *)luaL_checklstring(L, 1, &length),
              .height = (size_t)luaL_checkinteger(L, 2),
              .width = (size_t)luaL_checkinteger(L, 3),
              .channels = (size_t)luaL_checkinteger(L, 4)};
  bool fits = in.channels >= 1 && in.channels <= 4 && length == in.height * in.width * in.channels;
  luaL_argcheck(L, fits, 1, "the pixels do not have this shape");
  char *bytes = encode_png(&in, &length);
  if (!bytes) {
    lua_pushnil(L);
    lua_pushstring(L, in.cause);
    return 2;
  }
  lua_pushlstring(L, bytes, length);
  free(bytes);
  return 1;
}

__attribute__((visibility("default"))) int luaopen_moe_codecs(lua_State *L);

int luaopen_moe_codecs(lua_State *L) {
  static const luaL_Reg functions[] = {{"png", png}, {"jpeg", jpeg}, {"encode_png", write_png}, {0}};
  luaL_newlib(L, functions);
  return 1;
}
