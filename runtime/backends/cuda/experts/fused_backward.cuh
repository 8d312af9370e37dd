// The matmuls that take the experts' gradient back to their input, for either kernel of the grouped GEMM. They need the
// preactivation and the plan alone. RowGradients has the formulas.
#pragma once
#include "common/team.cuh"
#include "experts/row_problem.cuh"

namespace {

// g [rows, d_model], which is needed apart from grad_y only when there is dropout. A thread for each chunk.
template <class T>
__global__ void mask_gradient_kernel(Epilogues<T, false, false> epilogues, const void *grad_y, T *g) {
  const moe_experts_args &args = epilogues.args;
  int64_t chunks = ceil_div(args.d_model, kChunk<T>), row = global_thread() / chunks;
  if (row >= args.routes.offsets[args.routes.experts]) return;
  Coordinate at = {expert_of_row(args.routes, row), int(row), int(global_thread() % chunks * kChunk<T>)};
  store_pack(g + row * args.d_model + at.column, args.d_model - at.column, epilogues.output_gradient(grad_y, at));
}

// w h, where no other gradient is wanted and so no matmul has it as its epilogue. A thread for each chunk.
template <class T>
__global__ void weigh_hidden_kernel(Epilogues<T, false, false> epilogues, RowGradients<T> out) {
  const moe_experts_args &args = epilogues.args;
  int64_t chunks = ceil_div(args.d_ff, kChunk<T>), row = global_thread() / chunks;
  if (row >= args.routes.offsets[args.routes.experts]) return;
  int expert = args.hidden_dropout.key ? expert_of_row(args.routes, row) : 0;  // Only its mask needs the search.
  Coordinate at = {expert, int(row), int(global_thread() % chunks * kChunk<T>)};
  epilogues.template differentiate<true>(at, epilogues.load_saved(at), Chunk<T>{}, out, row);
  if (at.column == 0) out.record(args.routes, row, row, 0, 0);
}

}  // namespace

// Each EpilogueTile gives one term of its rows' dot products.
template <class Gemm, bool kSimple, class T = typename Gemm::Element>
struct HiddenGradientProblem : RowProblem<Gemm, kSimple> {
  static constexpr Layout kB = kDepthFirst;

  StackedWeights weights;
  RowGradients<T> out;

  INLINE IndexedRows<T> b(const Task &task) const { return weights.only<T>(task.expert); }

  INLINE void finish(const Task &task, const EpilogueTile &tile) const {
    auto at = [&](int r, int c) { return Coordinate{task.expert, tile.rows.first + r, tile.columns.first + c}; };
    // A lane with no chunk loads the first one, so that no branch keeps the loads apart.
    auto load = [&](int r, int c) { return this->epilogues.load_saved(tile.holds(r, c) ? at(r, c) : at(0, 0)); };
    tile.for_each_place<T, kSimple>(load, [&](int r, int c, const auto &saved) {
      int row = at(r, c).row;
      float dot = tile.holds(r, c) ? this->epilogues.differentiate(at(r, c), saved, tile.chunk<T>(r, c), out, row) : 0;
      dot = sum_lanes(dot, EpilogueTile::kColumns / kChunk<T>);
      if (c == 0 && tile.holds(r, c))
        out.record(this->routes(), row, row, unsigned(tile.columns.first) / EpilogueTile::kColumns, dot);
    });
  }
};

// The projections' weights are stacked along the depth.
template <class Gemm, class T = typename Gemm::Element>
struct InputGradientProblem : RowProblem<Gemm, false> {
  static constexpr Layout kB = kDepthFirst;

  StackedWeights weights;
  T *out;  // [rows, d_model]

  INLINE StackedWeights::Operand<T> b(const Task &task) const { return weights.of<T>(task.expert); }

  INLINE void finish(const Task &, const EpilogueTile &tile) const {
    tile.for_each_chunk<T, Gemm::kAligned>([&](int64_t row, int column, Chunk<T> product) {
      ChunkAccess<T, Gemm::kAligned>::store(out + row * weights.width + column, weights.width - column, product);
    });
  }
};

// All of a backward pass's RowGradients but `grad_x`.
template <bool kSimple, class Gemm, class T = typename Gemm::Element>
RowGradients<T> multiply_hidden_gradient(Call &call, const Gemm &gemm, const moe_experts_backward_args &wanted) {
  const moe_experts_args &args = wanted.forward;
  RowGradients<T> rows(call, wanted, Slots{}, ceil_div(args.d_ff, EpilogueTile::kColumns));
  if (args.output_dropout.key) {
    T *g = call.scratch<T>(args.routes.max_rows * args.d_model);
    Grid grid = one_thread_each(args.routes.max_rows * chunks_in(args.d_model, args.dtype));
    call.launch(mask_gradient_kernel<T>, grid, Epilogues<T, false, false>{args}, wanted.grad_y, g);
    rows.g = {g, nullptr, rows.g.width};
  }
  if (!rows.grad_p) {
    Grid grid = one_thread_each(args.routes.max_rows * chunks_in(args.d_ff, args.dtype));
    call.launch(weigh_hidden_kernel<T>, grid, Epilogues<T, false, false>{args}, rows);
    return rows;
  }
  RowProblem<Gemm, kSimple> shape = {{args}, rows.g.data, !args.output_dropout.key, args.d_model, args.d_ff};
  multiply_rows(call, gemm, HiddenGradientProblem<Gemm, kSimple>{shape, StackedWeights::down(args), rows});
  return rows;
}

// grad_x [rows, d_model] from grad_p [rows, projections, d_ff].
template <class Gemm, class T>
void multiply_input_gradient(Call &call, const Gemm &gemm, const moe_experts_args &args, const T *grad_p, T *grad_x) {
  StackedWeights up = StackedWeights::up(args);
  multiply_rows(call, gemm, InputGradientProblem<Gemm>{{{args}, grad_p, false, up.outputs(), up.width}, up, grad_x});
}
