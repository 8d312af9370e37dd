// What attention's files offer each other: the arguments as the kernels take them, and the launches.
//
// The method is FlashAttention-2's. A block keeps a tile of rows in shared memory while tiles of the other side stream
// past, and the scores stay in registers. No two blocks add to the same result, so runs repeat bit for bit.
#pragma once
#include "common/elements.cuh"
#include "kernels.cuh"

// The arguments, and what follows from them.
struct Problem : moe_attention_args {
  int group;            // Query heads for each KV head.
  float dropout_scale;  // For what dropout keeps.
  bool is_aligned;      // Every input's rows are whole chunks of 16 bytes.
  bool has_key_mask;    // The mask is bool, and the same for all heads and queries.
  bool has_dense_mask;  // It is bool, and is not.
  bool has_bias;        // It is float32.
  bool scales_first;    // Scores are scaled as soon as they are made. Otherwise the scale is folded into exp2.

  explicit Problem(const moe_attention_args &);

  // Whether all rows of an array [batch, heads, positions, columns] are whole chunks.
  bool has_aligned_rows(const moe_heads &array, int64_t columns) const;

  bool needs_general_kernel() const { return !is_aligned || has_dense_mask || scales_first || dropout.key; }

  // A query's place in [batch, heads, queries].
  INLINE int64_t query_index(int sequence, int head, int query) const {
    return (sequence * heads + head) * queries + query;
  }
};

template <class T>
INLINE T *row_address(const moe_heads &array, int sequence, int head, int position) {
  return static_cast<T *>(array.data) + sequence * array.batch_stride + head * array.head_stride +
         position * array.position_stride;
}

// Our own kernels, which take every problem.
void portable_attention(Call &, const moe_attention_args &);
void portable_attention_backward(Call &, const moe_attention_backward_args &);

// ---- The forward pass

// Each split's attention over its share of the keys. With one split there are none, and the kernel writes `out`.
struct Partials {
  static constexpr int kMaxSplits = 64, kColumnStep = 16;

  int splits, pitch;                   // `pitch` is value_dim, rounded up to a multiple of kColumnStep.
  float *out;                          // [batch, heads, queries, splits, pitch]
  float *logsumexp, *logsumexp_error;  // [batch, heads, queries, splits]
};

Partials split_keys(Call &, const Problem &);
void attend(Call &, const Problem &, const Partials &);
void combine_splits(Call &, const Problem &, const Partials &);

// ---- The backward pass

// What the gradients of k and v need to know of a query.
struct alignas(8) QueryStats {
  float offset;  // Its logsumexp, or 0 if that is -inf.
  float delta;   // grad_out . out
};

struct BackwardProblem : Problem {
  moe_heads grad_out, grad_q, grad_k, grad_v;
  float *deltas;
  QueryStats *stats;  // [batch, heads, stats_pitch()]

  BackwardProblem(Call &, const moe_attention_backward_args &);

  // Even, so that a head's stats are aligned to 16 bytes.
  PORTABLE int64_t stats_pitch() const { return queries + (queries & 1); }

  INLINE QueryStats *stats_of(int sequence, int head) const {
    return stats + (sequence * heads + head) * stats_pitch();
  }
};

// grad_out times exp(-logsumexp_error), in scratch memory. The probabilities that the backward pass makes from the
// rounded logsumexp are too large by the inverse of that, and every gradient is linear in both.
moe_heads correct_for_rounding(Call &, const moe_attention_backward_args &);

void differentiate_queries(Call &, const BackwardProblem &);  // Also writes `stats` and `deltas`.
void differentiate_keys(Call &, const BackwardProblem &);
