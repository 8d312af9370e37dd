// From a warp's products q . k to probabilities: the scale, dense masks, exp and dropout.
//
// `locate(row, column)` gives the Score at a place of the warp's tile. Past the tile's edges it gives one that exists.
#pragma once
#include "attention/tiling.cuh"
#include "moe/philox.h"

constexpr float kLog2E = 1.44269504f;

struct Score {
  int sequence, head, query, key;
};

// What to subtract from a row's scores, given their max or logsumexp. With -inf that would make NaN.
INLINE float finite_offset(float offset) { return offset == -INFINITY ? 0 : offset; }

// What adding the two has lost: max + log_sum = logsumexp + error.
INLINE float rounding_error(float max, float log_sum) {
  return log_sum == -INFINITY ? 0 : max - (max + log_sum) + log_sum;
}

template <class Tiling>
INLINE bool scales_first(const Problem &problem) {
  return Tiling::kIsGeneral && problem.scales_first;
}

// The factor that apply_scale_and_mask leaves out of the scores, for exponentiate to fold in. It is positive.
template <class Tiling>
INLINE float folded_scale(const Problem &problem) {
  return scales_first<Tiling>(problem) ? 1 : problem.scale;
}

template <class Element>
INLINE Element mask_at(const Problem &problem, Score score) {
  const int64_t *strides = problem.mask_strides;
  return static_cast<const Element *>(problem.mask)[score.sequence * strides[0] + score.head * strides[1] +
                                                    score.query * strides[2] + score.key * strides[3]];
}

// A bit for each of the lane's scores. A slow test runs in this short loop, to keep the unrolled code small.
template <class Scores, class Locate, class Test>
INLINE unsigned bits_where(Locate locate, Test test) {
  static_assert(Scores::kPerLane <= 32);
  unsigned bits = 0;
#pragma unroll 1
  for (int i = 0; i < Scores::kPerLane; i++) {
    typename Scores::Place at = {i};
    bits |= unsigned{test(locate(at.row(), at.column()))} << i;
  }
  return bits;
}

// It stops at the stage's last column. That also keeps the compiler from starting all loads at once, and spilling.
template <class Scores, class Locate>
INLINE void add_bias(const Problem &problem, Scores &scores, int columns, Locate locate) {
#pragma unroll
  for (int i = 0; i < Scores::kPerLane; i++) {
    if (i % 8 == 0 && i / 4 * 8 >= columns) break;
    typename Scores::Place at = {i};
    scores[at] += mask_at<float>(problem, locate(at.row(), at.column()));
  }
}

template <class Tiling, class Locate>
INLINE void apply_scale_and_mask(const Problem &problem, typename Tiling::Scores &scores, int columns, Locate locate) {
  if constexpr (Tiling::kIsGeneral) {
    if (problem.scales_first) {
      scores.for_each([&](auto, float &score) { score *= problem.scale; });
      if (problem.has_bias) add_bias(problem, scores, columns, locate);
    }
    if (problem.has_dense_mask) {
      unsigned seen =
          bits_where<typename Tiling::Scores>(locate, [&](Score at) { return mask_at<uint8_t>(problem, at) != 0; });
      scores.for_each([&](auto at, float &score) { score = seen >> at.number & 1 ? score : -INFINITY; });
    }
  }
}

// Turns each score into exp(folded_scale * score - offset(place)), which is one multiply-add and one exp2. A bias may
// be as large as a float, so scores that may hold one lose their offset before anything is multiplied.
template <class Tiling, class Offset>
INLINE void exponentiate(const Problem &problem, typename Tiling::Scores &scores, Offset offset) {
  bool subtracts_first = scales_first<Tiling>(problem);
  if (subtracts_first) scores.for_each([&](auto at, float &score) { score -= offset(at); });
  float score_factor = folded_scale<Tiling>(problem) * kLog2E, offset_factor = subtracts_first ? 0 : -kLog2E;
  scores.for_each(
      [&](auto at, float &score) { score = fast_exp2(fmaf(score, score_factor, offset(at) * offset_factor)); });
}

// A bit for each of the lane's scores that dropout keeps. Neighbouring keys mostly share a block of Philox.
template <class Scores, class Locate>
INLINE unsigned draw_dropout(const Problem &problem, Locate locate) {
  uint64_t key = *problem.dropout.key, counter = ~uint64_t{0};
  moe_philox_block block = {};
  return bits_where<Scores>(locate, [&](Score at) {
    uint64_t index = problem.query_index(at.sequence, at.head, at.query) * problem.keys + at.key;
    if (index / 4 != counter) block = moe_philox(key, counter = index / 4);
    return moe_unit_interval(moe_philox_word(block, index % 4)) >= problem.dropout.rate;
  });
}

template <class Scores>
INLINE void apply_dropout(const Problem &problem, Scores &values, unsigned kept) {
  values.for_each([&](auto at, float &value) { value = kept >> at.number & 1 ? value * problem.dropout_scale : 0; });
}

// The backward pass of the softmax and the dropout. It takes the probabilities p and the products grad_out . v, and
// leaves in their places dropout(p) and the scores' gradients, p * (dropout(grad_out . v) - delta).
template <class Scores, class Locate, class Delta>
INLINE void differentiate_softmax(const Problem &problem, Scores &probabilities, Scores &grads, Locate locate,
                                  Delta delta) {
  unsigned kept = problem.dropout.key ? draw_dropout<Scores>(problem, locate) : 0;
  if (problem.dropout.key) apply_dropout(problem, grads, kept);
  grads.for_each([&](auto at, float &grad) { grad = probabilities[at] * (grad - delta(at)); });
  if (problem.dropout.key) apply_dropout(problem, probabilities, kept);
}
