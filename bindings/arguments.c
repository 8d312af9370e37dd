// Reading arguments and pushing results.
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "binding.h"

bool fail_argument(lua_State *L, int index, const char *wanted) {
  const char *article = strncmp(wanted, "moe.", 4) == 0 ? "a " : "";
  if (lua_type(L, index) == LUA_TNUMBER)
    return moe_fail(MOE_INVALID, "expected %s%s, got %.15g", article, wanted, lua_tonumber(L, index));
  if (lua_type(L, index) == LUA_TSTRING)
    return moe_fail(MOE_INVALID, "expected %s%s, got '%.60s'", article, wanted, lua_tostring(L, index));
  const char *kind = luaL_testudata(L, index, TENSOR) ? "a tensor"
                     : lua_isnone(L, index)           ? "nil"
                                                      : luaL_typename(L, index);
  return moe_fail(MOE_INVALID, "expected %s%s, got %s", article, wanted, kind);
}

void no_more_arguments(lua_State *L, int count) {
  for (int index = count + 1; index <= lua_gettop(L); index++)
    if (!lua_isnil(L, index) && !luaL_testudata(L, index, PLAN)) fail_argument(L, index, "no more arguments");
}

double arg_number(lua_State *L, int index) {
  if (lua_type(L, index) == LUA_TNUMBER) return lua_tonumber(L, index);
  fail_argument(L, index, "a number");
  return 0;
}

int64_t arg_integer(lua_State *L, int index) {
  double value = lua_type(L, index) == LUA_TNUMBER ? lua_tonumber(L, index) : NAN;
  if (fabs(value) <= 0x1p53 && value == floor(value)) return (int64_t)value;
  fail_argument(L, index, fabs(value) > 0x1p53 ? "an integer of at most 2^53" : "an integer");
  return 0;
}

bool opt_flag(lua_State *L, int index, bool fallback) {
  if (lua_isnoneornil(L, index)) return fallback;
  if (!lua_isboolean(L, index)) fail_argument(L, index, "true or false");
  return lua_toboolean(L, index);
}

const char *arg_string(lua_State *L, int index) {
  size_t length = 0;
  const char *text = lua_type(L, index) == LUA_TSTRING ? lua_tolstring(L, index, &length) : NULL;
  if (text && strlen(text) == length) return text;
  fail_argument(L, index, text ? "a string without a zero byte" : "a string");
  return "";
}

int arg_choice(lua_State *L, int index, const char *const *names) {
  char wanted[256] = "one of";
  for (int i = 0; names[i]; i++)
    if (lua_type(L, index) == LUA_TSTRING && strcmp(names[i], lua_tostring(L, index)) == 0) return i;
  for (size_t i = 0, used = strlen(wanted); names[i]; i++, used = strlen(wanted))
    snprintf(wanted + used, sizeof wanted - used, "%s '%s'", i ? "," : "", names[i]);
  fail_argument(L, index, wanted);
  return 0;
}

moe_dtype arg_dtype(lua_State *L, int index) {
  const char *names[MOE_DTYPES + 1] = {0};
  for (int dtype = 0; dtype < MOE_DTYPES; dtype++) names[dtype] = moe_dtype_name((moe_dtype)dtype);
  return (moe_dtype)arg_choice(L, index, names);
}

moe_device *opt_device(lua_State *L, int index) {
  return lua_isnoneornil(L, index) ? moe_default_device() : moe_device_named(arg_string(L, index));
}

moe_tensor *arg_weight(lua_State *L, int index) {
  moe_tensor *tensor = arg_object(L, index, TENSOR);
  moe_snapshot_tensor(tensor);
  return moe_failed() ? NULL : tensor;
}

moe_tensor *arg_tensor(lua_State *L, int index) {
  moe_tensor *tensor = arg_weight(L, index);
  return moe_check_readable(tensor) ? tensor : NULL;
}

moe_tensor *opt_tensor(lua_State *L, int index) { return lua_isnoneornil(L, index) ? NULL : arg_tensor(L, index); }

moe_tensor *arg_operand(lua_State *L, int index) {
  if (lua_type(L, index) == LUA_TNUMBER) return moe_number(lua_tonumber(L, index));
  if (lua_isboolean(L, index)) return moe_boolean(lua_toboolean(L, index));
  if (!lua_isuserdata(L, index)) fail_argument(L, index, "a tensor or a number");
  return arg_tensor(L, index);
}

