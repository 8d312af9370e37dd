// Elementwise kernels.
#include <string.h>

#include "reference.h"

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }
static double normal_cdf(double x) { return 0.5 * erfc(-x / sqrt(2)); }

static double gelu_tanh_gate(double x) { return 0.5 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))); }

double activate(moe_activation activation, double x) {
  switch (activation) {
    case MOE_RELU: return x < 0 ? 0 : x;
    case MOE_GELU: return x * normal_cdf(x);
    case MOE_SILU: return x * sigmoid(x);
    case MOE_RELU2: return x < 0 ? 0 : x * x;
    case MOE_GELU_TANH: return x * gelu_tanh_gate(x);
    case MOE_IDENTITY: return x;
  }
  return NAN;
}

double activation_derivative(moe_activation activation, double x) {
  switch (activation) {
    case MOE_RELU: return x > 0;
    case MOE_GELU: return normal_cdf(x) + x * exp(-x * x / 2) / sqrt(2 * M_PI);
    case MOE_SILU: return sigmoid(x) * (1 + x * sigmoid(-x));
    case MOE_RELU2: return x < 0 ? 0 : 2 * x;
    case MOE_GELU_TANH: {
      double gate = gelu_tanh_gate(x);
      return gate + x * gate * (1 - gate) * 2 * sqrt(2 / M_PI) * (1 + 3 * 0.044715 * x * x);
    }
    case MOE_IDENTITY: return 1;
  }
  return NAN;
}

