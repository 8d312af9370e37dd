// Elementwise operations and their derivatives.
#include <math.h>

#include "ops/internal.h"

// What a derivative reads: the first input, the second, the result.
enum { A = 1, B = 2, Y = 4 };

typedef struct {
  moe_tensor *a, *b, *y, *grad;
} terms;

typedef struct {
  moe_tensor *(*formula)(terms t);  // NULL: zero.
  unsigned reads;
} derivative;

static moe_tensor *number(double value) { return moe_number(value); }
static moe_tensor *square(moe_tensor *x) { return moe_mul(x, x); }
static moe_tensor *negative(moe_tensor *x) { return moe_unary(MOE_MAP_NEG, x); }
static moe_tensor *power(moe_tensor *a, moe_tensor *b) { return moe_binary(MOE_MAP_POW, a, b); }
static moe_tensor *less(moe_tensor *a, moe_tensor *b) { return moe_binary(MOE_MAP_LT, a, b); }
static moe_tensor *equal(moe_tensor *a, moe_tensor *b) { return moe_binary(MOE_MAP_EQ, a, b); }

static moe_tensor *unchanged(terms t) { return t.grad; }
static moe_tensor *negated(terms t) { return negative(t.grad); }
static moe_tensor *times_a(terms t) { return moe_mul(t.grad, t.a); }
static moe_tensor *times_b(terms t) { return moe_mul(t.grad, t.b); }
static moe_tensor *times_y(terms t) { return moe_mul(t.grad, t.y); }
static moe_tensor *over_a(terms t) { return moe_div(t.grad, t.a); }
static moe_tensor *over_b(terms t) { return moe_div(t.grad, t.b); }
static moe_tensor *by_expm1(terms t) { return moe_mul(t.grad, moe_add(t.y, number(1))); }
static moe_tensor *by_log1p(terms t) { return moe_div(t.grad, moe_add(t.a, number(1))); }
static moe_tensor *by_sqrt(terms t) { return moe_div(t.grad, moe_mul(t.y, number(2))); }
static moe_tensor *by_rsqrt(terms t) { return moe_mul(times_y(t), moe_mul(square(t.y), number(-0.5))); }
static moe_tensor *by_sin(terms t) { return moe_mul(t.grad, moe_unary(MOE_MAP_COS, t.a)); }
static moe_tensor *by_cos(terms t) { return moe_mul(negated(t), moe_unary(MOE_MAP_SIN, t.a)); }
static moe_tensor *by_tanh(terms t) { return moe_mul(t.grad, moe_sub(number(1), square(t.y))); }
static moe_tensor *by_sigmoid(terms t) { return moe_mul(times_y(t), moe_sub(number(1), t.y)); }
static moe_tensor *by_softplus(terms t) { return moe_mul(t.grad, moe_unary(MOE_MAP_SIGMOID, t.a)); }
static moe_tensor *by_gelu(terms t) { return moe_binary(MOE_MAP_GELU_BACKWARD, t.a, t.grad); }
static moe_tensor *by_silu(terms t) { return moe_binary(MOE_MAP_SILU_BACKWARD, t.a, t.grad); }
static moe_tensor *by_abs(terms t) { return moe_mul(t.grad, moe_unary(MOE_MAP_SIGN, t.a)); }
static moe_tensor *by_divisor(terms t) { return negative(moe_div(times_y(t), t.b)); }
static moe_tensor *by_modulus(terms t) { return moe_mul(negated(t), moe_binary(MOE_MAP_FLOOR_DIVIDE, t.a, t.b)); }

static moe_tensor *by_erf(terms t) {
  return moe_mul(moe_mul(t.grad, number(M_2_SQRTPI)), moe_unary(MOE_MAP_EXP, negative(square(t.a))));
}

static moe_tensor *by_base(terms t) {
  if (!t.b->storage) {
    double b = t.b->real;
    return moe_mul(moe_mul(t.grad, t.b), b == 2 ? t.a : power(t.a, number(b == 0 ? 0 : b - 1)));
  }
  moe_tensor *factor = moe_mul(t.b, power(t.a, moe_sub(t.b, number(1))));
  return moe_mul(t.grad, moe_where(equal(t.b, number(0)), number(0), factor));
}

static moe_tensor *by_exponent(terms t) {
  if (!t.a->storage) return moe_mul(times_y(t), number(t.a->real == 0 ? 0 : log(t.a->real)));
  return moe_mul(times_y(t), moe_where(equal(t.a, number(0)), number(0), moe_unary(MOE_MAP_LOG, t.a)));
}

