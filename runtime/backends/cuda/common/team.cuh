// Kernels that work row by row give each row a team: from one thread for a short row to a block for a long one.
#pragma once
#include "common/elements.cuh"
#include "common/ptx.cuh"

// The sum over each group of `lanes` neighbours in a warp, a power of two. All of a group get the same bits.
template <class T>
INLINE T sum_lanes(T value, int lanes = kWarp) {
  for (int bit = 1; bit < lanes; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

struct Teams {
  template <class Value>
  using Shared = Value[kThreads / kWarp];

  int64_t rows, row_length;
  int size;  // A power of two.

  Teams(int64_t row_count, int64_t length, moe_dtype dtype)
      : rows(row_count), row_length(length), size(power_of_two(chunks_in(length, dtype) / 2, kThreads)) {}

  // Teams of a block each, for a kernel that sets their `length` itself.
  static Teams whole_blocks(int64_t count) {
    Teams teams(count, 0, MOE_FLOAT32);
    teams.size = kThreads;
    return teams;
  }

  Grid grid() const { return {ceil_div(rows * size, kThreads), sizeof(Shared<uint64_t>)}; }
};

// One thread's view of its team. Teams past the last row have an empty one, and must still join in every total.
class Team {
 public:
  int64_t row, length;

  INLINE explicit Team(Teams teams) : size_(teams.size), rank_(threadIdx.x & (teams.size - 1)) {
    row = global_thread() >> __popc(size_ - 1);
    active_ = row < teams.rows;
    length = active_ ? teams.row_length : 0;
    if (!active_) row = 0;
  }

  // True for one thread of each real row.
  INLINE bool leads() const { return active_ && rank_ == 0; }

  // The team's row of an array [rows, length].
  template <class T, class Void>
  INLINE T *row_of(Void *array) const {
    return static_cast<T *>(array) + row * length;
  }

  // Calls visit(at, left) for each of this thread's chunks: its start in the row, and the elements from there on.
  template <class T, class Visit>
  INLINE void for_chunks(Visit visit) const {
    for (int64_t at = rank_ * kChunk<T>; at < length; at += size_ * kChunk<T>) visit(at, length - at);
  }

  // Every member gets the same bits.
  INLINE float sum(float value) const {
    return combine(value, [](float a, float b) { return a + b; });
  }
  INLINE float max(float value) const {
    return combine(value, [](float a, float b) { return fmaxf(a, b); });
  }
  INLINE uint64_t max(uint64_t value) const {
    return combine(value, [](uint64_t a, uint64_t b) { return a > b ? a : b; });
  }

  template <class T>
  INLINE float sum_row(const T *elements) const {
    float total = 0;
    for_chunks<T>([&](int64_t at, int64_t left) {
      Chunk<T> x = load_chunk(elements + at, left);
      for (int i = 0; i < kChunk<T>; i++) total += x[i];
    });
    return sum(total);
  }

  template <class T>
  INLINE float dot(const T *left_row, const T *right_row) const {
    float total = 0;
    for_chunks<T>([&](int64_t at, int64_t left) {
      Chunk<T> a = load_chunk(left_row + at, left), b = load_chunk(right_row + at, left);
      for (int i = 0; i < kChunk<T>; i++) total += a[i] * b[i];
    });
    return sum(total);
  }

 private:
  template <class Value, class Merge>
  INLINE Value combine(Value value, Merge merge) const {
    for (int bit = 1; bit < size_ && bit < kWarp; bit *= 2)
      value = merge(value, __shfl_xor_sync(kAllLanes, value, bit));
    if (size_ <= kWarp) return value;

    auto &of_warp = shared_memory<Teams::Shared<Value>>();
    int warps = size_ / kWarp, first = warp_index() & -warps;
    if (lane_index() == 0) of_warp[warp_index()] = value;
    __syncthreads();
    value = of_warp[first];
    for (int i = 1; i < warps; i++) value = merge(value, of_warp[first + i]);
    __syncthreads();  // The next total may overwrite these.
    return value;
  }

  int size_, rank_;
  bool active_;
};