static double real_remainder(double a, double b) {
  double rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

static double apply_real(moe_map_op op, double a, double b, bool c) {
  switch (op) {
    case MOE_MAP_COPY: return a;
    case MOE_MAP_EXP: return exp(a);
    case MOE_MAP_EXPM1: return expm1(a);
    case MOE_MAP_LOG: return log(a);
    case MOE_MAP_LOG1P: return log1p(a);
    case MOE_MAP_SQRT: return sqrt(a);
    case MOE_MAP_RSQRT: return 1 / sqrt(a);
    case MOE_MAP_SIN: return sin(a);
    case MOE_MAP_COS: return cos(a);
    case MOE_MAP_TANH: return tanh(a);
    case MOE_MAP_ERF: return erf(a);
    case MOE_MAP_SIGMOID: return sigmoid(a);
    case MOE_MAP_SOFTPLUS: return fmax(a, 0) + log1p(exp(-fabs(a)));
    case MOE_MAP_GELU: return activate(MOE_GELU, a);
    case MOE_MAP_SILU: return activate(MOE_SILU, a);
    case MOE_MAP_FLOOR: return floor(a);
    case MOE_MAP_CEIL: return ceil(a);
    case MOE_MAP_ROUND: return nearbyint(a);
    case MOE_MAP_DIV: return a / b;
    case MOE_MAP_POW: return pow(a, b);
    case MOE_MAP_GELU_BACKWARD: return activation_derivative(MOE_GELU, a) * b;
    case MOE_MAP_SILU_BACKWARD: return activation_derivative(MOE_SILU, a) * b;
    case MOE_MAP_NEG: return -a;
    case MOE_MAP_ABS: return fabs(a);
    case MOE_MAP_SIGN: return (a > 0) - (a < 0);
    case MOE_MAP_ADD: return a + b;
    case MOE_MAP_SUB: return a - b;
    case MOE_MAP_MUL: return a * b;
    case MOE_MAP_FLOOR_DIVIDE: return floorf((float)(a / b));
    case MOE_MAP_REMAINDER: return real_remainder(a, b);
    case MOE_MAP_MINIMUM: return a < b || isnan(a) ? a : b;
    case MOE_MAP_MAXIMUM: return a > b || isnan(a) ? a : b;
    case MOE_MAP_EQ: return a == b;
    case MOE_MAP_NE: return a != b;
    case MOE_MAP_LT: return a < b;
    case MOE_MAP_LE: return a <= b;
    case MOE_MAP_WHERE: return c ? a : b;
  }
  return NAN;
}

static int64_t divide(moe_stream *stream, moe_map_op op, int64_t a, int64_t b) {
  if (b == 0) {
    raise_fault(stream, MOE_FAULT_DIVISION, 0, 0);
    return 0;
  }
  if (b == -1) return op == MOE_MAP_REMAINDER ? 0 : (int64_t)(0 - (uint64_t)a);  // INT64_MIN / -1 would trap.
  bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
  return op == MOE_MAP_REMAINDER ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
}

static int64_t apply_integer(moe_stream *stream, moe_map_op op, int64_t a, int64_t b, bool c) {
  switch (op) {
    case MOE_MAP_NEG: return (int64_t)(0 - (uint64_t)a);
    case MOE_MAP_ABS: return a < 0 ? (int64_t)(0 - (uint64_t)a) : a;
    case MOE_MAP_SIGN: return (a > 0) - (a < 0);
    case MOE_MAP_ADD: return (int64_t)((uint64_t)a + (uint64_t)b);
    case MOE_MAP_SUB: return (int64_t)((uint64_t)a - (uint64_t)b);
    case MOE_MAP_MUL: return (int64_t)((uint64_t)a * (uint64_t)b);
    case MOE_MAP_FLOOR_DIVIDE:
    case MOE_MAP_REMAINDER: return divide(stream, op, a, b);
    case MOE_MAP_MINIMUM: return a < b ? a : b;
    case MOE_MAP_MAXIMUM: return a > b ? a : b;
    case MOE_MAP_EQ: return a == b;
    case MOE_MAP_NE: return a != b;
    case MOE_MAP_LT: return a < b;
    case MOE_MAP_LE: return a <= b;
    case MOE_MAP_WHERE: return c ? a : b;
    case MOE_MAP_COPY: return a;
    case MOE_ANY_FLOAT_OP: break;
  }
  __builtin_trap();
}

static int64_t place_of(const moe_map_args *args, const moe_operand *operand, int64_t element) {
  int64_t place = 0;
  for (int d = args->ndim - 1; d >= 0; element /= args->shape[d--])
    place += element % args->shape[d] * operand->strides[d];
  return place;
}

moe_result reference_map(moe_stream *stream, const moe_map_args *args) {
  int64_t count = 1;
  for (int d = 0; d < args->ndim; d++) count *= args->shape[d];
  for (int64_t element = 0; element < count; element++) {
    double real[3] = {0};
    int64_t integer[3] = {0};
    for (int i = 0; i < args->inputs; i++) {
      const moe_operand *in = &args->in[i];
      if (moe_dtype_is_float(in->dtype))
        real[i] = in->data ? load(in->data, in->dtype, place_of(args, in, element)) : in->real;
      else
        integer[i] = in->data ? load_integer(in->data, in->dtype, place_of(args, in, element)) : in->integer;
    }
    int64_t place = place_of(args, &args->out, element);
    if (moe_dtype_is_float(args->in[0].dtype))
      store(args->out.data, args->out.dtype, place, apply_real(args->op, real[0], real[1], integer[2]));
    else
      store_integer(args->out.data, args->out.dtype, place,
                    apply_integer(stream, args->op, integer[0], integer[1], integer[2]));
  }
  return NULL;
}

static uint16_t upper_half(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return (uint16_t)(bits >> 16);
}

moe_result reference_random(moe_stream *stream, const moe_random_args *args) {
  for (int64_t i = 0; i < args->count; i++) {
    uint64_t index = (uint64_t)(args->first + i / args->run * args->run_stride + i % args->run);
    if (args->kind == MOE_RANDOM_INTEGER) {
      store_integer(args->out, args->dtype, i, moe_random_below(*args->key, index, args->limit));
    } else if (args->kind == MOE_RANDOM_NORMAL) {
      store(args->out, args->dtype, i, args->shift + args->scale * moe_random_normal(*args->key, index));
    } else {
      float value = args->shift + args->scale * moe_random_uniform(*args->key, index);
      if (args->dtype == MOE_BFLOAT16)
        ((uint16_t *)args->out)[i] = upper_half(value);
      else
        store(args->out, args->dtype, i, value);
    }
  }
  return NULL;
}

double dropout_factor(moe_dropout_mask mask, int64_t index) {
  if (!mask.key) return 1;
  return moe_random_keeps(*mask.key, (uint64_t)index, mask.rate) ? 1 / (1 - (double)mask.rate) : 0;
}

moe_result reference_dropout(moe_stream *stream, const moe_dropout_args *args) {
  for (int64_t i = 0; i < args->count; i++) {
    double factor = dropout_factor(args->mask, i);
    store(args->out, args->dtype, i, factor ? factor * load(args->in, args->dtype, i) : 0);
  }
  return NULL;
}