// The gradient unless `low` < `high`. Two equal tensors get half each; a tensor that equals a number gets it all.
static moe_tensor *unless_less(moe_tensor *grad, moe_tensor *low, moe_tensor *high) {
  if (low->storage && high->storage) grad = moe_where(equal(low, high), moe_mul(grad, number(0.5)), grad);
  return moe_where(less(low, high), number(0), grad);
}
static moe_tensor *unless_a_less(terms t) { return unless_less(t.grad, t.a, t.b); }
static moe_tensor *unless_b_less(terms t) { return unless_less(t.grad, t.b, t.a); }

static const struct {
  const char *name;
  derivative by[2];
} rules[MOE_MAP_WHERE] = {
    [MOE_MAP_EXP] = {"exp", {{times_y, Y}}},
    [MOE_MAP_EXPM1] = {"expm1", {{by_expm1, Y}}},
    [MOE_MAP_LOG] = {"log", {{over_a, A}}},
    [MOE_MAP_LOG1P] = {"log1p", {{by_log1p, A}}},
    [MOE_MAP_SQRT] = {"sqrt", {{by_sqrt, Y}}},
    [MOE_MAP_RSQRT] = {"rsqrt", {{by_rsqrt, Y}}},
    [MOE_MAP_SIN] = {"sin", {{by_sin, A}}},
    [MOE_MAP_COS] = {"cos", {{by_cos, A}}},
    [MOE_MAP_TANH] = {"tanh", {{by_tanh, Y}}},
    [MOE_MAP_ERF] = {"erf", {{by_erf, A}}},
    [MOE_MAP_SIGMOID] = {"sigmoid", {{by_sigmoid, Y}}},
    [MOE_MAP_SOFTPLUS] = {"softplus", {{by_softplus, A}}},
    [MOE_MAP_GELU] = {"gelu", {{by_gelu, A}}},
    [MOE_MAP_SILU] = {"silu", {{by_silu, A}}},
    [MOE_MAP_FLOOR] = {.name = "floor"},
    [MOE_MAP_CEIL] = {.name = "ceil"},
    [MOE_MAP_ROUND] = {.name = "round"},
    [MOE_MAP_SIGN] = {.name = "sign"},
    [MOE_MAP_NEG] = {"neg", {{negated, 0}}},
    [MOE_MAP_ABS] = {"abs", {{by_abs, A}}},
    [MOE_MAP_ADD] = {"add", {{unchanged, 0}, {unchanged, 0}}},
    [MOE_MAP_SUB] = {"sub", {{unchanged, 0}, {negated, 0}}},
    [MOE_MAP_MUL] = {"mul", {{times_b, B}, {times_a, A}}},
    [MOE_MAP_DIV] = {"div", {{over_b, B}, {by_divisor, B | Y}}},
    [MOE_MAP_POW] = {"pow", {{by_base, A | B}, {by_exponent, A | Y}}},
    [MOE_MAP_FLOOR_DIVIDE] = {.name = "floor_divide"},
    [MOE_MAP_REMAINDER] = {"remainder", {{unchanged, 0}, {by_modulus, A | B}}},
    [MOE_MAP_MINIMUM] = {"minimum", {{unless_b_less, A | B}, {unless_a_less, A | B}}},
    [MOE_MAP_MAXIMUM] = {"maximum", {{unless_a_less, A | B}, {unless_b_less, A | B}}},
};

static void map_backward(moe_node *node, moe_tensor *grad) {
  const derivative *by = rules[*(const moe_map_op *)moe_remembered(node)].by;
  terms t = {.grad = grad};
  if (moe_has_saved(node)) t = (terms){moe_saved(node, 0), moe_saved(node, 1), moe_saved(node, 2), grad};
  for (int i = 0; i < moe_input_count(node); i++)
    if (moe_wants(node, i))
      moe_send(node, i, by[i].formula ? by[i].formula(t) : moe_zeros(grad->shape, grad->dtype, grad->device));
}

// Saves only what the wanted derivatives read.
static moe_tensor *record_map(moe_map_op op, moe_tensor *y, moe_tensor *const *inputs, int count) {
  moe_node *node = rules[op].name ? moe_record(rules[op].name, map_backward, y, inputs, count) : NULL;
  if (!node) return y;
  unsigned reads = 0;
  for (int i = 0; i < count; i++) reads |= moe_wants(node, i) ? rules[op].by[i].reads : 0;
  if (reads)
    moe_save(node, MOE_LIST(reads & A ? inputs[0] : NULL, reads & B ? inputs[count - 1] : NULL, reads & Y ? y : NULL));
  moe_remember(node, &op, sizeof op);
  return y;
}

