// Rows of a head in shared memory, and how a block loads and stores them.
#pragma once
#include "attention/tiling.cuh"

// Ends a step of the pipeline: the tiles that were fetched have arrived, and those that were read are free.
INLINE void await_tiles() {
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();
}

// A chunk of padding after each row puts any eight rows in different banks, and leaves every fragment at a constant
// offset from one address. Eight neighbouring threads move 128 bytes of a row, so a block moves 16 rows in a pass.
template <class Type, int kRows, int kDim>
class alignas(16) HeadTile {
 public:
  using T = Type;
  static constexpr int kDepth = kDim;

  INLINE T *address(int row, int column) { return &at_[row][column]; }
  INLINE const T *address(int row, int column) const { return &at_[row][column]; }

  // Starts to load `rows` rows of `dim` elements, `stride` apart, and to fill with zeros the rest that matmuls read.
  INLINE void fetch(const T *first, int64_t stride, int rows, int dim, bool is_aligned) {
    if (!is_aligned) return gather([&](int row) { return first + row * stride; }, rows, dim, false);
    const T *from = first + thread_row() * stride + thread_column();
#pragma unroll
    for (int pass = 0; pass < kRows; pass += kPassRows, from += kPassRows * stride) {
      int row = pass + thread_row();
      if (pass < extent<kRows>(rows) && (kRows % kPassRows == 0 || row < kRows))
        fetch_aligned_row(row, from, row < rows, dim);
    }
  }

  // The same for rows that lie anywhere. `source` is only asked about those that exist.
  template <class Source>
  INLINE void gather(Source source, int rows, int dim, bool is_aligned) {
#pragma unroll 1
    for (int row = thread_row(); row < extent<kRows>(rows); row += kPassRows) {
      const T *from = source(row < rows ? row : 0) + thread_column();
      if (is_aligned)
        fetch_aligned_row(row, from, row < rows, dim);
      else
        fetch_any_row(row, from, row < rows, dim);
    }
  }

  // The whole block calls it. Writes the first `dim` of each of `rows` rows of the warps' sums to target(row). They
  // pass through the tile, so as to leave in whole chunks.
  template <class Tiling, class Slice, class Target>
  INLINE void store(Slice &sums, Target target, int rows, int dim) {
    if (Tiling::warp_row() < rows) stage(sums, Tiling::warp_row(), Tiling::slice());
    __syncthreads();
    scatter(target, rows, dim);
  }

 private:
  using Stored = Pack<T, kChunk<T>>;
  static constexpr int kRowThreads = 8, kPassRows = kTileThreads / kRowThreads, kPassColumns = kRowThreads * kChunk<T>;
  static_assert(kDim % kPassColumns == 0);

  static INLINE int thread_row() { return threadIdx.x / kRowThreads; }
  static INLINE int thread_column() { return threadIdx.x % kRowThreads * kChunk<T>; }

  // How many rows or columns the matmuls read when `count` exist. On the tensor cores they are unrolled and read all.
  template <int kAll>
  static INLINE int extent(int count) {
    return std::is_same_v<T, bf16> || count >= kAll ? kAll : lesser((count + 15) & ~15, kAll);
  }

  // Both take the address of the thread's first chunk in the row.
  INLINE void fetch_aligned_row(int row, const T *from, bool exists, int dim) {
#pragma unroll
    for (int pass = 0; pass < kDim; pass += kPassColumns)
      if (pass < extent<kDim>(dim))
        cp_async_16(address(row, thread_column()) + pass, from + pass, exists && thread_column() < dim - pass ? 16 : 0);
  }

  INLINE void fetch_any_row(int row, const T *from, bool exists, int dim) {
#pragma unroll 1
    for (int column = thread_column(); column < extent<kDim>(dim); column += kPassColumns, from += kPassColumns) {
      Stored chunk;
      for (int i = 0; i < kChunk<T>; i++) chunk[i] = exists && column + i < dim ? from[i] : T(0.f);
      store_whole(reinterpret_cast<Stored *>(address(row, column)), chunk);
    }
  }

  template <class Slice>
  INLINE void stage(Slice &sums, int first_row, int slice) {
    sums.for_each([&](auto at, float sum) {
      if (at.number % 2) return;
      float next = sums[{at.number + 1}];
      T *to = address(first_row + at.row(), slice * 8 * Slice::kAcross + at.column());
      if constexpr (std::is_same_v<T, bf16>)
        store_whole(reinterpret_cast<uint32_t *>(to), pack_bf16(sum, next));
      else
        store_whole(reinterpret_cast<Pack<float, 2> *>(to), {{sum, next}});
    });
  }

  template <class Target>
  INLINE void scatter(Target target, int rows, int dim) const {
    for (int row = thread_row(); row < rows; row += kPassRows) {
      T *to = target(row);
#pragma unroll 1
      for (int column = thread_column(); column < dim; column += kPassColumns) {
        const T *from = address(row, column);
        if (column + kChunk<T> <= dim && is_aligned(to, 16)) {
          store_global(reinterpret_cast<Stored *>(to + column), load_whole(reinterpret_cast<const Stored *>(from)));
        } else {
#pragma unroll 1
          for (int i = 0; i < kChunk<T> && column + i < dim; i++) to[column + i] = from[i];
        }
      }
    }
  }

  T at_[kRows][kDim + kChunk<T>];
};
