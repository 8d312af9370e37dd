// Tensors from and to Lua's values: numbers, nested tables and strings of bytes.
#include "binding.h"
#include "moe/bfloat16.h"

static moe_shape nested_shape(lua_State *L, int index, bool *booleans) {
  moe_shape shape = {0};
  for (; lua_istable(L, index); index = item(L, index, 1)) {
    if (!MOE_CHECK(shape.ndim < MOE_MAX_DIMS, "the tables nest more than %d deep", MOE_MAX_DIMS)) break;
    shape.size[shape.ndim++] = (int64_t)lua_objlen(L, index);
  }
  *booleans = lua_isboolean(L, index);
  return shape;
}

static void store_value(lua_State *L, int index, moe_dtype dtype, void *array, int64_t at) {
  double value = lua_isboolean(L, index) ? lua_toboolean(L, index) : arg_number(L, index);
  if (!moe_dtype_is_float(dtype) && !moe_check_fits(value, dtype)) return;
  switch (dtype) {
    case MOE_FLOAT32: ((float *)array)[at] = (float)value; break;
    case MOE_BFLOAT16: ((uint16_t *)array)[at] = moe_bfloat16_from_float((float)value); break;
    case MOE_INT64: ((int64_t *)array)[at] = (int64_t)value; break;
    case MOE_INT32: ((int32_t *)array)[at] = (int32_t)value; break;
    case MOE_BOOL:
    case MOE_UINT8: ((uint8_t *)array)[at] = (uint8_t)value;
  }
}

// `at` is the table's place among those at its depth.
static void store_nested(lua_State *L, int index, moe_shape shape, int depth, moe_dtype dtype, void *array,
                         int64_t at) {
  if (depth == shape.ndim) {
    store_value(L, index, dtype, array, at);
    return;
  }
  if (!MOE_CHECK(lua_istable(L, index) && (int64_t)lua_objlen(L, index) == shape.size[depth],
                 "the table is ragged: its first entries give shape %s", moe_shape_text(shape)))
    return;
  for (int i = 0; i < shape.size[depth] && !moe_failed(); i++, lua_pop(L, 1))
    store_nested(L, item(L, index, i + 1), shape, depth + 1, dtype, array, at * shape.size[depth] + i);
}

// (values, dtype?, device?)
static int tensor(lua_State *L) {
  lua_settop(L, 3);
  bool booleans;
  moe_shape shape = nested_shape(L, 1, &booleans);
  moe_dtype dtype = !lua_isnil(L, 2) ? arg_dtype(L, 2) : booleans ? MOE_BOOL : MOE_FLOAT32;
  if (!moe_check_shape(shape)) return 0;
  void *array = moe_temporary((size_t)moe_shape_count(shape), moe_dtype_size(dtype));
  if (array) store_nested(L, 1, shape, 0, dtype, array, 0);
  return push_tensor(L, moe_from_host(array, shape, dtype, opt_device(L, 3)));
}

static void push_value(lua_State *L, moe_dtype dtype, const void *array, int64_t at) {
  switch (dtype) {
    case MOE_FLOAT32: lua_pushnumber(L, ((const float *)array)[at]); break;
    case MOE_BFLOAT16: lua_pushnumber(L, moe_bfloat16_to_float(((const uint16_t *)array)[at])); break;
    case MOE_INT64: lua_pushnumber(L, (double)((const int64_t *)array)[at]); break;
    case MOE_INT32: lua_pushnumber(L, ((const int32_t *)array)[at]); break;
    case MOE_UINT8: lua_pushnumber(L, ((const uint8_t *)array)[at]); break;
    case MOE_BOOL: lua_pushboolean(L, ((const uint8_t *)array)[at]); break;
  }
}

static void push_nested(lua_State *L, moe_shape shape, int depth, moe_dtype dtype, const void *array, int64_t at) {
  if (depth == shape.ndim) {
    push_value(L, dtype, array, at);
    return;
  }
  lua_createtable(L, (int)shape.size[depth], 0);
  for (int i = 0; i < shape.size[depth]; i++) {
    push_nested(L, shape, depth + 1, dtype, array, at * shape.size[depth] + i);
    lua_rawseti(L, -2, i + 1);
  }
}

static const void *fetch(moe_tensor *t) {
  void *array = moe_failed() ? NULL : moe_temporary((size_t)moe_count(t), moe_dtype_size(t->dtype));
  return moe_to_host(t, array) ? array : NULL;
}

static bool fits_tables(moe_shape shape) {
  int64_t entries = 1;
  for (int d = 0; d < shape.ndim && shape.size[d] > 0; d++) entries *= shape.size[d];
  return entries <= 1 << 26;
}

