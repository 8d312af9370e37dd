// Reduces each line of an axis to one result, in one launch or two. The order of the terms depends on the shape alone.
//
// A reduction is a struct with:
//   State                        a partial result
//   State none()                 that of no elements
//   State read(at, line, j)      that of element j of a line, which is element `at` of the array
//   State merge(State, State)
//   void finish(line, State)
#pragma once
#include "common/ptx.cuh"
#include "runtime/call.cuh"

// How threads share the work: a line is split between `pieces` blocks, and between `along` threads of each.
struct ReduceShape {
  moe_axis axis;
  int along;
  int64_t blocks_per_piece, pieces = 1;

  // Threads read runs of memory: along a line if it is contiguous, or else across up to a warp of lines.
  explicit ReduceShape(moe_axis whole)
      : axis(whole),
        along(power_of_two(whole.size / 8, kThreads / power_of_two(whole.inner, kWarp))),
        blocks_per_piece(ceil_div(whole.outer * whole.inner, kThreads / along)) {}
};

// Reads `from` in place of the array and writes `to` [outer, pieces, inner] in place of finishing, where they are set.
template <class Reduction, class State = typename Reduction::State>
static __global__ void reduce_kernel(Reduction reduction, ReduceShape shape, const State *from, State *to) {
  moe_axis axis = shape.axis;
  int thread = threadIdx.x, across = kThreads / shape.along;
  bool contiguous = axis.inner == 1;
  int rank = contiguous ? thread % shape.along : thread / across;
  int64_t piece = blockIdx.x / shape.blocks_per_piece;
  int64_t line = blockIdx.x % shape.blocks_per_piece * across + (contiguous ? thread / shape.along : thread % across);
  int64_t o = line / axis.inner, i = line % axis.inner;

  State state = reduction.none();
  for (int64_t j = piece * shape.along + rank; o < axis.outer && j < axis.size; j += shape.pieces * shape.along) {
    int64_t at = (o * axis.size + j) * axis.inner + i;
    state = reduction.merge(state, from ? from[at] : reduction.read(at, line, j));
  }

  auto &states = shared_memory<State[kThreads]>();
  for (int half = shape.along / 2; half; half /= 2) {
    if (rank / half == 1) states[thread] = state;
    __syncthreads();
    if (rank < half) state = reduction.merge(state, states[thread + half * (contiguous ? 1 : across)]);
  }

  if (rank != 0 || o >= axis.outer) return;
  if (to)
    to[(o * shape.pieces + piece) * axis.inner + i] = state;
  else
    reduction.finish(line, state);
}

template <class Reduction>
static void reduce(Call &call, moe_axis axis, const Reduction &reduction) {
  using State = typename Reduction::State;
  constexpr int64_t kBlocksToFillDevice = 1024, kMinPerThread = 32;
  auto run = [&](ReduceShape shape, const State *from, State *to) {
    Grid grid{shape.blocks_per_piece * shape.pieces, sizeof(State[kThreads])};
    call.launch(reduce_kernel<Reduction>, grid, reduction, shape, from, to);
  };

  ReduceShape shape(axis);
  if (shape.blocks_per_piece == 0) return;
  int64_t pieces = lesser(kBlocksToFillDevice / shape.blocks_per_piece, axis.size / (shape.along * kMinPerThread));
  if (pieces < 2) return run(shape, nullptr, nullptr);

  State *partials = call.scratch<State>(axis.outer * pieces * axis.inner);
  shape.pieces = pieces;
  run(shape, nullptr, partials);
  run(ReduceShape({axis.outer, pieces, axis.inner}), partials, nullptr);
}
