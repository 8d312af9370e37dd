// Fetching an operand of the grouped GEMM into shared memory, from stored rows that may lie anywhere.
//
// An operand is small enough to stay in registers. It finds a stored row in two steps, so that the first one's load
// can be issued long before it is needed:
//   int key(row)            may read device memory
//   const T *line(key)      the row's address
//   from_column(column)     the same operand without the columns before that one; only if its depth comes first
#pragma once
#include "common/tile.cuh"
#include "experts/gemm/tasks.cuh"

// Starts to fill a chunk of a stage with the `left` elements at `from`, and zeros after them.
template <bool kAligned, class T>
INLINE void fetch_operand_chunk(T *to, const T *from, int left) {
  if constexpr (kAligned)
    cp_async_16(to, from, left > 0 ? 16 : 0);
  else
    fetch_chunk(to, from, left);
}

// One thread's part in fetching stages of kOuter x kDepth elements, where the outer side is a tile's rows or columns.
// What lies past the task's depth becomes zeros. With kAligned, every stored row is whole chunks at an aligned address.
//   begin(operand, outer, depth)
//   fetch<kAligned>(stage, depth, done)      starts to fill a stage, `done` elements into the depth; in order only
template <class T, Layout kLayout, int kOuter, int kDepth, int kBlockThreads, class Operand>
class TileLoader;

// Stored rows run along the depth, so their addresses serve the whole task. What lies past the tile's edge gives sums
// that nobody reads, so there the last row is fetched again.
template <class T, int kOuter, int kDepth, int kBlockThreads, class Operand>
class TileLoader<T, kDepthLast, kOuter, kDepth, kBlockThreads, Operand> {
  static constexpr int kLanes = kDepth / kChunk<T>;  // Neighbours that share a row.
  static constexpr int kRowsAtOnce = kBlockThreads / kLanes, kLines = kOuter / kRowsAtOnce;

 public:
  static constexpr int kStageRows = kOuter, kStageColumns = kDepth;

  INLINE void begin(const Operand &operand, Extent outer, Extent) {
#pragma unroll
    for (int i = 0; i < kLines; i++)
      lines_[i] = operand.line(operand.key(outer.first + (row(i) < outer.count ? row(i) : outer.count - 1))) + column();
  }

  template <bool kAligned, class Stage>
  INLINE void fetch(Stage &stage, Extent depth, int done) {
#pragma unroll
    for (int i = 0; i < kLines; i++)
      fetch_operand_chunk<kAligned>(stage.address(row(i), column()), lines_[i] + done, depth.count - done - column());
  }

 private:
  static INLINE int row(int i) { return threadIdx.x / kLanes + i * kRowsAtOnce; }
  static INLINE int column() { return threadIdx.x % kLanes * kChunk<T>; }

  const T *lines_[kLines] = {};
};

// Each stage has stored rows of its own, whose keys are loaded a stage ahead.
template <class T, int kOuter, int kDepth, int kBlockThreads, class Operand>
class TileLoader<T, kDepthFirst, kOuter, kDepth, kBlockThreads, Operand> {
  static constexpr int kLanes = 8;  // Neighbours that share a row: together they copy a cache line.
  static constexpr int kRowsAtOnce = kBlockThreads / kLanes, kLines = kDepth / kRowsAtOnce;

 public:
  static constexpr int kStageRows = kDepth, kStageColumns = kOuter;

  INLINE void begin(const Operand &operand, Extent outer, Extent depth) {
    operand_ = operand.from_column(outer.first + column());
    columns_left_ = outer.count - column();
    if (depth.count > 0) load_keys(depth, 0);
  }

  template <bool kAligned, class Stage>
  INLINE void fetch(Stage &stage, Extent depth, int done) {
#pragma unroll
    for (int i = 0; i < kLines; i++) {
      const T *line = operand_.line(keys_[i]);
      int left = done + row(i) < depth.count ? columns_left_ : 0;
#pragma unroll
      for (int c = 0; c < kOuter; c += kLanes * kChunk<T>)
        fetch_operand_chunk<kAligned>(stage.address(row(i), c + column()), line + c, left - c);
    }
    load_keys(depth, done + kDepth);
  }

 private:
  static INLINE int row(int i) { return threadIdx.x / kLanes + i * kRowsAtOnce; }
  static INLINE int column() { return threadIdx.x % kLanes * kChunk<T>; }

  INLINE void load_keys(Extent depth, int done) {
#pragma unroll
    for (int i = 0; i < kLines; i++)
      keys_[i] = operand_.key(depth.first + (done + row(i) < depth.count ? done + row(i) : depth.count - 1));
  }

  Operand operand_ = {};
  int columns_left_ = 0, keys_[kLines] = {};
};