int arg_length(lua_State *L, int index) {
  if (!lua_istable(L, index)) fail_argument(L, index, "a list");
  return moe_failed() ? 0 : (int)lua_objlen(L, index);
}

// LuaJIT grows a C function's stack as it pushes.
int field(lua_State *L, int table, const char *name) {
  if (lua_istable(L, table)) {
    lua_pushstring(L, name);
    lua_rawget(L, table);
  } else {
    fail_argument(L, table, "a table");
    lua_pushnil(L);
  }
  return lua_gettop(L);
}

int item(lua_State *L, int list, int position) {
  lua_rawgeti(L, list, position);
  return lua_gettop(L);
}

moe_tensor **arg_tensors(lua_State *L, int index, int *count) {
  int length = arg_length(L, index);
  moe_tensor **tensors = moe_temporary((size_t)length, sizeof(moe_tensor *));
  for (int i = 0; tensors && i < length; i++, lua_pop(L, 1)) tensors[i] = arg_tensor(L, item(L, index, i + 1));
  *count = moe_failed() ? 0 : length;
  return tensors;
}

static bool check_ndim(int ndim) {
  return MOE_CHECK(ndim <= MOE_MAX_DIMS, "a tensor has at most %d dimensions, not %d", MOE_MAX_DIMS, ndim);
}

moe_shape arg_shape(lua_State *L, int index) {
  if (!lua_istable(L, index)) fail_argument(L, index, "a shape such as { 2, 3 }");
  moe_shape shape = {.ndim = arg_length(L, index)};
  if (!check_ndim(shape.ndim)) return MOE_SCALAR_SHAPE;
  for (int d = 0; d < shape.ndim; d++, lua_pop(L, 1)) shape.size[d] = arg_integer(L, item(L, index, d + 1));
  return shape;
}

moe_shape rest_shape(lua_State *L, int index) {
  if (lua_type(L, index) != LUA_TNUMBER) {
    moe_shape listed = arg_shape(L, index);
    no_more_arguments(L, index);
    return listed;
  }
  moe_shape shape = {.ndim = lua_gettop(L) - index + 1};
  if (!check_ndim(shape.ndim)) return MOE_SCALAR_SHAPE;
  for (int d = 0; d < shape.ndim; d++) shape.size[d] = arg_integer(L, index + d);
  return shape;
}

int64_t to_position(int64_t position, int64_t size, const char *what) {
  bool valid =
      MOE_CHECK(position != 0, "%s 0 does not exist: positions start at 1, and -1 is the last", what) &&
      MOE_CHECK(size > 0, "%s %lld does not exist: there are none", what, (long long)position) &&
      MOE_CHECK(position >= -size && position <= size, "%s %lld is out of range; allowed are 1 to %lld and -%lld to -1",
                what, (long long)position, (long long)size, (long long)size);
  return !valid ? 0 : position > 0 ? position - 1 : size + position;
}

int arg_dim(lua_State *L, int index, const moe_tensor *tensor) {
  return tensor ? (int)to_position(arg_integer(L, index), tensor->shape.ndim, "dimension") : 0;
}

int opt_dim(lua_State *L, int index, const moe_tensor *tensor, int fallback) {
  if (!tensor || !lua_isnoneornil(L, index)) return arg_dim(L, index, tensor);
  return (int)to_position(fallback, tensor->shape.ndim, "dimension");
}

void set_number(lua_State *L, const char *name, int64_t value) {
  lua_pushnumber(L, (double)value);
  lua_setfield(L, -2, name);
}

int push_pair(lua_State *L, moe_tensor *first, moe_tensor *second) {
  return push_tensor(L, first) && push_tensor(L, second) ? 2 : 0;
}

int push_tensors(lua_State *L, moe_tensor *const *tensors, int count) {
  if (moe_failed()) return 0;
  lua_createtable(L, count, 0);
  for (int i = 0; i < count && push_tensor(L, tensors[i]); i++) lua_rawseti(L, -2, i + 1);
  return 1;
}

int push_integers(lua_State *L, const int64_t *values, int count) {
  lua_createtable(L, count, 0);
  for (int i = 0; i < count; i++) {
    lua_pushnumber(L, (double)values[i]);
    lua_rawseti(L, -2, i + 1);
  }
  return 1;
}

int push_result(lua_State *L, moe_tensor *result) {
  void **first = luaL_testudata(L, 1, TENSOR);
  if (!result || !first || *first != result) return push_tensor(L, result);
  lua_pushvalue(L, 1);
  return 1;
}
