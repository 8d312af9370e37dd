// The first half of a softmax.
#pragma once
#include "common/team.cuh"

// The sum of exp(x) over a row is total * exp(shift).
struct Exponentials {
  float shift, total;

  INLINE float logsumexp() const { return shift + logf(total); }

  // What a softmax divides by. A row with an infinite logsumexp has none.
  INLINE float divisor() const { return isinf(logsumexp()) ? NAN : total; }
};

template <class T>
INLINE Exponentials sum_exponentials(const Team &team, const T *row) {
  float max = -INFINITY, total = 0;
  team.for_chunks<T>([&](int64_t at, int64_t left) {
    Chunk<T> x = load_chunk(row + at, left, -INFINITY);
    for (int i = 0; i < kChunk<T>; i++) max = fmaxf(max, x[i]);
  });
  max = team.max(max);
  float shift = isinf(max) ? 0 : max;
  team.for_chunks<T>([&](int64_t at, int64_t left) {
    Chunk<T> x = load_chunk(row + at, left, -INFINITY);
    for (int i = 0; i < kChunk<T>; i++) total += expf(x[i] - shift);
  });
  return {shift, team.sum(total)};
}
