// Elementary functions on vectors, good to a few ulp. Polynomials are minimax fits unless they show their fractions.
#pragma once
#include "vector.h"

// coefficients[0] + coefficients[1] * x + ...
CPU_INLINE vec polynomial(vec x, const float *coefficients, int count) {
  vec sum = vec_of(coefficients[count - 1]);
  UNROLL for (int i = count - 2; i >= 0; i--) sum = sum * x + coefficients[i];
  return sum;
}

// For |x| < 2^22: the sum has no bits left for a fraction.
CPU_INLINE vec vec_round(vec x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

// ln 2 in two parts, of which the first times any exponent is exact.
#define LN2_HIGH 0.693359375f
#define LN2_LOW (-2.12194440e-4f)

// Results that would be subnormal are 0, as x86 takes a hundred cycles over each.
CPU_INLINE vec vec_exp(vec x) {
  static const float series[] = {1, 1, 0.49999994f, 0.166665211f, 0.041668389f, 0.00836873986f, 0.00138145743f};
  const vec lowest = vec_of(-87.33f);
  vec bounded = vec_min(vec_of(89), vec_max(lowest, x));
  vec exponent = vec_round(bounded * (float)M_LOG2E);
  vec rest = bounded - exponent * LN2_HIGH - exponent * LN2_LOW;
  return vec_select(x < lowest, vec_of(0), vec_ldexp(polynomial(rest, series, 7), exponent));
}

// x = m * 2^e with m near 1, and log m = 2 atanh(s) for s = (m - 1) / (m + 1).
CPU_INLINE vec vec_log(vec x) {
  static const float series[] = {2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9};
  const uvec root_half = (uvec)vec_of((float)M_SQRT1_2);
  ivec subnormal = x < 0x1p-126f;
  uvec bits = (uvec)vec_select(subnormal, x * 0x1p23f, x) - root_half;
  vec exponent = __builtin_convertvector(((ivec)bits >> 23) - (subnormal & 23), vec);
  vec excess = (vec)((bits & 0x7fffff) + root_half) - 1, s = excess / (excess + 2);
  vec log_m = excess - s * (excess - s * s * polynomial(s * s, series, 4));
  vec finite = exponent * LN2_HIGH + (exponent * LN2_LOW + log_m);
  vec special = vec_select(x == 0, vec_of(-INFINITY), vec_select(x < 0, vec_of(NAN), x));
  return vec_select((x > 0) & (x < INFINITY), finite, special);
}

CPU_INLINE vec vec_tanh(vec x) {
  static const float series[] = {1, -0.333332807f, 0.133314416f, -0.0537396967f, 0.0206390191f, -0.00570490817f};
  vec size = vec_abs(x), far = 1 - 2 / (vec_exp(size + size) + 1);
  return vec_select(size < 0.625f, x * polynomial(x * x, series, 6), vec_with_sign(far, x));
}

// The normal distribution's mass beyond `distance` >= 0, given bell = exp(-distance^2 / 2).
CPU_INLINE vec normal_tail(vec distance, vec bell) {
  static const float series[] = {0.139786273f, 0.136696637f,  0.144219056f, 0.00598508446f,
                                 0.215187743f, -0.187253341f, 0.0453786179f};
  vec t = 1 / (1 + 0.35f * distance);
  return bell * t * polynomial(t, series, 7);
}

CPU_INLINE vec vec_erf(vec x) {
  static const float series[] = {1.12837911f,    -0.37612626f,    0.112835854f,   -0.026853811f,
                                 0.00518832589f, -0.00080101745f, 7.85379016e-05f};
  vec size = vec_abs(x), far = 1 - 2 * normal_tail(size * (float)M_SQRT2, vec_exp(-x * x));
  return vec_select(size < 1, x * polynomial(x * x, series, 7), vec_with_sign(far, x));
}

CPU_INLINE vec vec_sigmoid(vec x) { return 1 / (1 + vec_exp(-x)); }

// An activation and its derivative. They share most of their work, and the compiler drops the one that is not used.
typedef struct {
  vec value, derivative;
} activated;

CPU_INLINE activated vec_gelu(vec x) {
  vec bell = vec_exp(-0.5f * x * x), tail = normal_tail(vec_abs(x), bell);
  vec below = vec_select(x < 0, tail, 1 - tail);
  return (activated){x * below, below + x * bell * (float)(0.5 * M_2_SQRTPI * M_SQRT1_2)};
}

CPU_INLINE activated vec_silu(vec x) {
  vec odds = vec_exp(-vec_abs(x)), likely = 1 / (1 + odds), unlikely = odds * likely;
  vec sigmoid = vec_select(x < 0, unlikely, likely);
  return (activated){x * sigmoid, sigmoid + x * likely * unlikely};
}

CPU_INLINE activated vec_gelu_tanh(vec x) {
  vec inner = MOE_GELU_TANH_SCALE * (x + MOE_GELU_TANH_CUBIC * x * x * x);
  vec odds = vec_exp(-vec_abs(inner)), likely = 1 / (1 + odds), unlikely = odds * likely;
  vec sigmoid = vec_select(x < 0, unlikely, likely);
  vec rise = likely * unlikely * x * MOE_GELU_TANH_SCALE;  // In this order it is 0, not NaN, where x^3 overflows.
  return (activated){x * sigmoid, sigmoid + rise + 3 * MOE_GELU_TANH_CUBIC * rise * x * x};
}

CPU_INLINE activated vec_activate(moe_activation activation, vec x) {
  switch (activation) {
    case MOE_GELU: return vec_gelu(x);
    case MOE_SILU: return vec_silu(x);
    case MOE_RELU: return (activated){vec_max(vec_of(0), x), vec_select(x > 0, vec_of(1), vec_of(0))};
    case MOE_RELU2: return (activated){vec_max(vec_of(0), x) * vec_max(vec_of(0), x), 2 * vec_max(vec_of(0), x)};
    case MOE_GELU_TANH: return vec_gelu_tanh(x);
    case MOE_IDENTITY: break;
  }
  return (activated){x, vec_of(1)};
}
