// Random numbers and parameters.
#include "binding.h"

// A stream by name, a seed for a draw that stands alone, or a key that is on the device already.
static moe_tensor *arg_key(lua_State *L, int index, moe_device *device) {
  static const char *const streams[] = {"initial", "shared", "local", NULL};
  if (lua_type(L, index) == LUA_TNUMBER) return moe_key_from_seed((uint64_t)arg_integer(L, index), device);
  if (lua_isuserdata(L, index)) {
    moe_tensor *key = arg_tensor(L, index);
    bool is_key = MOE_CHECK(key->dtype == MOE_INT64 && moe_count(key) == 1 && key->device == device,
                            "a key is one int64 on the device of the draw");
    return is_key ? key : NULL;
  }
  return moe_next_key((moe_random_stream)arg_choice(L, index, streams), device);
}

// (shape, dtype, device?, key, limit?)
static int draw(lua_State *L) {
  moe_shape shape = arg_shape(L, 1);
  moe_dtype dtype = arg_dtype(L, 2);
  int64_t limit = call_variant() == MOE_RANDOM_INTEGER ? arg_integer(L, 5) : 0;
  moe_tensor *key = moe_check_shape(shape) ? arg_key(L, 4, opt_device(L, 3)) : NULL;
  if (call_variant() == MOE_RANDOM_INTEGER) return push_tensor(L, moe_randint(limit, shape, dtype, key));
  return push_tensor(L, (call_variant() == MOE_RANDOM_NORMAL ? moe_randn : moe_rand)(shape, dtype, key));
}

static int dropout(lua_State *L) { return push_result(L, moe_dropout(arg_tensor(L, 1), arg_number(L, 2))); }

static int seed(lua_State *L) {
  int64_t value = arg_integer(L, 1);
  if (moe_check_not_capturing("a new seed")) moe_seed((uint64_t)value);
  return 0;
}

// As the list { seed, each stream's draw count, the local stream's subsequence }.
static int random_state(lua_State *L) {
  moe_random_state state = moe_get_random_state();
  int64_t values[2 + MOE_RANDOM_STREAMS] = {(int64_t)state.seed, [1 + MOE_RANDOM_STREAMS] = (int64_t)state.lane};
  for (int i = 0; i < MOE_RANDOM_STREAMS; i++) values[i + 1] = (int64_t)state.draws[i];
  return push_integers(L, values, 2 + MOE_RANDOM_STREAMS);
}

// A list without a subsequence keeps the present one.
static int set_random_state(lua_State *L) {
  moe_shape values = arg_shape(L, 1);
  bool has_subsequence = values.ndim == 2 + MOE_RANDOM_STREAMS;
  if (!MOE_CHECK(has_subsequence || values.ndim == 1 + MOE_RANDOM_STREAMS, "a random state is a list of %d integers",
                 1 + MOE_RANDOM_STREAMS))
    return 0;
  moe_random_state state = moe_get_random_state();
  state.seed = (uint64_t)values.size[0];
  for (int i = 0; i < MOE_RANDOM_STREAMS; i++) state.draws[i] = (uint64_t)values.size[i + 1];
  if (has_subsequence) state.lane = (uint64_t)values.size[1 + MOE_RANDOM_STREAMS];
  moe_set_random_state(state);
  return 0;
}

static int next_key(lua_State *L) { return push_tensor(L, arg_key(L, 1, opt_device(L, 2))); }

// The field `ids` of a table, or NULL.
static moe_tensor *opt_ids(lua_State *L, int index) {
  if (lua_isnil(L, field(L, index, "ids"))) return NULL;
  int list = lua_gettop(L), count = arg_length(L, list);
  moe_tensor *tensor = moe_empty(MOE_SHAPE(count), MOE_INT64, moe_device_named("cpu"));
  int64_t *ids = moe_data(tensor);
  for (int i = 0; ids && i < count; i++, lua_pop(L, 1)) ids[i] = arg_integer(L, item(L, list, i + 1));
  return tensor;
}

static void set_ids(lua_State *L, moe_tensor *ids) {
  if (ids && push_integers(L, moe_data(ids), (int)moe_count(ids))) lua_setfield(L, -2, "ids");
}

