// 16 x 64 of a warp's sums, passed through shared memory so that each lane gets whole chunks of them. mma.sync and
// wgmma leave their sums in the same lanes, so both kernels share their epilogues.
#pragma once
#include "common/elements.cuh"
#include "experts/gemm/tasks.cuh"

class EpilogueTile {
 public:
  static constexpr int kRows = 16, kColumns = 64;
  using Buffer = Pack<float, 4>[kRows][kColumns / 4];
  using Registers = float[kColumns / 8][4];  // A lane's sums, as in a row of Sums.

  Extent rows, columns;  // In the result of the matmul.

  INLINE EpilogueTile(Buffer &buffer, Extent its_rows, Extent its_columns)
      : rows(its_rows), columns(its_columns), buffer_(buffer) {}

  // Takes sums[index]. Registers take only constant subscripts, hence the loop.
  template <int kCount>
  INLINE void fill(const Registers (&sums)[kCount], int index) {
    __syncwarp();  // The buffer is free.
#pragma unroll
    for (int known = 0; known < kCount; known++)
      if (known == index) store(sums[known]);
    __syncwarp();  // The tile is whole.
  }

  INLINE bool holds(int r, int c) const { return r < rows.count && c < columns.count; }

  template <class T>
  INLINE Chunk<T> chunk(int r, int c) const {
    Chunk<T> values;
#pragma unroll
    for (int i = 0; i < kChunk<T>; i += 4) {
      Pack<float, 4> part = load_whole(&four(r, (c + i) / 4));
      for (int j = 0; j < 4; j++) values[i + j] = part[j];
    }
    return values;
  }

  // Shares the chunks of the first 2^width_bits columns among the lanes. All lanes call visit(r, c) equally often, so
  // some get a place that the tile does not hold.
  template <class T, class Visit>
  INLINE void for_each_place(int width_bits, Visit visit) const {
    unsigned at = lane() * kChunk<T>, r = at >> width_bits, c = at - (r << width_bits);
#pragma unroll 1
    for (int top = 0; top < rows.count; top += (kWarp * kChunk<T>) >> width_bits) visit(top + r, c);
  }

  // The same for all columns, with visit(r, c, load(r, c)). With kUnrolled a lane issues all its loads before it waits
  // for any.
  template <class T, bool kUnrolled, class Load, class Visit>
  INLINE void for_each_place(Load load, Visit visit) const {
    constexpr int kLanes = kColumns / kChunk<T>, kStep = kWarp / kLanes, kBatch = kUnrolled ? kRows / kStep : 1;
    int c = lane() % kLanes * kChunk<T>;
#pragma unroll 1
    for (int top = 0; top < rows.count; top += kBatch * kStep) {
      auto r = [&](int i) { return top + i * kStep + int(lane() / kLanes); };
      decltype(load(0, 0)) loaded[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; i++) loaded[i] = load(r(i), c);
#pragma unroll
      for (int i = 0; i < kBatch; i++) visit(r(i), c, loaded[i]);
    }
  }

  // Calls visit(row, column, chunk) for the chunks that it holds, by their place in the result.
  template <class T, bool kUnrolled, class Visit>
  INLINE void for_each_chunk(Visit visit) const {
    for_each_place<T, kUnrolled>([&](int r, int c) { return chunk<T>(r, c); },
                                 [&](int r, int c, const Chunk<T> &sums) {
                                   if (holds(r, c)) visit(rows.first + r, columns.first + c, sums);
                                 });
  }

 private:
  static INLINE unsigned lane() { return lane_index(); }

  INLINE void store(const Registers &sums) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; i++) {
      auto *to = reinterpret_cast<Pack<float, 2> *>(&four(i % 2 * 8 + lane() / 4, i / 2 * 2 + lane() / 2 % 2));
      store_whole(to + lane() % 2, {{sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]}});
    }
  }

  // Four rows of pairs are written at once, and every second place of one or two rows is read at once. This swizzle
  // spreads both over all the banks.
  INLINE Pack<float, 4> &four(unsigned r, unsigned place) const {
    return buffer_[r][place ^ (r % 4 * 2 + r % 2) ^ place / 8];
  }

  Buffer &buffer_;
};
