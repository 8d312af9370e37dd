// Tiles of matrices in shared memory, and their products by one warp: on tensor cores for bfloat16, and in a tile of
// registers for float32. Both leave their sums in the same places, so all that is built on them is written once.
#pragma once
#include "common/elements.cuh"
#include "common/ptx.cuh"

// Any eight neighbouring rows of a column lie in different banks, with no padding: the chunks of each row are shuffled,
// by an exclusive or with the row's number.
template <class T, int kRows, int kColumns>
class alignas(16) SwizzledTile {
 public:
  INLINE T *address(unsigned row, unsigned column) { return &at_[row][shuffled(row, column)]; }
  INLINE const T *address(unsigned row, unsigned column) const { return &at_[row][shuffled(row, column)]; }

 private:
  // The banks hold eight chunks, so short rows share them and need fewer patterns.
  static constexpr unsigned kPatterns = lesser(kColumns / kChunk<T>, 8);

  static INLINE unsigned shuffled(unsigned row, unsigned column) {
    return column ^ row / (8 / kPatterns) % kPatterns * kChunk<T>;
  }

  T at_[kRows][kColumns];
};

// Starts to fill a chunk of a tile with the `left` elements at `from`, and zeros after them.
template <class T>
INLINE void fetch_chunk(T *to, const T *from, int64_t left) {
  if (left > 0 && is_aligned(from, 16)) return cp_async_16(to, from, lesser(left, kChunk<T>) * sizeof(T));
  *reinterpret_cast<Pack<T, kChunk<T>> *>(to) = {};
#pragma unroll 1
  for (int i = 0; i < left && i < kChunk<T>; i++) to[i] = from[i];
}

// How an operand of a matmul is stored. The depth is the dimension that is summed over.
enum Layout { kDepthLast, kDepthFirst };

constexpr int kMatmulDepth = 16;

// A warp's kRows x kColumns sums, as blocks of 16 x 8. Of each block a lane has rows `group` and `group` + 8, and
// columns 2 * `pair` and the next.
template <int kRows, int kColumns>
struct Sums {
  static constexpr int kDown = kRows / 16, kAcross = kColumns / 8;

  float at[kDown][kAcross][4] = {};

  static INLINE int group() { return lane_index() / 4; }
  static INLINE int pair() { return lane_index() % 4; }

  // The place of one of a lane's sums, by their order in `at`.
  struct Place {
    int number;

    INLINE int half() const { return number / 2 % 2; }
    INLINE int lane_row() const { return number / (4 * kAcross) * 2 + half(); }  // Among the lane's own rows.
    INLINE int row() const { return number / (4 * kAcross) * 16 + 8 * half() + group(); }
    INLINE int column() const { return number / 4 % kAcross * 8 + 2 * pair() + number % 2; }
  };
  static constexpr int kPerLane = 4 * kDown * kAcross, kLaneRows = 2 * kDown;

  static INLINE int row_of(int lane_row) { return 8 * lane_row + group(); }

  INLINE float &operator[](Place place) {
    return at[place.number / (4 * kAcross)][place.number / 4 % kAcross][place.number % 4];
  }

  // Calls visit(place, sum) for this lane's sums.
  template <class Visit>
  INLINE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kPerLane; i++) visit(Place{i}, (*this)[{i}]);
  }
};

enum Side { kLeft, kRight };

// 16 x 16 elements as four matrices of 8 x 8, in the order in which mma wants its registers. On the left the second
// matrix is further out and the third deeper; on the right it is the other way round.
template <Layout kLayout, Side kOperand, class Tile>
INLINE void load_fragment(uint32_t (&out)[4], const Tile &tile, unsigned outer, unsigned depth) {
  unsigned lane = lane_index(), second = lane & 8, third = lane / 16 * 8;
  outer += kOperand == kLeft ? second : third;
  depth += kOperand == kLeft ? third : second;
  if constexpr (kLayout == kDepthLast)
    ldmatrix_x4(out, tile.address(outer + lane % 8, depth));
  else
    ldmatrix_x4_trans(out, tile.address(depth + lane % 8, outer));
}