static bool needs_floats(moe_map_op op) { return op > MOE_MAP_COPY && op < MOE_MAP_NEG; }

moe_tensor *moe_unary(moe_map_op op, moe_tensor *x) {
  if (moe_failed()) return NULL;
  if (!moe_dtype_is_float(x->dtype)) {
    if (op == MOE_MAP_FLOOR || op == MOE_MAP_CEIL || op == MOE_MAP_ROUND) return moe_clone(x);
    if (!MOE_CHECK(op != MOE_MAP_NEG || x->dtype != MOE_BOOL, "a bool tensor has no sign; use logical_not"))
      return NULL;
    if (needs_floats(op)) x = moe_to_dtype(x, MOE_FLOAT32);
  }
  return record_map(op, moe_map(op, moe_empty_like(x), &x, 1), &x, 1);
}

// As in PyTorch, a number or a scalar tensor widens the result only to another kind.
static moe_dtype promote(const moe_tensor *a, const moe_tensor *b) {
  int weight_a = (a->storage != NULL) + (a->shape.ndim > 0), weight_b = (b->storage != NULL) + (b->shape.ndim > 0);
  if (moe_traits(a->dtype)->kind == moe_traits(b->dtype)->kind && weight_a != weight_b)
    return (weight_a > weight_b ? a : b)->dtype;
  return moe_promote_types(a->dtype, b->dtype);
}

moe_tensor *moe_binary(moe_map_op op, moe_tensor *a, moe_tensor *b) {
  moe_shape shape;
  if (!MOE_CHECK(a->storage || b->storage, "one operand must be a tensor") || !moe_check_same_device(MOE_LIST(a, b)) ||
      !moe_broadcast_shapes(a->shape, b->shape, &shape))
    return NULL;
  moe_dtype dtype = promote(a, b);
  if (needs_floats(op) && !moe_dtype_is_float(dtype)) dtype = MOE_FLOAT32;
  if (!MOE_CHECK(op != MOE_MAP_SUB || dtype != MOE_BOOL, "bool tensors cannot be subtracted; use logical_xor"))
    return NULL;
  if (op == MOE_MAP_POW && !b->storage && b->real == 2) {
    a = moe_to_dtype(a, dtype);
    return record_map(op, moe_map(MOE_MAP_MUL, moe_empty_like(a), MOE_LIST(a, a)), MOE_LIST(a, b));
  }
  moe_tensor *out = moe_empty(shape, op >= MOE_MAP_EQ ? MOE_BOOL : dtype, a->storage ? a->device : b->device);
  moe_tensor *inputs[] = {moe_to_dtype(a, dtype), moe_to_dtype(b, dtype)};
  return record_map(op, moe_map(op, out, inputs, 2), inputs, 2);
}

static void where_backward(moe_node *node, moe_tensor *grad) {
  moe_tensor *condition = moe_saved(node, 0);
  if (moe_wants(node, 0)) moe_send(node, 0, moe_where(condition, grad, number(0)));
  if (moe_wants(node, 1)) moe_send(node, 1, moe_where(condition, number(0), grad));
}

moe_tensor *moe_where(moe_tensor *condition, moe_tensor *a, moe_tensor *b) {
  moe_shape shape;
  if (!moe_check_dtype(condition, MOE_BOOL, "the condition") || !moe_check_same_device(MOE_LIST(condition, a, b)) ||
      !moe_broadcast_shapes(a->shape, b->shape, &shape) || !moe_broadcast_shapes(condition->shape, shape, &shape))
    return NULL;
  moe_dtype dtype = promote(a, b);
  a = moe_to_dtype(a, dtype);
  b = moe_to_dtype(b, dtype);
  moe_tensor *out = moe_map(MOE_MAP_WHERE, moe_empty(shape, dtype, condition->device), MOE_LIST(a, b, condition));
  moe_save(moe_record("where", where_backward, out, MOE_LIST(a, b)), &condition, 1);
  return out;
}

static void relu_backward(moe_node *node, moe_tensor *grad) {
  moe_send(node, 0, moe_where(less(number(0), moe_saved(node, 0)), grad, number(0)));
}

moe_tensor *moe_relu(moe_tensor *x) {
  moe_tensor *out = moe_map(MOE_MAP_MAXIMUM, moe_empty_like(x), MOE_LIST(x, number(0)));
  moe_save(moe_record("relu", relu_backward, out, &x, 1), &out, 1);
  return out;
}