// { whole, dim?, first?, blocks?, ids?, group?, rows? }, where rows is { first, length, ids? }
moe_placement arg_placement(lua_State *L, int index) {
  moe_placement placement = {.whole = arg_shape(L, field(L, index, "whole")), .blocks = 1};
  if (!lua_isnil(L, field(L, index, "dim")) && placement.whole.ndim) {
    placement.dim = (int)to_position(arg_integer(L, lua_gettop(L)), placement.whole.ndim, "dimension");
    placement.first =
        to_position(arg_integer(L, field(L, index, "first")), placement.whole.size[placement.dim] + 1, "position");
  }
  if (!lua_isnil(L, field(L, index, "blocks"))) placement.blocks = arg_integer(L, lua_gettop(L));
  if (!lua_isnil(L, field(L, index, "group"))) placement.replicas = arg_object(L, lua_gettop(L), GROUP);
  placement.ids = opt_ids(L, index);
  int rows = field(L, index, "rows");
  if (lua_isnil(L, rows)) return placement;
  placement.rows.first = to_position(arg_integer(L, field(L, rows, "first")), placement.whole.size[0], "row");
  placement.rows.length = arg_integer(L, field(L, rows, "length"));
  placement.rows.ids = opt_ids(L, rows);
  return placement;
}

static int place(lua_State *L) {
  moe_tensor *t = arg_weight(L, 1);
  moe_place(t, arg_placement(L, 2));
  return push_result(L, t);
}

// A placement with { length?, kind, shift, scale, dtype, device? }, or a tensor to start from.
static int parameter(lua_State *L) {
  static const char *const kinds[] = {"constant", "uniform", "normal", NULL};
  if (lua_isuserdata(L, 1)) return push_tensor(L, moe_parameter_from(arg_tensor(L, 1)));
  moe_placement placement = arg_placement(L, 1);
  int64_t length = placement.whole.ndim ? placement.whole.size[0] : 1;
  if (!lua_isnil(L, field(L, 1, "length"))) length = arg_integer(L, lua_gettop(L));
  moe_initializer initializer = {
      .kind = arg_choice(L, field(L, 1, "kind"), kinds),
      .shift = (float)arg_number(L, field(L, 1, "shift")),
      .scale = (float)arg_number(L, field(L, 1, "scale")),
  };
  moe_dtype dtype = arg_dtype(L, field(L, 1, "dtype"));
  return push_tensor(L, moe_parameter_new(placement, length, initializer, dtype, opt_device(L, field(L, 1, "device"))));
}

static int placement(lua_State *L) {
  moe_tensor *t = arg_weight(L, 1);
  if (!t || !t->placement) return push_tensor(L, NULL);
  lua_newtable(L);
  push_integers(L, t->placement->whole.size, t->placement->whole.ndim);
  lua_setfield(L, -2, "whole");
  set_number(L, "dim", t->placement->dim + 1);
  set_number(L, "first", t->placement->first + 1);
  set_number(L, "length", t->shape.ndim ? t->shape.size[t->placement->dim] / t->placement->blocks : 1);
  set_number(L, "blocks", t->placement->blocks);
  lua_pushstring(L, t->placement->replicas ? t->placement->replicas->name : "world");
  lua_setfield(L, -2, "replicas");
  if (t->placement->replicas && push_group(L, t->placement->replicas)) lua_setfield(L, -2, "group");
  set_ids(L, t->placement->ids);
  if (!t->placement->rows.length) return 1;
  lua_newtable(L);
  set_number(L, "first", t->placement->rows.first + 1);
  set_number(L, "length", t->placement->rows.length);
  set_ids(L, t->placement->rows.ids);
  lua_setfield(L, -2, "rows");
  return 1;
}

void open_random(lua_State *L) {
  static const binding methods[] = {{"placement", placement, 0}, {0}};
  static const binding functions[] = {
      {"rand", draw, MOE_RANDOM_UNIFORM},
      {"randn", draw, MOE_RANDOM_NORMAL},
      {"randint", draw, MOE_RANDOM_INTEGER},
      {"dropout", dropout, 0},
      {"seed", seed, 0},
      {"random_state", random_state, 0},
      {"set_random_state", set_random_state, 0},
      {"next_key", next_key, 0},
      {"place", place, 0},
      {"Parameter", parameter, 0},
      {0},
  };
  set_tensor_methods(L, methods);
  set_bindings(L, functions);
}
