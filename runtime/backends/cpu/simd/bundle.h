// Several vectors that go through a computation together. An activation is one long chain of dependent instructions,
// and the processor overlaps chains well only when the compiler has interleaved them. Choices of type and length are
// also made once for the whole bundle.
#pragma once
#include "maths.h"

enum { BUNDLE_VECTORS = REGISTERS / 8, BUNDLE = BUNDLE_VECTORS * LANES };

typedef struct {
  vec part[BUNDLE_VECTORS];
} bundle;

CPU_INLINE bundle bundle_of(float value) {
  bundle b;
  UNROLL for (int64_t v = 0; v < BUNDLE_VECTORS; v++) b.part[v] = vec_of(value);
  return b;
}

// As vec_read.
CPU_INLINE bundle bundle_read(const void *array, moe_dtype dtype, int64_t index, int64_t left) {
  bundle b;
  if (__builtin_expect(dtype == MOE_FLOAT32 && left >= BUNDLE, true)) {
    UNROLL for (int64_t v = 0; v < BUNDLE_VECTORS; v++) b.part[v] = vec_load((const float *)array + index + v * LANES);
    return b;
  }
  UNROLL for (int64_t v = 0; v < BUNDLE_VECTORS; v++, index += LANES, left -= LANES) {
    b.part[v] = left > 0 ? vec_read(array, dtype, index, left) : vec_of(0);
  }
  return b;
}

CPU_INLINE void bundle_write(void *array, moe_dtype dtype, int64_t index, int64_t left, bundle b) {
  if (__builtin_expect(dtype == MOE_FLOAT32 && left >= BUNDLE, true)) {
    UNROLL for (int64_t v = 0; v < BUNDLE_VECTORS; v++) vec_store((float *)array + index + v * LANES, b.part[v]);
    return;
  }
  UNROLL for (int64_t v = 0; v < BUNDLE_VECTORS; v++, index += LANES, left -= LANES) {
    if (left > 0) vec_write(array, dtype, index, left, b.part[v]);
  }
}

CPU_INLINE bundle bundle_times(bundle a, bundle b) {
  UNROLL for (int64_t v = 0; v < BUNDLE_VECTORS; v++) a.part[v] *= b.part[v];
  return a;
}

CPU_INLINE vec bundle_fold(bundle b) {
  UNROLL for (int v = 1; v < BUNDLE_VECTORS; v++) b.part[0] += b.part[v];
  return b.part[0];
}

typedef struct {
  bundle value, derivative;
} activated_bundle;

CPU_INLINE activated_bundle activate_each(moe_activation activation, bundle x) {
  activated_bundle result;
  UNROLL for (int64_t v = 0; v < BUNDLE_VECTORS; v++) {
    activated one = vec_activate(activation, x.part[v]);
    result.value.part[v] = one.value;
    result.derivative.part[v] = one.derivative;
  }
  return result;
}

CPU_INLINE activated_bundle bundle_activate(moe_activation activation, bundle x) {
  switch (activation) {
    case MOE_GELU: return activate_each(MOE_GELU, x);
    case MOE_SILU: return activate_each(MOE_SILU, x);
    case MOE_RELU: return activate_each(MOE_RELU, x);
    case MOE_RELU2: return activate_each(MOE_RELU2, x);
    case MOE_GELU_TANH: return activate_each(MOE_GELU_TANH, x);
    case MOE_IDENTITY: break;
  }
  return activate_each(MOE_IDENTITY, x);
}

// An expert's first projection, through the activation.
CPU_INLINE activated_bundle bundle_gate(moe_activation activation, moe_clamping clamping, bundle x) {
  bundle in = x;
  if (clamping.limit > 0) {
    UNROLL for (int v = 0; v < BUNDLE_VECTORS; v++) in.part[v] =
        clamping.alpha * vec_min(vec_of(clamping.limit), x.part[v]);
  }
  activated_bundle out = bundle_activate(activation, in);
  if (clamping.limit > 0) {
    UNROLL for (int v = 0; v < BUNDLE_VECTORS; v++) {
      out.value.part[v] *= 1 / clamping.alpha;
      out.derivative.part[v] = vec_select(x.part[v] > clamping.limit, vec_of(0), out.derivative.part[v]);
    }
  }
  return out;
}

// The second projection of a clamped expert, as it multiplies the first.
CPU_INLINE activated_bundle bundle_clamp(float limit, bundle x) {
  activated_bundle out;
  UNROLL for (int v = 0; v < BUNDLE_VECTORS; v++) {
    out.value.part[v] = vec_max(vec_of(-limit), vec_min(vec_of(limit), x.part[v])) + 1;
    out.derivative.part[v] = vec_select(vec_abs(x.part[v]) > limit, vec_of(0), vec_of(1));
  }
  return out;
}
