// The gated delta rule in chunks of positions, and the steps that its passes are made of.
//
// Let S be the state before a chunk, decay[i, j] the product of exp(g) over the positions after j up to i, and
// from_start[i] that product from the first position to i. With a row for each position:
//   U   = inverse (beta * (V - from_start * K S)), where inverse = (1 + beta * decay * K K^T below the diagonal)^-1
//   out = from_start * Q S + scores U, where scores = decay * Q K^T
//   S   = from_start[last] * S + K^T (decay[last] * U)
// q and k reach the matmuls as they are given. Their norms and the scale are factors on the results.
#pragma once
#include "deltanet/matmuls.cuh"
#include "kernels.cuh"

namespace deltanet {

// Wider keys, which take more registers, have kernels of their own.
constexpr int kUsualKeyDim = 128;

// Those of one position of one head.
struct alignas(16) Factors {
  float query;   // from_start, times q's factor.
  float key;     // from_start, times k's factor.
  float to_end;  // decay[last], times k's factor.
  float beta;
};

// The arrays are scratch memory, with an entry for each of [batch, heads, chunks]. The matrices have the inputs' type.
struct Problem : moe_delta_rule_args {
  int64_t chunks, value_ld;
  Factors *factors;         // [kTile]
  float *decays;            // from_start[last]
  void *inverses, *scores;  // [kTile, kTile]
  void *states;             // [key_dim, value_ld]: that before the chunk.
  void *updates;            // [kTile, value_ld]: U.

  int64_t entries() const { return batch * heads * chunks; }
};

struct Gradients : moe_delta_rule_backward_args {
  void *states;  // As the problem's: that of the state after each chunk.
  void *errors;  // As its updates: that of beta * (V - from_start * K S).
  float *q, *k;  // Float32, and with the norms taken for constants.
};

// One entry of a problem.
template <class T>
struct ChunkOfHead {
  const Problem &problem;
  int64_t batch, head, key_head, first, entry;
  int count;

  INLINE ChunkOfHead(const Problem &of, int64_t sequence, int64_t own_head, int64_t chunk)
      : problem(of), batch(sequence), head(own_head), key_head(int(own_head) / (int(of.heads) / int(of.key_heads))) {
    move_to(chunk);
  }

  INLINE ChunkOfHead(const Problem &of, unsigned number)
      : ChunkOfHead(of, number / unsigned(of.chunks * of.heads), number / unsigned(of.chunks) % unsigned(of.heads),
                    number % unsigned(of.chunks)) {}

  INLINE void move_to(int64_t chunk) {
    first = chunk * kTile;
    entry = (batch * problem.heads + head) * problem.chunks + chunk;
    count = lesser(kTile, problem.positions - first);
  }

  INLINE Matrix<T> q() const { return rows_of(problem.q, key_head, problem.key_dim); }
  INLINE Matrix<T> k() const { return rows_of(problem.k, key_head, problem.key_dim); }
  INLINE Matrix<T> v() const { return rows_of(problem.v, head, problem.value_dim); }

  // A position's place in [batch, positions], and in [batch, positions, heads].
  INLINE int64_t token(int row) const { return batch * problem.positions + first + row; }
  INLINE int64_t gate(int row) const { return token(row) * problem.heads + head; }

  // The chunk's part of a contiguous array with the shape of v, or of k.
  INLINE Matrix<T> like_v(const void *array) const {
    return {cast(array) + gate(0) * problem.value_dim, problem.heads * problem.value_dim, count,
            int(problem.value_dim)};
  }
  INLINE Matrix<float> like_k(float *array) const {
    return {array + (token(0) * problem.key_heads + key_head) * problem.key_dim, problem.key_heads * problem.key_dim,
            count, int(problem.key_dim)};
  }

  // Its entry in an array of scratch memory.
  INLINE Matrix<T> square(void *array) const { return {cast(array) + entry * kTile * kTile, kTile, count, count}; }
  INLINE Matrix<T> state(void *array) const { return values(array, problem.key_dim, problem.key_dim); }
  INLINE Matrix<T> updates(void *array) const { return values(array, kTile, count); }

  INLINE Pack<Factors, 2> lane_factors() const {
    const Factors *own = problem.factors + entry * kTile;
    return {{load_whole(own + lane_row(0)), load_whole(own + lane_row(1))}};
  }

 private:
  static INLINE T *cast(const void *array) { return static_cast<T *>(const_cast<void *>(array)); }

  INLINE Matrix<T> rows_of(const moe_heads &heads, int64_t which, int columns) const {
    return {cast(heads.data) + batch * heads.batch_stride + which * heads.head_stride + first * heads.position_stride,
            heads.position_stride, count, columns};
  }

  INLINE Matrix<T> values(void *array, int64_t room, int rows) const {
    return {cast(array) + entry * room * problem.value_ld, problem.value_ld, rows, int(problem.value_dim)};
  }
};

// exp(g), or 0 where a document starts.
INLINE float decay_at(const moe_delta_rule_args &args, int64_t token, int64_t head) {
  return args.starts && args.starts[token] ? 0 : expf(args.g[token * args.heads + head]);
}

INLINE float norm_factor(const moe_delta_rule_args &args, float squares) {
  return args.normalize ? rsqrtf(squares + MOE_DELTA_NORM_EPS) : 1;
}

// The whole forward pass, for a few positions (recurrent.cu).
void run_recurrent(Call &, const moe_delta_rule_args &);

// Fills the factors, decays, inverses and scores (prepare.cu).
void prepare(Call &, const Problem &);

// Fills the states and the updates, and the final state if there is one (scan.cu).
void scan(Call &, const Problem &);

// Writes `out` (outputs.cu).
void write_outputs(Call &, const Problem &);

// Puts the outputs' share into the gradients' states and errors: those of the state before each chunk, and of U.
void outputs_backward(Call &, const Problem &, const Gradients &);

// Turns those shares into the whole gradients, and writes grad_state (scan.cu).
void scan_backward(Call &, const Problem &, const Gradients &);

// Writes the gradients of q, k, v, g and beta (gradients.cu).
void write_gradients(Call &, const Problem &, const Gradients &);

}  // namespace deltanet
