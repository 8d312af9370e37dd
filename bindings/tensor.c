// Tensor: what one can ask of it, its views, and changes in place.
#include <string.h>

#include "binding.h"

enum { SHAPE, STRIDE, DIM, NUMEL, DTYPE, DEVICE, IS_CONTIGUOUS, VERSION, DATA_PTR };

static int describe(lua_State *L) {
  moe_tensor *t = arg_weight(L, 1);
  if (!t) return 0;
  switch (call_variant()) {
    case SHAPE: return push_integers(L, t->shape.size, t->shape.ndim);
    case STRIDE: return push_integers(L, t->strides, t->shape.ndim);
    case DIM: lua_pushinteger(L, t->shape.ndim); break;
    case NUMEL: lua_pushnumber(L, (double)moe_count(t)); break;
    case DTYPE: lua_pushstring(L, moe_dtype_name(t->dtype)); break;
    case DEVICE: lua_pushstring(L, moe_device_name(t->device)); break;
    case IS_CONTIGUOUS: lua_pushboolean(L, moe_is_contiguous(t)); break;
    case VERSION: lua_pushnumber(L, (double)moe_version(t)); break;
    default: lua_pushnumber(L, (double)(uintptr_t)moe_data(t));
  }
  return 1;
}

static int size(lua_State *L) {
  moe_tensor *t = arg_weight(L, 1);
  if (t && lua_isnoneornil(L, 2)) return push_integers(L, t->shape.size, t->shape.ndim);
  int dim = arg_dim(L, 2, t);
  if (t) lua_pushnumber(L, (double)t->shape.size[dim]);
  return 1;
}

// ---- Copies

static int clone(lua_State *L) { return push_tensor(L, moe_clone(arg_tensor(L, 1))); }
static int detach(lua_State *L) { return push_tensor(L, moe_detach(arg_weight(L, 1))); }
static int contiguous(lua_State *L) { return push_result(L, moe_contiguous(arg_tensor(L, 1))); }

// Each remaining argument names a type or a device.
static void read_target(lua_State *L, const moe_tensor *t, moe_dtype *dtype, moe_device **device) {
  *dtype = t->dtype;
  *device = t->device;
  for (int index = 2; index == 2 || index <= lua_gettop(L); index++) {
    const char *name = arg_string(L, index);
    int match = 0;
    while (match < MOE_DTYPES && strcmp(name, moe_dtype_name((moe_dtype)match)) != 0) match++;
    if (match < MOE_DTYPES || strstr(name, "float") || strstr(name, "int"))
      *dtype = arg_dtype(L, index);
    else
      *device = moe_device_named(name);
  }
}

static int to(lua_State *L) {
  moe_tensor *t = arg_tensor(L, 1);
  moe_dtype dtype;
  moe_device *device;
  if (!t) return 0;
  read_target(L, t, &dtype, &device);
  return push_result(L, moe_to_dtype(moe_to_device(t, device), dtype));
}

static int move(lua_State *L) {
  moe_tensor *t = arg_weight(L, 1);
  moe_dtype dtype;
  moe_device *device;
  if (!t) return 0;
  read_target(L, t, &dtype, &device);
  moe_move(t, device, dtype);
  return push_result(L, t);
}

static int copy_in_place(lua_State *L) {
  moe_tensor *t = arg_tensor(L, 1);
  return push_result(L, moe_copy(t, arg_operand(L, 2)));
}

static int update_in_place(lua_State *L) {
  moe_tensor *t = arg_tensor(L, 1);
  return push_result(L, moe_update((moe_map_op)call_variant(), t, arg_operand(L, 2)));
}

// ---- Views

static int reshape(lua_State *L) {
  static moe_tensor *(*const forms[])(moe_tensor *, moe_shape) = {moe_reshape, moe_view, moe_expand};
  moe_tensor *t = arg_tensor(L, 1);
  return push_tensor(L, forms[call_variant()](t, rest_shape(L, 2)));
}

static int permute(lua_State *L) {
  moe_tensor *t = arg_tensor(L, 1);
  moe_shape dims = rest_shape(L, 2);
  if (!MOE_CHECK(dims.ndim == t->shape.ndim, "name all %d dimensions, not %d", t->shape.ndim, dims.ndim)) return 0;
  int order[MOE_MAX_DIMS];
  for (int d = 0; d < dims.ndim; d++) order[d] = (int)to_position(dims.size[d], dims.ndim, "dimension");
  return push_tensor(L, moe_permute(t, order));
}

static int transpose(lua_State *L) {
  moe_tensor *t = arg_tensor(L, 1);
  int first = arg_dim(L, 2, t);
  return push_result(L, moe_transpose(t, first, arg_dim(L, 3, t)));
}

