// Tensor's arithmetic, reductions and indexing. registry.c binds the operations that describe their own arguments.
#include "binding.h"

// ---- Elementwise

enum { SWAPPED = 1 << 8 };

static int unary(lua_State *L) { return push_tensor(L, moe_unary((moe_map_op)call_variant(), arg_tensor(L, 1))); }
static int relu(lua_State *L) { return push_tensor(L, moe_relu(arg_tensor(L, 1))); }

static int binary(lua_State *L) {
  moe_tensor *a = arg_operand(L, 1), *b = arg_operand(L, 2);
  moe_map_op op = (moe_map_op)(call_variant() & ~SWAPPED);
  return push_tensor(L, call_variant() & SWAPPED ? moe_binary(op, b, a) : moe_binary(op, a, b));
}

static int where(lua_State *L) {
  moe_tensor *condition = arg_tensor(L, 1), *a = arg_operand(L, 2);
  return push_tensor(L, moe_where(condition, a, arg_operand(L, 3)));
}

// ---- Along dimensions

// nil, a dimension, or a list of them.
static unsigned opt_dims(lua_State *L, int index, const moe_tensor *t) {
  if (lua_isnoneornil(L, index)) return MOE_ALL_DIMS;
  if (!lua_istable(L, index)) return 1u << arg_dim(L, index, t);
  unsigned dims = 0;
  if (lua_objlen(L, index) == 0) fail_argument(L, index, "a dimension or a list of them, as in t:sum(2, true)");
  for (int i = 1; i <= arg_length(L, index); i++, lua_pop(L, 1)) {
    unsigned dim = 1u << arg_dim(L, item(L, index, i), t);
    if (MOE_CHECK(!(dims & dim), "a dimension is named twice")) dims |= dim;
  }
  return dims;
}

static int reduce(lua_State *L) {
  moe_tensor *t = arg_tensor(L, 1);
  unsigned dims = opt_dims(L, 2, t);
  return push_tensor(L, (call_variant() ? moe_mean : moe_sum)(t, dims, opt_flag(L, 3, false)));
}

static int cumsum(lua_State *L) {
  moe_tensor *t = arg_tensor(L, 1);
  return push_tensor(L, moe_cumsum(t, arg_dim(L, 2, t)));
}

static int softmax(lua_State *L) {
  moe_softmax_kind kind = (moe_softmax_kind)call_variant();
  moe_tensor *t = arg_tensor(L, 1);
  int dim = arg_dim(L, 2, t);
  moe_tensor *out = moe_softmax(kind, t, dim);
  return push_tensor(L, kind == MOE_LOGSUMEXP && !opt_flag(L, 3, false) ? moe_select(out, dim, 0) : out);
}

static int push_selection(lua_State *L, moe_selection chosen) { return push_pair(L, chosen.values, chosen.indices); }

enum { LARGEST = 1, INDEX_ONLY = 2 };

// Without a dimension, the index is into the flattened tensor.
static int extreme(lua_State *L) {
  moe_tensor *t = arg_tensor(L, 1);
  bool whole = lua_isnoneornil(L, 2), keepdim = opt_flag(L, 3, false);
  moe_shape ones = {.ndim = t ? t->shape.ndim : 0};
  for (int d = 0; d < ones.ndim; d++) ones.size[d] = 1;
  if (t && whole) t = moe_reshape(t, MOE_SHAPE(moe_count(t)));
  int dim = opt_dim(L, 2, t, 1);
  moe_selection chosen = moe_extreme(t, dim, call_variant() & LARGEST);
  if (whole || !keepdim)
    chosen = (moe_selection){moe_select(chosen.values, dim, 0), moe_select(chosen.indices, dim, 0)};
  if (whole && keepdim) chosen = (moe_selection){moe_reshape(chosen.values, ones), moe_reshape(chosen.indices, ones)};
  if (call_variant() & INDEX_ONLY) return push_tensor(L, chosen.indices);
  return whole ? push_tensor(L, chosen.values) : push_selection(L, chosen);
}

static int topk(lua_State *L) {
  moe_tensor *t = arg_tensor(L, 1);
  int64_t k = arg_integer(L, 2);
  return push_selection(L, moe_topk(t, k, opt_dim(L, 3, t, -1), opt_flag(L, 4, true)));
}

static int sort(lua_State *L) {
  moe_tensor *t = arg_tensor(L, 1);
  int dim = opt_dim(L, 2, t, -1);
  return t ? push_selection(L, moe_topk(t, t->shape.size[dim], dim, opt_flag(L, 3, false))) : 0;
}

// ---- Indexing

enum { GATHER, INDEX_SELECT, SCATTER, SCATTER_ADD, INDEX_ADD, INDEX_COPY };

