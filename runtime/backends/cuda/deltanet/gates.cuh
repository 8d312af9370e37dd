// A chunk's decays and the factors of its rows, in shared memory.
#pragma once
#include "deltanet/problem.cuh"

namespace deltanet {

using Square = float[kTile][kTile + 1];

// The decays are products, not exponentials of differences, so that a g of -1e9 or -inf costs no precision. Positions
// past the end of the sequence neither decay nor update.
struct Gates {
  Square decay;
  float step[kTile], from_start[kTile], beta[kTile], q_factor[kTile], k_factor[kTile];

  // They may be read after the next barrier.
  template <class T>
  INLINE void read(const ChunkOfHead<T> &chunk) {
    const Problem &problem = chunk.problem;
    int row = threadIdx.x / 4, column = threadIdx.x;
    float q_squares = problem.normalize ? squares(chunk.q(), row) : 0;
    float k_squares = problem.normalize ? squares(chunk.k(), row) : 0;
    if (threadIdx.x % 4 == 0) {
      bool is_real = row < chunk.count;
      step[row] = is_real ? decay_at(problem, chunk.token(row), chunk.head) : 1;
      beta[row] = is_real ? load_float(problem.beta, problem.beta_dtype, chunk.gate(row)) : 0;
      q_factor[row] = is_real ? norm_factor(problem, q_squares) * problem.scale : 0;
      k_factor[row] = is_real ? norm_factor(problem, k_squares) : 0;
    }
    __syncthreads();
    float product = column == kTile ? 1 : 0;
    for (int i = 0; i < kTile && column <= kTile; i++) {
      product = i == column ? 1 : product * step[i];
      (column == kTile ? from_start[i] : decay[i][column]) = product;
    }
  }

 private:
  // Four neighbouring lanes share a row.
  template <class T>
  static INLINE float squares(Matrix<T> matrix, int row) {
    float total = 0;
    for (int column = threadIdx.x % 4 * kChunk<T>; row < matrix.rows && column < matrix.columns;
         column += 4 * kChunk<T>) {
      Chunk<T> x = load_chunk<T>(matrix.from(row, column).data, matrix.columns - column);
      for (int i = 0; i < kChunk<T>; i++) total += x[i] * x[i];
    }
    return sum_lanes(total, 4);
  }
};

}  // namespace deltanet
