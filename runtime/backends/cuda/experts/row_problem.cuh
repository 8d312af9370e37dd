// What the grouped GEMM's matmuls of rows by weights share.
#pragma once
#include "common/tile.cuh"
#include "experts/cached.cuh"
#include "experts/epilogues.cuh"
#include "experts/gemm/epilogue_tile.cuh"

// Each expert's result is [its rows, columns], summed over the whole width of the input.
template <class Gemm, bool kSimple>
struct RowProblem {
  using T = typename Gemm::Element;
  using Tiles = typename Gemm::Tiles;
  static constexpr Layout kA = kDepthLast;

  Epilogues<T, Gemm::kAligned, kSimple> epilogues;
  const void *input;
  bool by_token;  // Whether the input is [tokens, depth], and not [rows, depth].
  int64_t depth, columns;

  PORTABLE const moe_routes &routes() const { return epilogues.args.routes; }

  INLINE int tasks(int expert) const { return Tiles::count(rows_of_expert(routes(), expert).count, columns); }
  INLINE Task task(int expert, int index) const {
    return Tiles::task(expert, rows_of_expert(routes(), expert), columns, {0, int(depth)}, index);
  }
  INLINE RoutedRows<T> a(const Task &) const { return {static_cast<const T *>(input), int(depth), by_token, routes()}; }
};

// What a problem's `weights` are made of.
inline StackedWeights &stacked(StackedWeights &weights) { return weights; }

template <class Gemm, class Problem>
void multiply_rows(Call &call, const Gemm &gemm, Problem problem) {
  moe_routes &routes = problem.epilogues.args.routes;
  int64_t max_down = lesser(routes.max_rows, routes.max_rows / kTileRows + routes.experts);
  launch_by_expert(call, routes, stacked(problem.weights), [&] {
    gemm.launch(call, problem, routes.experts, max_down * Gemm::Tiles::across(problem.columns));
  });
}