// (tensor, dimension, index, source?)
static int by_index(lua_State *L) {
  moe_tensor *t = arg_tensor(L, 1);
  int dim = arg_dim(L, 2, t);
  moe_tensor *index = arg_tensor(L, 3);
  switch (call_variant()) {
    case GATHER: return push_tensor(L, moe_gather(t, dim, index));
    case INDEX_SELECT: return push_tensor(L, moe_index_select(t, dim, index));
    case INDEX_ADD: return push_tensor(L, moe_index_add(t, dim, index, arg_tensor(L, 4)));
    case INDEX_COPY: return push_result(L, moe_index_copy(t, dim, index, arg_tensor(L, 4)));
    default: return push_tensor(L, moe_scatter(t, dim, index, arg_operand(L, 4), call_variant() == SCATTER_ADD));
  }
}

static int one_hot(lua_State *L) { return push_tensor(L, moe_one_hot(arg_tensor(L, 1), arg_integer(L, 2))); }
static int nonzero(lua_State *L) { return push_tensor(L, moe_nonzero(arg_tensor(L, 1))); }

// ---- Matmul

static int matmul(lua_State *L) { return push_tensor(L, moe_matmul(arg_tensor(L, 1), arg_tensor(L, 2))); }
static int linear(lua_State *L) {
  return push_tensor(L, moe_linear(arg_tensor(L, 1), arg_weight(L, 2), opt_tensor(L, 3)));
}

void open_operations(lua_State *L) {
  static const binding methods[] = {
      {"exp", unary, MOE_MAP_EXP},
      {"expm1", unary, MOE_MAP_EXPM1},
      {"log", unary, MOE_MAP_LOG},
      {"log1p", unary, MOE_MAP_LOG1P},
      {"sqrt", unary, MOE_MAP_SQRT},
      {"rsqrt", unary, MOE_MAP_RSQRT},
      {"sin", unary, MOE_MAP_SIN},
      {"cos", unary, MOE_MAP_COS},
      {"tanh", unary, MOE_MAP_TANH},
      {"erf", unary, MOE_MAP_ERF},
      {"sigmoid", unary, MOE_MAP_SIGMOID},
      {"softplus", unary, MOE_MAP_SOFTPLUS},
      {"gelu", unary, MOE_MAP_GELU},
      {"silu", unary, MOE_MAP_SILU},
      {"floor", unary, MOE_MAP_FLOOR},
      {"ceil", unary, MOE_MAP_CEIL},
      {"round", unary, MOE_MAP_ROUND},
      {"neg", unary, MOE_MAP_NEG},
      {"abs", unary, MOE_MAP_ABS},
      {"sign", unary, MOE_MAP_SIGN},
      {"relu", relu, 0},
      {"add", binary, MOE_MAP_ADD},
      {"sub", binary, MOE_MAP_SUB},
      {"mul", binary, MOE_MAP_MUL},
      {"div", binary, MOE_MAP_DIV},
      {"pow", binary, MOE_MAP_POW},
      {"floor_divide", binary, MOE_MAP_FLOOR_DIVIDE},
      {"remainder", binary, MOE_MAP_REMAINDER},
      {"minimum", binary, MOE_MAP_MINIMUM},
      {"maximum", binary, MOE_MAP_MAXIMUM},
      {"eq", binary, MOE_MAP_EQ},
      {"ne", binary, MOE_MAP_NE},
      {"lt", binary, MOE_MAP_LT},
      {"le", binary, MOE_MAP_LE},
      {"gt", binary, MOE_MAP_LT | SWAPPED},
      {"ge", binary, MOE_MAP_LE | SWAPPED},
      {"sum", reduce, false},
      {"mean", reduce, true},
      {"cumsum", cumsum, 0},
      {"softmax", softmax, MOE_SOFTMAX},
      {"log_softmax", softmax, MOE_LOG_SOFTMAX},
      {"logsumexp", softmax, MOE_LOGSUMEXP},
      {"min", extreme, 0},
      {"max", extreme, LARGEST},
      {"argmin", extreme, INDEX_ONLY},
      {"argmax", extreme, LARGEST | INDEX_ONLY},
      {"topk", topk, 0},
      {"sort", sort, 0},
      {"gather", by_index, GATHER},
      {"index_select", by_index, INDEX_SELECT},
      {"scatter", by_index, SCATTER},
      {"scatter_add", by_index, SCATTER_ADD},
      {"index_add", by_index, INDEX_ADD},
      {"one_hot", one_hot, 0},
      {"nonzero", nonzero, 0},
      {"matmul", matmul, 0},
      {0},
  };
  static const binding functions[] = {
      {"where", where, 0},
      {"index_copy_", by_index, INDEX_COPY},
      {"linear", linear, 0},
      {0},
  };
  set_tensor_methods(L, methods);
  set_bindings(L, functions);
}