static int totable(lua_State *L) {
  moe_tensor *t = arg_tensor(L, 1);
  if (!MOE_CHECK(fits_tables(t->shape), "shape %s is too large for Lua tables; the limit is 2^26 elements",
                 moe_shape_text(t->shape)))
    return 0;
  const void *array = fetch(t);
  if (array) push_nested(L, t->shape, 0, t->dtype, array, 0);
  return 1;
}

static int only_item(lua_State *L) {
  moe_tensor *t = arg_tensor(L, 1);
  if (!MOE_CHECK(moe_count(t) == 1, "the tensor must have one element, not shape %s", moe_shape_text(t->shape)))
    return 0;
  const void *array = fetch(t);
  if (array) push_value(L, t->dtype, array, 0);
  return 1;
}

// (tensor) -> bytes, their stored type
static int encode(lua_State *L) {
  moe_tensor *t = arg_tensor(L, 1);
  if (!MOE_CHECK(moe_count(t) <= 1 << 27, "shape %s is too large for one string", moe_shape_text(t->shape))) return 0;
  const void *array = fetch(t);
  if (!array) return 0;
  lua_pushlstring(L, array, (size_t)moe_count(t) * moe_dtype_size(t->dtype));
  lua_pushstring(L, moe_stored_type_of(t->dtype)->name);
  return 2;
}

// (bytes, stored type, shape, device?)
static int decode(lua_State *L) {
  size_t length = 0;
  const char *bytes = lua_type(L, 1) == LUA_TSTRING ? lua_tolstring(L, 1, &length) : arg_string(L, 1);
  return push_tensor(
      L, moe_decode(bytes, length, moe_stored_type_named(arg_string(L, 2)), arg_shape(L, 3), opt_device(L, 4)));
}

// (stored type) -> its size, the dtype that it is read as
static int stored_type(lua_State *L) {
  const moe_stored_type *type = moe_stored_type_named(arg_string(L, 1));
  if (!type) return 0;
  lua_pushinteger(L, (lua_Integer)type->size);
  lua_pushstring(L, moe_dtype_name(type->dtype));
  return 2;
}

// (shape, dtype, device?, value)
static int full(lua_State *L) {
  moe_shape shape = arg_shape(L, 1);
  moe_tensor *value = lua_isboolean(L, 4) ? arg_operand(L, 4) : moe_number(arg_number(L, 4));
  return push_tensor(L, moe_full(shape, value, arg_dtype(L, 2), opt_device(L, 3)));
}

static int empty(lua_State *L) { return push_tensor(L, moe_empty(arg_shape(L, 1), arg_dtype(L, 2), opt_device(L, 3))); }
static int arange(lua_State *L) { return push_tensor(L, moe_arange(arg_integer(L, 1), opt_device(L, 2))); }
static int read_idx(lua_State *L) { return push_tensor(L, moe_read_idx(arg_string(L, 1))); }

// -> each type's traits, by its name
static int dtypes(lua_State *L) {
  static const char *const kinds[] = {
      [MOE_KIND_BOOL] = "bool", [MOE_KIND_INTEGER] = "integer", [MOE_KIND_FLOAT] = "float"};
  lua_newtable(L);
  for (int dtype = 0; dtype < MOE_DTYPES; dtype++) {
    const moe_dtype_traits *traits = moe_traits((moe_dtype)dtype);
    lua_newtable(L);
    set_number(L, "size", (int64_t)traits->size);
    set_number(L, "digits", traits->digits);
    lua_pushboolean(L, traits->is_signed);
    lua_setfield(L, -2, "is_signed");
    lua_pushstring(L, kinds[traits->kind]);
    lua_setfield(L, -2, "kind");
    lua_pushstring(L, traits->safetensors_name);
    lua_setfield(L, -2, "safetensors_name");
    lua_setfield(L, -2, traits->name);
  }
  return 1;
}

void open_values(lua_State *L) {
  static const binding methods[] = {{"totable", totable, 0}, {"item", only_item, 0}, {0}};
  static const binding functions[] = {
      {"dtypes", dtypes, 0},     {"tensor", tensor, 0},
      {"full", full, 0},         {"zeros", full, 0},
      {"ones", full, 0},         {"empty", empty, 0},
      {"arange", arange, 0},     {"encode", encode, 0},
      {"decode", decode, 0},     {"stored_type", stored_type, 0},
      {"read_idx", read_idx, 0}, {0},
  };
  set_tensor_methods(L, methods);
  set_bindings(L, functions);
}