template <Layout kB, class Sums, class TileB>
INLINE void multiply_fragments(Sums &sums, const uint32_t (&left)[Sums::kDown][4], const TileB &b, int column,
                               int depth, int columns) {
  uint32_t right[4];
#pragma unroll
  for (int j = 0; j < Sums::kAcross; j += 2) {
    if (8 * j >= columns) break;
    load_fragment<kB, kRight>(right, b, column + 8 * j, depth);
#pragma unroll
    for (int i = 0; i < Sums::kDown; i++) {
      mma_m16n8k16(sums.at[i][j], left[i], right[0], right[1]);
      mma_m16n8k16(sums.at[i][j + 1], left[i], right[2], right[3]);
    }
  }
}

template <Layout kA, Layout kB, class Sums, class TileA, class TileB>
INLINE void multiply_on_tensor_cores(Sums &sums, const TileA &a, int row, const TileB &b, int column, int depth,
                                     int columns) {
  uint32_t left[Sums::kDown][4];
#pragma unroll
  for (int i = 0; i < Sums::kDown; i++) load_fragment<kA, kLeft>(left[i], a, row + 16 * i, depth);
  multiply_fragments<kB>(sums, left, b, column, depth, columns);
}

// Four elements along the depth.
template <Layout kLayout, class Tile>
INLINE Pack<float, 4> load_four(const Tile &tile, int outer, int depth) {
  auto deeper = [&](int d) { return *tile.address(depth + d, outer); };
  if constexpr (kLayout == kDepthLast)
    return load_whole(reinterpret_cast<const Pack<float, 4> *>(tile.address(outer, depth)));
  else
    return {{deeper(0), deeper(1), deeper(2), deeper(3)}};
}

template <Layout kA, Layout kB, class Sums, class TileA, class TileB>
INLINE void multiply_in_registers(Sums &sums, const TileA &a, int row, const TileB &b, int column, int first_depth,
                                  int columns) {
#pragma unroll 1
  for (int depth = first_depth; depth < first_depth + kMatmulDepth; depth += 4) {
    Pack<float, 4> left[2 * Sums::kDown];
#pragma unroll
    for (int i = 0; i < 2 * Sums::kDown; i++) left[i] = load_four<kA>(a, row + 8 * i + Sums::group(), depth);
#pragma unroll
    for (int j = 0; j < 2 * Sums::kAcross; j++) {
      if (j / 4 * 16 >= columns) break;
      Pack<float, 4> right = load_four<kB>(b, column + j / 2 * 8 + 2 * Sums::pair() + j % 2, depth);
#pragma unroll
      for (int i = 0; i < 2 * Sums::kDown; i++) {
        float &sum = sums.at[i / 2][j / 2][i % 2 * 2 + j % 2];
        sum = sum + left[i][0] * right[0] + left[i][1] * right[1] + left[i][2] * right[2] + left[i][3] * right[3];
      }
    }
  }
}

// sums[r, c] += a(row + r, depth + d) * b(column + c, depth + d), over kMatmulDepth values of d. Only the first
// `columns` of the sums, rounded up to a multiple of 16, are worked on.
template <Layout kA, Layout kB, class Sums, class TileA, class TileB>
INLINE void warp_multiply(Sums &sums, const TileA &a, int row, const TileB &b, int column, int depth,
                          int columns = 8 * Sums::kAcross) {
  if constexpr (std::is_same_v<decltype(a.address(0, 0)), const bf16 *>)
    multiply_on_tensor_cores<kA, kB>(sums, a, row, b, column, depth, columns);
  else
    multiply_in_registers<kA, kB>(sums, a, row, b, column, depth, columns);
}
