// Activations and dropout, for the elementwise kernels and the experts alike.
#pragma once
#include "common/elements.cuh"
#include "moe/expert_kernels.h"
#include "moe/philox.h"

// The division is the approximate one, good to two units in the last place: the exact one has a branch, which would
// keep a chunk's elements from overlapping. T is the type of the results, and bfloat16 can do with the approximate exp
// too.
template <class T = float>
INLINE float sigmoid(float x) {
  return __fdividef(1, 1 + (std::is_same_v<T, bf16> ? __expf(-x) : expf(-x)));
}
INLINE float normal_cdf(float x) { return 0.5f * erfcf(-0.70710678f * x); }
INLINE float normal_density(float x) { return 0.39894228f * expf(-0.5f * x * x); }

// The compiler drops whichever of the two is not used.
template <class Value>
struct Activated {
  Value value, derivative;
};

template <class T>
INLINE Activated<float> activated(moe_activation activation, float x) {
  switch (activation) {
    case MOE_IDENTITY: break;
    case MOE_RELU: return {x < 0 ? 0 : x, x > 0 ? 1.f : 0.f};
    case MOE_GELU: {
      float cdf = normal_cdf(x);
      return {x * cdf, cdf + x * normal_density(x)};
    }
    case MOE_SILU: {
      float gate = sigmoid<T>(x);
      return {x * gate, gate * (1 + x * (1 - gate))};
    }
    case MOE_RELU2: return {x < 0 ? 0 : x * x, x < 0 ? 0 : 2 * x};
    case MOE_GELU_TANH: {
      float gate = sigmoid<T>(MOE_GELU_TANH_SCALE * (x + MOE_GELU_TANH_CUBIC * x * x * x));
      float rise = gate * (1 - gate) * x * MOE_GELU_TANH_SCALE;  // In this order it is 0, not NaN, where x^3 overflows.
      return {x * gate, gate + rise + 3 * MOE_GELU_TANH_CUBIC * rise * x * x};
    }
  }
  return {x, 1};
}

// One branch chooses the activation for all the elements.
template <class T, int N>
INLINE Activated<Pack<float, N>> activated(moe_activation activation, const Pack<float, N> &x) {
  auto apply = [&](moe_activation known) {
    Activated<Pack<float, N>> all;
#pragma unroll
    for (int i = 0; i < N; i++) {
      Activated<float> one = activated<T>(known, x[i]);
      all.value[i] = one.value, all.derivative[i] = one.derivative;
    }
    return all;
  };
  switch (activation) {
    case MOE_IDENTITY: break;
    case MOE_RELU: return apply(MOE_RELU);
    case MOE_GELU: return apply(MOE_GELU);
    case MOE_SILU: return apply(MOE_SILU);
    case MOE_RELU2: return apply(MOE_RELU2);
    case MOE_GELU_TANH: return apply(MOE_GELU_TANH);
  }
  return apply(MOE_IDENTITY);
}

INLINE float activate(moe_activation activation, float x) { return activated<float>(activation, x).value; }
INLINE float activation_derivative(moe_activation activation, float x) {
  return activated<float>(activation, x).derivative;
}

// Dropout of a few neighbouring elements, which share their Philox blocks.
class Dropout {
 public:
  Dropout() = default;  // None.

  INLINE Dropout(moe_dropout_mask mask, uint64_t first, int count) {
    if (!mask.key) return;
    scale_ = 1 / (1 - mask.rate);
    kept_ = 0;
    int skipped = first % 4;
#pragma unroll 1
    for (int i = 0; i < skipped + count; i += 4) {
      moe_philox_block block = moe_philox(*mask.key, (first + i) / 4);
      for (int word = 0; word < 4; word++)
        kept_ |= unsigned{moe_unit_interval(block.word[word]) >= mask.rate} << (i + word);
    }
    kept_ >>= skipped;
  }

  // The value of element first + i after dropout.
  INLINE float operator()(float value, int i = 0) const { return kept_ >> i & 1 ? value * scale_ : 0; }

  template <int N>
  INLINE Pack<float, N> operator()(Pack<float, N> values) const {
    for (int i = 0; i < N; i++) values[i] = (*this)(values[i], i);
    return values;
  }

 private:
  unsigned kept_ = ~0u;
  float scale_ = 1;
};
