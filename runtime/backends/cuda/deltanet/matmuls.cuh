// A block's matmuls, whose result is one tile. Its warps lie four down and the rest across, with 16 rows each.
#pragma once
#include "common/team.cuh"
#include "common/tile.cuh"

namespace deltanet {

constexpr int kTile = 64;  // Also the positions in a chunk.

// In device memory. What lies outside it reads as zeros, and is not written.
template <class T>
struct Matrix {
  T *data;
  int64_t ld;
  int rows, columns;

  INLINE Matrix from(int row, int column) const { return {data + row * ld + column, ld, rows - row, columns - column}; }
};

template <class T>
using Tile = SwizzledTile<T, kTile, kTile>;

// A matrix that is already in shared memory.
template <class T>
struct Resident {
  const Tile<T> &tile;
  int rows, columns;
};

using TileSums = Sums<16, kTile / 2>;

INLINE int warp_row() { return warp_index() % 4 * 16; }
INLINE int lane_row(int half) { return warp_row() + 8 * half + TileSums::group(); }
template <class WarpSums>
INLINE int warp_column() {
  return warp_index() / 4 * 8 * WarpSums::kAcross;
}

// Calls visit(half, column, the first of two neighbouring sums) for a lane's sums. Their row is lane_row(half).
template <class WarpSums, class Visit>
INLINE void for_pairs(WarpSums &sums, Visit visit) {
#pragma unroll
  for (int i = 0; i < 2 * WarpSums::kAcross; i++)
    visit(i % 2, warp_column<WarpSums>() + i / 2 * 8 + 2 * WarpSums::pair(), &sums.at[0][i / 2][i % 2 * 2]);
}

// Calls visit(half, row, column, place) for each place in a lane's sums.
template <class WarpSums = TileSums, class Visit>
INLINE void for_elements(Visit visit) {
#pragma unroll
  for (int i = 0; i < WarpSums::kPerLane; i++)
    visit(i / 2 % 2, lane_row(i / 2 % 2), warp_column<WarpSums>() + i / 4 * 8 + 2 * WarpSums::pair() + i % 2,
          typename WarpSums::Place{i});
}

template <class WarpSums = TileSums, class T>
INLINE WarpSums load_sums(Matrix<T> matrix) {
  WarpSums sums;
  for_pairs(sums, [&](int half, int column, float *pair) {
    Matrix<T> rest = matrix.from(lane_row(half), column);
    Pack<float, 2> values = load_pack<2>(rest.data, rest.rows > 0 ? rest.columns : 0, 0.f);
    pair[0] = values[0], pair[1] = values[1];
  });
  return sums;
}

template <class WarpSums, class T>
INLINE void store_sums(Matrix<T> matrix, const WarpSums &sums) {
  for_pairs(sums, [&](int half, int column, const float *pair) {
    Matrix<T> rest = matrix.from(lane_row(half), column);
    store_pack(rest.data, rest.rows > 0 ? rest.columns : 0, Pack<float, 2>{{pair[0], pair[1]}});
  });
}

template <class WarpSums, class T, int kRows, int kColumns>
INLINE void store_sums(SwizzledTile<T, kRows, kColumns> &tile, const WarpSums &sums, int first_row = 0) {
  for_pairs(sums, [&](int half, int column, const float *pair) {
    store_whole(reinterpret_cast<Pack<T, 2> *>(tile.address(first_row + lane_row(half), column)),
                narrow<T>(Pack<float, 2>{{pair[0], pair[1]}}));
  });
}

// Starts to fill a tile with the top left corner of a matrix.
template <class T, int kRows, int kColumns>
INLINE void fetch(SwizzledTile<T, kRows, kColumns> &tile, Matrix<T> matrix) {
  constexpr int kAcross = kColumns / kChunk<T>;
#pragma unroll 1
  for (int i = threadIdx.x; i < kRows * kAcross; i += blockDim.x) {
    int row = i / kAcross, column = i % kAcross * kChunk<T>;
    Matrix<T> rest = matrix.from(row, column);
    fetch_chunk<T>(tile.address(row, column), rest.data, rest.rows > 0 ? rest.columns : 0);
  }
}

// After this, the block sees all that it has fetched or stored.
INLINE void wait_for_tiles() {
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();
}

// sums += a * b, of which `rows` by `columns` are wanted. `first_row` is where those start in a's tile.
template <Layout kA, Layout kB, class WarpSums, class TileA, class TileB>
INLINE void multiply_tiles(WarpSums &sums, const TileA &a, const TileB &b, int rows, int columns, int depth,
                           int first_row = 0) {
  int column = warp_column<WarpSums>();
  if (warp_row() >= rows || column >= columns) return;
#pragma unroll 1
  for (int d = 0; d < depth; d += kMatmulDepth)
    warp_multiply<kA, kB>(sums, a, first_row + warp_row(), b, column, d, columns - column);
}

template <class T>
struct Operands {
  Tile<T> a, b;
};

template <Layout kLayout, class T>
INLINE const Tile<T> &stage(Tile<T> &tile, Matrix<T> matrix, int depth) {
  fetch(tile, kLayout == kDepthLast ? matrix.from(0, depth) : matrix.from(depth, 0));
  return tile;
}

template <Layout kLayout, class T>
INLINE const Tile<T> &stage(Tile<T> &, Resident<T> matrix, int) {
  return matrix.tile;
}

// sums += the first tile of a * b, through `operands`. It begins and ends with a barrier.
template <Layout kA, Layout kB, class T, class A, class B>
INLINE void multiply(TileSums &sums, Operands<T> &operands, A a, B b) {
  int rows = kA == kDepthLast ? a.rows : a.columns, depth = kA == kDepthLast ? a.columns : a.rows;
  int columns = kB == kDepthLast ? b.rows : b.columns;
#pragma unroll 1
  for (int done = 0; done < depth; done += kTile) {
    const Tile<T> &left = stage<kA>(operands.a, a, done), &right = stage<kB>(operands.b, b, done);
    wait_for_tiles();
    multiply_tiles<kA, kB>(sums, left, right, rows, columns, lesser(depth - done, kTile));
    __syncthreads();
  }
}

// A number for each row of a tile, summed from the lanes that share the row.
struct RowSums {
  float halves[2][kTile];

  // Takes this lane's terms for its two rows.
  INLINE void store(const float (&terms)[2]) {
    for (int half = 0; half < 2; half++) {
      float sum = sum_lanes(terms[half], 4);
      if (TileSums::pair() == 0) halves[warp_index() / 4][lane_row(half)] = sum;
    }
  }

  INLINE float operator[](int row) const { return halves[0][row] + halves[1][row]; }
};

}  // namespace deltanet
