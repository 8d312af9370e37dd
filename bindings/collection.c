// Stacks of embedding tables, and keyed, ragged features.
#include "binding.h"

// (stack, first row from 0, placement with its length, bound)
static int new_stacked_table(lua_State *L) {
  return push_tensor(L, moe_stacked_table_new(arg_tensor(L, 1), arg_integer(L, 2), arg_placement(L, 3),
                                              arg_integer(L, field(L, 3, "length")), (float)arg_number(L, 4)));
}

// (stack, tables, { lookup, bounds, weights?, features, batch_sizes })
static int stacked_bags(lua_State *L) {
  int count = 0, list = field(L, 3, "batch_sizes"), batch_count = arg_length(L, list);
  int64_t *sizes = moe_temporary((size_t)batch_count, sizeof *sizes);
  for (int i = 0; sizes && i < batch_count; i++, lua_pop(L, 1)) sizes[i] = arg_integer(L, item(L, list, i + 1));
  moe_tensor **tables = arg_tensors(L, 2, &count);
  moe_stack_call call = {
      .lookup = arg_object(L, field(L, 3, "lookup"), LOOKUP),
      .bounds = arg_tensor(L, field(L, 3, "bounds")),
      .weights = opt_tensor(L, field(L, 3, "weights")),
      .features = arg_integer(L, field(L, 3, "features")),
      .batch_sizes = sizes,
      .batch_count = batch_count,
  };
  return push_tensor(L, moe_stacked_bags(arg_tensor(L, 1), tables, count, call));
}

// (stack, table, lookup)
static int lookup_in_table(lua_State *L) {
  return push_object(L, LOOKUP, moe_lookup_in_table(arg_tensor(L, 1), arg_tensor(L, 2), arg_object(L, 3, LOOKUP)));
}

static int offsets_of(lua_State *L) { return push_tensor(L, moe_offsets_of(arg_tensor(L, 1))); }

// The slice's table keeps its name alive.
static moe_feature_slice arg_slice(lua_State *L, int index, int keys) {
  const char *name = arg_string(L, field(L, index, "name"));
  return (moe_feature_slice){
      .name = name,
      .key = moe_failed() ? 0 : arg_integer(L, field(L, keys, name)) - 1,
      .limit = arg_integer(L, field(L, index, "limit")),
      .first = arg_integer(L, field(L, index, "first")),
      .count = arg_integer(L, field(L, index, "count")),
      .first_row = arg_integer(L, field(L, index, "first_row")),
      .padding = arg_integer(L, field(L, index, "padding")),
      .mean = opt_flag(L, field(L, index, "mean"), false),
  };
}

// (ids, offsets, examples, the keys' positions by name, slices, with positions) -> rows, lengths, positions?, shares?
static int slice_features(lua_State *L) {
  moe_features features = {arg_tensor(L, 1), arg_tensor(L, 2), arg_integer(L, 3)};
  int count = arg_length(L, 5), top = lua_gettop(L);
  moe_feature_slice *slices = moe_temporary((size_t)count, sizeof *slices);
  for (int i = 0; i < count && !moe_failed(); i++, lua_settop(L, top)) slices[i] = arg_slice(L, item(L, 5, i + 1), 4);
  moe_sliced_features sliced = moe_slice_features(features, slices, count, opt_flag(L, 6, false));
  return push_pair(L, sliced.rows, sliced.lengths) && push_pair(L, sliced.positions, sliced.shares) ? 4 : 0;
}

void open_collection(lua_State *L) {
  static const binding functions[] = {
      {"new_stacked_table", new_stacked_table, 0}, {"stacked_bags", stacked_bags, 0},
      {"lookup_in_table", lookup_in_table, 0},     {"offsets_of", offsets_of, 0},
      {"slice_features", slice_features, 0},       {0},
  };
  set_bindings(L, functions);
}
