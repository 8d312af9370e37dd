// A warp's two kinds of matmul. With bfloat16 they run on the tensor cores, unrolled over the whole of zero-padded
// tiles. With float32 they run in short loops, which stop at the true sizes.
#pragma once
#include "attention/head_tile.cuh"

// scores[i, j] += a[first_row + i] . b[j], for `count` rows of b and `dim` elements of each.
template <class Scores, class TileA, class TileB>
INLINE void multiply_rows(Scores &scores, const TileA &a, int first_row, const TileB &b, int count, int dim) {
  if constexpr (std::is_same_v<typename TileA::T, bf16>) {
#pragma unroll
    for (int depth = 0; depth < TileA::kDepth; depth += kMatmulDepth)
      warp_multiply<kDepthLast, kDepthLast>(scores, a, first_row, b, 0, depth);
  } else {
#pragma unroll 1
    for (int depth = 0; depth < dim; depth += kMatmulDepth)
      warp_multiply<kDepthLast, kDepthLast>(scores, a, first_row, b, 0, depth, count);
  }
}

// Two neighbouring blocks of sums lie in the lanes just as mma wants its left operand.
template <class Slice, class Weights, class Tile>
INLINE void accumulate_on_tensor_cores(Slice &sums, const Weights &weights, const Tile &rows, int first_column) {
#pragma unroll
  for (int depth = 0; depth < 8 * Weights::kAcross; depth += kMatmulDepth) {
    uint32_t left[Weights::kDown][4];
#pragma unroll
    for (int i = 0; i < 4 * Weights::kDown; i++) {
      const float *pair = &weights.at[i / 4][depth / 8 + i % 4 / 2][i % 2 * 2];
      left[i / 4][i % 4] = pack_bf16(pair[0], pair[1]);
    }
    multiply_fragments<kDepthFirst>(sums, left, rows, first_column, depth, 8 * Slice::kAcross);
  }
}

// The four lanes that share a row of weights take turns to hand theirs to the others.
template <class Slice, class Weights, class Tile>
INLINE void accumulate_in_registers(Slice &sums, const Weights &weights, const Tile &rows, int first_column, int count,
                                    int dim) {
  static_assert(Weights::kDown == 1);
#pragma unroll 1
  for (int turn = 0; turn < 4; turn++) {
#pragma unroll
    for (int i = 0; i < 2 * Weights::kAcross; i++) {
      int row = i / 2 * 8 + 2 * turn + i % 2, owner = 4 * Weights::group() + turn;
      if (row >= count) break;
      float upper = __shfl_sync(kAllLanes, weights.at[0][i / 2][i % 2], owner);
      float lower = __shfl_sync(kAllLanes, weights.at[0][i / 2][i % 2 + 2], owner);
#pragma unroll
      for (int j = 0; j < Slice::kAcross; j++) {
        if (first_column + j / 2 * 16 >= dim) break;
        const float *from = rows.address(row, first_column + 8 * j + 2 * Slice::pair());
        Pack<float, 2> values = load_whole(reinterpret_cast<const Pack<float, 2> *>(from));
#pragma unroll
        for (int e = 0; e < 4; e++) sums.at[0][j][e] += (e < 2 ? upper : lower) * values[e % 2];
      }
    }
  }
}

// sums[i] += the sum over j < count of weights[i, j] * (one slice of) rows[j], whose length is `dim`.
template <class Slice, class Weights, class Tile>
INLINE void accumulate_rows(Slice &sums, const Weights &weights, const Tile &rows, int slice, int count, int dim) {
  int first_column = slice * 8 * Slice::kAcross;
  if constexpr (std::is_same_v<typename Tile::T, bf16>)
    accumulate_on_tensor_cores(sums, weights, rows, first_column);
  else
    accumulate_in_registers(sums, weights, rows, first_column, count, dim);
}
