// What happens between the experts' matmuls, to one chunk of one row. The grouped GEMM does it in its epilogues, and
// the libraries' passes in kernels of their own.
#pragma once
#include "common/activation.cuh"
#include "experts/matrices.cuh"

// Where a chunk lies.
struct Coordinate {
  int expert, row, column;
};

// Whether a chunked pass may use the simple epilogues, which are short enough to unroll.
inline bool has_simple_epilogues(const moe_experts_args &args) {
  return args.projections <= 2 && args.clamping.limit == 0 && !args.hidden_dropout.key && !args.output_dropout.key;
}

// With kAligned, chunks of the pass's own matrices are whole and aligned. With kSimple, has_simple_epilogues holds.
template <class T, bool kAligned, bool kSimple>
struct Epilogues {
  using Access = ChunkAccess<T, kAligned>;
  static constexpr int kProjections = kSimple ? 2 : MOE_MAX_PROJECTIONS;

  moe_experts_args args;

  // The hidden units, from product(f), the chunk of each projection before its bias. Saves the preactivation.
  template <class Product>
  INLINE Chunk<T> hidden(Coordinate at, Product product) const {
    int d_ff = args.d_ff;
    auto preactivation = [&](int f) {
      Chunk<T> p = add_bias(product(f), args.up[f], at, d_ff);
      if (args.preactivation) Access::store(saved_row(at) + f * d_ff, d_ff - at.column, p);
      return p;
    };
    Chunk<T> h = activate_gate(preactivation(0)).value;
#pragma unroll 1
    for (int f = 1; f < kProjections && f < args.projections; f++) {
      Chunk<T> p = preactivation(f);
      for (int i = 0; i < kChunk<T>; i++) h[i] *= clamp_up(p[i]).value;
    }
    return dropout(args.hidden_dropout, at, d_ff)(h);
  }

  INLINE Chunk<T> output(Coordinate at, Chunk<T> product) const {
    return dropout(args.output_dropout, at, args.d_model)(add_bias(product, args.down, at, args.d_model));
  }

  // g: the token's gradient, after the output's dropout.
  INLINE Chunk<T> output_gradient(const void *grad_y, Coordinate at) const {
    const T *grad = static_cast<const T *>(grad_y) + token_of_row(args.routes, at.row) * args.d_model;
    return dropout(args.output_dropout, at, args.d_model)(load_chunk(grad + at.column, args.d_model - at.column));
  }

  // What `differentiate` reads from device memory. It is apart so that several loads can be in flight.
  struct Saved {
    Pack<T, kChunk<T>> preactivation[kProjections];
    float weight;
  };

  INLINE Saved load_saved(Coordinate at) const {
    Saved saved = {{}, weight_of_row(args.routes, at.row)};
#pragma unroll
    for (int f = 0; f < kProjections; f++)
      if (f == 0 || f < args.projections)
        saved.preactivation[f] = Access::load(saved_row(at) + f * args.d_ff, args.d_ff - at.column);
    return saved;
  }

  // Takes grad_h back through the dropout and the activation, into a slot of `out`. Returns its part of h . grad_h.
  template <bool kOnlyWeighted = false>
  INLINE float differentiate(Coordinate at, const Saved &saved, Chunk<T> grad_h, const RowGradients<T> &out,
                             int64_t slot) const {
    int d_ff = args.d_ff, left = d_ff - at.column;
    auto projection = [&](int f, int i) {
      return f < kProjections && f < args.projections ? float(saved.preactivation[f % kProjections][i]) : 1;
    };
    Activated<Chunk<T>> gate = activate_gate(widen(saved.preactivation[0]));
    Dropout drop = dropout(args.hidden_dropout, at, d_ff);
    Chunk<T> grad_p[MOE_MAX_PROJECTIONS], weighted;
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kChunk<T>; i++) {
      Activated<float> up = clamp_up(projection(1, i));
      float second = up.value, third = projection(2, i);
      float h = drop(gate.value[i] * second * third, i), grad = saved.weight * drop(grad_h[i], i);
      if (kAligned || i < left) dot += h * grad_h[i];
      weighted[i] = saved.weight * h;
      grad_p[0][i] = grad * gate.derivative[i] * second * third;
      grad_p[1][i] = grad * gate.value[i] * up.derivative * third;
      grad_p[2][i] = grad * gate.value[i] * second;
    }

    T *grad_row = kOnlyWeighted ? nullptr : out.grad_p + slot * (args.projections * d_ff) + at.column;
#pragma unroll
    for (int f = 0; f < (kOnlyWeighted ? 0 : kProjections); f++)
      if (f == 0 || f < args.projections) Access::store(grad_row + f * d_ff, left, grad_p[f]);
    if (out.weighted) Access::store(out.weighted + slot * d_ff + at.column, left, weighted);
    return dot;
  }

 private:
  INLINE bool is_clamped() const { return !kSimple && args.clamping.limit > 0; }

  INLINE Activated<Chunk<T>> activate_gate(const Chunk<T> &p) const {
    float limit = args.clamping.limit, alpha = args.clamping.alpha;
    Chunk<T> in = p;
    if (is_clamped())
      for (int i = 0; i < kChunk<T>; i++) in[i] = alpha * (p[i] > limit ? limit : p[i]);
    Activated<Chunk<T>> out = activated<T>(args.activation, in);
    if (is_clamped())
      for (int i = 0; i < kChunk<T>; i++) {
        out.value[i] = __fdividef(out.value[i], alpha);
        out.derivative[i] = p[i] > limit ? 0 : out.derivative[i];
      }
    return out;
  }

  INLINE Activated<float> clamp_up(float p) const {
    float limit = args.clamping.limit;
    if (!is_clamped()) return {p, 1};
    return {(p > limit ? limit : p < -limit ? -limit : p) + 1, fabsf(p) > limit ? 0.f : 1.f};
  }

  INLINE T *saved_row(Coordinate at) const {
    return static_cast<T *>(args.preactivation) + int64_t{at.row} * (args.projections * int(args.d_ff)) + at.column;
  }

  INLINE Dropout dropout(moe_dropout_mask mask, Coordinate at, int64_t width) const {
    if (kSimple || !mask.key) return {};
    return {mask, uint64_t(token_of_row(args.routes, at.row) * args.routes.experts + at.expert) * width + at.column,
            kChunk<T>};
  }

  static INLINE Chunk<T> add_bias(Chunk<T> values, const moe_projection &map, Coordinate at, int width) {
    if (!map.bias) return values;
    Chunk<T> bias = load_chunk(bias_of<const T>(map, at.expert) + at.column, kAligned ? kChunk<T> : width - at.column);
    for (int i = 0; i < kChunk<T>; i++) values[i] += bias[i];
    return values;
  }
};