static int unsqueeze(lua_State *L) {
  moe_tensor *t = arg_tensor(L, 1);
  return t ? push_tensor(L, moe_unsqueeze(t, (int)to_position(arg_integer(L, 2), t->shape.ndim + 1, "dimension"))) : 0;
}

static int narrow(lua_State *L) {
  moe_tensor *t = arg_tensor(L, 1);
  int dim = arg_dim(L, 2, t);
  int64_t first = arg_integer(L, 3), length = arg_integer(L, 4);
  if (moe_failed()) return 0;
  int64_t extent = t->shape.size[dim];
  first = length == 0 && first == extent + 1 ? extent : to_position(first, extent, "position");
  return push_tensor(L, moe_narrow(t, dim, first, length));
}

static int select_position(lua_State *L) {
  moe_tensor *t = arg_tensor(L, 1);
  int dim = arg_dim(L, 2, t);
  return t ? push_tensor(L, moe_select(t, dim, to_position(arg_integer(L, 3), t->shape.size[dim], "position"))) : 0;
}

static int select_id(lua_State *L) {
  moe_tensor *t = arg_tensor(L, 1);
  int64_t id = arg_integer(L, 2);
  int dim = opt_dim(L, 3, t, 1);
  if (!MOE_CHECK(id >= 0 && id < t->shape.size[dim], "id %lld is out of range; allowed are 0 to %lld", (long long)id,
                 (long long)t->shape.size[dim] - 1))
    return 0;
  return push_tensor(L, moe_select(t, dim, id));
}

static int cat(lua_State *L) {
  int count;
  moe_tensor **parts = arg_tensors(L, 1, &count);
  return push_tensor(L, moe_cat(parts, count, count ? opt_dim(L, 2, parts[0], 1) : 0));
}

// By a list of lengths, or by one length for every part but perhaps the last.
static int split(lua_State *L) {
  moe_tensor *t = arg_tensor(L, 1);
  int dim = opt_dim(L, 3, t, 1);
  bool listed = lua_istable(L, 2);
  int64_t each = listed ? 1 : arg_integer(L, 2);
  if (!MOE_CHECK(each > 0, "the length of a part must be at least 1, not %lld", (long long)each)) return 0;
  int64_t extent = t->shape.size[dim], count = listed ? arg_length(L, 2) : extent ? (extent + each - 1) / each : 1;
  if (!MOE_CHECK(count >= 1 && count <= 1 << 24, "that makes %lld parts; allowed are 1 to 2^24", (long long)count))
    return 0;
  int64_t *lengths = moe_temporary((size_t)count, sizeof *lengths);
  for (int i = 0; lengths && i < count; i++, lua_settop(L, 3))
    lengths[i] = listed ? arg_integer(L, item(L, 2, i + 1)) : i < count - 1 ? each : extent - i * each;
  return push_tensors(L, moe_split(t, lengths, (int)count, dim), (int)count);
}

void set_tensor_methods(lua_State *L, const binding *methods) {
  lua_getfield(L, -1, "Tensor");
  set_bindings(L, methods);
  lua_pop(L, 1);
}

void open_tensor(lua_State *L) {
  static const binding methods[] = {
      {"shape", describe, SHAPE},
      {"stride", describe, STRIDE},
      {"dim", describe, DIM},
      {"numel", describe, NUMEL},
      {"is_contiguous", describe, IS_CONTIGUOUS},
      {"version", describe, VERSION},
      {"data_ptr", describe, DATA_PTR},
      {"size", size, 0},
      {"clone", clone, 0},
      {"detach", detach, 0},
      {"contiguous", contiguous, 0},
      {"to", to, 0},
      {"to_", move, 0},
      {"copy_", copy_in_place, 0},
      {"fill_", copy_in_place, 0},
      {"add_", update_in_place, MOE_MAP_ADD},
      {"sub_", update_in_place, MOE_MAP_SUB},
      {"mul_", update_in_place, MOE_MAP_MUL},
      {"div_", update_in_place, MOE_MAP_DIV},
      {"reshape", reshape, 0},
      {"view", reshape, 1},
      {"expand", reshape, 2},
      {"permute", permute, 0},
      {"transpose", transpose, 0},
      {"unsqueeze", unsqueeze, 0},
      {"narrow", narrow, 0},
      {"select", select_position, 0},
      {"at", select_id, 0},
      {"split", split, 0},
      {0},
  };
  static const binding functions[] = {{"dtype", describe, DTYPE}, {"device", describe, DEVICE}, {"cat", cat, 0}, {0}};
  define_type(L, TENSOR, "Tensor", methods);
  set_bindings(L, functions);
}
